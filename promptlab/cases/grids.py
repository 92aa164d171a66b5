"""Tables kept as rows of cells under a header: CSV, TSV and Excel."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from promptlab.cases.cells import MAX_CELL_CHARS, Frame, as_text, build_frame, check_width, count_known, plain
from promptlab.cases.text import MAX_FILE_BYTES, check_size
from promptlab.errors import PromptlabError

Row = tuple[int, list[str]]

_HEADER_WITHIN = 30
_SEPARATORS = ",;\t|"
# A lone column has no separator, so its commas are text. This noncharacter stands in for one.
_NO_SEPARATOR = "\uffff"


def read_delimited(text: str, name: str, known: frozenset[str]) -> Frame:
    """Read text that is separated by commas, semicolons, tabs or bars."""
    # The module's limit is global and low. Ours is applied afterwards, with the place.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    declared = re.match(r'"?sep=([^\n"])"?[,;\t]*(?=\n)', text, re.IGNORECASE)
    text = text[declared.end() :] if declared else text
    head = text[:200_000]
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda mark: _fit(head, mark, known))
    top = _top(head, separator)
    header = top[_find_header(top, known)][1] if top else []
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    separator = separator if len(header) > 1 else _NO_SEPARATOR
    try:
        rows = list(_split(text, name, delimiter=separator, skipinitialspace=padded, strict=True))
    except PromptlabError:
        if separator != "\t":
            raise
        # Many programs write TSV with no quoting, so there a quotation mark can be plain text.
        rows = list(_split(text, name, delimiter=separator, quoting=csv.QUOTE_NONE))
    return _under_header(rows, name, "line", known)


def _split(text: str, name: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise PromptlabError(
            f"{name} line {line}: a quoted cell is not closed properly. Put the whole cell in quotation "
            'marks, and double any inside it ("").'
        ) from error


def _top(text: str, separator: str) -> list[Row]:
    return list(islice(_split(text, "", delimiter=separator), _HEADER_WITHIN))


def _fit(text: str, separator: str, known: frozenset[str]) -> tuple[int, bool, int, int]:
    """How well a separator explains the start of a file. Higher is better."""
    rows = _top(text, separator)
    if not rows:
        return 0, False, 0, 0
    start = _find_header(rows, known)
    header = rows[start][1]
    even = sum(len(cells) == len(header) for _, cells in rows[start:])
    return _known_in(header, known), len(header) > 1, even, len(header)


def _known_in(cells: list[str], known: frozenset[str]) -> int:
    # Until the dialect is settled, a name after ", " still has its quotation marks.
    return count_known((cell.strip(' "') for cell in cells[:500]), known)


def _find_header(rows: list[Row], known: frozenset[str]) -> int:
    """The position of the header among the rows, below any title."""
    ranks: dict[int, tuple[int, bool]] = {}
    widest = previous = 0
    for position, (number, cells) in enumerate(rows[:_HEADER_WITHIN]):
        filled = sum(bool(cell.strip()) for cell in cells)
        names = _known_in(cells, known)
        # Data can hold a word such as "question", so a header must also stand out from what is above it.
        first_named = names > 1 and not any(above for above, _ in ranks.values())
        if filled > widest or first_named or (names and number > previous + 1):
            ranks[position] = names, filled > 1
        widest = max(widest, filled)
        previous = number + sum(cell.count("\n") for cell in cells)
    return max(ranks, key=ranks.__getitem__)


def _under_header(rows: list[Row], source: str, unit: str, known: frozenset[str]) -> Frame:
    if not rows:
        return build_frame({}, [], source, unit)
    (header_number, header), *body = rows[_find_header(rows, known) :]
    where = f"{source} {unit} {header_number}"
    names = [plain(cell.strip(), where) for cell in header]
    needed = max(position for position, name in enumerate(names, 1) if name)
    check_width(needed, where)
    for number, cells in body:
        if len(cells) != len(names) or cells == header or max(map(len, cells)) > MAX_CELL_CHARS:
            _check_row(cells, header, needed, f"{source} {unit} {number}")
            cells.extend([""] * (len(names) - len(cells)))
    columns: dict[str, list[str]] = {}
    for position, name in enumerate(names):
        values = [cells[position] for _, cells in body]
        if name in columns:
            raise PromptlabError(f'{where}: two columns are named "{name}". Rename or remove one.')
        if name or any(map(str.strip, values)):
            columns[name or f"column {position + 1}"] = values
    return build_frame(columns, (number for number, _ in body), source, unit)


def _check_row(cells: list[str], header: list[str], needed: int, where: str) -> None:
    plain(cells, where)
    if cells == header:
        raise PromptlabError(f"{where}: the header is repeated here. Remove this row.")
    if len(cells) < needed or any(map(str.strip, cells[len(header) :])):
        raise PromptlabError(
            f"{where}: the header has {len(header)} cells and this row has {len(cells)}. Give it one cell "
            "per column, with quotation marks around any that holds a separator or a line break."
        )


def read_workbook(data: bytes, name: str, known: frozenset[str]) -> Frame:
    """Read the visible sheet whose header has the most known names, or the first of equals."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), name)
        with warnings.catch_warnings():
            # These are about styles and extensions, which we don't read.
            warnings.filterwarnings("ignore", module="openpyxl")
            sheets = _visible_sheets(data, formulas=False)
            sheet = max(sheets, key=lambda sheet: _sheet_fit(sheet, known))
            source = f'{name} sheet "{sheet.title}"' if len(sheets) > 1 else name
            rows = list(_sheet_rows(sheet))
            _check_formulas(sheet, _visible_sheets(data, formulas=True)[sheets.index(sheet)], source)
    except PromptlabError:
        raise
    except Exception as error:
        # A damaged workbook fails in the zip, XML or openpyxl layer, each with its own exceptions.
        raise PromptlabError(
            f"{name}: not a readable Excel workbook ({error}). Save it again as .xlsx with no password."
        ) from error
    width = max((len(cells) for _, cells in rows), default=0)
    padded = [(number, cells + [""] * (width - len(cells))) for number, cells in rows]
    return _under_header(padded, source, "row", known)


def _visible_sheets(data: bytes, *, formulas: bool) -> list[Any]:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=not formulas)
    sheets: list[Any] = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    for sheet in sheets:
        # Some writers record a wrong size for the sheet, which would cut rows off.
        sheet.reset_dimensions()
    return sheets


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    for number, row in enumerate(sheet.rows, 1):
        cells = [_shown(cell) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        check_width(len(cells), f'Sheet "{sheet.title}" row {number}')
        if cells:
            yield number, cells


def _sheet_fit(sheet: Any, known: frozenset[str]) -> tuple[bool, int]:
    rows = list(islice(_sheet_rows(sheet), _HEADER_WITHIN))
    return len(rows) > 1, _known_in(rows[_find_header(rows, known)][1], known) if rows else 0


def _check_formulas(values: Any, formulas: Any, source: str) -> None:
    """Refuse a formula that was never calculated, since it would read as an empty cell."""
    for saved_row, written_row in zip(values.rows, formulas.rows, strict=True):
        for saved, written in zip(saved_row, written_row, strict=True):
            if written.data_type == "f" and saved.value is None and saved.data_type == "n":
                raise PromptlabError(
                    f"{source} cell {written.coordinate}: a formula with no saved result. "
                    "Open the workbook in a spreadsheet program and save it, or store the cell as text."
                )


def _shown(cell: Any) -> str:
    """A cell as the text that its author typed."""
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return as_text(value)
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    decimals = re.fullmatch(r"[#,0]*\.(0+)", cell.number_format)
    if decimals and round(value, len(decimals[1])) == value:
        return f"{value:.{len(decimals[1])}f}"
    # Excel keeps 15 digits; any beyond them are noise from binary arithmetic.
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    return digits.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else digits
