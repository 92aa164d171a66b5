"""An experiment's saved runs, oldest first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.frames import Frame
from promptlab.inputs.diff import split_edits
from promptlab.report.page import Badge, Block, Table, Text, count, percent
from promptlab.results.about import About
from promptlab.results.base import Presentable
from promptlab.spend import Spend


@dataclass(frozen=True)
class Attempt:
    """One saved run, as its header tells it."""

    number: int
    path: Path
    about: About
    result: dict[str, Any]
    content: str = ""

    @property
    def prompts(self) -> tuple[str | None, str | None]:
        """The baseline's and the candidate's."""
        return self.about.prompts.get("baseline"), self.about.prompts.get(
            self.result.get("candidate", "candidate")
        )

    @property
    def is_gate(self) -> bool:
        return "by_dimension" not in self.result

    @property
    def findings(self) -> str:
        if self.is_gate:
            figures = [
                f"{name} {self.result[key]:.3f}"
                for name, key in (("mean", "mean"), ("KS", "ks"))
                if self.result[key] is not None
            ]
            return ", ".join(figures)
        return "; ".join(
            f"{name} {'–' if e['preference'] is None else percent(e['preference'])} {e['verdict'].lower()}"
            for name, e in self.result["by_dimension"].items()
        )

    @property
    def change(self) -> str:
        old, new = self.prompts
        if old is None or new is None:
            return self.about.sources.get(self.result.get("candidate", "candidate"), "")
        edits = " · ".join(edit.text for edit in split_edits(old, new)) or "none"
        return edits if len(edits) <= 160 else f"{edits[:160]}…"


class History(Presentable):
    """``history[3]`` is the third attempt, and ``history[-1]`` the latest."""

    title = "History"

    def __init__(self, attempts: list[Attempt], unreadable: Sequence[Path] = ()) -> None:
        self.attempts, self.unreadable = attempts, unreadable

    def __len__(self) -> int:
        return len(self.attempts)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self.attempts)

    def __getitem__(self, number: int) -> Attempt:
        if not 0 < abs(number) <= len(self.attempts):
            raise PromptlabError(
                f"There is no attempt {number}. The history has {len(self.attempts)}, counted from 1."
            )
        return self.attempts[number - (number > 0)]

    @property
    def summary(self) -> pd.DataFrame:
        return Frame(
            [
                (
                    a.number,
                    a.about.time,
                    a.result["decision"],
                    a.findings,
                    a.change,
                    a.about.part,
                    a.about.spend["calls"],
                    a.path,
                )
                for a in self.attempts
            ],
            columns=["attempt", "time", "decision", "findings", "change", "cases", "calls", "path"],
        )

    def blocks(self, *, full: bool) -> list[Block]:
        header = ["Run", "Decision", "Change", "Findings", "Cost", "Time"]
        rows = [_row(attempt) for attempt in reversed(self.attempts)]
        blocks: list[Block] = [Table(header, rows) if rows else Text("There is no run yet.", "quiet")]
        if self.unreadable:
            lost = f"Left out, as damaged or saved by a newer promptlab: {count(len(self.unreadable), 'run')}"
            blocks.append(Text(f"{lost}, such as {self.unreadable[-1]}.", "warning"))
        return blocks


def _row(attempt: Attempt) -> list[str | Badge]:
    about = attempt.about
    findings = attempt.findings + (f" ({about.part} cases)" if about.part != "all" else "")
    decision, cost = Badge(attempt.result["decision"]), str(Spend(**about.spend))
    return [str(attempt.number), decision, attempt.change, findings, cost, about.when]
