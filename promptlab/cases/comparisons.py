"""Comparison rows from any judge, and people's labels."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from promptlab.cases.cells import Frame, as_name, as_text, structured
from promptlab.cases.tables import Source, find_column, place, read_table
from promptlab.errors import PromptlabError, listing

_COMPARISON = ("id", "model_a", "model_b", "score")
_LABEL = ("id", "winner")
_LABEL_EXTRAS = ("baseline_hash", "candidate_hash", "random", "version")
# How spreadsheets, R, pandas and SQL write a null into a text file.
_NO_SCORE = frozenset({"", "null", "none", "nan", "na", "n/a", "#n/a"})
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": None}
ROWS_FORMAT = "promptlab-comparisons/2"
_ENDS = ("fixed", "exhausted", "stopped", "futile", "decided", "harmful", "outrun", "cleared")
_SAMPLINGS = {"": "fixed"} | {name: name for name in _ENDS}
_FORMATS = {"promptlab-comparisons/1", ROWS_FORMAT}


def load_comparisons(source: Source) -> Frame:
    """Read rows of `id`, `model_a`, `model_b`, `dimension` and `score`, which is NaN for no verdict."""
    rows = _read(source, ["id", "model_a", "model_b", "dimension", "score"], _COMPARISON)
    if rows.empty:
        raise PromptlabError(
            f"{rows.provenance.source}: no comparisons. Add rows with {listing(_COMPARISON)}."
        )
    _clean_names(rows, ["id", "model_a", "model_b"])
    _check_spelling(rows, ["model_a", "model_b"])
    _check_spelling(rows, ["dimension"])
    rows["score"] = _scores(rows)
    return _with_own_columns(rows)


def _with_own_columns(rows: Frame) -> Frame:
    """Our exports say how each dimension was graded. Another tool's "margin" may mean anything."""
    readers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(
            ["identical", "candidate_failed", "required", "unconfirmed"], lambda cell: bool(_flag(cell))
        ),
        **dict.fromkeys(["a_pass", "b_pass", "margin", "min_pass_rate"], _score),
        "sampling": lambda cell: _SAMPLINGS[as_name(cell).lower()],
        "unit": as_name,
        "measure": lambda cell: as_name(cell) or None,
        "metadata": _metadata,
        "amount": lambda cell: float(as_name(cell).replace(",", ".") or "nan"),
    }
    formats = set(map(str, rows["format"].tolist())) if "format" in rows else set()
    if newer := {name for name in formats if name.startswith("promptlab")} - _FORMATS:
        raise PromptlabError(f"{rows.provenance.source} has the format {listing(newer)}. Upgrade promptlab.")
    # A result's own frame has these two, and carries no format.
    if not formats & _FORMATS and not {"candidate_failed", "sampling"} <= set(rows.columns):
        return rows.drop(columns=[*readers, "a_hash", "b_hash", "judge", "dropped"], errors="ignore")
    for name in rows.columns.intersection(list(readers)):
        rows[name] = _converted(rows, name, readers[name], "Export the rows again")
    return rows


def load_labels(source: Source) -> Frame:
    """Read rows of `id`, `dimension` and `winner`, with None for the optional fields that a row lacks."""
    rows = _read(source, ["id", "dimension", "winner", *_LABEL_EXTRAS], _LABEL)
    if column := find_column(rows, "round"):
        rows = rows.rename(columns={column: "round"})
    _clean_names(rows, _LABEL)
    for name in _LABEL_EXTRAS:
        cells = _converted(rows, name, _flag, "Write true or false") if name == "random" else rows[name]
        rows[name] = pd.Series([None if cell == "" else cell for cell in cells], rows.index, dtype=object)
    return rows


def _read(source: Source, names: Sequence[str], required: Sequence[str]) -> Frame:
    """The table, starting with these columns under their standard names."""
    rows = read_table(source, names)
    found = {name: find_column(rows, name) for name in names}
    if len(rows) and (missing := [name for name in required if found[name] is None]):
        raise PromptlabError(
            f"{rows.provenance.source}: no {listing(missing)} among the columns {listing(rows.columns)}. "
            f"Give each row {listing(required)}."
        )
    for position, (name, column) in enumerate(found.items()):
        rows.insert(position, name, rows.pop(column) if column else None)
    return rows


def _clean_names(rows: Frame, required: Sequence[str]) -> None:
    for column in [*required, "dimension"]:
        cells = rows[column].to_numpy()
        if pd.api.types.infer_dtype(cells) not in ("string", "integer", "empty"):
            cells = np.array([as_name(cell) for cell in cells], dtype=object)
        # Names repeat, so each distinct one is cleaned once. A missing one has the code -1, the last name.
        codes, distinct = pd.factorize(cells)
        blank = "overall" if column == "dimension" else ""
        names = pd.Series([*(as_name(cell) or blank for cell in distinct), blank], dtype=str)
        empty = (names == "").to_numpy()[codes]
        if empty.any():
            where = place(rows, rows.index[empty][0])
            raise PromptlabError(f'{where}: no "{column}". Fill it in or remove the row.')
        rows[column] = names.take(codes).set_axis(rows.index)


def _check_spelling(rows: Frame, columns: Sequence[str]) -> None:
    """Refuse "Tone" beside "tone", which would otherwise split one dimension or model into two."""
    spellings: dict[str, str] = {}
    for column in columns:
        for name in rows[column].unique():
            first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
            if first != name:
                where = place(rows, rows.index[rows[column] == name][0])
                raise PromptlabError(f'{where}: "{name}" is written "{first}" elsewhere. Use one spelling.')


def _converted(rows: Frame, column: str, convert: Callable[[Any], Any], wanted: str) -> list[Any]:
    values = []
    for index, cell in zip(rows.index.tolist(), rows[column].tolist(), strict=True):
        try:
            values.append(convert(cell))
        except (ValueError, KeyError, OverflowError) as error:
            raise PromptlabError(
                f'{place(rows, index)}: "{column}" is "{as_text(cell)[:60]}". {wanted}.'
            ) from error
    return values


def _metadata(cell: Any) -> dict[str, Any] | None:
    """What a rule found."""
    found = None if cell == "{}" else structured(cell)
    if found and not isinstance(found, dict):
        raise ValueError(cell)
    return found or None


def _flag(cell: Any) -> bool | None:
    return _BOOLEANS[as_name(cell).lower()]


def _scores(rows: Frame) -> NDArray[np.float64]:
    cells = rows["score"].to_numpy()
    if set(map(type, cells)) <= {float, int, type(None)}:
        with suppress(OverflowError):
            scores = cells.astype(np.float64)
            if not ((scores < 0) | (scores > 1)).any():
                return scores
    wanted = "Write a number from 0 (model_b won) to 1 (model_a won), 0.5 for a tie, or null for no verdict"
    return np.array(_converted(rows, "score", _score, wanted), dtype=np.float64)


def _score(cell: Any) -> float:
    text = unicodedata.normalize("NFKC", as_text(cell)).strip().lower()
    if text in _NO_SCORE:
        return math.nan
    # No score has a thousands separator, so a comma can only be a decimal one.
    score = float(text.replace(",", ".").removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= score <= 1:
        raise ValueError(score)
    return score
