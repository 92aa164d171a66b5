"""The verdict on one dimension."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from promptlab.stats.calibration import MIN_LABELS, Calibration
from promptlab.stats.intervals import (
    ALPHA,
    N_RESAMPLES,
    Counts,
    betting_interval,
    bootstrap_interval,
    more_cases,
)

Verdict = Literal["BETTER", "WORSE", "TIED", "INCONCLUSIVE", "INSUFFICIENT_EVIDENCE"]
Sampling = Literal["fixed", "stopped", "exhausted"]

MIN_CASES, ADVISED_CASES, MAX_MISSING = 10, 30, 0.10
MARGIN, PASS_FAIL_MARGIN, EARLY_TIE_MARGIN = 0.10, 0.05, 0.05
MOSTLY_FLIPPING = 0.5

# A run that may stop early splits its error between all the early looks and the last one.
_ERROR_SHARE: dict[Sampling, float] = {"fixed": 1.0, "stopped": 0.2, "exhausted": 0.8}


@dataclass(frozen=True)
class Method:
    """How a dimension is read. ``family`` is the number of tests that share the error."""

    margin: float = MARGIN
    required: bool = False
    sampling: Sampling = "fixed"
    family: int = 1
    alpha: float = ALPHA
    n_resamples: int = N_RESAMPLES
    seed: int = 0


@dataclass(frozen=True)
class Tally:
    """One dimension's outcomes, counted."""

    counts: Counts
    n_missing: int = 0
    n_flipped: int = 0
    n_identical: int = 0

    @classmethod
    def of(cls, outcomes: pd.DataFrame, *, failures_lose: bool = False) -> "Tally":
        if failures_lose:
            outcomes = outcomes.assign(outcome=outcomes["outcome"].mask(outcomes["failed"], "loss"))
        seen = outcomes["outcome"].value_counts()
        wins, ties, losses, missing = (int(seen.get(name, 0)) for name in ("win", "tie", "loss", "missing"))
        identical = outcomes["identical"] & (outcomes["outcome"] == "tie")
        return cls(Counts(wins, ties, losses), missing, int(outcomes["flipped"].sum()), int(identical.sum()))

    @property
    def flip_rate(self) -> float:
        # Identical answers never reach the judge, so they say nothing for its consistency.
        return self.n_flipped / max(self.counts.n - self.n_identical, 1)

    @property
    def too_many_missing(self) -> bool:
        return too_many_missing(self.n_missing, self.counts.n)


@dataclass(frozen=True)
class Reading:
    """A preference, its interval, and what they show."""

    preference: float
    low: float
    high: float
    verdict: Verdict
    confirmed: bool = False
    note: str = ""


@dataclass(frozen=True)
class Finding:
    """All that is known about one dimension."""

    tally: Tally
    method: Method
    raw: Reading
    calibration: Calibration | None = None
    corrected: Reading | None = None

    @property
    def final(self) -> Reading:
        """The reading that the decision uses."""
        enough = self.calibration is not None and self.calibration.n_labels >= MIN_LABELS
        return self.corrected if self.corrected and enough else self.raw


def too_many_missing(missing: int, present: int) -> bool:
    return missing > round(MAX_MISSING * (missing + present), 9)


def read(tally: Tally, method: Method) -> Reading:
    """The judge's verdict."""
    counts = tally.counts

    def interval(alpha: float) -> tuple[float, float]:
        if method.sampling == "stopped":
            return betting_interval(counts, alpha)
        return bootstrap_interval(counts, alpha, n_resamples=method.n_resamples, seed=method.seed)

    reading = _read(counts.preference, interval, tally, method)
    if reading.verdict in ("TIED", "INCONCLUSIVE") and _flips_could_hide_a_change(reading, tally, method):
        note = f"The judge changed its answer with the order in {tally.flip_rate:.0%} of cases."
        return replace(reading, verdict="INCONCLUSIVE", note=f"{note} That shows no tie: use a better judge.")
    if reading.verdict == "INCONCLUSIVE":
        return replace(
            reading, note=f"About {more_cases(counts, method.margin):,} more cases would settle it."
        )
    return reading


def find(outcomes: pd.DataFrame, method: Method, *, failures_lose: bool = False) -> Finding:
    """Read one dimension's outcomes, and correct them by their ``label`` column if it has any."""
    lost = outcomes["failed"] & failures_lose
    tally = Tally.of(outcomes, failures_lose=failures_lose)
    raw = read(tally, method)
    judged = outcomes[(outcomes["outcome"] != "missing") & ~lost] if "label" in outcomes else None
    if judged is None or judged["label"].isna().all():
        return Finding(tally, method, raw)
    calibration = Calibration.of(judged["outcome"], judged["label"], method.n_resamples, method.seed)
    # Failures that count as losses need no correcting: they only thin out the rest.
    share = len(judged) / tally.counts.n

    def interval(alpha: float) -> tuple[float, float]:
        low, high = calibration.interval(alpha)
        return share * low, share * high

    corrected = _read(share * calibration.preference, interval, tally, method)
    if (short := MIN_LABELS - calibration.n_labels) > 0:
        note = f"Label {short} more at random, and the decision will use the corrected verdict."
        corrected = replace(corrected, verdict="INSUFFICIENT_EVIDENCE", confirmed=False, note=note)
    elif corrected.verdict == "INCONCLUSIVE":
        corrected = replace(corrected, note="More labels would narrow the corrected interval.")
    return Finding(tally, method, raw, calibration, corrected)


def settled(outcomes: pd.DataFrame, method: Method) -> bool:
    """Whether a run may stop judging this dimension, given its outcomes so far."""
    return settled_on(Tally.of(outcomes), Tally.of(outcomes, failures_lose=True), method)


def settled_on(tally: Tally, if_failures_lose: Tally, method: Method) -> bool:
    """The stopping rule itself, on counts."""
    if method.required:
        return False  # The one case that fails it may be the last.
    strict = replace(method, sampling="stopped", margin=min(method.margin, EARLY_TIE_MARGIN))
    plain, worst = read(tally, strict), read(if_failures_lose, strict)
    return plain.verdict == worst.verdict and all(r.confirmed or r.verdict == "TIED" for r in (plain, worst))


def _read(
    preference: float, interval: Callable[[float], tuple[float, float]], tally: Tally, method: Method
) -> Reading:
    n, alpha = tally.counts.n, method.alpha * _ERROR_SHARE[method.sampling]
    low, high = interval(alpha) if n else (0.0, 1.0)
    verdict: Verdict
    confirmed, note = False, ""
    if method.required and tally.counts.losses:
        verdict, confirmed = "WORSE", True
        note = f"It is required, and the candidate newly fails it on {tally.counts.losses:,} of {n:,} cases."
    elif tally.too_many_missing:
        verdict = "INSUFFICIENT_EVIDENCE"
        note = f"{tally.n_missing:,} of {n + tally.n_missing:,} cases are missing: over {MAX_MISSING:.0%}."
    elif n < MIN_CASES:
        verdict, note = "INSUFFICIENT_EVIDENCE", f"Fewer than {MIN_CASES} cases: there are {n}."
    elif low > 0.5 or high < 0.5:
        verdict = "BETTER" if low > 0.5 else "WORSE"
        strict_low, strict_high = interval(alpha / method.family)
        confirmed = strict_low > 0.5 if verdict == "BETTER" else strict_high < 0.5
        note = "" if confirmed else f"Not confirmed: among {method.family} tests, this could be luck."
    else:
        verdict = "TIED" if 0.5 - method.margin <= low and high <= 0.5 + method.margin else "INCONCLUSIVE"
    return Reading(preference, low, high, verdict, confirmed, note)


def _flips_could_hide_a_change(reading: Reading, tally: Tally, method: Method) -> bool:
    # Where nearly all answers are identical, even a judge that flips on the rest can hide little.
    hidden = tally.n_flipped / tally.counts.n / 2
    return tally.flip_rate > MOSTLY_FLIPPING and abs(reading.preference - 0.5) + hidden > method.margin / 2
