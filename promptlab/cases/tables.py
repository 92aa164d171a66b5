"""The one reader behind cases, golden sets, comparison rows and labels."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd

from promptlab.cases import grids
from promptlab.cases.cells import (
    MAX_CELL_CHARS,
    MAX_DEPTH,
    Frame,
    Spelled,
    as_text,
    build_frame,
    check_width,
    column_key,
    count_known,
    plain,
    too_deep,
)
from promptlab.cases.text import check_size, decode, read_bytes
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError, import_extra, listing

Source = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

_CONTENT = re.compile(r"[^\s\ufeff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# Turns every digit into "0", and whatever can come before a number into ":".
_NUMBER_SHAPES = bytes.maketrans(b"123456789 \t,[-", b"000000000:::::")


def read_table(source: Source, expected: Iterable[str] = (), *, spelled: bool = False) -> Frame:
    """Read a file, a DataFrame or a list of dicts. Text stays text, and a null or absent value is None.

    The index is each row's number in the source, for `place`. `expected` names likely columns; they
    tell the header from a title above it, and the sheet with the data from the others. With `spelled`,
    a JSON number prints as it was written.
    """
    known = frozenset(map(column_key, expected))
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), known, spelled)
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "the DataFrame")
    if isinstance(source, Mapping):
        return _read_document(source, "the dict", known)
    if isinstance(source, Iterable):
        return _read_document(list(source), "the list", known)
    raise PromptlabError(
        f"Cannot read rows from {type(source).__name__}. Pass a path, a DataFrame or a list of dicts."
    )


def place(frame: Frame, index: Hashable) -> str:
    """Where a row came from, such as "cases.csv line 12"."""
    return f"{frame.provenance.source} {frame.provenance.unit} {index}"


def find_column(frame: Frame, name: str) -> str | None:
    """The column with this exact name, or else the one that differs only in case and spacing."""
    if name in frame.columns:
        return name
    # A prompt may still place a context that has lost its role.
    if name == "context" and "original_context" in frame.columns:
        return "original_context"
    found = [str(column) for column in frame.columns if column_key(column) == column_key(name)]
    if len(found) > 1:
        raise PromptlabError(
            f'{frame.provenance.source}: "{name}" could be any of the columns '
            f"{listing(found)}. Rename or remove all but one."
        )
    return found[0] if found else None


def as_read(cases: Frame, column: str) -> str:
    """The input's or the context's own column stands for the role, which has its lists parsed."""
    return next((role for role in ("input", "context") if cases.provenance.roles.get(role) == column), column)


def _read_file(path: Path, known: frozenset[str], spelled: bool) -> Frame:
    name, suffix = str(path), path.suffix.lower()
    data = read_bytes(path)
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip"):
        raise PromptlabError(f"{name}: {suffix} files are not read. Save the table as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        return grids.read_workbook(data, name, known)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(data, name)
    text = decode(data, name)
    if text.startswith("```"):
        raise PromptlabError(f"{name} line 1: a Markdown code fence. Remove the first and last ``` lines.")
    if suffix in (".yaml", ".yml"):
        return _read_yaml(text, name, known)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _read_json(text, name, known, lines=suffix != ".json", spelled=spelled)
    return grids.read_delimited(text, name, known)


def _read_yaml(text: str, name: str, known: frozenset[str]) -> Frame:
    frame = _read_document(parse_yaml(text, name, keep_text=True), name, known)
    for column in frame:
        # YAML needs no quotes around text, so a bare 42 is as much text as it is in a CSV file.
        cells = [as_text(cell) if isinstance(cell, int | float) else cell for cell in frame[column]]
        frame[column] = pd.Series(cells, index=frame.index, dtype=object)
    return frame


def _read_parquet(data: bytes, name: str) -> Frame:
    arrow = import_extra("pyarrow", "parquet")
    try:
        file = import_extra("pyarrow.parquet", "parquet").ParquetFile(io.BytesIO(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        # Repeated values take no room in the file, so each cell counts as well.
        cells = file.metadata.num_rows * file.metadata.num_columns
        check_size(sum(group.total_byte_size for group in groups) + 8 * cells, name)
        return _from_frame(file.read().to_pandas(integer_object_nulls=True), name)
    except (arrow.ArrowException, OSError) as error:
        raise PromptlabError(f"{name}: not a readable Parquet file ({error}). Export it again.") from error


def _from_frame(frame: pd.DataFrame, name: str) -> Frame:
    if named := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(named)
    names = [str(column) for column in frame.columns]
    if repeated := [column for position, column in enumerate(names) if column in names[:position]]:
        raise PromptlabError(f'{name}: two columns are named "{repeated[0]}". Rename or remove one.')
    tuples = frame.itertuples(index=False, name=None)
    rows = [dict(zip(names, map(_whole, row), strict=True)) for row in tuples]
    table = from_records(rows, range(1, len(rows) + 1), name, "row")
    # A blank row of a spreadsheet arrives from pandas with every value missing.
    return table.dropna(how="all")


def _whole(cell: Any) -> Any:
    """pandas turns 42 into 42.0 beside a fraction or a gap."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell


def _read_json(text: str, name: str, known: frozenset[str], *, lines: bool, spelled: bool) -> Frame:
    """Read one JSON document or a series of objects. `lines` says that a lone object is one row."""
    quick = None if spelled else _parse_lines(text)
    numbers, values, checked = quick or _parse_stream(text, name, Spelled.read if spelled else float)
    if len(values) == 1 and (isinstance(values[0], list) or not lines):
        return _read_document(values[0], name, known)
    return from_records(values, numbers, name, "line", checked=checked)


def sampled(rows: int, size: int) -> list[int]:
    """The positions of a seeded sample. Most of them stay when rows are appended."""
    return sorted(np.argsort(np.random.default_rng(0).random(rows))[:size].tolist())


def sample_lines(data: bytes, name: str, size: int) -> Frame | None:
    """A sample of strict JSON Lines. Every line is checked, but only the sampled ones are kept."""
    lines = data.removeprefix(codecs.BOM_UTF8).split(b"\n")
    numbers = [number for number, line in enumerate(lines, 1) if line and not line.isspace()]
    try:
        if {type(orjson.loads(lines[number - 1])) for number in numbers} != {dict}:
            return None
    except orjson.JSONDecodeError:
        return None
    kept = [numbers[position] for position in sampled(len(numbers), size)]
    text = b"\n".join(lines[number - 1] for number in kept).decode()
    _, values, checked = _parse_stream(text, name, Spelled.read)
    return from_records(values, kept, name, "line", checked=checked)


def _parse_lines(text: str) -> tuple[list[int], list[Any], bool] | None:
    """The fast path, for strict JSON Lines. Also says whether the values are known to be within limits."""
    if b":" + b"0" * 19 in text.encode().translate(_NUMBER_SHAPES):
        # orjson would round an integer this long.
        return None
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = text.split("\n")
    try:
        values = list(map(orjson.loads, filter(None, lines)))
    except orjson.JSONDecodeError:
        return None
    return [number for number, line in enumerate(lines, 1) if line], values, _within_limits(lines)


def _within_limits(sources: Iterable[str]) -> bool:
    """Whether these pieces of JSON are too short and too flat to pass a limit, which spares a walk."""
    return all(
        len(source) <= MAX_CELL_CHARS and source.count("{") + source.count("[") <= MAX_DEPTH
        for source in sources
        if len(source) > 2 * MAX_DEPTH
    )


def _parse_stream(text: str, name: str, number: Callable[[str], float]) -> tuple[list[int], list[Any], bool]:
    """Parse values that may span lines, or hold the NaN that Python writes for a missing number."""
    decoder = json.JSONDecoder(
        strict=False, parse_float=number, parse_constant=lambda word: None if word == "NaN" else float(word)
    )
    numbers, values, sources = [], [], []
    line, start, end = 1, 0, 0
    while found := _CONTENT.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep(f"{name} line {line}") from error
        except ValueError as error:
            raise _invalid(error, name, line, text[start:]) from error
        numbers.append(line)
        values.append(value)
        sources.append(text[start:end])
    return numbers, values, _within_limits(sources) and not _ESCAPED_SURROGATE.search(text)


def _invalid(error: ValueError, name: str, start: int, rest: str) -> PromptlabError:
    # A JSON Lines row that is cut short fails only on the next line, so name the line where it starts.
    line = start if re.match(r'\{"[^\n]*\n+(\{|$)', rest) else getattr(error, "lineno", start)
    cause = getattr(error, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")
    return PromptlabError(
        f"{name} line {line}: not valid JSON ({cause}). Look for a missing quotation mark or bracket, "
        "and for a trailing comma or a comment, which JSON does not allow."
    )


def _read_document(document: Any, name: str, known: frozenset[str]) -> Frame:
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
) -> Frame:
    """Make a table of objects. `checked` says that their values are already plain and within limits."""
    if not checked or set(map(type, records)) - {dict}:
        records = [_checked(row, f"{source} {unit} {n}") for n, row in zip(numbers, records, strict=True)]
    keys = dict.fromkeys(chain.from_iterable(records))
    check_width(len(keys), source)
    columns: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for key in keys:
        cells = list(map(dict.get, records, repeat(key)))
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


def _checked(record: Any, where: str) -> Any:
    if not isinstance(record, Mapping):
        raise PromptlabError(f'{where}: a row must have named fields. Write it as {{"name": value}}.')
    return plain(record, where)
