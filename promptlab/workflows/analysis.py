"""Steps 5 and 6 alone, on any judge's comparison rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, get_args

import pandas as pd

from promptlab.errors import PromptlabError, listing
from promptlab.frames import Frame
from promptlab.inputs.cases import load_cases
from promptlab.inputs.cells import as_text
from promptlab.inputs.comparisons import load_comparisons, load_labels
from promptlab.inputs.tables import Source, find_column, place
from promptlab.results.about import About
from promptlab.results.comparison import ROWS_FORMAT, Comparison
from promptlab.results.labels import check_labels
from promptlab.stats.intervals import MAX_RESAMPLES, MIN_RESAMPLES, N_RESAMPLES
from promptlab.stats.verdicts import Sampling

_FLAGS = ("identical", "candidate_failed", "required")
_NUMBERS = ("a_pass", "b_pass", "margin")
_BOOLEANS = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(["false", "0", "0.0", ""], False)
_OURS = (*_FLAGS, *_NUMBERS, "sampling", "a_hash", "b_hash", "judge", "dropped")


def analyze(
    comparisons: Source,
    candidate: str = "candidate",
    baseline: str = "baseline",
    *,
    labels: Source | None = None,
    cases: Source | None = None,
    columns: Mapping[str, str] | None = None,
    margin: float | None = None,
    n_resamples: int = N_RESAMPLES,
    seed: int = 0,
) -> Comparison:
    """Verdicts from rows of ``id``, ``model_a``, ``model_b``, ``score`` and, optionally, ``dimension``.

    ``labels`` are people's verdicts, which correct the judge's. ``cases`` adds the texts: the inputs,
    and the answers if it has a column named after each side.
    """
    if not MIN_RESAMPLES <= n_resamples <= MAX_RESAMPLES:
        raise PromptlabError(
            f"The number of draws is {n_resamples:,}. Use {MIN_RESAMPLES} to {MAX_RESAMPLES:,}."
        )
    if margin is not None and not 0 < margin < 0.5:
        raise PromptlabError(f"The margin is {margin}. Give a share between 0 and 0.5, such as 0.1.")
    rows = load_comparisons(comparisons)
    source = rows.attrs["source"]
    rows = _own_columns(rows)
    _check_names(rows, source, candidate, baseline)
    result = Comparison(
        Frame(rows if margin is None else rows.assign(margin=margin)),
        candidate,
        baseline,
        _rivals(rows, candidate, baseline),
        labels=None if labels is None else load_labels(labels),
        about=About(experiment=source),
        n_resamples=n_resamples,
        seed=seed,
    )
    _check_matches(result, source)
    return result if cases is None else _with_texts(result, cases, columns)


def _own_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Our exports say how each dimension was graded. Another tool's "margin" may mean anything."""
    formats = set(map(str, rows["format"].tolist())) if "format" in rows else set()
    if newer := {name for name in formats if name.startswith("promptlab")} - {ROWS_FORMAT}:
        raise PromptlabError(f"{rows.attrs['source']} has the format {listing(newer)}. Upgrade promptlab.")
    # A result's own frame has these two, and carries no format.
    if ROWS_FORMAT not in formats and not {"candidate_failed", "sampling"} <= set(rows.columns):
        return rows.drop(columns=list(_OURS), errors="ignore")
    for name in {*_FLAGS, *_NUMBERS, "sampling"} & set(rows.columns):
        values: list[Any] = []
        try:
            for cell in rows[name].tolist():
                values.append(_own_value(name, cell))
        except (ValueError, TypeError, KeyError):
            where = place(rows, rows.index[len(values)])
            raise PromptlabError(
                f'{where}: "{name}" cannot be "{as_text(cell)[:60]}". Export the rows again.'
            ) from None
        rows[name] = values
    return rows


@lru_cache(typed=True)
def _own_value(name: str, cell: Any) -> Any:
    text = as_text(cell).strip().lower()
    if name in _FLAGS:
        return _BOOLEANS[text]
    if name in _NUMBERS:
        value = float(text.replace(",", ".") or "nan")
        if value < 0 or value > (0.5 if name == "margin" else 1):
            raise ValueError(value)
        return value
    return get_args(Sampling)[get_args(Sampling).index(text or "fixed")]


def _rivals(rows: pd.DataFrame, candidate: str, baseline: str) -> tuple[str, ...]:
    """The candidates that shared one of our runs, and so share its allowance for luck."""
    if "sampling" not in rows:
        return ()
    names = tuple(rows["model_b"][(rows["model_a"] == baseline) & (rows["model_b"] != baseline)].unique())
    return names if candidate in names else ()


def _check_names(rows: pd.DataFrame, source: str, candidate: str, baseline: str) -> None:
    names = list(dict.fromkeys([*rows["model_a"].unique(), *rows["model_b"].unique()]))
    if candidate == baseline:
        raise PromptlabError(
            f'The candidate and the baseline are both "{candidate}". Name two of {listing(names)}.'
        )
    for role, name in (("candidate", candidate), ("baseline", baseline)):
        if name not in names:
            raise PromptlabError(
                f'{source}: no row names the {role} "{name}". It has {listing(names)}: pass one as --{role}.'
            )


def _check_matches(result: Comparison, source: str) -> None:
    if result.rows.empty:
        raise PromptlabError(
            f'{source}: no row compares "{result.candidate}" with "{result.baseline}". '
            "Name a pair that was judged."
        )
    if result.labels is not None and len(result.labels):
        _check_ids(result.labels, "labels", result)
        check_labels(result.labels, (result.baseline, result.candidate))


def _check_ids(table: pd.DataFrame, kind: str, result: Comparison) -> None:
    theirs, ours = table["id"], result.rows["id"]
    if not theirs.isin(ours).any():
        raise PromptlabError(
            f"{table.attrs['source']}: no id is in the comparisons. Use the same ids in both. "
            f"The {kind} have {listing(theirs.unique(), 3)}, and the comparisons {listing(ours.unique(), 3)}."
        )


def _with_texts(result: Comparison, source: Source, columns: Mapping[str, str] | None) -> Comparison:
    sides = (result.baseline, result.candidate)
    cases = load_cases(source, columns, answers=sides)
    _check_ids(cases, "cases", result)
    found = {side: column for side in sides if (column := find_column(cases, side))}
    outputs = [
        {"id": case, "variant": side, "repeat": 0, "text": as_text(text), "error": None}
        for side, column in found.items()
        for case, text in zip(cases["id"], cases[column], strict=True)
    ]
    about = replace(
        result.about, columns=cases.attrs["roles"], sources={s: f"column {c}" for s, c in found.items()}
    )
    return replace(result, cases=cases, outputs=Frame(outputs) if len(found) == 2 else None, about=about)


def self_test() -> list[str]:
    """Analyse rows whose answers are known, and return what came out wrong."""

    def decide(scores: list[tuple[float, float]]) -> str:
        rows = [
            {"id": case, "model_a": first, "model_b": second, "score": score}
            for case, both in enumerate(scores)
            for first, second, score in (
                ("baseline", "candidate", both[0]),
                ("candidate", "baseline", both[1]),
            )
        ]
        return analyze(rows).decision

    win, loss, tie, flip = (0.0, 1.0), (1.0, 0.0), (0.5, 0.5), (1.0, 1.0)
    known = [
        ("BETTER", [win] * 30 + [loss] * 5),
        ("WORSE", [win] * 5 + [loss] * 30),
        ("TIED", [tie] * 40),
        ("INCONCLUSIVE", [flip] * 40),
        ("INSUFFICIENT_EVIDENCE", [win] * 9),
    ]
    return [
        f"expected {wanted}, got {found}" for wanted, scores in known if (found := decide(scores)) != wanted
    ]
