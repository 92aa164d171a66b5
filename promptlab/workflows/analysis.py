"""Steps 5 and 6 alone, on any judge's comparison rows."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.comparisons import load_comparisons, load_labels
from promptlab.cases.loading import read_cases
from promptlab.cases.tables import Source, find_column
from promptlab.errors import PromptlabError, listing
from promptlab.run.record import Run, RunInfo, scores_from
from promptlab.stats.intervals import MAX_RESAMPLES, MIN_RESAMPLES, N_RESAMPLES
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.labels import check_labels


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
    source = rows.provenance.source
    _check_names(rows, source, candidate, baseline)
    unconfirmed = "unconfirmed" in rows and bool(rows.pop("unconfirmed").any())
    scores = scores_from(rows if margin is None else rows.assign(margin=margin), baseline)
    run = Run(None, None, scores, RunInfo(experiment=source, unconfirmed=unconfirmed))
    if cases is not None:
        run = _with_texts(run, (baseline, candidate), cases, columns)
    found = None if labels is None else load_labels(labels)
    result = Comparison(run, candidate, baseline, _tried(rows, candidate, baseline), found, n_resamples, seed)
    if result.scores.empty:
        raise PromptlabError(
            f'{source}: no row compares "{candidate}" with "{baseline}". Name a pair that was judged.'
        )
    if found is not None and len(found):
        _check_ids(found, "labels", result.scores)
        check_labels(found, (baseline, candidate))
    if isinstance(labels, str | os.PathLike) and result.answer_hashes:
        from promptlab.workflows.labelling import with_labels

        return with_labels(result, Path(labels))
    return result


def _tried(rows: pd.DataFrame, candidate: str, baseline: str) -> tuple[str, ...]:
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


def _check_ids(table: pd.DataFrame, kind: str, scores: pd.DataFrame) -> None:
    theirs, ours = table["id"], scores["id"]
    if not theirs.isin(ours).any():
        raise PromptlabError(
            f"{table.provenance.source}: no id is in the comparisons. Use the same ids in both. "
            f"The {kind} have {listing(theirs.unique(), 3)}, and the comparisons {listing(ours.unique(), 3)}."
        )


def _with_texts(run: Run, sides: tuple[str, str], source: Source, columns: Mapping[str, str] | None) -> Run:
    from promptlab.inputs.prompts import case_list, in_units

    cases = read_cases(source, columns, answers=sides)
    _check_ids(cases, "cases", run.scores)
    found = {side: column for side in sides if (column := find_column(cases, side))}
    outputs = [
        {"id": case, "variant": side, "repeat": 0, "text": as_text(text), "error": None}
        for side, column in found.items()
        for case, text in zip(cases["id"], cases[column], strict=True)
    ]
    # What was asked is not known here, so only cases with the same answers too are taken as identical.
    related = in_units(case_list(cases), found.values(), cases.provenance.roles.get("group"))
    units = {case.id: case.unit for case in related if case.unit != case.id}
    scores = run.scores
    if units:
        scores = scores.assign(unit=scores["id"].map(units).fillna(scores["unit"]))
    sources = {side: f"column {column}" for side, column in found.items()}
    about = replace(
        run.about, columns=cases.provenance.roles, sources=sources, answer_columns=list(found.values())
    )
    return Run(cases, Frame(outputs) if len(found) == 2 else None, scores, about)


def self_test() -> list[str]:
    """Analyse rows whose answers are known, and return what came out wrong."""
    win, loss, tie, flip = (0.0, 1.0), (1.0, 0.0), (0.5, 0.5), (1.0, 1.0)
    known = {
        "BETTER": [win] * 30 + [loss] * 5,
        "WORSE": [win] * 5 + [loss] * 30,
        "TIED": [tie] * 40,
        "INCONCLUSIVE": [flip] * 40,
        "INSUFFICIENT_EVIDENCE": [win] * 9,
    }
    faults = []
    for wanted, scores in known.items():
        rows = []
        for case, (first, second) in enumerate(scores):
            rows.append({"id": case, "model_a": "baseline", "model_b": "candidate", "score": first})
            rows.append({"id": case, "model_a": "candidate", "model_b": "baseline", "score": second})
        if (found := analyze(rows).decision) != wanted:
            faults.append(f"expected {wanted}, got {found}")
    return faults
