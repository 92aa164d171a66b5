"""The candidate's cost, latency or length as a ratio to the baseline's, on the same cases."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from promptlab.stats.outcomes import Floats
from promptlab.stats.verdicts import Estimate, Finding, Preference, Tally

# A side that is free must still give a ratio that JSON can hold.
_LARGEST = 1e6
# The interval holds for one look, so the early looks share their error. 3,000 cases have about this many.
_LOOKS = 20


def mean_interval(amounts: Floats, alpha: float) -> tuple[float, float]:
    """For one side's mean. It is the ratio to a side that always takes one."""
    return ratio_interval(np.ones_like(amounts), amounts)(alpha)


def ratio_interval(old: Floats, new: Floats) -> Callable[[float], tuple[float, float]]:
    """A jackknife of the log of the ratio of the totals. It gives the bounds for any error on each side."""
    from scipy.special import stdtrit

    n, centre = len(old), np.log(_ratio(old.sum(), new.sum()))
    spread = np.log(_ratio(old.sum() - old, new.sum() - new))
    spread -= spread.mean() if n else 0
    variance = float(spread @ spread)
    if variance < 1e-24:
        return lambda alpha: (float(np.exp(centre)), float(np.exp(centre)))
    # Where a few slow or dear cases make up the variance, it is known as poorly as from those few.
    freedom = min(n - 1, variance**2 / float((spread**4).sum()))

    def interval(alpha: float) -> tuple[float, float]:
        reach = stdtrit(freedom, 1 - alpha) * np.sqrt(variance * (n - 1) / n)
        low, high = np.exp(np.clip([centre - reach, centre + reach], -np.log(_LARGEST), np.log(_LARGEST)))
        return float(low), float(high)

    return interval


def _ratio(old: Floats | np.floating, new: Floats | np.floating) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(np.divide(new, old), nan=1)).clip(1 / _LARGEST, _LARGEST)


@dataclass(frozen=True)
class Ratio:
    """Lower is better. ``rule`` has the margin, as a share of the baseline, and the error to allow."""

    rule: Preference

    def estimate(self, scores: pd.DataFrame) -> Estimate:
        old, new = amounts(scores)
        ratio, interval = float(_ratio(old.sum(), new.sum())), ratio_interval(old, new)

        # On this scale a ratio of 1 is one half, and higher is better, so the usual verdicts apply.
        def as_preference(alpha: float) -> tuple[float, float]:
            low, high = interval(alpha / _LOOKS if self.rule.stop_reason else alpha)
            return round(1.5 - high, 12), round(1.5 - low, 12)

        found = self.rule.verdict(1.5 - ratio, as_preference, Tally.of(scores))
        found = replace(found, value=ratio, low=1.5 - found.high, high=1.5 - found.low)
        if found.safe or found.verdict == "INSUFFICIENT_EVIDENCE":
            return found
        doubt = f"the candidate takes {ratio:.2f} times the baseline's, and may take {found.high:.2f} times"
        return replace(found, doubt=doubt)

    def find(self, outcomes: pd.DataFrame) -> Finding:
        seen = worst = self.estimate(outcomes)
        old, new = outcomes["baseline_amount"], outcomes["candidate_amount"]
        unseen = old.isna() | new.isna() | outcomes["failed"]
        if unseen.any() and not unseen.all():
            # An amount has no worst value, so a missing one is taken as the worst that was seen.
            old, new = old.fillna(old.min()), new.mask(outcomes["failed"]).fillna(new.max())
            worst = self.estimate(outcomes.assign(baseline_amount=old, candidate_amount=new, value=0.5))
        return Finding(Tally.of(outcomes), self.rule, seen, seen, worst)


def amounts(outcomes: pd.DataFrame) -> tuple[Floats, Floats]:
    """The baseline's and the candidate's, for each unit, from the cases that have both."""
    both = outcomes[["unit", "baseline_amount", "candidate_amount"]].dropna()
    old, new = both.groupby("unit").mean().to_numpy(float).T
    return old, new
