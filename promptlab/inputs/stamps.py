"""Whether a function is still the one that gave an unfinished run its answers. In doubt, it is not."""

import inspect
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any
from zlib import crc32

from promptlab.files import digest

# What a run writes, or a notebook saves by itself. Any other file may hold the function's code or prompt.
_WRITTEN = (".log", ".out", ".html", ".xml", ".ipynb", ".pyc", ".lock", "labels.jsonl")
_LIBRARIES = ("site-packages", "node_modules", "__pycache__")
_MOST_FILES, _SMALL_FILE = 10_000, 100_000


def stamp(function: Any, folder: Path, but: str) -> str:
    """A hash of the function, the values that it names, and the project's files ``but`` the experiment's."""
    project = next((up for up in [folder, *folder.resolve().parents] if (up / ".git").exists()), folder)
    files = sorted(islice(_files(project, but), _MOST_FILES))
    with suppress(Exception):  # A repr is the user's code too.
        if len(files) < _MOST_FILES:
            state = re.sub(r" at 0x\w+", "", " ".join(_state(function, set())))
            return digest([state, list(map(_version, files))])
    return uuid.uuid4().hex


def _state(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen:
        return
    if inspect.ismodule(value):
        yield _version(Path(getattr(value, "__file__", None) or os.devnull))
        return
    seen.add(id(value))
    yield repr(value)
    parts = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "__self__", "func")]
    if inspect.isfunction(value) and "site-packages" not in value.__code__.co_filename:
        source = _spelt(value.__code__)
        words = sorted(set(re.findall(r"\w+", source)))
        yield f"{source} {value.__defaults__} {value.__kwdefaults__} {list(map(os.environ.get, words))}"
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
        parts += map(value.__globals__.get, words)
    elif not inspect.isclass(value):
        yield repr(getattr(value, "__dict__", None))
        parts += [method for method in vars(type(value)).values() if inspect.isfunction(method)]
    for part in parts:
        yield from _state(part, seen)


def _spelt(code: CodeType) -> str:
    constants = [_spelt(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _files(project: Path, but: str) -> Iterator[Path]:
    for root, folders, names in os.walk(project):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _LIBRARIES]
        yield from (Path(root, name) for name in names if name != but and not name.endswith(_WRITTEN))


def _version(file: Path) -> str:
    with suppress(OSError):
        found = file.stat()
        if found.st_size:
            return str(crc32(file.read_bytes()) if found.st_size < _SMALL_FILE else found.st_mtime)
    return ""
