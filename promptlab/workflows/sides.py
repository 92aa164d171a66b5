"""What each side of a run takes for one case: its model, its cost and its time."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import pandas as pd

from promptlab.models.budget import dollars
from promptlab.report.page import Block, Text, percent
from promptlab.report.result import number
from promptlab.run.record import Run
from promptlab.stats.intervals import ALPHA
from promptlab.stats.ratio import mean_interval
from promptlab.stats.verdicts import Estimate


@dataclass(frozen=True, eq=False)
class Side:
    """A cached answer counts as it did when it was made. A figure that is NaN is unknown."""

    name: str
    model: str | None
    answers: pd.DataFrame

    @classmethod
    def of(cls, run: Run, name: str) -> "Side":
        outputs = pd.DataFrame(columns=["variant", "text"]) if run.outputs is None else run.outputs
        rows = outputs[(outputs["variant"] == name) & outputs["text"].notna()]
        figures = rows.reindex(columns=["cost", "latency", "output_tokens"]).astype(float)
        return cls(name, run.about.models.get(name, {}).get("name"), figures)

    @property
    def cost(self) -> float:
        return float(self.answers["cost"].mean(skipna=False))

    def latency(self, quantile: float = 0.5) -> float:
        return float(self.answers["latency"].quantile(quantile))

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "cost_per_case": number(self.cost),
            "latency_p50": number(self.latency()),
            "latency_p95": number(self.latency(0.95)),
            "output_tokens": number(self.answers["output_tokens"].mean()),
        }


def per_case(sides: Sequence[Side]) -> list[Block]:
    """The line under a headline. The later sides' costs are also given against the first's."""
    if all(pd.isna(side.latency()) for side in sides):
        return []
    parts = []
    for side in sides:
        cost = "cost unknown" if pd.isna(side.cost) else dollars(side.cost)
        ratio = side.cost / sides[0].cost if sides[0].cost > 0 else 1
        if ratio >= 2:
            cost += f" ({ratio:.1f} times as much)"
        elif abs(ratio - 1) >= 0.005:
            cost += f" ({percent(abs(ratio - 1))} {'cheaper' if ratio < 1 else 'dearer'})"
        time = "time unknown" if pd.isna(side.latency()) else f"{side.latency():.2f} s"
        parts.append(f"{side.name} {cost}, {time}")
    return [Text(f"Per case: {'; '.join(parts)}.", "quiet")]


def draw_tradeoff(plots: ModuleType, ax: Any, points: Sequence[tuple[Side, Estimate, bool]]) -> None:
    """Each side with its quality, and whether it is safe. The first is the baseline."""
    for place, (side, quality, safe) in enumerate(points):
        low, high = mean_interval(side.answers["cost"].to_numpy(), ALPHA) if side.cost else (0, 0)
        look = (plots.BLUE, "o") if safe else (plots.ORANGE, "X")
        colour, marker = look if place else (plots.GREY, "s")
        ax.plot([1000 * low, 1000 * high], [quality.value] * 2, color=colour, linewidth=1.2)
        ax.plot([1000 * side.cost] * 2, [quality.low, quality.high], color=colour, linewidth=1.2)
        spot = (1000 * side.cost, quality.value)
        ax.plot(*spot, color=colour, marker=marker, markersize=7, clip_on=False)
        # Many names would cover each other, so then each point has its number in the table.
        label = side.name if len(points) <= 4 or not place else str(place)
        ax.annotate(label[:26], spot, xytext=(5, 5), textcoords="offset points", fontsize=8)
    ax.axhline(0.5, color=plots.GREY, linewidth=1, linestyle="--")
    ax.set(xlabel="Dollars for 1,000 cases", ylabel="Preference on its weakest dimension")
    ax.set_xlim(left=0)
    ax.set_title("95% intervals; a circle is safe, and a cross is not", fontsize=9, pad=9)
    ax.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    ax.spines[["top", "right"]].set_visible(False)
