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

from promptlab.files import digest

# What a run writes, or a notebook saves by itself. Any other file may hold the function's code or prompt.
_WRITTEN = (".log", ".out", ".html", ".xml", ".ipynb", ".pyc", ".lock", "labels.jsonl")
_LIBRARIES = ("site-packages", "node_modules", "__pycache__")
_MOST_FILES = 20_000


def stamp(function: Any, folder: Path, but: str) -> str:
    """A hash of the function, the values that it names, and the folder's files ``but`` the experiment's."""
    try:
        state = re.sub(r" at 0x\w+", "", " ".join(_state(function, set())))
    except Exception:  # A repr is the user's code too.
        return uuid.uuid4().hex
    return digest([state, sorted(islice(_files(folder, but), _MOST_FILES))])


def _state(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen or inspect.ismodule(value):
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


def _files(folder: Path, but: str) -> Iterator[tuple[str, int, int]]:
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _LIBRARIES]
        for path in (Path(root, name) for name in names if name != but and not name.endswith(_WRITTEN)):
            with suppress(OSError):
                if (found := path.stat()).st_size:
                    yield str(path), found.st_size, found.st_mtime_ns
