"""The metrics, and the verdict on one dimension."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

import pandas as pd

from promptlab.stats.calibration import MIN_LABELS, Calibration
from promptlab.stats.intervals import (
    ALPHA,
    N_RESAMPLES,
    SAFE_ALPHA,
    Counts,
    betting_interval,
    bootstrap_interval,
    more_cases,
    more_cases_for_safety,
    rate_interval,
)

Verdict = Literal["BETTER", "WORSE", "TIED", "INCONCLUSIVE", "INSUFFICIENT_EVIDENCE"]
Sampling = Literal["fixed", "exhausted", "stopped", "futile", "decided", "harmful", "outrun", "cleared"]
"""How a dimension's run ended: with no early looks, in spite of them, or for one of ``STOP_REASONS``."""
Interval = Callable[[float], tuple[float, float]]
"""The bounds, given the error on each side."""

MIN_CASES, ADVISED_CASES, MAX_MISSING = 10, 30, 0.10
MARGIN, PASS_FAIL_MARGIN = 0.10, 0.05
MOSTLY_FLIPPING = 0.5
ROUNDING = 1e-9
"""A value that equals its limit must not cross it by rounding."""

STOP_REASONS: dict[Sampling, str] = {
    "stopped": "it was settled",
    "futile": "it was shown safe, and a confirmed gain was out of reach",
    "decided": "it was shown safe, and a gain was already confirmed on another dimension",
    "harmful": "the candidate was dropped for a confirmed loss",
    "outrun": "the candidate was dropped, being well behind one that is confirmed better",
    "cleared": "more cases were unlikely to show harm",
}
# A run that may stop early splits its error between all the early looks and the last one.
_ERROR_SHARE: dict[Sampling, float] = {"fixed": 1.0, "exhausted": 0.8, **dict.fromkeys(STOP_REASONS, 0.2)}


@dataclass(frozen=True)
class Estimate:
    """A metric's value, its 95% interval, and what they show."""

    value: float
    low: float
    high: float
    verdict: Verdict = "INCONCLUSIVE"
    confirmed: bool = False
    note: str = ""
    doubt: str = ""
    """Why it is not shown to be safe, as a clause for the headline."""

    @property
    def safe(self) -> bool:
        return not self.doubt


class Metric(Protocol):
    def estimate(self, scores: pd.DataFrame) -> Estimate:
        """From one dimension's rows, each with a ``unit`` and a ``value``."""


@dataclass(frozen=True)
class PassRate:
    """The share of one side's answers that pass. To meet ``floor``, an ungraded one counts as failing."""

    floor: float | None = None

    def estimate(self, scores: pd.DataFrame) -> Estimate:
        units = scores["value"].groupby(scores["unit"]).mean().dropna()
        lowest = scores["value"].fillna(0).groupby(scores["unit"]).mean().mean()
        doubt = ""
        if self.floor is not None and lowest < self.floor - ROUNDING:
            doubt = f"{lowest:.1%} of the answers pass, and min_pass_rate is {self.floor:.1%}"
        return Estimate(float(units.mean()), *rate_interval(units.sum(), len(units)), doubt=doubt)


@dataclass(frozen=True)
class Tally:
    """One dimension's outcomes. ``counts`` is of units, in which related cases are averaged."""

    counts: Counts
    n_missing: int = 0
    n_flipped: int = 0
    n_identical: int = 0
    by_case: Counts | None = None
    nothing_passes: bool = False
    n_one_order: int = 0

    @classmethod
    def of(cls, outcomes: pd.DataFrame) -> Tally:
        values = outcomes["value"]
        by_case = counts = Counts.of(values.to_numpy(float))
        if not outcomes["unit"].is_unique:
            counts = Counts.of(values.groupby(outcomes["unit"]).mean().to_numpy(float))
        identical = outcomes["identical"] & (values == 0.5)
        best = outcomes[["baseline_pass", "candidate_pass"]].max().max()
        return cls(
            counts,
            n_missing=len(values) - by_case.n,
            n_flipped=int(outcomes["flipped"].sum()),
            n_identical=int(identical.sum()),
            by_case=by_case,
            nothing_passes=bool(best == 0),
            n_one_order=int(outcomes["one_order"].sum()),
        )

    @property
    def cases(self) -> Counts:
        return self.by_case or self.counts

    @property
    def flip_rate(self) -> float:
        # Identical answers never reach the judge, so they say nothing for its consistency.
        return self.n_flipped / max(self.cases.n - self.n_identical, 1)

    @property
    def too_many_missing(self) -> bool:
        return too_many_missing(self.n_missing, self.cases.n)


def too_many_missing(missing: int, present: int) -> bool:
    return missing > MAX_MISSING * (missing + present) + ROUNDING


@dataclass(frozen=True)
class Preference:
    """The candidate's mean outcome against the baseline, where one half is no difference.

    ``family`` is the number of tests that share the error, and ``candidates`` how many share that of safety.
    """

    margin: float = MARGIN
    required: bool = False
    min_pass_rate: float | None = None
    sampling: Sampling = "fixed"
    family: int = 1
    candidates: int = 1
    alpha: float = ALPHA
    n_resamples: int = N_RESAMPLES
    seed: int = 0

    @property
    def stop_reason(self) -> str:
        """Why the run stopped before its last case, if it did."""
        return STOP_REASONS.get(self.sampling, "")

    @property
    def dropped(self) -> bool:
        return self.sampling in ("harmful", "outrun")

    def estimate(self, scores: pd.DataFrame) -> Estimate:
        return self.read(Tally.of(scores))

    def read(self, tally: Tally) -> Estimate:
        """The judge's verdict."""
        interval: Interval = partial(betting_interval, tally.counts)
        if not self.stop_reason:
            interval = partial(bootstrap_interval, tally.counts, n_resamples=self.n_resamples, seed=self.seed)
        found = self.verdict(tally.counts.preference, interval, tally)
        if found.verdict in ("TIED", "INCONCLUSIVE") and self._flips_could_hide_a_change(tally):
            doubt = f"the judge changed its answer with the order in {tally.flip_rate:.0%} of cases"
            note = f"{doubt.capitalize()}. That shows no tie: use a better judge."
            return replace(found, verdict="INCONCLUSIVE", note=note, doubt=doubt)
        if found.verdict == "INCONCLUSIVE" and not self.stop_reason:
            more = more_cases(tally.counts, self.margin)
            return replace(found, note=f"About {more:,} more cases would settle it.")
        return found

    def verdict(self, value: float, interval: Interval, tally: Tally) -> Estimate:
        """What a preference and its interval show, be they the judge's or corrected by people's labels."""
        alpha = self.alpha * _ERROR_SHARE[self.sampling]
        low, high = interval(alpha) if tally.counts.n else (0.0, 1.0)
        if self.required and tally.cases.losses:
            doubt = f"it is required, and the candidate newly fails it on {tally.cases.losses:,} of "
            doubt += f"{tally.cases.n:,} cases"
            return Estimate(value, low, high, "WORSE", True, f"{doubt.capitalize()}.", doubt)
        if lack := _lack_of_evidence(tally):
            return Estimate(value, low, high, "INSUFFICIENT_EVIDENCE", False, f"{lack.capitalize()}.", lack)
        if low > 0.5 or high < 0.5:
            strict_low, strict_high = interval(alpha / self.family)
            confirmed = strict_low > 0.5 or strict_high < 0.5
            note = "" if confirmed else f"Not confirmed: among {self.family} tests, this could be luck."
            if low > 0.5:
                return Estimate(
                    value, low, high, "BETTER", confirmed, note, self._doubt(value, interval, tally)
                )
            return Estimate(value, low, high, "WORSE", confirmed, note, _record(tally.counts))
        tied = 0.5 - self.margin <= low and high <= 0.5 + self.margin
        doubt = self._doubt(value, interval, tally)
        return Estimate(value, low, high, "TIED" if tied else "INCONCLUSIVE", doubt=doubt)

    def _doubt(self, value: float, interval: Interval, tally: Tally) -> str:
        if self.dropped:
            return self.stop_reason
        alpha = SAFE_ALPHA * _ERROR_SHARE[self.sampling] / self.candidates
        # The early looks let a few losses through, so the last is that much stricter about the value too.
        slack = self.margin * (0.45 if self.sampling == "exhausted" else 0.5)
        if value > 0.5 - slack + ROUNDING and interval(alpha)[0] >= 0.5 - self.margin:
            return ""
        more = more_cases_for_safety(tally.counts, self.margin, alpha)
        return f"{_record(tally.counts)}, and about {more:,} more cases would tell"

    def _flips_could_hide_a_change(self, tally: Tally) -> bool:
        # Where nearly all answers are identical, even a judge that flips on the rest can hide little.
        hidden = tally.n_flipped / tally.cases.n / 2
        lean = abs(tally.counts.preference - 0.5)
        return tally.flip_rate > MOSTLY_FLIPPING and lean + hidden > self.margin / 2


def _record(counts: Counts) -> str:
    return f"the candidate lost {counts.losses:,} of {counts.n:,} cases and won {counts.wins:,}"


def _lack_of_evidence(tally: Tally) -> str:
    n, cases = tally.counts.n, tally.cases.n
    if tally.n_one_order and (tally.too_many_missing or n < MIN_CASES):
        some = f"{tally.n_one_order:,} of {cases + tally.n_missing:,} cases"
        return f"{some} were judged in one order only: judge them again with model_a and model_b swapped"
    if tally.too_many_missing:
        return f"{tally.n_missing:,} of {cases + tally.n_missing:,} cases are missing: over {MAX_MISSING:.0%}"
    if tally.nothing_passes:
        return "every answer fails it, on both sides"
    if n < MIN_CASES:
        related = f", since the {cases:,} that are identical or related count once each" if cases > n else ""
        return f"fewer than {MIN_CASES} cases: there are {n}{related}"
    return ""


@dataclass(frozen=True)
class Finding:
    """All that is known about one dimension. The decision uses ``final`` and ``worst``."""

    tally: Tally
    metric: Preference
    raw: Estimate
    final: Estimate
    worst: Estimate
    """``final``, with each missing case at the worst value that it could have had."""
    calibration: Calibration | None = None
    corrected: Estimate | None = None

    @property
    def safe(self) -> bool:
        return self.final.safe and self.worst.safe

    @property
    def by_labels(self) -> bool:
        """Whether people's labels are enough to correct the verdict."""
        return self.calibration is not None and self.calibration.n_labels >= MIN_LABELS


def at_worst(outcomes: pd.DataFrame, *, required: bool = False) -> pd.DataFrame:
    """The outcomes if all that was not seen went against the candidate."""
    worst = outcomes["worst"].mask(outcomes["ungraded"], 0) if required else outcomes["worst"]
    return outcomes.assign(value=worst)


def find(outcomes: pd.DataFrame, metric: Preference) -> Finding:
    """Read one dimension's outcomes, and correct them by their ``label`` column if it has any."""
    tally = Tally.of(outcomes)
    raw = metric.read(tally)
    calibration, corrected = _correct(outcomes, outcomes["value"].isna(), tally, metric)
    final = worst = _final(raw, corrected)

    harsher = at_worst(outcomes, required=metric.required)
    if (unseen := harsher["value"] != outcomes["value"]).any():
        lowest = Tally.of(harsher)
        worst = _final(metric.read(lowest), _correct(harsher, unseen, lowest, metric)[1])
        if not worst.safe:
            doubt = (
                f"{unseen.sum():,} of {len(unseen):,} cases lack an answer or a grade, and could be losses"
            )
            worst = replace(worst, doubt=doubt)
    if metric.min_pass_rate is not None:
        rate = PassRate(metric.min_pass_rate).estimate(outcomes.assign(value=outcomes["worst_pass"]))
        final = replace(final, doubt=rate.doubt or final.doubt)
    return Finding(tally, metric, raw, final, worst, calibration, corrected)


def _correct(
    outcomes: pd.DataFrame, unseen: pd.Series[bool], tally: Tally, metric: Preference
) -> tuple[Calibration | None, Estimate | None]:
    if "label" not in outcomes or outcomes["label"][~unseen].isna().all():
        return None, None
    # Related cases count once here too: by a labelled one, if there is one.
    judged = outcomes[~unseen].sort_values("label", key=pd.isna, kind="stable").drop_duplicates("unit")
    calibration = Calibration.of(judged["outcome"], judged["label"], metric.n_resamples, metric.seed)
    # Cases that are taken at their worst need no correcting: they only thin out the rest.
    assumed = outcomes["value"][unseen].dropna()
    total = (~unseen).sum() + len(assumed)

    def thinned(preference: float) -> float:
        return float(preference * (1 - len(assumed) / total) + assumed.sum() / total)

    def interval(alpha: float) -> tuple[float, float]:
        low, high = calibration.interval(alpha)
        return thinned(low), thinned(high)

    found = metric.verdict(thinned(calibration.preference), interval, tally)
    if (short := MIN_LABELS - calibration.n_labels) > 0:
        note = f"Label {short} more at random, and the decision will use the corrected verdict."
        return calibration, replace(found, verdict="INSUFFICIENT_EVIDENCE", confirmed=False, note=note)
    if found.verdict == "INCONCLUSIVE":
        found = replace(found, note="More labels would narrow the corrected interval.")
    if not found.safe and not metric.required:
        found = replace(
            found, doubt=f"by people's labels, the preference for the candidate is {found.value:.0%}"
        )
    return calibration, found


def _final(raw: Estimate, corrected: Estimate | None) -> Estimate:
    if corrected is None or corrected.verdict == "INSUFFICIENT_EVIDENCE":
        return raw
    if raw.verdict == "WORSE" and raw.confirmed and corrected.safe:
        doubt = "the judge confirms a loss that people's labels dispute, so mend the judge or the description"
        return replace(corrected, doubt=doubt)
    return corrected
