"""Signs that a judge favours a position or a length, from the verdicts that it already gave."""

from dataclasses import dataclass

import numpy as np

from promptlab.stats.outcomes import Floats

_POSITION_TOLERANCE = 0.15
_MIN_EACH_WAY = 10


@dataclass(frozen=True)
class PositionBias:
    """How often the answer shown first won, among the n verdicts that named a winner."""

    first_rate: float
    n: int

    @property
    def marked(self) -> bool:
        # Three standard errors, so that a handful of verdicts raises no alarm.
        return self.n > 0 and abs(self.first_rate - 0.5) > max(_POSITION_TOLERANCE, 1.5 / self.n**0.5)


@dataclass(frozen=True)
class LengthBias:
    """How often the longer answer won, and the preference at equal length if the data can show it."""

    longer_rate: float
    n: int
    adjusted: float | None
    marked: bool


def position_bias(scores: Floats) -> PositionBias:
    first, second = int((scores > 0.5).sum()), int((scores < 0.5).sum())
    return PositionBias(first / (first + second) if first + second else float("nan"), first + second)


def length_bias(points: Floats, candidate_length: Floats, baseline_length: Floats) -> LengthBias:
    """``points`` is each case's 1, 0.5 or 0 for the candidate."""
    gap = (candidate_length - baseline_length) / np.maximum(candidate_length + baseline_length, 1)
    decided = (points != 0.5) & (gap != 0)
    longer_won = (points[decided] > 0.5) == (gap[decided] > 0)
    rate = float(longer_won.mean()) if decided.any() else float("nan")
    # Without cases on both sides of equal length, the fit would be a guess beyond the data.
    if min((gap > 0).sum(), (gap < 0).sum()) < _MIN_EACH_WAY:
        return LengthBias(rate, len(longer_won), None, False)
    # The sign catches a judge that rewards any extra length; the gap, one that rewards it by degree.
    design = np.column_stack([np.ones_like(gap), np.sign(gap), gap])
    adjusted = float(np.clip(np.linalg.lstsq(design, points)[0][0], 0, 1))
    marked = len(longer_won) > 0 and rate - 0.5 > max(0.2, 1.5 / len(longer_won) ** 0.5)
    return LengthBias(rate, len(longer_won), adjusted, marked)
