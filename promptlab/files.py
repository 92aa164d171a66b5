"""Writing files so that a crash leaves the old one whole, and hashing what they hold."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from promptlab.errors import PromptlabError
from promptlab.redaction import redact

StrPath = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message with the remedy."""
    try:
        yield
    except OSError as error:
        raise PromptlabError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose a place that you can write to."
        ) from error


def write_atomically(path: StrPath, content: str | bytes) -> Path:
    target = Path(path)
    data = content.encode() if isinstance(content, str) else content
    with writing(target):
        if target.exists() and not target.is_file():
            # A pipe or a device, such as /dev/stdout, must not be replaced.
            target.write_bytes(data)
            return target
        real = target.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(real)
        finally:
            with suppress(OSError):
                draft.unlink()
    return target


def export(path: StrPath, text: str) -> Path:
    """Write something that people will pass on, with no key in it."""
    return write_atomically(path, redact(text))


def refuse_overwriting(inputs: Iterable[StrPath | None], outputs: Iterable[StrPath | None]) -> None:
    used = {Path(path).resolve() for path in inputs if path}
    named: set[Path] = set()
    for path in (Path(path) for path in outputs if path):
        if path.is_file() and path.resolve() in used:
            raise PromptlabError(f"{path} is one of this run's inputs. Write the output under another name.")
        if path.resolve() in named and (path.is_file() or not path.exists()):
            raise PromptlabError(f"{path} is named for two outputs. Give each its own file.")
        named.add(path.resolve())


def remove_outputs(inputs: Iterable[StrPath | None], outputs: Iterable[Path]) -> None:
    """Remove what an earlier run wrote. An input, a pipe or a device stays."""
    used = [Path(path) for path in inputs if path and Path(path).exists()]
    for path in outputs:
        with writing(path):
            # /dev/stdout leads to whatever file the shell redirected it to.
            stream = path.is_symlink() and path.absolute().parts[1] in ("dev", "proc")
            if path.is_file() and not stream and not any(map(path.samefile, used)):
                path.resolve().unlink()


def check_writable(path: Path) -> None:
    """A pipe or a device is taken on trust."""
    with writing(path):
        if path.is_file() or not path.exists():
            folder = next(folder for folder in path.resolve().parents if folder.exists())
            tempfile.TemporaryFile(dir=folder).close()


def state_folder(beside: Path) -> Path:
    """The folder for the cache and saved runs. It ignores itself in git."""
    folder = beside / ".promptlab"
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", "*\n")
    return folder


def digest(value: object, length: int = 12) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
