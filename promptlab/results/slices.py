"""The same statistics by a case column, to show a regression that the average hides."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.frames import Frame
from promptlab.inputs.tables import find_column
from promptlab.report.page import Badge, Block, Heading, Plots, Table, Text, percent, span
from promptlab.results.base import Presentable, drawing
from promptlab.results.comparison import summary_row
from promptlab.stats.verdicts import find

if TYPE_CHECKING:
    from promptlab.results.comparison import Comparison

MAX_VALUES = 50
CAVEAT = (
    "Exploratory: among many slices some will look changed by luck, and none enters the decision. "
    "Confirm a suspicion on new cases."
)


@dataclass(frozen=True, repr=False)
class Slices(Presentable):
    """``summary`` has a row for each value and dimension."""

    column: str
    summary: pd.DataFrame

    @classmethod
    def of(cls, result: "Comparison", name: str) -> "Slices":
        if result.cases is None:
            raise PromptlabError("Slices need the cases. Pass them to analyze(), as cases=.")
        if (column := find_column(result.cases, name)) is None:
            raise PromptlabError(
                f'The cases have no "{name}" column. {did_you_mean(name, result.cases.columns)}'
            )
        values = result.browser.values(column)
        if values.nunique() > MAX_VALUES:
            raise PromptlabError(
                f'"{column}" has {values.nunique():,} values. Slice by a column with at most {MAX_VALUES}.'
            )
        rows = []
        for dimension, outcomes in result.by_dimension.items():
            method = replace(result.methods[dimension], family=1)
            judged = outcomes.drop(columns="label", errors="ignore")
            for value, part in judged.groupby(judged["id"].map(values)):
                row = summary_row(dimension, part, find(part, method))
                rows.append({"value": value} | row | {"confirmed": False, "exploratory": True})
        return cls(column, Frame(rows))

    def blocks(self, *, full: bool) -> list[Block]:
        heat = drawing(
            lambda plots, ax: plots.heat_map(self.summary, "value", ax),
            self.summary["value"].nunique(),
            f"Preference by {self.column} and dimension",
        )
        return [Heading(f"By {self.column}"), Text(CAVEAT, "quiet"), Plots([heat]), self.table(self.summary)]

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
