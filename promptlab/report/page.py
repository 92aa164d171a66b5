"""What a page is made of. Every string is plain text, which each renderer escapes in its own way."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from string import Formatter
from typing import Any, Literal

Span = tuple[Literal["same", "removed", "added"], str]

_LOOKS = {
    "PASS": ("good", "✓"),
    **dict.fromkeys(["BETTER", "win"], ("good", "▲")),
    **dict.fromkeys(["WORSE", "BLOCK", "loss", "drifted", "fails", "failing"], ("bad", "▼")),
    **dict.fromkeys(["MIXED", "REVIEW", "COULD_NOT_EVALUATE"], ("caution", "!")),
    **dict.fromkeys(["added", "borderline", "missing", "unscored", "unanswered"], ("caution", "!")),
    **dict.fromkeys(["TIED", "tie", "SCORED"], ("plain", "=")),
}
_BADGES = ("{verdict}", "{outcome}")
INTERVAL = "{ci_low:.1%}–{ci_high:.1%}"


@dataclass(frozen=True)
class Badge:
    """A verdict or an outcome. Its sign says what its colour does."""

    text: str

    @property
    def look(self) -> tuple[str, str]:
        return _LOOKS.get(self.text, ("plain", "?"))

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Banner:
    badge: Badge
    sentence: str


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str
    tone: Literal["plain", "quiet", "warning"] = "plain"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Badge]]

    @classmethod
    def of(cls, records: Sequence[Mapping[Any, Any]], formats: Mapping[str, str]) -> Table:
        """Each heading has a format, such as "{wins:,} of {n:,}". A column with no figure is left out."""
        columns = {}
        for heading, template in formats.items():
            cells = [_Cells().cell(template, record) for record in records]
            if any(cells):
                columns[heading] = [cell or "–" for cell in cells]
        return cls(list(columns), list(zip(*columns.values(), strict=True)))


class _Cells(Formatter):
    """A figure that is absent or NaN becomes a dash, and a flag becomes yes or no."""

    def cell(self, template: str, record: Mapping[Any, Any]) -> str | Badge | None:
        text = self.vformat(template, (), defaultdict(str, record))
        if text == self.vformat(template, (), defaultdict(str)):
            return None
        return Badge(text) if template in _BADGES else text

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return "–" if value != value or value == "" else format(value, format_spec)


@dataclass(frozen=True)
class Facts:
    items: Sequence[tuple[str, str]]
    title: str = ""
    """Of the card that they stand for, in plain text."""


@dataclass(frozen=True)
class Quote:
    label: str
    text: str


@dataclass(frozen=True)
class Diff:
    spans: Sequence[Span]


@dataclass(frozen=True)
class Plots:
    """Functions that return SVG. Only HTML calls them, so the terminal never waits for seaborn."""

    drawings: Sequence[Callable[[], str]]


@dataclass(frozen=True)
class Turn:
    """A part of an exchange. Only a tool call has a ``result``."""

    label: str
    text: str
    result: str | None = None


@dataclass(frozen=True)
class Card:
    """One case: what was asked, answers side by side, and what the graders said."""

    title: str
    tags: Sequence[tuple[Badge, str]]
    given: Sequence[tuple[str, str]]
    sides: Sequence[tuple[str, str]]
    notes: Sequence[tuple[str, str]] = ()
    folded: Sequence[tuple[str, str]] = ()
    transcripts: Mapping[str, Sequence[Turn]] = field(default_factory=dict)
    """The turns that a side's text is made of. They are found by that text, which names no side."""

    @property
    def first_difference(self) -> int | None:
        shown = [self.transcripts[text] for _, text in self.sides if text in self.transcripts]
        return next((n for n, turns in enumerate(zip_longest(*shown)) if len(set(turns)) > 1), None)


@dataclass(frozen=True)
class Cards:
    """``total`` is how many there are, where ``cards`` holds only the first few."""

    cards: Sequence[Card]
    total: int = 0
    searchable: bool = False

    @property
    def rest(self) -> str:
        more = self.total - len(self.cards)
        return f"{more:,} more are in the HTML report." if more > 0 else ""


Block = Banner | Heading | Text | Table | Facts | Quote | Diff | Plots | Cards


def percent(share: float, digits: int = 0) -> str:
    return "–" if share != share else f"{share:.{digits}%}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
