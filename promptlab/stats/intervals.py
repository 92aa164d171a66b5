"""The preference for the candidate, its two intervals, and how many cases they need."""

from bisect import bisect_left
from functools import lru_cache
from math import ceil, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from promptlab.stats.outcomes import DIGITS, Floats

ALPHA = 0.025
"""The error on each side of a 95% interval."""
SAFE_ALPHA = 0.2
"""The error of the bound that shows a dimension to be safe. At 0.05, thirty cases would show nothing."""
N_RESAMPLES = 10_000
MIN_RESAMPLES, MAX_RESAMPLES = 100, 2_000_000
LEVELS = np.array([1.0, 0.5, 0.0])
"""The points for a win, a tie and a loss, in the order of ``Counts``."""

_PRIOR = 0.5
_STEPS = 200
_STAKES = np.array([0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95])
_GRID = np.linspace(0.0005, 0.9995, 1999)


class Counts(NamedTuple):
    """How many of the candidate's values are above, at and below one half."""

    wins: int
    ties: int
    losses: int
    partial: tuple[tuple[float, int], ...] = ()
    """The wins short of 1 and the losses short of 0: each value, and how many have it."""

    @classmethod
    def of(cls, values: Floats) -> Counts:
        lean = (values[~np.isnan(values)] - 0.5).round(DIGITS)
        between = lean[(lean != 0) & (abs(lean) != 0.5)]
        # Values that are all but equal are pooled at their mean, so a draw costs the same for any number.
        steps = np.sign(between) * np.ceil(abs(between) * _STEPS)
        _, pool, sizes = np.unique(steps, return_inverse=True, return_counts=True)
        means = (0.5 + np.bincount(pool, between) / sizes).round(DIGITS)
        partial = tuple(zip(means.tolist(), sizes.tolist(), strict=True))
        return cls(int((lean > 0).sum()), int((lean == 0).sum()), int((lean < 0).sum()), partial)

    @property
    def n(self) -> int:
        return self.wins + self.ties + self.losses

    @property
    def preference(self) -> float:
        levels, weights = self.distribution()
        return float(levels @ weights / self.n) if self.n else float("nan")

    def distribution(self, prior: float = 0) -> tuple[Floats, Floats]:
        """The values and how many have each, with ``prior`` added to a whole win, a tie and a whole loss."""
        levels, sizes = np.array(self.partial).reshape(-1, 2).T
        whole = [self.wins - sizes[levels > 0.5].sum(), self.ties, self.losses - sizes[levels < 0.5].sum()]
        return np.append(LEVELS, levels), np.append(np.add(whole, prior), sizes)

    def mirrored(self) -> Counts:
        partial = tuple((round(1 - level, DIGITS), size) for level, size in reversed(self.partial))
        return Counts(self.losses, self.ties, self.wins, partial)


@lru_cache(maxsize=50_000)
def bootstrap_interval(
    counts: Counts, alpha: float = ALPHA, *, n_resamples: int = N_RESAMPLES, seed: int = 0
) -> tuple[float, float]:
    """A Bayesian bootstrap over cases, with ``alpha`` of error on each side."""
    if counts < counts.mirrored():
        # Swapping the two prompts must mirror the interval exactly, whatever the draws.
        low, high = bootstrap_interval(counts.mirrored(), alpha, n_resamples=n_resamples, seed=seed)
        return 1 - high, 1 - low
    levels, weights = counts.distribution(_PRIOR)
    draws = np.random.default_rng(seed).dirichlet(weights, draws_for(alpha, n_resamples)) @ levels
    if counts == counts.mirrored():
        draws = np.concatenate([draws, 1 - draws])
    return around(draws, counts.preference, alpha)


def rate_interval(passes: float, n: int) -> tuple[float, float]:
    """The same bootstrap for a pass rate, with half a count on passing and on failing."""
    draws = np.random.default_rng(0).beta(passes + _PRIOR, n - passes + _PRIOR, N_RESAMPLES)
    return around(draws, passes / n, ALPHA) if n else (0.0, 1.0)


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
    levels, weights = counts.distribution()

    def plausible(preference: float) -> bool:
        growth = np.log1p(_STAKES[:, None] * (levels / preference - 1))
        return bool(np.logaddexp.reduce(growth @ weights) - np.log(len(_STAKES)) < -np.log(alpha))

    # The higher the preference, the less the gamblers win, so those that are refuted come first.
    refuted = bisect_left(_GRID, True, key=plausible)
    return float(_GRID[refuted - 1]) if refuted else 0.0


def more_cases(counts: Counts, margin: float) -> int:
    """About how many more cases would give a verdict, if the rates stayed as they are."""
    effect = abs(counts.preference - 0.5)
    # Either the interval leaves 0.5, or it shrinks into the margin.
    return _more_to_shrink(counts, max(effect, margin - effect), ALPHA)


def more_cases_for_safety(counts: Counts, margin: float, alpha: float) -> int:
    """About how many more cases would show it safe, or else worse, if the rates stayed as they are."""
    loss = 0.5 - counts.preference
    if loss < margin / 2 - 10**-DIGITS:
        return _more_to_shrink(counts, margin - loss, alpha)
    return _more_to_shrink(counts, loss, ALPHA)


def _more_to_shrink(counts: Counts, reach: float, alpha: float) -> int:
    levels, weights = counts.distribution(_PRIOR)
    shares = weights / weights.sum()
    variance = float(shares @ levels**2 - (shares @ levels) ** 2)
    needed = NormalDist().inv_cdf(1 - alpha) ** 2 * variance / reach**2
    return max(10, 10 * ceil((needed - counts.n) / 10))


def detectable_preference(n: int, family: int, tie_rate: float = 0.3) -> float:
    """The smallest true preference that n cases confirm four times in five, among ``family`` tests."""
    z = NormalDist().inv_cdf
    luck, power = z(1 - ALPHA / family), z(0.8)
    effects = _GRID[_GRID > 0.5] - 0.5
    variance = np.maximum((1 - tie_rate) / 4 - effects**2, effects * (0.5 - effects))
    found = effects[effects * sqrt(n) >= luck * sqrt((1 - tie_rate) / 4) + power * np.sqrt(variance)]
    return 0.5 + float(found.min()) if len(found) else 1.0
