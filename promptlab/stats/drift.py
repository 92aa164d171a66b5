"""The gate's checks: a run's scores against fixed limits and against a baseline run."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import numpy as np
import pandas as pd

from promptlab.stats.outcomes import Floats
from promptlab.stats.verdicts import MAX_MISSING, MIN_CASES, ROUNDING, PassRate, too_many_missing

Outcome = Literal["PASS", "REVIEW", "BLOCK", "COULD_NOT_EVALUATE"]
SEVERITY: list[Outcome] = ["PASS", "REVIEW", "BLOCK", "COULD_NOT_EVALUATE"]

MIN_DROP, BLOCK_P, REVIEW_P = 0.01, 0.01, 0.025
FALL, ASK_AGAIN = 0.3, 7
"""A fall of one question that needs review, and how many fresh answers must stay down to rule out luck."""

_SWAPS = 1000


class Limits(Protocol):
    acceptable_variance: float
    min_mean: float
    max_ks: float
    max_std_increase: float
    max_flagged: int | None
    chance: float


@dataclass(frozen=True)
class Check:
    """One check with its value and threshold. ``reason`` is what to say when it does not pass."""

    name: str
    value: str
    threshold: str
    outcome: Outcome
    reason: str = ""


def beside(value: float, limit: float, digits: int) -> str:
    """The value with enough digits to show which side of the limit it is on."""
    while digits < 9 and (round(value, digits) < limit) != (value < limit):
        digits += 1
    return f"{value:.{digits}f}"


def worst(checks: list[Check]) -> Outcome:
    return max((check.outcome for check in checks), key=SEVERITY.index)


def run_checks(
    scores: pd.Series[float],
    baseline: pd.Series[float] | None,
    limits: Limits,
    recovered: Collection[str] = (),
) -> list[Check]:
    """Every check of the similarity scores. Both series are indexed by question id; NaN is unscored.

    ``recovered`` names the questions that fell, and came back up when they were asked again.
    """
    new = scores.dropna()
    checks = list(_alone(new, len(scores) - len(new), limits))
    # With too few scores of its own, a run says nothing about the baseline.
    if baseline is None or worst(checks) == "COULD_NOT_EVALUATE":
        return checks
    checks += _against(new, baseline.dropna(), limits)
    if worst(checks) == "COULD_NOT_EVALUATE":
        return checks

    return [*checks, *_lost(scores, baseline, limits, recovered)]


def fallen(scores: pd.Series[float], baseline: pd.Series[float], limits: Limits) -> list[str]:
    """The questions that were acceptable, and are now much lower."""
    before = baseline.reindex(scores.index)
    fell = (before >= limits.acceptable_variance) & (before - scores >= FALL - ROUNDING)
    return scores.index[fell].tolist()


def _alone(new: pd.Series[float], missing: int, limits: Limits) -> Iterator[Check]:
    n = len(new)
    outcome: Outcome = "COULD_NOT_EVALUATE" if n < MIN_CASES else "PASS"
    reason = f"Only {n} pairs were scored; the gate needs {MIN_CASES}."
    yield Check("Scored pairs", f"{n}", f"at least {MIN_CASES}", outcome, reason)

    outcome = "COULD_NOT_EVALUATE" if too_many_missing(missing, n) else "PASS"
    reason = f"{missing} of {n + missing} pairs are unscored: over {MAX_MISSING:.0%}."
    yield Check("Unscored pairs", f"{missing}", f"at most {MAX_MISSING:.0%}", outcome, reason)
    if n:
        mean = new.mean()
        outcome = "BLOCK" if _over(limits.min_mean, mean) else "PASS"
        shown = beside(round(mean, 9), limits.min_mean, 3)
        reason = f"The mean similarity, {shown}, is below min_mean, {limits.min_mean:g}."
        yield Check("Mean", shown, f"at least {limits.min_mean:g}", outcome, reason)
    if limits.max_flagged is not None:
        flagged = int((new < limits.acceptable_variance).sum())
        outcome = "REVIEW" if flagged > limits.max_flagged else "PASS"
        reason = f"{flagged} of {n} pairs drifted; max_flagged is {limits.max_flagged}."
        yield Check("Drifted pairs", f"{flagged}", f"at most {limits.max_flagged}", outcome, reason)


def _against(new: pd.Series[float], old: pd.Series[float], limits: Limits) -> Iterator[Check]:
    shared = new.index.intersection(old.index).sort_values()
    outcome: Outcome = "COULD_NOT_EVALUATE" if len(shared) < MIN_CASES else "PASS"
    reason = f"The baseline shares only {len(shared)} scored questions with this run. Accept a newer run."
    yield Check("Shared questions", f"{len(shared)}", f"at least {MIN_CASES}", outcome, reason)
    if outcome != "PASS":
        return
    before, after = old[shared].to_numpy(float), new[shared].to_numpy(float)
    drop, p = paired_drop(before, after)
    if drop >= MIN_DROP - ROUNDING and p <= REVIEW_P:
        outcome = "BLOCK" if p <= BLOCK_P else "REVIEW"
    yield Check(
        "Drop on the same questions",
        f"{drop:z.3f} (p = {p:.2g})",
        f"under {MIN_DROP}, or p over {REVIEW_P} (blocks at {BLOCK_P})",
        outcome,
        f"The same {len(shared)} questions dropped by {drop:.3f} on average (paired one-sided p = {p:.2g}).",
    )
    if limits.chance == 1:
        before, after = old.to_numpy(float), new.to_numpy(float)
    yield from _shape(before, after, limits)


def _lost(
    scores: pd.Series[float], baseline: pd.Series[float], limits: Limits, recovered: Collection[str]
) -> Iterator[Check]:
    gone = int((~baseline.index.isin(scores.index)).sum())
    outcome: Outcome = "REVIEW" if too_many_missing(gone, len(baseline) - gone) else "PASS"
    reason = f"{gone} of the baseline's {len(baseline)} questions are no longer asked."
    yield Check("Questions dropped", f"{gone}", f"at most {MAX_MISSING:.0%}", outcome, reason)

    down = [str(question) for question in fallen(scores, baseline, limits) if question not in recovered]
    n, named = len(down), ", ".join(down[:5]) + (" and more" if len(down) > 5 else "")
    reason = f"{n} of the answers that were acceptable fell by {FALL} or more, and stayed down: {named}."
    yield Check("Answers that broke", f"{n}", "none", "REVIEW" if down else "PASS", reason)


def _shape(before: Floats, after: Floats, limits: Limits) -> Iterator[Check]:
    """KS and the spread. Unless ``chance`` is 1, they count only for the worse, and beyond luck."""
    ks, growth = ks_gap(before, after)[0], float(after.std(ddof=1) - before.std(ddof=1))
    shifted, wider = _over(ks, limits.max_ks), _over(growth, limits.max_std_increase)
    unless = "" if limits.chance == 1 else ", or no worse than chance"
    if unless and (shifted or wider):
        # If nothing changed, either of a question's two scores could have come from either run.
        swapped = np.random.default_rng(0).random((_SWAPS, len(before))) < 0.5
        swapped[0] = False
        sinking = _downward_ks(before, after, swapped)
        shifted = _over(sinking[0], limits.max_ks) and _rare(sinking, limits.chance)
        growths = np.where(swapped, before, after).std(1) - np.where(swapped, after, before).std(1)
        wider = wider and _over(_lowest(before), _lowest(after)) and _rare(growths, limits.chance)

    reason = f"The scores moved: KS is {ks:.3f}, above max_ks, {limits.max_ks:g}."
    threshold = f"at most {limits.max_ks:g}{unless}"
    yield Check("KS statistic", f"{ks:.3f}", threshold, "REVIEW" if shifted else "PASS", reason)
    reason = f"The standard deviation grew by {growth:.3f}; max_std_increase is {limits.max_std_increase:g}."
    threshold = f"at most {limits.max_std_increase:g}{unless}"
    yield Check("Growth of the spread", f"{growth:+z.3f}", threshold, "REVIEW" if wider else "PASS", reason)


def dimension_check(
    name: str, scores: pd.DataFrame, before: pd.Series[float], *, required: bool, floor: float | None
) -> Check:
    """One pass-or-fail dimension. ``before`` has the baseline's scores on it by question id, if any."""
    rate = PassRate(floor).estimate(scores)
    shown = "none graded" if np.isnan(rate.value) else f"{rate.value:.0%} pass"
    needs = "all pass" if required else "no drop" if floor is None else f"at least {floor:.0%}"
    check = partial(Check, name, shown, needs)
    failing = scores["id"][scores["value"] < 1].nunique()
    ungraded = scores["id"][scores["value"].isna()].nunique()
    n = scores["id"].nunique()
    if required and failing:
        return check("BLOCK", f"{name} is required, and {failing} of {n} answers fail it.")
    if too_many_missing(ungraded, n - ungraded):
        return check("COULD_NOT_EVALUATE", f"{ungraded} of {n} answers lack a grade on {name}.")
    if required and ungraded:
        return check("BLOCK", f"{name} is required, and {ungraded} of {n} answers lack a grade.")
    if not rate.safe:
        return check("BLOCK", f"On {name}, {rate.doubt}.")

    after = scores["value"].fillna(0).groupby(scores["id"]).mean()
    shared = after.index.intersection(before.dropna().index)
    if len(shared) >= MIN_CASES:
        drop, p = paired_drop(before[shared].to_numpy(float), after[shared].to_numpy(float))
        if drop >= MIN_DROP and p <= BLOCK_P:
            reason = f"On the same questions, the pass rate of {name} dropped by {100 * drop:.0f} points."
            return check("REVIEW", reason)
    return check("PASS")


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


def _downward_ks(before: Floats, after: Floats, swapped: np.ndarray) -> Floats:
    """For each row of swaps, how far the share of new scores below some level exceeds that of old ones."""
    signs = np.where(swapped, -1, 1).astype(np.int8)
    scores = np.concatenate([after, before])
    order = scores.argsort()
    gaps = np.hstack([signs, -signs])[:, order].cumsum(axis=1, dtype=np.int32)
    last_of_equals = np.append(np.diff(scores[order]) > 0, True)
    return np.asarray(gaps[:, last_of_equals].max(axis=1) / len(before))


def _rare(statistics: Floats, chance: float) -> bool:
    """Whether the first, which is the one observed, is among the highest."""
    return bool((statistics >= statistics[0] - ROUNDING).mean() <= chance)


def _lowest(scores: Floats) -> float:
    """The mean of the worst quarter. A spread that grows because some answers rose leaves it alone."""
    return float(np.sort(scores)[: len(scores) // 4].mean())


def _over(value: float, limit: float) -> bool:
    return bool(value > limit + ROUNDING)
