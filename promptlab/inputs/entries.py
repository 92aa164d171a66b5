"""Editing one side where the file writes it, so that it keeps its model and a grid stays a grid."""

from pathlib import Path
from typing import Any

from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.files import StrPath, digest, write_atomically
from promptlab.inputs.experiment import BASELINE, CANDIDATE, Experiment
from promptlab.inputs.settings import plain
from promptlab.inputs.sources import expanded

Keys = tuple[str, ...]


class Entries:
    """An experiment file as it is written. One entry with a list in it stands for several sides."""

    def __init__(self, path: StrPath) -> None:
        self.document = plain(parse_yaml(read_text(Path(path)), str(path), round_trip=True))

    def __getitem__(self, keys: Keys) -> Any:
        found = self.document
        for key in keys:
            found = (found or {}).get(key)
        return found

    @property
    def sides(self) -> dict[str, Keys]:
        """Where each side is written."""
        found: dict[str, Keys] = {BASELINE: (BASELINE,)}
        named = self[("candidates",)] or {}
        for name, side in named.items():
            found |= dict.fromkeys(expanded(side, str(name)), ("candidates", name))
        if not named:
            found |= dict.fromkeys(expanded(self[(CANDIDATE,)]), (CANDIDATE,))
        return found

    def change(self, keys: Keys, value: Any) -> dict[str, Any]:
        """What to give ``edit`` to put this value there. None removes the key."""
        for depth in range(len(keys) - 1, 0, -1):
            around = (self[keys[:depth]] or {}) | {keys[depth]: value}
            value = {key: item for key, item in around.items() if item is not None}
        return {keys[0]: value}

    def write_prompt(self, experiment: Experiment, side: str, text: str) -> dict[str, Any]:
        """Write the side's own file, if it has one. What is returned is left for ``edit``."""
        places, folder = self.sides, experiment.folder
        keys = places[side]
        entry = self[keys] or {}
        sources = experiment.sources.items()
        files = {name: (folder / s.file).resolve() for name, s in sources if s.file and not s.git}
        # A file that another entry shares must not change under it.
        if side in files and all(places[name] == keys for name in files if files[name] == files[side]):
            write_atomically(files[side], text)
            return {}
        if not isinstance(entry.get("file"), list):
            model = {"model": entry["model"]} if entry.get("model") else {}
            return self.change(keys, {"text": text, **model})
        # A list holds only files, and the candidate is named after its file, so the copy keeps that name.
        shared = Path(experiment.sources[side].file or "")
        copy = shared.parent / f"edited-{digest([experiment.name, side, text], 6)}" / shared.name
        write_atomically(folder / copy, text)
        return self.change(
            (*keys, "file"), [copy if Path(file) == shared else file for file in entry["file"]]
        )
