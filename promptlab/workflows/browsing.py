"""Finding cases in a comparison, laying each out with its answers and reasons, and slicing by a column."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame, as_text, column_key
from promptlab.cases.loading import input_text
from promptlab.cases.roles import ROLES
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.graders.transcript import turns_of, written
from promptlab.report.page import Badge, Block, Card, Heading, Plots, Table, Text, Turn, percent, span
from promptlab.report.result import Presentable, drawing
from promptlab.stats.outcomes import POINTS
from promptlab.stats.verdicts import find
from promptlab.workflows.labels import label_column
from promptlab.workflows.pair import Pair, summary_row

MAX_VALUES = 50
EXPLORATORY = (
    "Exploratory: among many slices some will look changed by luck, and none enters the decision. "
    "Confirm a suspicion on new cases."
)
_REASON_COLUMNS = ("reason", "reasoning", "rationale", "explanation", "justification")


@dataclass(frozen=True)
class Side:
    """One answer as people read it. An exchange has its ``turns`` too."""

    label: str
    text: str
    turns: Sequence[Turn]
    failed: bool


def sides_of(outputs: pd.DataFrame) -> dict[tuple[str, str], list[Side]]:
    """By case and variant, with one for each repeat."""
    found = defaultdict(list)
    repeated = outputs["repeat"].max() > 0
    columns = ["id", "variant", "repeat", "text", "error", "messages", "transcript"]
    for case, variant, repeat, text, error, messages, transcript in zip(
        *_lists(outputs.reindex(columns=columns), *columns), strict=True
    ):
        label, failed = f"{variant}, repeat {repeat + 1}" if repeated else variant, not isinstance(text, str)
        if failed:
            label, text = f"{label} failed", as_text(error)
        turns = []
        if isinstance(transcript, str):
            # A run keeps no messages where they would only repeat the text.
            turns = turns_of(messages) if isinstance(messages, list) else []
            if failed or not turns:
                turns.append(Turn("Error" if failed else "Assistant", text))
            text = written(turns)
        found[case, variant].append(Side(label, text, turns, failed))
    return found


class Browser:
    """Where people have labelled a case, it goes by their label and not by the judge."""

    def __init__(self, result: Pair) -> None:
        self._result = result

    @cached_property
    def _ordered(self) -> pd.DataFrame:
        """Cases with no answer or no grade come first, then the worst dimension."""
        rows, findings = self._result.outcomes, self._result.findings
        if said := self._result.matched_labels.given:
            rows = rows.assign(outcome=label_column(rows, said).fillna(rows["outcome"]))
        safe = rows["dimension"].map({name: finding.safe for name, finding in findings.items()})
        preference = rows["dimension"].map({name: finding.final.value for name, finding in findings.items()})
        return rows.iloc[np.lexsort(np.array([preference, safe, ~rows["ungraded"], ~rows["failed"]], float))]

    @cached_property
    def columns(self) -> list[str]:
        """The case columns to filter or slice by."""
        cases, about = self._result.cases, self._result.about
        roles = [column for role, column in about.columns.items() if role in ROLES]
        taken = {*ROLES, *roles, *about.answer_columns}
        return [] if cases is None else [column for column in cases.columns if column not in taken]

    def values(self, column: str) -> "pd.Series[str]":
        """A case column as text, by case id."""
        cases = self._result.cases
        assert cases is not None
        return pd.Series(
            [as_text(value).strip() or "(blank)" for value in cases[column]], cases["id"].tolist()
        )

    def slices(self, name: str) -> "Slices":
        result = self._result
        if result.cases is None:
            raise PromptlabError("Slices need the cases. Pass them to analyze(), as cases=.")
        if (column := find_column(result.cases, name)) is None:
            raise PromptlabError(
                f'The cases have no "{name}" column. {did_you_mean(name, result.cases.columns)}'
            )
        values = self.values(column)
        if values.nunique() > MAX_VALUES:
            raise PromptlabError(
                f'"{column}" has {values.nunique():,} values. Slice by a column with at most {MAX_VALUES}.'
            )
        rows = []
        for dimension, outcomes in result.by_dimension.items():
            if dimension in result.measures:
                continue
            if result.findings[dimension].by_labels:
                # A slice has too few labels to correct the judge, so it goes by the labels alone.
                outcomes = outcomes.dropna(subset="label")
                points = outcomes["label"].map(POINTS).astype(float)
                outcomes = outcomes.assign(value=points, worst=points, flipped=False)
            outcomes = outcomes.drop(columns="label", errors="ignore")
            metric = replace(result.methods[dimension], family=1, candidates=1)
            for value, part in outcomes.groupby(outcomes["id"].map(values)):
                row = summary_row(dimension, part, find(part, metric))
                rows.append({"value": value} | row | {"confirmed": False, "exploratory": True})
        return Slices(column, Frame(rows))

    def select(
        self,
        dimension: str | None = None,
        outcome: str = "failures",
        where: tuple[str, str] | None = None,
        search: str = "",
    ) -> pd.DataFrame:
        """Rows of ``outcomes``, in the order in which to read them."""
        rows = self._ordered
        if dimension is not None:
            rows = rows[rows["dimension"] == dimension]
        elif outcome == "failures":
            # One side is slower on half the cases by chance, which is no failure.
            rows = rows[
                ~rows["dimension"].isin(
                    [name for name in self._result.measures if self._result.findings[name].safe]
                )
            ]
        if outcome == "failing":
            rows = rows[rows["candidate_pass"] < 1]
        elif outcome == "failures":
            rows = rows[rows["failed"] | rows["ungraded"] | (rows["outcome"] == "loss")]
        elif outcome != "all":
            rows = rows[rows["flipped"] if outcome == "flipped" else rows["outcome"] == outcome]
        if where:
            rows = rows[rows["id"].map(self.values(where[0])) == where[1]]
        if search.strip():
            wanted = search.strip().casefold()
            rows = rows[rows["id"].isin([case for case, text in self._searchable.items() if wanted in text])]
        return rows

    def cards(self, rows: pd.DataFrame, limit: int | None = None) -> list[Card]:
        """One card for each case among the rows."""
        wanted = rows["id"].drop_duplicates().iloc[:limit]
        rows = rows[rows["id"].isin(wanted)]
        reasons = self._reasons(rows)
        entries = defaultdict(list)
        said = self._result.matched_labels.given
        winners = {"win": self._result.candidate, "loss": self._result.baseline}
        for case, dimension, outcome in zip(*_lists(rows, "id", "dimension", "outcome"), strict=True):
            entries[case].append((dimension, outcome))
            if label := said.get((dimension, case)):
                reasons[case, dimension].append(
                    ("people", f"{winners[label]} won." if label in winners else "Tie.")
                )
        return [
            Card(
                case,
                [(Badge(outcome), dimension) for dimension, outcome in found],
                self.given(case),
                [(side.label, side.text) for side in self._sides(case)],
                [
                    (f"{name}, {order}" if order else name, text)
                    for name, _ in found
                    for order, text in reasons[case, name]
                ],
                [*self.context(case), *self._other_columns(case)],
                self.transcripts(case),
            )
            for case, found in entries.items()
        ]

    def table(self, rows: pd.DataFrame) -> pd.DataFrame:
        reasons = self._reasons(rows)
        records = [
            {"id": case, "dimension": dimension, "outcome": outcome, "flipped": flipped}
            | {"input": input_text(self._cases.get(case, {}).get("input"))}
            | {
                role: "\n\n".join(side.text for side in self._answers[case, variant])
                for role, variant in zip(("baseline", "candidate"), self._variants, strict=True)
            }
            | {
                "reasons": "\n".join(
                    f"{order}: {text}" if order else text for order, text in reasons[case, dimension]
                )
            }
            for case, dimension, outcome, flipped in zip(
                *_lists(rows, "id", "dimension", "outcome", "flipped"), strict=True
            )
        ]
        names = ["id", "dimension", "outcome", "flipped", "input", "baseline", "candidate", "reasons"]
        table = Frame(records, columns=names)
        for column in self.columns:
            table[f"case_{column}" if column in names else column] = [
                self._cases.get(c, {}).get(column) for c in table["id"]
            ]
        return table

    def given(self, case: str) -> list[tuple[str, str]]:
        row = self._cases.get(case, {})
        shown = (
            [("Input", input_text(row.get("input")))]
            if row.get("input")
            else [(c, as_text(row.get(c))) for c in self.columns]
        )
        return [*shown, *(("Reference", reference) for reference in row.get("references") or [])]

    def context(self, case: str) -> list[tuple[str, str]]:
        return [("Context", context)] if (context := self._cases.get(case, {}).get("context")) else []

    def answer(self, case: str, variant: str) -> str:
        """That side's first answer, whole."""
        return next(side.text for side in self._answers[case, variant] if not side.failed)

    def transcripts(self, case: str) -> dict[str, Sequence[Turn]]:
        return {side.text: side.turns for side in self._sides(case) if side.turns}

    def _sides(self, case: str) -> list[Side]:
        return [side for variant in self._variants for side in self._answers[case, variant]]

    def _other_columns(self, case: str) -> list[tuple[str, str]]:
        row = self._cases.get(case, {})
        lines = [f"{column}: {text}" for column in self.columns if (text := as_text(row.get(column)))]
        # A case with no input is shown by its columns already.
        return [("Other columns", "\n".join(lines))] if lines and row.get("input") else []

    @property
    def _variants(self) -> tuple[str, str]:
        return self._result.baseline, self._result.candidate

    @cached_property
    def _cases(self) -> dict[str, dict[Any, Any]]:
        cases = self._result.cases
        return {} if cases is None else {row["id"]: row for row in cases.to_dict("records")}

    @cached_property
    def _answers(self) -> dict[tuple[str, str], list[Side]]:
        return defaultdict(list) if self._result.outputs is None else sides_of(self._result.outputs)

    @cached_property
    def _searchable(self) -> dict[str, str]:
        found = {}
        for case in self._ordered["id"].unique():
            given = [text for _, text in [*self.given(case), *self.context(case), *self._other_columns(case)]]
            found[case] = "\n".join([case, *given, *(side.text for side in self._sides(case))]).casefold()
        return found

    def _reasons(self, rows: pd.DataFrame) -> dict[tuple[str, str], list[tuple[str, str]]]:
        """What the grader said of each case and dimension, in each order."""
        scores = self._result.scores[self._result.scores["id"].isin(rows["id"].unique())]
        found: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        reasons = [column for column in scores.columns if column_key(column) in _REASON_COLUMNS]
        columns = _lists(scores, "id", "dimension", "variant", "against", "value", "error", *reasons)
        for case, dimension, first, second, value, error, *said in zip(*columns, strict=True):
            reason = " ".join(filter(None, map(as_text, said)))
            if pd.isna(value):
                entry = ("", as_text(error)) if as_text(error) else (f"{first} first", "No verdict.")
            elif pd.isna(second):
                mark = {1: "Passes.", 0: "Fails."}.get(value, f"Scores {value:g}.")
                entry = (first, f"{mark} {reason}")
            else:
                winner = f"{first if value > 0.5 else second} won." if value != 0.5 else "Tie."
                entry = (f"A = {first}", f"{winner} {reason}".strip())
            if entry not in found[case, dimension]:
                found[case, dimension].append(entry)
        return found


def _lists(frame: pd.DataFrame, *columns: str) -> Sequence[list[Any]]:
    return [frame[column].tolist() for column in columns]


@dataclass(frozen=True, repr=False)
class Slices(Presentable):
    """``summary`` has a row for each value and dimension."""

    column: str
    summary: pd.DataFrame

    def blocks(self, *, full: bool) -> list[Block]:
        heat = drawing(
            lambda plots, ax: plots.heat_map(self.summary, "value", ax),
            self.summary["value"].nunique(),
            f"Preference by {self.column} and dimension",
        )
        return [
            Heading(f"By {self.column}"),
            Text(EXPLORATORY, "quiet"),
            Plots([heat]),
            self.table(self.summary),
        ]

    def table(self, rows: pd.DataFrame) -> Table:
        return Table(
            [self.column, "Verdict", "Dimension", "Preference", "95% interval", "Cases"],
            [
                [
                    r["value"],
                    Badge(r["verdict"]),
                    r["dimension"],
                    percent(r["preference"], 1),
                    span(r["ci_low"], r["ci_high"]),
                    f"{r['n']:,}",
                ]
                for r in rows.sort_values("preference", kind="stable").to_dict("records")
            ],
        )
