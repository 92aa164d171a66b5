"""What each side of a run takes for one case: its model, its cost and its time."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from promptlab.models.budget import dollars
from promptlab.report.page import Block, Text, percent
from promptlab.run.record import Run


@dataclass(frozen=True)
class Side:
    """A cached answer counts as it did when it was made. A figure that is NaN is unknown."""

    model: str | None
    cost_per_case: float
    latency_p50: float
    latency_p95: float
    output_tokens: float

    @classmethod
    def of(cls, run: Run, name: str) -> Side:
        answers = usage(run, name)
        return cls(
            run.about.models.get(name, {}).get("name"),
            answers["cost"].mean(skipna=False),
            float(answers["latency"].quantile(0.5)),
            float(answers["latency"].quantile(0.95)),
            answers["output_tokens"].mean(),
        )

    @property
    def price(self) -> str:
        return "cost unknown" if pd.isna(self.cost_per_case) else dollars(self.cost_per_case)


def usage(run: Run, name: str) -> pd.DataFrame:
    """A row for each of that side's answers."""
    outputs = pd.DataFrame(columns=["variant", "text"]) if run.outputs is None else run.outputs
    rows = outputs[(outputs["variant"] == name) & outputs["text"].notna()]
    return rows.reindex(columns=["cost", "latency", "output_tokens"]).astype(float)


def per_case(sides: Mapping[str, Side]) -> list[Block]:
    """The line under a headline. The later sides' costs are also given against the first's."""
    if all(pd.isna(side.latency_p50) for side in sides.values()):
        return []
    parts, first = [], next(iter(sides.values())).cost_per_case
    for name, side in sides.items():
        cost = side.price
        ratio = side.cost_per_case / first if first > 0 else 1
        if ratio >= 2:
            cost += f" ({ratio:.1f} times as much)"
        elif abs(ratio - 1) >= 0.005:
            cost += f" ({percent(abs(ratio - 1))} {'cheaper' if ratio < 1 else 'dearer'})"
        time = "time unknown" if pd.isna(side.latency_p50) else f"{side.latency_p50:.2f} s"
        parts.append(f"{name} {cost}, {time}")
    return [Text(f"Per case: {'; '.join(parts)}.", "quiet")]
