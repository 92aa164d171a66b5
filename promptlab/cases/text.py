"""Files as bytes, and bytes as text."""

from pathlib import Path

import chardet

from promptlab.errors import PromptlabError

MAX_FILE_BYTES = 500_000_000

# What editors and spreadsheets save. UTF-7 and the like are left out, as plain ASCII can pass for them.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("gb18030", "big5", "cp932", "cp949"),
)


def decode(data: bytes, name: str) -> str:
    """The text of a file, with "\\n" line ends and no byte-order mark."""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    try:
        text = data.decode(found["encoding"] or "")
    except (LookupError, UnicodeError) as error:
        raise PromptlabError(
            f"{name}: holds binary data, control characters or an unusual encoding. Save it as UTF-8 text."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def check_size(size: int, name: object) -> None:
    """Refuse a file, or the unpacked content of one, that is past the limit."""
    if size > MAX_FILE_BYTES:
        raise PromptlabError(
            f"{name}: holds more than the limit of {MAX_FILE_BYTES // 10**6} MB. Split it or use a sample."
        )


def read_bytes(path: Path) -> bytes:
    """The content of a file that the user named."""
    try:
        if path.is_dir():
            raise PromptlabError(f"{path}: this is a folder. Name a file inside it.")
        size = path.stat().st_size
        check_size(size, path)
        with path.open("rb") as file:
            # A pipe reports no size, so the read is bounded too.
            data = file.read() if size else file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError as error:
        raise PromptlabError(f"{path}: no such file. Check the name and the folder.") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise PromptlabError(
            f"{path}: cannot be read ({cause}). Check the path and its permissions."
        ) from error
    check_size(len(data), path)
    return data


def read_text(path: Path) -> str:
    """The text of a file that the user named."""
    return decode(read_bytes(path), str(path))
