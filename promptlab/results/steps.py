"""What the steps before a run return: the diff, the dimensions, the plan and a trial on one case."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from promptlab.frames import Frame
from promptlab.inputs.changes import Change
from promptlab.inputs.diff import line_diff, word_diff
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Messages
from promptlab.inputs.roles import roles_text
from promptlab.report.page import Block, Card, Cards, Diff, Facts, Heading, Quote, Table, Text, count, percent
from promptlab.results.base import Presentable
from promptlab.spend import dollars

SUGGESTED = "They are suggested from this edit; list `dimensions` in the experiment to keep them."
GRADERS = {
    "rule": "Code checks each answer, at no cost.",
    "reference": "The judge holds both answers against the reference.",
    "pairwise": "The judge picks the better answer, in both orders.",
    "judge": "The judge passes or fails each answer alone.",
}


@dataclass(frozen=True, repr=False)
class PromptDiff(Change, Presentable):
    """Step 1: what changed, the kind of task, and the kinds of change."""

    @property
    def lines(self) -> str:
        """A unified diff."""
        return line_diff(self.baseline, self.candidate)

    def __repr__(self) -> str:
        return Presentable.__repr__(self)

    def blocks(self, *, full: bool) -> list[Block]:
        same = Text(
            "The prompts are the same." if self.baseline else "There is no prompt text to compare.", "quiet"
        )
        facts = [
            ("Task", self.task),
            ("Change", ", ".join(self.kinds) or ("wording" if self.edits else "none")),
            ("Intent", self.intent),
        ]
        diff = Diff(word_diff(self.baseline, self.candidate)) if self.baseline != self.candidate else same
        return [diff, Facts([fact for fact in facts if fact[1]])]


class Dimensions(Presentable, list[Dimension]):
    """Steps 2 and 3: a list of dimensions with their graders."""

    def __init__(self, dimensions: Iterable[Dimension] = (), note: str = "") -> None:
        super().__init__(dimensions)
        self.note = note

    def blocks(self, *, full: bool) -> list[Block]:
        rows = [[d.id, d.description, d.grader or "", d.why or GRADERS.get(d.grader or "", "")] for d in self]
        return [
            Table(["Dimension", "A good answer…", "Grader", "Why"], rows),
            *([Text(self.note, "quiet")] if self.note else []),
        ]


@dataclass(frozen=True, repr=False)
class Plan(Presentable):
    """What a run would take. ``steps`` has a row each for answering and judging; a null cost is unknown."""

    steps: pd.DataFrame
    n_cases: int
    detectable_preference: float
    columns: dict[str, str]
    judge_requests: dict[str, Messages] = field(default_factory=dict)
    """For each dimension, the messages that the judge gets for the first case."""
    notes: list[str] = field(default_factory=list)
    dimensions: list[str] = field(default_factory=list)
    suggested: bool = False
    """Whether the dimensions are suggestions, since the experiment names none."""

    @property
    def calls(self) -> int:
        """The calls that are not cached."""
        return int(self.steps["calls"].sum())

    @property
    def cached_calls(self) -> int:
        return int(self.steps["cached_calls"].sum())

    @property
    def cost(self) -> float | None:
        return None if self.steps["cost"].isna().any() else float(self.steps["cost"].sum())

    def to_dict(self) -> dict[str, Any]:
        totals = {
            name: int(self.steps[name].sum())
            for name in ("calls", "cached_calls", "input_tokens", "output_tokens")
        }
        names = (
            "cost",
            "n_cases",
            "detectable_preference",
            "columns",
            "dimensions",
            "judge_requests",
            "notes",
        )
        return totals | {name: getattr(self, name) for name in names}

    def requests(self) -> list[Block]:
        blocks: list[Block] = []
        for name, messages in self.judge_requests.items():
            blocks.append(Heading(f"The judge's request for {name}"))
            blocks += [Quote(message["role"], message["content"]) for message in messages]
        return blocks

    def blocks(self, *, full: bool) -> list[Block]:
        price = (
            "at an unknown price"
            if self.cost is None
            else f"about {dollars(self.cost)}"
            if self.cost
            else "at no cost"
        )
        rows = [_step_row(row) for row in self.steps.to_dict("records")]
        needed = f"Up to {count(self.calls, 'new call')}, {price}" if self.calls else "No new calls"
        reach = (
            f"can reliably detect a preference of {percent(self.detectable_preference)} or more "
            "(50% is no difference)"
            if self.detectable_preference < 1
            else "cannot reliably detect any difference"
        )
        return [
            Text(f"{needed}; {self.cached_calls:,} cached."),
            *(
                [Table(["Step", "Model", "New calls", "Cached", "Tokens in / out", "Price"], rows)]
                if rows
                else []
            ),
            Text(f"{count(self.n_cases, 'case')} {reach}.", "quiet"),
            Text(f"Columns: {roles_text(self.columns)}.", "quiet"),
            Text(f"Dimensions: {', '.join(self.dimensions)}. {SUGGESTED * self.suggested}", "quiet"),
            *(Text(note, "warning") for note in self.notes),
            *(self.requests() if full else []),
        ]


def _step_row(step: dict[Any, Any]) -> list[str]:
    tokens = f"{step['input_tokens']:,} / {step['output_tokens']:,}"
    price = "unknown" if pd.isna(step["cost"]) else dollars(step["cost"])
    return [step["step"], step["model"], f"{step['calls']:,}", f"{step['cached_calls']:,}", tokens, price]


@dataclass(frozen=True, repr=False)
class Sample(Presentable):
    """Every side's answer to one case, ungraded."""

    question: str
    outputs: Frame

    def blocks(self, *, full: bool) -> list[Block]:
        rows = self.outputs.to_dict("records")
        sides = [
            (r["variant"], r["text"])
            if isinstance(r["text"], str)
            else (f"{r['variant']} failed", r["error"])
            for r in rows
        ]
        return [Cards([Card(rows[0]["id"], [], [("Input", self.question)], sides)])]
