"""Whether a judge can be trusted: its biases, its agreement with people, and its corrected preference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from promptlab.stats.intervals import ALPHA, LEVELS, N_RESAMPLES, around, draws_for
from promptlab.stats.outcomes import Floats

MIN_LABELS = 30
OUTCOMES = ["win", "tie", "loss"]

# Half a count for each outcome, as in the plain interval, spread over the three cells of its row.
_CELL_PRIOR = 1 / 6


@dataclass(frozen=True, eq=False)
class Calibration:
    """``confusion`` counts labelled cases by judge (rows) and people (columns), in ``OUTCOMES`` order.

    ``unlabelled`` counts the judge's outcomes on the other cases.
    """

    confusion: Floats
    unlabelled: Floats
    n_resamples: int = N_RESAMPLES
    seed: int = 0

    @classmethod
    def of(cls, judge: pd.Series[str], people: pd.Series[str], n_resamples: int, seed: int) -> Calibration:
        """From the two outcomes of each case; ``people`` is null where there is no label."""
        said, truth = (
            np.array([(side == o).to_numpy() for o in OUTCOMES], float) for side in (judge, people)
        )
        confusion = said @ truth.T
        return cls(confusion, said.sum(1) - confusion.sum(1), n_resamples, seed)

    @property
    def n_labels(self) -> int:
        return int(self.confusion.sum())

    @property
    def weight(self) -> float:
        """How far to lean on the judge (PPI++'s lambda): 0 for a useless one, near 1 for a good one."""
        n, others = self.n_labels, self.unlabelled.sum()
        judged = self.confusion.sum(1) + self.unlabelled
        spread = judged @ (LEVELS - judged @ LEVELS / judged.sum()) ** 2
        if not others or not spread:
            return 0.0
        cells = self.confusion / n
        covariance = LEVELS @ cells @ LEVELS - (cells.sum(1) @ LEVELS) * (cells.sum(0) @ LEVELS)
        return float(np.clip(covariance / ((1 + n / others) * spread / (judged.sum() - 1)), 0, 1))

    @property
    def preference(self) -> float:
        others = self.unlabelled / max(int(self.unlabelled.sum()), 1)
        return float(self._corrected(self.confusion / self.n_labels, others))

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """A Bayesian bootstrap of the corrected preference, over both samples."""
        rng, size = np.random.default_rng(self.seed), draws_for(alpha, self.n_resamples)
        draws = self._corrected(self._cells(rng, size), rng.dirichlet(self.unlabelled + 0.5, size))
        return around(draws, self.preference, alpha)

    @property
    def agreement(self) -> tuple[float, float, float]:
        """The share of labels that the judge matches, and its 95% interval."""
        estimate = float(np.trace(self.confusion) / self.n_labels)
        draws = self._cells(np.random.default_rng(self.seed), self.n_resamples).trace(axis1=1, axis2=2)
        return estimate, *around(draws, estimate, ALPHA)

    @property
    def kappa(self) -> tuple[float, float, float]:
        """Cohen's kappa and its 95% interval. It is NaN if everyone always gave the same outcome."""
        estimate = float(_kappa(self.confusion / self.n_labels))
        draws = _kappa(self._cells(np.random.default_rng(self.seed), self.n_resamples))
        return estimate, *around(draws, estimate, ALPHA)

    def _cells(self, rng: np.random.Generator, size: int) -> Floats:
        return rng.dirichlet(self.confusion.ravel() + _CELL_PRIOR, size).reshape(size, 3, 3)

    def _corrected(self, cells: Floats, others: Floats) -> Floats:
        people, judge = cells.sum(-2) @ LEVELS, cells.sum(-1) @ LEVELS
        return np.asarray(np.clip(people + self.weight * (others @ LEVELS - judge), 0, 1))


def _kappa(cells: Floats) -> Floats:
    chance = (cells.sum(-1) * cells.sum(-2)).sum(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray((cells.trace(axis1=-2, axis2=-1) - chance) / (1 - chance))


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
