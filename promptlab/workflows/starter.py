"""Copying the notebooks and the examples into a new folder."""

from pathlib import Path

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, write_atomically

_PACKAGE = Path(__file__).parent.parent


def init(folder: StrPath) -> tuple[int, int]:
    """How many files were copied, and how many were already there and left alone."""
    # A wheel carries them inside the package; a checkout has them beside it.
    root = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
    files = [
        path.relative_to(root)
        for part in ("notebooks", "data")
        for path in sorted((root / part).rglob("*"))
        if path.is_file()
    ]
    files = [
        file for file in files if file.suffix != ".html" and not any(part[0] in "._" for part in file.parts)
    ]
    if not files:
        raise PromptlabError("This installation has no templates. Install promptlab again.")
    new = [file for file in files if not Path(folder, file).exists()]
    for file in new:
        write_atomically(Path(folder, file), (root / file).read_bytes())
    return len(new), len(files) - len(new)
