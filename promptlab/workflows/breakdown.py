"""A ``label`` dimension by class, or a ``fields`` dimension by field, for a pair or for one side alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from promptlab.report.page import Block, Heading, Plots, Table, Text, percent
from promptlab.report.result import drawing
from promptlab.stats.classes import PARTS_ALPHA, chance_of_loss, class_figures
from promptlab.stats.decision import joined
from promptlab.stats.verdicts import Estimate, Finding

_KEYS = ["id", "unit", "repeat"]
_NO_LABEL = "(no label)"
_MOST_PLOTTED = 20
_FEWEST_LOST, _LOST_AT = 3, 0.25
_FIGURES = {"Precision": "precision", "Recall": "recall", "Pass rate": "pass_rate"}


def breakdowns(scores: pd.DataFrame, candidate: str, baseline: str | None = None) -> dict[str, Breakdown]:
    """One for each dimension that has classes or fields, from the scores of one pair or of one side."""
    if "metadata" not in scores:
        return {}
    sides = {"": candidate} if baseline is None else {"baseline_": baseline, "candidate_": candidate}
    found = {}
    for name, rows in scores[scores["metadata"].notna()].groupby("dimension", sort=False):
        first = rows["metadata"].iloc[0]
        if "label" in first or "fields" in first:
            # Numbers are grouped several times as quickly as texts.
            rows = rows.assign(**{key: pd.factorize(rows[key])[0] for key in _KEYS})
            own = {prefix: _marks(rows[rows["variant"] == side]) for prefix, side in sides.items()}
            found[str(name)] = Breakdown(str(name), "label" in first, sides, own)
    return found


def _marks(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each answer and each part that it counts towards. ``right`` is NaN if it is ungraded."""
    rows = []
    for at, found in enumerate(scores["metadata"]):
        if "label" in found:
            right = found["answer"] == found["label"] if "answer" in found else None
            rows.append((at, found["label"], right, found.get("answer") or _NO_LABEL))
        else:
            wrong = found.get("wrong")
            rows += [(at, path, None if wrong is None else path not in wrong, "") for path in found["fields"]]
    marks = pd.DataFrame(rows, columns=["at", "part", "right", "given"]).astype({"right": float})
    return marks.assign(**{key: scores[key].to_numpy()[marks["at"]] for key in _KEYS})


@dataclass(frozen=True, eq=False)
class Breakdown:
    """``sides`` and ``marks`` go by the prefix that a side has in JSON, which is "" for one alone."""

    dimension: str
    by_class: bool
    sides: dict[str, str]
    marks: dict[str, pd.DataFrame]

    @cached_property
    def _figures(self) -> dict[str, pd.DataFrame]:
        graded = {prefix: marks.dropna(subset="right") for prefix, marks in self.marks.items()}
        if self.by_class:
            return {prefix: class_figures(rows["part"], rows["given"]) for prefix, rows in graded.items()}
        return {
            prefix: rows.groupby("part").agg(pass_rate=("right", "mean")) for prefix, rows in graded.items()
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each class or field."""
        table = next(iter(self.marks.values())).groupby("part").agg(n=("id", "nunique"))
        for prefix, figures in self._figures.items():
            table = table.join(figures.drop(columns="f1", errors="ignore").add_prefix(prefix))
        if len(self.sides) > 1:
            table["verdict"] = self._verdicts(at_worst=False)
        return table

    def _verdicts(self, *, at_worst: bool) -> pd.Series[str]:
        old, new = self.marks.values()
        both = old.merge(new, how="outer", on=["part", *_KEYS], suffixes=("_old", "_new"))
        if at_worst:
            both = both.fillna({"right_old": 1, "right_new": 0})
        change = both["right_new"] - both["right_old"]
        by_part = change.groupby([both["part"], both["unit"]]).mean().groupby(level="part")
        verdicts = {}
        for part, units in by_part:
            differences = units.dropna().to_numpy(float)
            verdicts[part] = "INCONCLUSIVE"
            for verdict, sign in (("WORSE", 1), ("BETTER", -1)):
                if chance_of_loss(sign * differences) <= PARTS_ALPHA / by_part.ngroups:
                    verdicts[part] = verdict
        return pd.Series(verdicts)

    @property
    def worse(self) -> list[str]:
        """The classes or fields that are confirmed worse."""
        return list(self.table.index[self.table["verdict"] == "WORSE"])

    def losses(self) -> dict[str, Estimate]:
        """Each as a confirmed loss of its own, for the decision."""
        loss = Estimate(0.0, 0.0, 0.5, "WORSE", confirmed=True, doubt="it is confirmed worse")
        return {f'"{part}" in {self.dimension}': loss for part in self.worse}

    def applied(self, finding: Finding) -> Finding:
        """A dimension is not safe if one of its parts is worse, or would be with the missing answers."""
        if self.worse:
            doubt = f"it is confirmed worse on {joined(self.worse)}"
            note = f"It is confirmed worse on {joined(self.worse)}."
            return replace(finding, final=replace(finding.final, doubt=doubt, note=note))
        if any(marks["right"].isna().any() for marks in self.marks.values()):
            verdicts = self._verdicts(at_worst=True)
            if at_risk := list(verdicts.index[verdicts == "WORSE"]):
                doubt = f"the cases that lack an answer or a grade could make it worse on {joined(at_risk)}"
                return replace(finding, worst=replace(finding.worst, doubt=doubt))
        if lost := self._lost():
            doubt = f"it has all but lost {joined(lost)}"
            note = f"It has all but lost {joined(lost)}."
            return replace(finding, final=replace(finding.final, doubt=doubt, note=note))
        return finding

    def _lost(self) -> list[str]:
        """The parts that are all but gone. A rare class has too few cases for any test to confirm that."""
        hits = (marks[marks["right"] == 1] for marks in self.marks.values())
        old, new = (rows.groupby("part")["unit"].nunique() for rows in hits)
        kept = new.reindex(old.index, fill_value=0) / old
        return list(old.index[(old >= _FEWEST_LOST) & (kept <= _LOST_AT)])

    @property
    def macro_f1(self) -> dict[str, float]:
        return {prefix: float(figures["f1"].mean()) for prefix, figures in self._figures.items()}

    def confusion(self, prefix: str = "") -> pd.DataFrame:
        """One side's answers, counted with a row for each gold label."""
        graded = self.marks[prefix].dropna(subset="right")
        counts = graded.groupby(["part", "given"]).size().unstack(fill_value=0)
        columns = dict.fromkeys([*self.table.index, *counts.columns, _NO_LABEL])
        return counts.reindex(index=self.table.index, columns=list(columns), fill_value=0)

    def to_dict(self) -> dict[str, Any]:
        """The keys that it adds to its dimension's JSON."""
        parts = self.table.to_dict("index")
        if not self.by_class:
            return {"fields": parts}
        return {f"{prefix}macro_f1": f1 for prefix, f1 in self.macro_f1.items()} | {"classes": parts}

    def blocks(self) -> list[Block]:
        kind = "class" if self.by_class else "field"
        formats = {kind.capitalize(): "{part}", "Cases": "{n:,}"}
        for heading, figure in _FIGURES.items():
            formats[heading] = " → ".join("{" + prefix + figure + ":.0%}" for prefix in self.sides)
        table = Table.of(self.table.reset_index().to_dict("records"), formats | {"Verdict": "{verdict}"})
        blocks: list[Block] = [Heading(f"{self.dimension}, by {kind}"), table]
        if self.by_class:
            blocks.append(Text(f"Macro F1: {' → '.join(map(percent, self.macro_f1.values()))}."))
            if len(self.table) <= _MOST_PLOTTED:
                blocks.append(Plots([self._plot(prefix) for prefix in self.sides]))
        return blocks

    def _plot(self, prefix: str) -> Any:
        side = self.sides[prefix]
        return drawing(
            lambda plots, ax: plots.confusion(self.confusion(prefix), side, ax),
            len(self.table) + 2,
            f"The labels that {side} gave, against the gold ones",
        )
