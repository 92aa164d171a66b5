"""Seaborn plots. Each takes and returns an Axes, and ``svg`` turns one into part of a page."""

import html
import io
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from promptlab.redaction import redact
from promptlab.report.plain import width
from promptlab.stats.drift import ks_gap
from promptlab.stats.outcomes import Floats

BLUE, ORANGE, GREY = "#2b7bd6", "#d9541e", "#8a8a8a"

_LOOKS = {"BETTER": (BLUE, "^"), "WORSE": (ORANGE, "v")}
_BARS = {"wins": (BLUE, "white"), "ties": ("#c9c9c9", "#222222"), "losses": ("#8f3410", "white")}
# No real colour: it becomes "currentColor", so that the text follows a light or dark theme.
_INK = "#010203"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    "axes.edgecolor": GREY,
    "axes.grid": False,
    "font.size": 10,
    "font.family": "sans-serif",
    "svg.fonttype": "none",
    "svg.hashsalt": "promptlab",
    "text.parse_math": False,
    "text.usetex": False,
}
_drawing = threading.Lock()


def svg(draw: Callable[[Axes], object], rows: float, description: str) -> str:
    """Draw without pyplot, which must not be used from a widget's thread."""
    out = io.StringIO()
    with _drawing, rc_context(_STYLE), warnings.catch_warnings():
        # The text stays text, so the browser's fonts supply any glyph that matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # The picture grows around the axes to hold their labels, so that long ones crush nothing.
        figure = Figure(figsize=(3.5, 0.2 + 0.38 * rows))
        FigureCanvasAgg(figure)
        draw(figure.add_axes((0, 0, 1, 1)))
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(out, format="svg", transparent=True, metadata=blank, bbox_inches="tight")
    box, body = re.findall(r'(?s)<svg[^>]*(viewBox="[^"]*")[^>]*>(.*)', out.getvalue())[0]
    body = re.sub(r"(?s)<style.*?</style>", "", body, count=1).replace(f": {_INK}", ": currentColor")
    body = re.sub(r"'DejaVu Sans'[^;\"]*", "system-ui, sans-serif", body)
    return f'<svg {box} role="img" aria-label="{html.escape(redact(description))}">{body}'


def intervals(rows: pd.DataFrame, names: str, label: str, ax: Axes) -> Axes:
    """Each row has a preference, ci_low, ci_high, margin and verdict, and its name in ``names``."""
    for y, row in enumerate(rows.to_dict("records")):
        ax.barh(y, 2 * row["margin"], left=0.5 - row["margin"], height=1, color=GREY, alpha=0.17, linewidth=0)
        if np.isnan(row["preference"]):
            continue
        colour, marker = _LOOKS.get(row["verdict"], (GREY, "o"))
        ax.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, linewidth=2.2, solid_capstyle="butt")
        ax.plot(row["preference"], y, color=colour, marker=marker, markersize=9, clip_on=False)
    ax.axvline(0.5, color=GREY, linewidth=1, linestyle="--")
    ax.set_title("95% interval; shaded: close enough to tie", fontsize=9, pad=9)
    return _by_row(ax, rows[names].tolist(), label)


def tradeoff(sides: Sequence[dict[str, Any]], ax: Axes) -> Axes:
    """Each side's quality against its cost, and whether it is safe. The first is the baseline."""
    for place, side in enumerate(sides):
        look = (BLUE, "o") if side["safe"] else (ORANGE, "X")
        colour, marker = look if place else (GREY, "s")
        cost, quality = side["cost"], side["value"]
        ax.plot(side["cost_interval"], [quality, quality], color=colour, linewidth=1.2)
        ax.plot([cost, cost], [side["low"], side["high"]], color=colour, linewidth=1.2)
        ax.plot(cost, quality, color=colour, marker=marker, markersize=7, clip_on=False)
        # Many names would cover each other, so then each point has its number in the table.
        label = _short(side["name"]) if len(sides) <= 4 or not place else str(place)
        ax.annotate(label, (cost, quality), xytext=(5, 5), textcoords="offset points", fontsize=8)
    ax.axhline(0.5, color=GREY, linewidth=1, linestyle="--")
    ax.set(xlabel="Dollars for 1,000 cases", ylabel="Preference on its weakest dimension", xlim=(0, None))
    ax.set_title("95% intervals; a circle is safe, and a cross is not", fontsize=9, pad=9)
    ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
    sns.despine(ax=ax)
    return ax


def outcome_bars(summary: pd.DataFrame, ax: Axes) -> Axes:
    start = np.zeros(len(summary))
    for name, (colour, ink) in _BARS.items():
        shares = (summary[name] / summary["n"].clip(lower=1)).to_numpy()
        bars = ax.barh(range(len(summary)), shares, left=start, height=0.62, color=colour, label=name)
        counts = [
            f"{n:,}" if share > 0.025 * (1 + len(f"{n:,}")) else ""
            for n, share in zip(summary[name], shares, strict=True)
        ]
        ax.bar_label(bars, counts, label_type="center", color=ink, fontsize=9)
        start = start + shares
    ax.legend(
        ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize=9, borderaxespad=0.1
    )
    return _by_row(ax, summary["dimension"].tolist(), "Share of cases, for the candidate")


def heat_map(summary: pd.DataFrame, by: str, ax: Axes) -> Axes:
    """Preference by dimension and by candidate or slice, with a sign on each verdict."""
    signs = summary["verdict"].map({"BETTER": " ▲", "WORSE": " ▼", "TIED": " ="}).fillna("")
    cells = summary.assign(text=summary["preference"].map("{:.0%}".format) + signs)
    order = {"index": summary[by].unique(), "columns": summary["dimension"].unique()}
    values, texts = (
        cells.pivot(index=by, columns="dimension", values=v).reindex(**order) for v in ("preference", "text")
    )
    return _grid(values, texts, [ORANGE, "#f1f1f1", BLUE], ax)


def _grid(values: pd.DataFrame, texts: pd.DataFrame, colours: list[str], ax: Axes) -> Axes:
    sns.heatmap(
        values,
        annot=texts,
        fmt="",
        vmin=0,
        vmax=1,
        cmap=sns.blend_palette(colours, as_cmap=True),
        cbar=False,
        linewidths=1.5,
        linecolor=GREY,
        ax=ax,
        annot_kws={"color": "#111111", "fontsize": 9},
        xticklabels=True,
        yticklabels=[_short(name) for name in values.index],
    )
    ax.set(xlabel="", ylabel="")
    ax.tick_params(length=0, labelsize=9)
    ax.tick_params(axis="y", labelrotation=0)
    ax.set_xticks(ax.get_xticks(), [_short(name) for name in values.columns], rotation=25, ha="right")
    return ax


def confusion(counts: pd.DataFrame, side: str, ax: Axes) -> Axes:
    """Each cell is shaded by its share of its row, so that a rare class shows as clearly as any."""
    shares = counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    texts = counts.map(lambda n: f"{n:,}" if n else "")
    _grid(shares, texts, ["#f1f1f1", BLUE], ax)
    ax.set(xlabel=f"Answered by {_short(side)}", ylabel="Gold label")
    return ax


def distributions(new: Floats, old: Floats | None, threshold: float, ax: Axes) -> Axes:
    """Both runs' scores, with the KS statistic marked as the widest gap between them."""
    if old is not None and len(old):
        sns.ecdfplot(x=old, color=GREY, linestyle="--", label="baseline", ax=ax)
        gap, at = ks_gap(old, new)
        below_old, below_new = (old <= at).mean(), (new <= at).mean()
        ax.vlines(at, below_old, below_new, color=ORANGE, linewidth=3.5, zorder=3, label=f"KS gap {gap:.2f}")
    sns.ecdfplot(x=new, color=BLUE, label="this run", ax=ax)
    ax.axvline(threshold, color=GREY, linewidth=1, linestyle=":", label="drift threshold")
    ax.set(
        xlim=(-0.02, 1.02), ylim=(0, 1.03), xlabel="Similarity to the reference", ylabel="Share at or below"
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False, fontsize=9, loc="upper left")
    sns.despine(ax=ax)
    return ax


def _by_row(ax: Axes, names: Sequence[str], label: str) -> Axes:
    ax.set_yticks(range(len(names)), [_short(name) for name in names], parse_math=False)
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel=label, ylabel="", xticks=np.linspace(0, 1, 5))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.tick_params(axis="y", length=0)
    sns.despine(ax=ax, left=True)
    return ax


def _short(name: object) -> str:
    """Cut by width, since a Chinese character takes the room of two letters."""
    line = " ".join(redact(str(name)).split())
    widths = np.cumsum([width(character) for character in line])
    return f"{line[: (widths <= 25).sum()]}…" if width(line) > 26 else line
