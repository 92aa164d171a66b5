"""The judge against people: agreement, and a preference corrected by prediction-powered inference."""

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
    def of(
        cls, judge: "pd.Series[str]", people: "pd.Series[str]", n_resamples: int, seed: int
    ) -> "Calibration":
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
        others = self.unlabelled / max(self.unlabelled.sum(), 1)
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
