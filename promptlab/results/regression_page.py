"""How a run of the gate reads."""

from typing import Any

from promptlab.inputs.cells import as_text
from promptlab.report.page import Badge, Banner, Block, Card, Cards, Facts, Heading, Plots, Table, Text, count
from promptlab.results.base import CARDS_IN_BRIEF, drawing
from promptlab.results.method import commonest_error, run_facts, spent
from promptlab.results.regression import RegressionRun


def page(run: RegressionRun, *, full: bool) -> list[Block]:
    blocks = [*verdict(run), *plot(run)]
    if len(run.queue):
        shown = queue_cards(run, 0, None if full else CARDS_IN_BRIEF)
        blocks += [
            Heading(f"Review queue: {count(len(run.queue), 'pair')}"),
            Cards(shown, len(run.queue), searchable=full),
        ]
    return [*blocks, Heading("Method"), Facts(_facts(run))] if full else [*blocks, *spent(run.about)]


def verdict(run: RegressionRun) -> list[Block]:
    first, *others = run.reasons
    rows: list[list[str | Badge]] = [[c.name, c.value, c.threshold, Badge(c.outcome)] for c in run.checks]
    figures = f"Mean {run.mean:.3f}, median {run.median:.3f}, standard deviation {run.std:.3f}."
    unscored = int(run.scores.isna().sum())
    errors = (
        [f"Unscored: {count(unscored, 'pair')}. The commonest error: {commonest_error(run.scored)}"]
        if unscored and not run.calls_failed
        else []
    )
    return [
        Banner(Badge(run.decision), first),
        *(Text(text, "warning") for text in [*others, *errors, *run.about.notes]),
        Table(["Check", "Value", "Threshold", "Result"], rows),
        *([Text(figures, "quiet")] if run.scores.count() else []),
    ]


def plot(run: RegressionRun) -> list[Block]:
    new = run.scores.dropna().to_numpy(float)
    old = run.baseline.scores.dropna().to_numpy(float) if run.baseline and run.ks is not None else None
    limit = run.thresholds.acceptable_variance
    chart = drawing(
        lambda plots, ax: plots.distributions(new, old, limit, ax), 5, "The distributions of scores"
    )
    return [Plots([chart])] if len(new) else []


def queue_cards(run: RegressionRun, start: int, stop: int | None) -> list[Card]:
    return [_card(row) for row in run.queue.iloc[start:stop].to_dict("records")]


def _card(row: dict[Any, Any]) -> Card:
    old, new = (
        f"{row[key]:.2f}" if as_text(row[key]) else "" for key in ("baseline_score", "similarity_score")
    )
    answers = [("Baseline answer", row["baseline_answer"]), ("New answer", row["answer"])]
    notes = {
        as_text(row[key]): label
        for key, label in (("drift_reason", "Drift"), ("justification", "Judge"), ("error", "Error"))
    }
    return Card(
        row["id"],
        [(Badge(row["status"]), f"{old} → {new or 'none'}" if old else new)],
        [("Question", row["question"])],
        [
            ("Reference", "\nor: ".join(row["references"])),
            *((label, text) for label, text in answers if isinstance(text, str)),
        ],
        [(label, text) for text, label in notes.items() if text],
    )


def _facts(run: RegressionRun) -> list[tuple[str, str]]:
    facts = [
        *run_facts(run.about, run.scored, run.scored),
        ("Judge's prompt", f"hash {run.judge_prompt_hash}"),
    ]
    if run.baseline:
        note = (run.baseline.accepted or {}).get("note")
        facts.append(
            (
                "Baseline",
                f"the run of {run.baseline.about.when}"
                + (f", accepted with the note: {note}" if note else ""),
            )
        )
    return facts
