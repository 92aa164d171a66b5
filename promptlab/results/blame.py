"""Which edit did the harm."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from promptlab.report.page import Badge, Banner, Block, Plots, Quote, Table, Text, count, percent, span
from promptlab.results.about import About
from promptlab.results.base import Presentable, drawing, number
from promptlab.results.method import outage, spent
from promptlab.stats.verdicts import too_many_missing


@dataclass(frozen=True, eq=False, repr=False)
class Blame(Presentable):
    """``edits`` has a row for each, most harmful first: the candidate with it against that without it."""

    dimension: str
    edits: pd.DataFrame
    judgments: pd.DataFrame
    about: About

    title = "Which edit did the harm?"

    @property
    def culprits(self) -> pd.DataFrame:
        return self.edits[self.edits["verdict"] == "WORSE"]

    @property
    def suggestion(self) -> str | None:
        """The candidate without the most harmful edit, if one is shown to harm."""
        return str(self.culprits["prompt_without"].iloc[0]) if len(self.culprits) else None

    @property
    def calls_failed(self) -> bool:
        return any(map(too_many_missing, self.edits["n_missing"], self.edits["n"]))

    @property
    def outage(self) -> str:
        return outage(self.judgments)

    @property
    def conclusion(self) -> str:
        if len(self.culprits):
            others = len(self.culprits) - 1
            more = f" So {'does' if others == 1 else 'do'} {count(others, 'other')}." if others else ""
            return f"This edit harms {self.dimension}: “{self.culprits['text'].iloc[0]}”{more}"
        if self.calls_failed:
            return self.outage
        return (
            f"No single edit explains a loss on {self.dimension}. The edits may harm only together, or "
            "the effect may be too small for this many cases."
        )

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        edits = [
            {
                "text": r["text"],
                "preference": number(r["preference"]),
                "candidate_ci95": [r["ci_low"], r["ci_high"]],
            }
            | {key: r[key] for key in ("verdict", "n", "n_missing")}
            for r in self.edits.to_dict("records")
        ]
        return {
            "dimension": self.dimension,
            "edits": edits,
            "conclusion": self.conclusion,
            "suggestion": self.suggestion,
            "spend": self.about.spend,
        }

    def blocks(self, *, full: bool) -> list[Block]:
        rows: list[list[str | Badge]] = [
            [r["text"], Badge(r["verdict"]), percent(r["preference"], 1), span(r["ci_low"], r["ci_high"])]
            for r in self.edits.to_dict("records")
        ]
        lines = self.edits.assign(name=self.edits["text"])
        chart = drawing(
            lambda plots, ax: plots.intervals(lines, ax, "Preference for keeping the edit"),
            len(rows),
            "Each edit's effect",
        )
        return [
            Banner(Badge("WORSE" if len(self.culprits) else "INCONCLUSIVE"), self.conclusion),
            Table(["Edit", "Verdict", "Preference", "95% interval"], rows),
            Plots([chart]),
            Text(
                f"Below 50%, the candidate is better off without the edit. "
                f"The intervals allow for testing {count(len(rows), 'edit')}.",
                "quiet",
            ),
            *([] if self.suggestion is None else [Quote("The candidate without it", self.suggestion)]),
            *spent(self.about),
        ]
