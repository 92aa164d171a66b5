"""The preference for the candidate, and two intervals for it, from three counts."""

from functools import lru_cache
from math import ceil, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from promptlab.stats.outcomes import Floats

ALPHA = 0.025
"""The error on each side of a 95% interval."""
N_RESAMPLES = 10_000
MIN_RESAMPLES, MAX_RESAMPLES = 100, 2_000_000
LEVELS = np.array([1.0, 0.5, 0.0])
"""The points for a win, a tie and a loss, in the order of ``Counts``."""

_PRIOR = 0.5
_STAKES = np.array([0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95])
_GRID = np.linspace(0.0005, 0.9995, 1999)


class Counts(NamedTuple):
    """The candidate's wins, ties and losses."""

    wins: int
    ties: int
    losses: int

    @property
    def n(self) -> int:
        return self.wins + self.ties + self.losses

    @property
    def preference(self) -> float:
        return (self.wins + self.ties / 2) / self.n if self.n else float("nan")

    def mirrored(self) -> "Counts":
        return Counts(self.losses, self.ties, self.wins)


@lru_cache(maxsize=50_000)
def bootstrap_interval(
    counts: Counts, alpha: float = ALPHA, *, n_resamples: int = N_RESAMPLES, seed: int = 0
) -> tuple[float, float]:
    """A Bayesian bootstrap over cases, with ``alpha`` of error on each side."""
    if counts.wins < counts.losses:
        # Swapping the two prompts must mirror the interval exactly, whatever the draws.
        low, high = bootstrap_interval(counts.mirrored(), alpha, n_resamples=n_resamples, seed=seed)
        return 1 - high, 1 - low
    shares = np.random.default_rng(seed).dirichlet(np.add(counts, _PRIOR), draws_for(alpha, n_resamples))
    draws = shares @ LEVELS
    if counts.wins == counts.losses:
        draws = np.concatenate([draws, 1 - draws])
    return around(draws, counts.preference, alpha)


def draws_for(alpha: float, n_resamples: int) -> int:
    """A bound further out than the usual one needs enough draws beyond it."""
    return n_resamples if alpha >= ALPHA else min(max(n_resamples, ceil(50 / alpha)), MAX_RESAMPLES)


def around(draws: Floats, estimate: float, alpha: float) -> tuple[float, float]:
    """The central interval of the draws, widened to contain the estimate."""
    low, high = np.quantile(draws, [alpha, 1 - alpha])
    return float(np.fmin(low, estimate)), float(np.fmax(high, estimate))


@lru_cache(maxsize=50_000)
def betting_interval(counts: Counts, alpha: float) -> tuple[float, float]:
    """A confidence sequence: it holds however often one looks, and whenever one stops.

    For each possible preference, gamblers stake fixed shares of their wealth that the truth is higher.
    Were that preference true, their mean wealth would reach 1 / alpha with probability at most alpha.
    """
    return _lowest_plausible(counts, alpha), 1 - _lowest_plausible(counts.mirrored(), alpha)


def _lowest_plausible(counts: Counts, alpha: float) -> float:
    growth = np.log1p(_STAKES[:, None, None] * (LEVELS / _GRID[:, None] - 1))
    wealth = np.logaddexp.reduce(growth @ np.array(counts, float), axis=0) - np.log(len(_STAKES))
    refuted = _GRID[wealth >= -np.log(alpha)]
    return float(refuted.max()) if len(refuted) else 0.0


def more_cases(counts: Counts, margin: float) -> int:
    """About how many more cases would give a verdict, if the rates stayed as they are."""
    shares = np.add(counts, _PRIOR) / (counts.n + 3 * _PRIOR)
    variance = float(shares @ LEVELS**2 - (shares @ LEVELS) ** 2)
    effect = abs(counts.preference - 0.5)
    # Either the interval leaves 0.5, or it shrinks into the margin.
    needed = NormalDist().inv_cdf(1 - ALPHA) ** 2 * variance / max(effect, margin - effect) ** 2
    return max(10, 10 * ceil((needed - counts.n) / 10))


def detectable_preference(n: int, family: int, tie_rate: float = 0.3) -> float:
    """The smallest true preference that n cases confirm four times in five, among ``family`` tests."""
    z = NormalDist().inv_cdf
    luck, power = z(1 - ALPHA / family), z(0.8)
    effects = _GRID[_GRID > 0.5] - 0.5
    variance = np.maximum((1 - tie_rate) / 4 - effects**2, effects * (0.5 - effects))
    found = effects[effects * sqrt(n) >= luck * sqrt((1 - tie_rate) / 4) + power * np.sqrt(variance)]
    return 0.5 + float(found.min()) if len(found) else 1.0
