"""Changing an experiment file without disturbing its comments or layout."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from promptlab.files import StrPath, write_atomically
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.schema import plain
from promptlab.inputs.text import read_text
from promptlab.inputs.yaml_file import parse_yaml


def edit(path: StrPath, **changes: Any) -> Experiment:
    """Set keys of the file; None removes one. An edit that would make it invalid writes nothing."""
    path = Path(path)
    document = parse_yaml(read_text(path), str(path), round_trip=True)
    for key, value in changes.items():
        if value is None:
            document.pop(key, None)
        else:
            document[key] = _merged(document.get(key), value)
    experiment = Experiment.from_document(document, path)
    write_yaml(path, document)
    return experiment


def set_prompt(path: StrPath, side: str, text: str) -> Experiment:
    """Put a side's new prompt where that side keeps it: in its own file, or in the experiment."""
    experiment = Experiment.load(path)
    file = experiment.sources[side].file
    # A file that two sides share must not change under the other one.
    if file and sum(source.file == file for source in experiment.sources.values()) == 1:
        write_atomically(experiment.folder / file, text)
        return experiment
    if side in experiment.candidates:
        others = {
            name: source.model_dump(mode="json", exclude_defaults=True)
            for name, source in experiment.candidates.items()
        }
        return edit(path, candidates=others | {side: {"text": text}})
    return edit(path, **{side: {"text": text}})


def write_yaml(path: Path, document: Any) -> None:
    yaml, out = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(document, out)
    write_atomically(path, out.getvalue())


def _merged(old: Any, new: Any) -> Any:
    """``new``, reusing the parts of ``old`` that are the same, since those carry the comments."""
    if plain(old) == new:
        return old
    if isinstance(new, dict):
        merged = old if isinstance(old, dict) else {}
        for key in merged.keys() - new.keys():
            del merged[key]
        merged.update({key: _merged(merged.get(key), value) for key, value in new.items()})
        return merged
    if isinstance(new, list):
        by_id = (
            {item.get("id"): item for item in old if isinstance(item, dict)} if isinstance(old, list) else {}
        )
        return [_merged(by_id.get(i["id"]) if isinstance(i, dict) and "id" in i else None, i) for i in new]
    readable = (
        isinstance(new, str) and "\n" in new and new.replace("\n", "").isprintable() and new == new.lstrip()
    )
    return LiteralScalarString(new) if readable else new
