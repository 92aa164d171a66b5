"""Finding cases in a comparison, and laying each out with its answers and reasons."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from promptlab.frames import Frame
from promptlab.inputs.cases import input_text
from promptlab.inputs.cells import as_text
from promptlab.inputs.roles import ROLES
from promptlab.report.page import Badge, Card

if TYPE_CHECKING:
    from promptlab.results.comparison import Comparison


class Browser:
    def __init__(self, result: "Comparison") -> None:
        self._result = result

    @cached_property
    def _ordered(self) -> pd.DataFrame:
        """Cases that only the candidate failed come first, then the worst dimension."""
        standing = {
            name: (finding.final.verdict == "WORSE") * -1 + finding.final.preference
            for name, finding in self._result.findings.items()
        }
        outcomes = self._result.outcomes
        return outcomes.iloc[
            np.lexsort([outcomes["dimension"].map(standing).to_numpy(float), ~outcomes["failed"].to_numpy()])
        ]

    @property
    def columns(self) -> list[str]:
        """The case columns to filter or slice by."""
        cases, about = self._result.cases, self._result.about
        answers = [source.removeprefix("column ") for source in about.sources.values()]
        taken = {*ROLES, *about.columns.values(), *answers}
        return [] if cases is None else [column for column in cases.columns if column not in taken]

    def values(self, column: str) -> "pd.Series[str]":
        """A case column as text, by case id."""
        cases = self._result.cases
        assert cases is not None
        return pd.Series(
            [as_text(value).strip() or "(blank)" for value in cases[column]], cases["id"].tolist()
        )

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
        if outcome == "failures":
            rows = rows[rows["failed"] | (rows["outcome"] == "loss")]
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
        said, winners = (
            self._result.matched_labels.given,
            {"win": self._variants[1], "loss": self._variants[0]},
        )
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
                [side for variant in self._variants for side in self._answers[case, variant]],
                [
                    (f"{name}, {order}" if order else name, text)
                    for name, _ in found
                    for order, text in reasons[case, name]
                ],
                self.context(case),
            )
            for case, found in entries.items()
        ]

    def table(self, rows: pd.DataFrame) -> pd.DataFrame:
        reasons = self._reasons(rows)
        records = [
            {"id": case, "dimension": dimension, "outcome": outcome, "flipped": flipped}
            | {"input": input_text(self._cases.get(case, {}).get("input"))}
            | {
                role: "\n\n".join(text for _, text in self._answers[case, variant])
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

    @property
    def _variants(self) -> tuple[str, str]:
        return self._result.baseline, self._result.candidate

    @cached_property
    def _cases(self) -> dict[str, dict[Any, Any]]:
        cases = self._result.cases
        return {} if cases is None else {row["id"]: row for row in cases.to_dict("records")}

    @cached_property
    def _answers(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        answers = defaultdict(list)
        if (outputs := self._result.outputs) is not None:
            repeated = outputs["repeat"].max() > 0
            for case, variant, repeat, text, error in zip(
                *_lists(outputs, "id", "variant", "repeat", "text", "error"), strict=True
            ):
                label = f"{variant}, repeat {repeat + 1}" if repeated else variant
                answers[case, variant].append(
                    (label, text) if isinstance(text, str) else (f"{label} failed", as_text(error))
                )
        return answers

    @cached_property
    def _searchable(self) -> dict[str, str]:
        def texts(case: str) -> list[tuple[str, str]]:
            return [
                ("", case),
                *self.given(case),
                *(side for v in self._variants for side in self._answers[case, v]),
            ]

        return {
            case: "\n".join(text for _, text in texts(case)).casefold()
            for case in self._ordered["id"].unique()
        }

    def _reasons(self, rows: pd.DataFrame) -> dict[tuple[str, str], list[tuple[str, str]]]:
        """What the grader said of each case and dimension, in each order."""
        judgments = self._result.rows[self._result.rows["id"].isin(rows["id"].unique())]
        found: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        columns = _lists(
            judgments, "id", "dimension", "model_a", "model_b", "score", "reason", "error", "a_pass"
        )
        for case, dimension, first, second, score, reason, error, passed in zip(*columns, strict=True):
            if pd.isna(score):
                entry = ("", as_text(error)) if as_text(error) else (f"{first} first", "No verdict.")
            elif not pd.isna(passed):
                mark = {1: "Passes.", 0: "Fails."}.get(passed, f"Scores {passed:g}.")
                entry = (first, f"{mark} {as_text(reason)}")
            else:
                winner = f"{first if score > 0.5 else second} won." if score != 0.5 else "Tie."
                entry = (f"A = {first}", f"{winner} {as_text(reason)}".strip())
            if entry not in found[case, dimension]:
                found[case, dimension].append(entry)
        return found


def _lists(frame: pd.DataFrame, *columns: str) -> Sequence[list[Any]]:
    return [frame[column].tolist() if column in frame else [None] * len(frame) for column in columns]
