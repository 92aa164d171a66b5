"""Finding cases in a result, laying each out with its answers and reasons, and slicing by a column."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame, as_text, column_key
from promptlab.cases.loading import input_text
from promptlab.cases.roles import ROLES
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.report.page import Badge, Block, Card, Cards, Heading, Plots, Table, Text, Turn
from promptlab.report.result import CARDS_IN_BRIEF, Presentable, drawing
from promptlab.run.record import Run
from promptlab.stats.outcomes import POINTS
from promptlab.stats.verdicts import find
from promptlab.workflows.labels import label_column
from promptlab.workflows.pair import ESTIMATE, Pair, summary_row

MAX_VALUES = 50
EXPLORATORY = (
    "Exploratory: among many slices some will look changed by luck, and none enters the decision. "
    "Confirm a suspicion on new cases."
)
_REASON_COLUMNS = ("reason", "reasoning", "rationale", "explanation", "justification")


@dataclass(frozen=True)
class Answer:
    """As people read it. An exchange has its ``turns`` too."""

    label: str
    text: str
    turns: Sequence[Turn]
    failed: bool


def answers_in(outputs: pd.DataFrame) -> dict[tuple[str, str], list[Answer]]:
    """By case and variant, with one for each repeat."""
    found = defaultdict(list)
    repeated = outputs["repeat"].max() > 0
    columns = ["id", "variant", "repeat", "text", "error", "messages", "transcript"]
    for case, variant, repeat, text, error, messages, transcript in _rows(outputs, *columns):
        label = f"{variant}, repeat {repeat + 1}" if repeated else variant
        failed = not isinstance(text, str)
        if failed:
            label, text = f"{label} failed", as_text(error)
        turns = []
        if isinstance(transcript, str):
            from promptlab.graders.transcript import turns_of, written

            # A run keeps no messages where they would only repeat the text.
            turns = turns_of(messages) if isinstance(messages, list) else []
            if failed or not turns:
                turns.append(Turn("Error" if failed else "Assistant", text))
            text = written(turns)
        found[case, variant].append(Answer(label, text, turns, failed))
    return found


@lru_cache(maxsize=1)
def _by_case(run: Run) -> tuple[dict[str, dict[Any, Any]], dict[tuple[str, str], list[Answer]]]:
    """Its cases and its answers. They are kept, since each new label makes a new result of the same run."""
    rows = [] if run.cases is None else run.cases.to_dict("records")
    answers = defaultdict(list) if run.outputs is None else answers_in(run.outputs)
    return defaultdict(dict, {row["id"]: row for row in rows}), answers


class Casebook:
    """A run's cases, each with the answers of these variants and what the graders said of them."""

    def __init__(self, run: Run, variants: Sequence[str], scores: pd.DataFrame) -> None:
        self._run, self._variants, self._scores = run, variants, scores

    @cached_property
    def columns(self) -> list[str]:
        """The case columns to filter or slice by."""
        cases, about = self._run.cases, self._run.about
        roles = [column for role, column in about.columns.items() if role in ROLES]
        taken = {*ROLES, *roles, *about.answer_columns}
        return [] if cases is None else [column for column in cases.columns if column not in taken]

    def listed(self, rows: pd.DataFrame, *, full: bool) -> Cards:
        """Every case among the rows for a report, and otherwise the first few."""
        ids = rows["id"].unique()
        shown = rows if full else rows[rows["id"].isin(ids[:CARDS_IN_BRIEF])]
        return Cards(self.cards(shown), len(ids), searchable=full)

    def cards(self, rows: pd.DataFrame) -> list[Card]:
        """One for each case. A row has an id, a dimension, an outcome, and perhaps people's label."""
        reasons = self._reasons(rows)
        people = {"win": f"{self._variants[-1]} won.", "loss": f"{self._variants[0]} won.", "tie": "Tie."}
        tags: dict[str, list[tuple[Badge, str]]] = defaultdict(list)
        notes: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for case, dimension, outcome, label in _rows(rows, "id", "dimension", "outcome", "label"):
            tags[case].append((Badge(outcome), dimension))
            for order, text in reasons[case, dimension]:
                notes[case].append((f"{dimension}, {order}" if order else dimension, text))
            if label in people:
                notes[case].append((f"{dimension}, people", people[label]))
        return [self._card(case, tags[case], notes[case]) for case in tags]

    def _card(self, case: str, tags: list[tuple[Badge, str]], notes: list[tuple[str, str]]) -> Card:
        row, folded = self._cases[case], self.context(case)
        lines = [f"{column}: {text}" for column in self.columns if (text := as_text(row.get(column)))]
        # A case with no input is shown by its columns already.
        if lines and row.get("input"):
            folded.append(("Other columns", "\n".join(lines)))
        sides = [(answer.label, answer.text) for answer in self._side_by_side(case)]
        return Card(case, tags, self.given(case), sides, notes, folded, self.transcripts(case))

    def given(self, case: str) -> list[tuple[str, str]]:
        row = self._cases[case]
        references = [("Reference", reference) for reference in row.get("references") or []]
        if row.get("input"):
            return [("Input", input_text(row["input"])), *references]
        return [*((column, as_text(row.get(column))) for column in self.columns), *references]

    def context(self, case: str) -> list[tuple[str, str]]:
        return [("Context", context)] if (context := self._cases[case].get("context")) else []

    def answer(self, case: str, variant: str) -> str:
        """That side's first answer, whole."""
        return next(answer.text for answer in self._answers[case, variant] if not answer.failed)

    def transcripts(self, case: str) -> dict[str, Sequence[Turn]]:
        return {answer.text: answer.turns for answer in self._side_by_side(case) if answer.turns}

    def _side_by_side(self, case: str) -> list[Answer]:
        return [answer for variant in self._variants for answer in self._answers[case, variant]]

    @cached_property
    def _cases(self) -> dict[str, dict[Any, Any]]:
        return _by_case(self._run)[0]

    @cached_property
    def _answers(self) -> dict[tuple[str, str], list[Answer]]:
        return _by_case(self._run)[1]

    def _reasons(self, rows: pd.DataFrame) -> dict[tuple[str, str], list[tuple[str, str]]]:
        """What the grader said of each row's case and dimension, in each order."""
        scores = self._scores[self._scores["id"].isin(rows["id"].unique())]
        found: dict[tuple[str, str], list[tuple[str, str]]] = {
            key: [] for key in _rows(rows, "id", "dimension")
        }
        reasons = [column for column in scores.columns if column_key(column) in _REASON_COLUMNS]
        columns = ["id", "dimension", "variant", "against", "value", "error", *reasons]
        for case, dimension, first, second, value, error, *said in _rows(scores, *columns):
            if (case, dimension) not in found:
                continue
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


class Browser(Casebook):
    """The cases of a comparison. Where people have labelled one, it goes by their label."""

    def __init__(self, result: Pair) -> None:
        super().__init__(result.run, (result.baseline, result.candidate), result.scores)
        self._result = result

    @cached_property
    def labelled(self) -> pd.DataFrame:
        """The judge's outcomes, with every label for the present answers."""
        rows = self._result.outcomes
        return rows.assign(label=label_column(rows, self._result.matched_labels.given))

    @cached_property
    def _ordered(self) -> pd.DataFrame:
        """Cases with no answer or no grade come first, then the worst dimension."""
        rows, findings = self.labelled, self._result.findings
        rows = rows.assign(outcome=rows["outcome"].where(rows["label"].isna(), rows["label"]))
        safe = rows["dimension"].map({name: finding.safe for name, finding in findings.items()})
        preference = rows["dimension"].map({name: finding.final.value for name, finding in findings.items()})
        return rows.take(np.lexsort(np.array([preference, safe, ~rows["ungraded"], ~rows["failed"]], float)))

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
            harmless = [name for name in self._result.measures if self._result.findings[name].safe]
            rows = rows[~rows["dimension"].isin(harmless)]
        if outcome == "failing":
            rows = rows[rows["candidate_pass"] < 1]
        elif outcome == "failures":
            rows = rows[rows["failed"] | rows["ungraded"] | (rows["outcome"] == "loss")]
        elif outcome != "all":
            rows = rows[rows["flipped"] if outcome == "flipped" else rows["outcome"] == outcome]
        if where:
            rows = rows[rows["id"].map(self.values(where[0])) == where[1]]
        if wanted := search.strip().casefold():
            rows = rows[rows["id"].isin([case for case, text in self._searchable.items() if wanted in text])]
        return rows

    @cached_property
    def _searchable(self) -> dict[str, str]:
        found = {}
        for case in self._ordered["id"].unique():
            card = self._card(case, [], [])
            texts = [text for _, text in [*card.given, *card.folded, *card.sides]]
            found[case] = "\n".join([case, *texts]).casefold()
        return found

    def table(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows with their texts, and the cases' own columns."""
        table = Frame(rows[["id", "dimension", "outcome", "flipped"]].reset_index(drop=True))
        ids = table["id"].tolist()
        table["input"] = [input_text(self._cases[case].get("input")) for case in ids]
        for role, variant in zip(("baseline", "candidate"), self._variants, strict=True):
            table[role] = [
                "\n\n".join(answer.text for answer in self._answers[case, variant]) for case in ids
            ]
        table["reasons"] = [
            "\n".join(f"{order}: {text}" if order else text for order, text in said)
            for said in self._reasons(rows).values()
        ]
        for column in self.columns:
            name = f"case_{column}" if column in table else column
            table[name] = [self._cases[case].get(column) for case in ids]
        return table

    def values(self, column: str) -> pd.Series[str]:
        """A case column as text, by case id."""
        assert self._run.cases is not None
        cells = _rows(self._run.cases, "id", column)
        return pd.Series({case: as_text(value).strip() or "(blank)" for case, value in cells})

    def slices(self, name: str) -> Slices:
        result = self._result
        if result.cases is None:
            raise PromptlabError("Slices need the cases. Pass them to analyze(), as cases=.")
        if (column := find_column(result.cases, name)) is None:
            hint = did_you_mean(name, result.cases.columns)
            raise PromptlabError(f'The cases have no "{name}" column. {hint}')
        values = self.values(column)
        if values.nunique() > MAX_VALUES:
            raise PromptlabError(
                f'"{column}" has {values.nunique():,} values. Slice by a column with at most {MAX_VALUES}.'
            )
        rows = []
        for dimension in result.qualities:
            outcomes = result.by_dimension[dimension]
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


def _rows(frame: pd.DataFrame, *columns: str) -> Iterator[tuple[Any, ...]]:
    """Several times as quick as ``itertuples``. A column that the frame lacks holds None."""
    lists = [frame[column].tolist() if column in frame else [None] * len(frame) for column in columns]
    return zip(*lists, strict=True)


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
        return [Heading(f"By {self.column}"), Text(EXPLORATORY, "quiet"), Plots([heat]), self.table()]

    def table(self) -> Table:
        rows = self.summary.sort_values("preference", kind="stable").to_dict("records")
        formats = {f"By {self.column}": "{value}", **ESTIMATE, "Dimension": "{dimension}", "Cases": "{n:,}"}
        return Table.of(rows, formats)
