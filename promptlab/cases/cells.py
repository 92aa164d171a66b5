"""Column names, cell values and the frame that holds them, whatever format they came in."""

import ast
import datetime
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from promptlab.errors import PromptlabError


@dataclass(frozen=True)
class Provenance:
    """Where a table came from, what its index counts, and which column was taken for each role."""

    source: str = "the DataFrame"
    unit: str = "row"
    roles: dict[str, str] = field(default_factory=dict)
    read: tuple[str, ...] = ()
    """The columns that were read into others."""
    input_fields: tuple[str, ...] = ()
    """The fields of an input that is an object."""


class Spelled(float):
    """A number that prints as its file spelled it, such as 19.90."""

    spelling: str

    @classmethod
    def read(cls, spelling: str) -> float:
        """A plain float, if that prints the same."""
        if str(float(spelling)) == spelling:
            return float(spelling)
        number = cls(spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


class Passages(str):
    """A context as text, which keeps the list that it was joined from for a prompt to loop over."""

    parts: Any


class Frame(pd.DataFrame):
    """A DataFrame whose cells stay text in a notebook, where "$5 or $6" would be typeset as maths."""

    _metadata = ["provenance"]  # noqa: RUF012, since pandas reads this list to know what a copy keeps
    provenance = Provenance()

    @property
    def _constructor(self) -> type[Frame]:
        return Frame

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's index and its cells, as they are. `to_dict` would lose a number's spelling."""
        for index, cells in zip(self.index, self.to_numpy(object), strict=True):
            yield index, dict(zip(self.columns, cells, strict=True))

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.html.use_mathjax", False):
            html: str | None = pd.DataFrame(self)._repr_html_()  # type: ignore[operator]
        return html


MAX_CELL_CHARS = 5_000_000
MAX_COLUMNS = 2_000
MAX_DEPTH = 64

_SURROGATE = re.compile("[\ud800-\udfff]")
_STRUCTURE = re.compile(r"""\s*[\[{]\s*[\]\[({"'\d-]""")


def column_key(name: object) -> str:
    """A name without its case, spacing and word separators, so "Model A" and "modelA" match "model_a"."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    # Leading underscores count: promptfoo's "__expected" is not "expected".
    return re.sub(r"[\s\ufeff\u200b]+|(?<=[^\s_])[_-]+", "", text)


def count_known(names: Iterable[object], known: frozenset[str]) -> int:
    """How many of the column keys in `known` occur among these names."""
    return len(known.intersection(column_key(name) for name in names if len(str(name)) < 200))


def too_deep(where: str) -> PromptlabError:
    """The error for nesting past the limit."""
    return PromptlabError(f"{where}: nested more than {MAX_DEPTH} levels deep. Flatten the value.")


def check_width(columns: int, where: str) -> None:
    """Refuse a table with more columns than the limit."""
    if columns > MAX_COLUMNS:
        raise PromptlabError(f"{where}: more than {MAX_COLUMNS:,} columns. Remove those you don't need.")


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """A value within the limits, made of plain Python types, with None for every kind of missing."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, str):
        return _checked_text(str(value), where)
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_checked_text(str(key), where): plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, where, depth + 1) for item in value]
    return None if pd.isna(value) is True else value


def _checked_text(text: str, where: str) -> str:
    if len(text) > MAX_CELL_CHARS:
        raise PromptlabError(f"{where}: a cell is longer than {MAX_CELL_CHARS:,} characters. Shorten it.")
    if not text.isascii() and _SURROGATE.search(text):
        raise PromptlabError(f"{where}: the text holds half of an emoji (a lone surrogate). Remove it.")
    return text


def as_text(value: object) -> str:
    """A value as a model or a person should read it: nothing for a missing one, stable JSON for data."""
    if isinstance(value, str):
        return value
    value = plain(value, "A value")
    if value is None:
        return ""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=as_text)
    if isinstance(value, datetime.datetime):
        # Spreadsheets and DataFrames keep a date as its midnight.
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def as_name(value: object) -> str:
    """An id or a name as text, the same whether a file holds 7, 7.0 or " 7"."""
    if isinstance(value, str):
        # An accent can be stored in two ways that look the same.
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else as_text(float(value))
    return as_text(value)


def texts_of(cell: Any) -> list[str]:
    """The texts in a list or in a single value, without the blank ones."""
    texts = map(as_text, cell if isinstance(cell, list) else [cell])
    return [text for text in texts if text.strip()]


def filled(cell: Any) -> bool:
    return cell.strip() not in ("", "[]") if isinstance(cell, str) else cell not in (None, [])


def structured(cell: Any) -> Any:
    """A cell that spells out a list or an object, as that: a spreadsheet has no other way to keep one."""
    if isinstance(cell, str) and _STRUCTURE.match(cell):
        # DataFrame.to_csv writes a list the way Python prints it.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, PromptlabError):
                if isinstance(value := parse(cell.strip()), list | dict):
                    return plain(value, "A cell")
    return cell


def dig(value: Any, path: str) -> Any:
    """What lies at a dotted path, such as "choices.0.message", or None."""
    for key in filter(None, path.split(".")):
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.lstrip("-").isdigit() and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def build_frame(columns: Mapping[str, list[Any]], numbers: Iterable[int], source: str, unit: str) -> Frame:
    """A table whose index and provenance say where each row came from."""
    index = pd.Index(np.fromiter(numbers, dtype=np.int64))
    # Object columns keep None apart from "" and leave each value as the file had it.
    arrays = {name: np.fromiter(cells, dtype=object, count=len(index)) for name, cells in columns.items()}
    frame = Frame(arrays, index=index, dtype=object, copy=False)
    frame.provenance = Provenance(source, unit)
    return frame
