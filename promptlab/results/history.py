"""An experiment's saved runs, oldest first."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.frames import Frame
from promptlab.inputs.diff import split_edits
from promptlab.report.page import Badge, Block, Table, Text, percent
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
        entries = self.result["by_dimension"].items()
        return "; ".join(
            f"{name} {percent(e['preference'] or 0)} {e['verdict'].lower()}" for name, e in entries
        )

    @property
    def change(self) -> str:
        old, new = self.prompts
        if old is None or new is None:
            return self.about.sources.get("candidate", "")
        edits = " · ".join(edit.text for edit in split_edits(old, new)) or "none"
        return edits if len(edits) <= 160 else f"{edits[:160]}…"


class History(Presentable):
    """``history[3]`` is the third attempt, and ``history[-1]`` the latest."""

    title = "History"

    def __init__(self, attempts: list[Attempt]) -> None:
        self.attempts = attempts

    def __len__(self) -> int:
        return len(self.attempts)

    def __iter__(self) -> Any:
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
        rows: list[list[str | Badge]] = [
            [str(a.number), Badge(a.result["decision"]), a.change, a.findings + (f" ({a.about.part} cases)" if a.about.part != "all" else ""),
             str(Spend(**a.about.spend)), a.about.when]
            for a in reversed(self.attempts)
        ]  # fmt: skip
        return [
            Table(["Run", "Decision", "Change", "Findings", "Cost", "Time"], rows)
            if rows
            else Text("There is no run yet.", "quiet")
        ]
