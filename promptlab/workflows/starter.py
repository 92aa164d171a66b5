"""Copying the notebooks and the examples into a new folder, and starting an experiment of one's own."""

import json
import re
from pathlib import Path

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, write_atomically

OWN = "my-experiment"
FIRST_NOTEBOOK = "01_compare_prompts.ipynb"

_PACKAGE = Path(__file__).parent.parent
# A wheel carries them inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
_EXPERIMENT = """\
# The notebooks in this folder edit this file for you.
cases: cases.csv
candidate: {file: prompts/candidate.md}
model: {name: local}
"""


def init(folder: StrPath) -> tuple[int, int]:
    """How many files were copied, and how many were already there and left alone."""
    files = {path.relative_to(_ROOT): path.read_bytes() for path in _templates("notebooks", "data")}
    files |= {Path(OWN, name): content for name, content in _own_files().items()}
    new = [file for file in files if not Path(folder, file).exists()]
    for file in new:
        write_atomically(Path(folder, file), files[file])
    return len(new), len(files) - len(new)


def new_experiment(folder: Path) -> None:
    """An empty experiment, with copies of the notebooks that open it."""
    if folder.exists():
        raise PromptlabError(f"{folder.name} exists already. Choose another name.")
    for name, content in _own_files().items():
        write_atomically(folder / name, content)


def _own_files() -> dict[str, bytes]:
    files = {"experiment.yaml": _EXPERIMENT.encode(), "prompts/candidate.md": b""}
    for path in _templates("notebooks"):
        notebook = json.loads(path.read_bytes())
        cells = [cell for cell in notebook["cells"] if "example" not in cell["metadata"].get("tags", [])]
        pointed = 0
        for cell in [cell for cell in cells if cell["cell_type"] == "code"]:
            source, n = re.subn(
                "(?m)^EXPERIMENT = .*", 'EXPERIMENT = "experiment.yaml"', "".join(cell["source"])
            )
            # In a checkout, the template may have been run and saved.
            cell.update(source=source, outputs=[], execution_count=None)
            pointed += n
        if pointed:
            files[path.name] = json.dumps(notebook | {"cells": cells}, indent=1).encode()
    return files


def _templates(*parts: str) -> list[Path]:
    found = [
        path
        for part in parts
        for path in sorted((_ROOT / part).rglob("*"))
        if path.is_file()
        and path.suffix != ".html"
        # Users' own experiments and exports land beside the notebooks.
        and (part == "data" or path.match("notebooks/*.ipynb"))
        and not any(name[0] in "._" for name in path.relative_to(_ROOT).parts)
    ]
    if not found:
        raise PromptlabError("This installation has no templates. Install promptlab again.")
    return found
