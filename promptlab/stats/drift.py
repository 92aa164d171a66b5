"""The gate's checks: a run's similarity scores against fixed limits and against a baseline run."""

from dataclasses import dataclass
from math import ceil
from typing import Literal, Protocol

import numpy as np
import pandas as pd

from promptlab.stats.outcomes import Floats
from promptlab.stats.verdicts import MAX_MISSING, MIN_CASES, too_many_missing

Outcome = Literal["PASS", "REVIEW", "BLOCK", "COULD_NOT_EVALUATE"]
SEVERITY: list[Outcome] = ["PASS", "REVIEW", "BLOCK", "COULD_NOT_EVALUATE"]

MIN_DROP, BLOCK_P, REVIEW_P = 0.01, 0.01, 0.05
_SHUFFLES, _ROUNDING = 1000, 1e-9


class Limits(Protocol):
    @property
    def acceptable_variance(self) -> float: ...
    @property
    def min_mean(self) -> float: ...
    @property
    def max_ks(self) -> float: ...
    @property
    def max_std_increase(self) -> float: ...
    @property
    def max_flagged(self) -> int | None: ...


@dataclass(frozen=True)
class Check:
    """One check with its value and threshold. ``reason`` is what to say when it does not pass."""

    name: str
    value: str
    threshold: str
    outcome: Outcome
    reason: str


def worst(checks: list[Check]) -> Outcome:
    return max((check.outcome for check in checks), key=SEVERITY.index)


def run_checks(
    scores: "pd.Series[float]", baseline: "pd.Series[float] | None", limits: Limits
) -> list[Check]:
    """Every check that applies. Both series are indexed by question id; NaN is unscored."""
    new = scores.dropna()
    n, missing = len(new), len(scores) - len(new)
    few = f"Only {n} pairs were scored; the gate needs {MIN_CASES}."
    gaps = f"{missing} of {len(scores)} pairs are unscored: over {MAX_MISSING:.0%}."
    checks = [
        _check("Scored pairs", f"{n}", f"at least {MIN_CASES}", n < MIN_CASES, "COULD_NOT_EVALUATE", few),
        _check("Unscored pairs", f"{missing}", f"at most {MAX_MISSING:.0%}", too_many_missing(missing, n),
               "COULD_NOT_EVALUATE", gaps),
    ]  # fmt: skip
    if n:
        mean = new.mean()
        low = _over(limits.min_mean, mean)
        reason = f"The mean similarity, {mean:.3f}, is below min_mean, {limits.min_mean:g}."
        checks.append(_check("Mean", f"{mean:.3f}", f"at least {limits.min_mean:g}", low, "BLOCK", reason))
    if limits.max_flagged is not None:
        flagged, most = int((new < limits.acceptable_variance).sum()), limits.max_flagged
        reason = f"{flagged} of {n} pairs drifted; max_flagged is {most}."
        checks.append(
            _check("Drifted pairs", f"{flagged}", f"at most {most}", flagged > most, "REVIEW", reason)
        )
    # With too few scores of its own, a run says nothing about the baseline.
    return (
        checks
        if baseline is None or worst(checks) == "COULD_NOT_EVALUATE"
        else checks + _against(new, baseline.dropna(), limits)
    )


def _against(new: "pd.Series[float]", old: "pd.Series[float]", limits: Limits) -> list[Check]:
    shared = new.index.intersection(old.index).sort_values()
    reason = f"The baseline shares only {len(shared)} scored questions with this run. Accept a newer run."
    few = len(shared) < MIN_CASES
    overlap = _check(
        "Shared questions", f"{len(shared)}", f"at least {MIN_CASES}", few, "COULD_NOT_EVALUATE", reason
    )
    if few:
        return [overlap]
    after, before = new[shared].to_numpy(float), old[shared].to_numpy(float)
    drop, p = paired_drop(before, after)
    dropped = not _over(MIN_DROP, drop)
    paired = _check(
        "Drop on the same questions",
        f"{drop:z.3f} (p = {p:.2g})",
        f"under {MIN_DROP}, or p over {REVIEW_P} (blocks at {BLOCK_P})",
        dropped and p <= REVIEW_P,
        "BLOCK" if p <= BLOCK_P else "REVIEW",
        f"The same {len(shared)} questions dropped by {drop:.3f} on average (paired one-sided p = {p:.2g}).",
    )
    ks, growth = ks_gap(old.to_numpy(float), new.to_numpy(float))[0], new.std() - old.std()
    max_ks, max_growth = limits.max_ks, limits.max_std_increase
    shifted, wider = _over(ks, max_ks), _over(growth, max_growth)
    why = _explain_shift(before, after, max_ks) if shifted else ""
    moved = f"The scores moved: KS is {ks:.3f}, above max_ks, {max_ks:g}. {why}"
    grew = f"The standard deviation grew by {growth:.3f}; max_std_increase is {max_growth:g}."
    return [
        overlap,
        paired,
        _check("KS statistic", f"{ks:.3f}", f"at most {max_ks:g}", shifted, "REVIEW", moved),
        _check("Growth of the spread", f"{growth:+z.3f}", f"at most {max_growth:g}", wider, "REVIEW", grew),
    ]  # fmt: skip


def paired_drop(before: Floats, after: Floats) -> tuple[float, float]:
    """The mean drop, and the one-sided p of a paired t-test."""
    from scipy.special import stdtr

    drops = before - after
    mean, error = float(drops.mean()), float(drops.std(ddof=1) / np.sqrt(len(drops)))
    if error < 1e-12:
        return mean, 0.0 if _over(mean, 0) else 1.0
    return mean, float(stdtr(len(drops) - 1, -mean / error))


def ks_gap(old: Floats, new: Floats) -> tuple[float, float]:
    """The two-sample KS statistic, and the score at which the two distributions are that far apart."""
    points = np.unique(np.concatenate([old, new]))
    below_old, below_new = (np.searchsorted(np.sort(s), points, side="right") / len(s) for s in (old, new))
    gaps = np.abs(below_old - below_new)
    return float(gaps.max()), float(points[gaps.argmax()])


def _explain_shift(before: Floats, after: Floats, max_ks: float) -> str:
    ks = ks_gap(before, after)[0]
    if not _over(ks, max_ks):
        return f"It comes from questions that only one run scored: on the shared ones, KS is {ks:.3f}."
    drop, p = paired_drop(before, after)
    if p <= REVIEW_P and not _over(MIN_DROP, drop):
        return "The same questions dropped, so it does not look like noise."
    if paired_drop(after, before)[1] <= REVIEW_P:
        return f"It looks like an improvement: the same questions rose by {-drop:.3f}."
    chance = _ks_by_chance(before, after)
    if (chance >= ks - _ROUNDING).mean() <= REVIEW_P or not max_ks:
        return "Chance alone is unlikely to explain it."
    # KS noise shrinks with the square root of the number of questions.
    enough = 10 * ceil(len(before) * (np.quantile(chance, 0.99) / max_ks) ** 2 / 10)
    return (
        f"It looks like noise: with {len(before)} questions, an unchanged system exceeds this limit in about "
        f"{(chance > max_ks + _ROUNDING).mean():.0%} of runs. About {enough} questions would make that 1%."
    )


def _ks_by_chance(before: Floats, after: Floats) -> Floats:
    """If nothing changed, either of a question's two scores could have come from either run."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_SHUFFLES, len(before)))
    scores = np.concatenate([before, after])
    order = scores.argsort()
    gaps = np.hstack([signs, -signs])[:, order].cumsum(axis=1, dtype=np.int32)
    last_of_equals = np.append(np.diff(scores[order]) > 0, True)
    return np.asarray(np.abs(gaps[:, last_of_equals]).max(axis=1) / len(before))


def _over(value: float, limit: float) -> bool:
    # A value that equals its limit must not cross it by rounding.
    return bool(value > limit + _ROUNDING)


def _check(name: str, value: str, threshold: str, fails: bool, outcome: Outcome, reason: str) -> Check:
    return Check(name, value, threshold, outcome if fails else "PASS", reason)
