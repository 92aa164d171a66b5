"""The one reader behind cases, golden sets, comparison rows and labels."""

import io
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.cases import grids, records
from promptlab.cases.cells import Frame, as_text, column_key
from promptlab.cases.text import check_size, decode, read_bytes
from promptlab.errors import PromptlabError, import_extra, listing

Source = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]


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
        return records.read_document(source, "the dict", known)
    if isinstance(source, Iterable):
        return records.read_document(list(source), "the list", known)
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
        return records.read_json(text, name, known, lines=suffix != ".json", spelled=spelled)
    return grids.read_delimited(text, name, known)


def _read_yaml(text: str, name: str, known: frozenset[str]) -> Frame:
    from promptlab.cases.yaml_file import parse_yaml

    frame = records.read_document(parse_yaml(text, name, keep_text=True), name, known)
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
    rows = [
        dict(zip(names, map(_whole, row), strict=True)) for row in frame.itertuples(index=False, name=None)
    ]
    table = records.from_records(rows, range(1, len(rows) + 1), name, "row")
    # A blank row of a spreadsheet arrives from pandas with every value missing.
    return table.dropna(how="all")


def _whole(cell: Any) -> Any:
    """pandas turns 42 into 42.0 beside a fraction or a gap."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell
