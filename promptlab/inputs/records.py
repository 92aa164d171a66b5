"""Tables kept as one object per row: JSON, JSON Lines, YAML and lists of dicts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import orjson
import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.inputs.cells import (
    MAX_CELL_CHARS,
    build_frame,
    check_width,
    column_key,
    count_known,
    plain,
    too_deep,
)

_CONTENT = re.compile(r"[^\s\ufeff]")


def read_json(text: str, name: str, known: frozenset[str], *, lines: bool) -> pd.DataFrame:
    """Read one JSON document or a series of objects. `lines` says that a lone object is one row."""
    numbers, values, checked = _parse_lines(text) or _parse_stream(text, name)
    if len(values) == 1 and (isinstance(values[0], list) or not lines):
        return read_document(values[0], name, known)
    return from_records(values, numbers, name, "line", checked=checked)


def _parse_lines(text: str) -> tuple[list[int], list[Any], bool] | None:
    """The fast path, for strict JSON Lines. Also says whether the values are known to be within limits."""
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = text.split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if line]
    try:
        values = list(map(orjson.loads, filter(None, lines)))
    except orjson.JSONDecodeError:
        return None
    flat = "[" not in text and text.count("{") == len(values)
    return numbers, values, flat and max(map(len, lines)) <= MAX_CELL_CHARS


def _parse_stream(text: str, name: str) -> tuple[list[int], list[Any], bool]:
    """Parse values that may span lines, or hold the NaN that Python writes for a missing number."""
    decoder = json.JSONDecoder(strict=False)
    numbers, values = [], []
    line, counted, end = 1, 0, 0
    while found := _CONTENT.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except RecursionError as error:
            raise too_deep(f"{name} line {line}") from error
        except ValueError as error:
            raise _invalid(error, name, line, text[counted:].partition("\n")[0]) from error
        numbers.append(line)
        values.append(value)
    return numbers, values, False


def _invalid(error: ValueError, name: str, start: int, first_line: str) -> PromptlabError:
    # A row that is cut short fails only on the next line, so name the line where it starts.
    line = start if first_line.startswith('{"') else getattr(error, "lineno", start)
    cause = getattr(error, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")
    return PromptlabError(
        f"{name} line {line}: not valid JSON ({cause}). "
        "Look for a missing or extra comma, quotation mark or bracket."
    )


def read_document(document: Any, name: str, known: frozenset[str]) -> pd.DataFrame:
    """Read the rows of a parsed JSON or YAML document."""
    rows = _rows_of(document, name, known) if isinstance(document, Mapping) else document
    if rows is None:
        rows = []
    if not isinstance(rows, list):
        raise PromptlabError(f"{name}: holds a single value. Write a list with one object per row.")
    return from_records(rows, range(1, len(rows) + 1), name, "item")


def _rows_of(document: Mapping[Any, Any], name: str, known: frozenset[str]) -> list[Any]:
    """The rows in an object: a list under one key, a set of columns, or the object itself."""
    values = list(document.values())
    lists = {
        key: count_known(value[0], known)
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], Mapping)
        if column_key(key) not in known
    }
    best = [key for key, names in lists.items() if names == max(lists.values())]
    if best and lists[best[0]] >= count_known(document, known):
        if len(best) > 1:
            raise PromptlabError(f'{name}: both "{best[0]}" and "{best[1]}" hold rows. Keep one in the file.')
        return list(document[best[0]])
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) <= 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    # This is what DataFrame.to_json writes by default.
    if all(isinstance(value, Mapping) and all(str(key).isdigit() for key in value) for value in values):
        labels = dict.fromkeys(chain.from_iterable(values))
        return [{key: column.get(label) for key, column in document.items()} for label in labels]
    return [document]


def from_records(
    records: Sequence[Any], numbers: Sequence[int], source: str, unit: str, *, checked: bool = False
) -> pd.DataFrame:
    """Make a table of objects. `checked` says that their values are already plain and within limits."""
    if not checked or set(map(type, records)) - {dict}:
        records = list(_checked(records, numbers, f"{source} {unit}"))
    keys = dict.fromkeys(chain.from_iterable(records))
    check_width(len(keys), source)
    columns: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for key in keys:
        cells = [record.get(key) for record in records]
        first = spellings.setdefault(column_key(key), key.strip())
        pairs = list(zip(columns[first], cells, strict=True)) if first in columns else None
        if pairs and all(old is None or new is None for old, new in pairs):
            # "Score" in some rows and "score" in the others are one column.
            columns[first] = [new if old is None else old for old, new in pairs]
        elif key.strip() in columns:
            raise PromptlabError(f'{source}: two fields are named "{key.strip()}". Rename or remove one.')
        else:
            columns[key.strip()] = cells
    return build_frame(columns, numbers, source, unit)


def _checked(records: Sequence[Any], numbers: Sequence[int], prefix: str) -> Iterator[dict[str, Any]]:
    for number, record in zip(numbers, records, strict=True):
        if not isinstance(record, Mapping):
            raise PromptlabError(
                f'{prefix} {number}: a row must have named fields. Write it as {{"name": value}}.'
            )
        yield plain(record, f"{prefix} {number}")
