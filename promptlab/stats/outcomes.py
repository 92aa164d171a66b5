"""From scores to one outcome for each case and dimension, for a candidate against a baseline."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

POINTS = {"loss": 0.0, "tie": 0.5, "win": 1.0}
"""What each outcome adds to the preference for the candidate."""

# Averaged repeats such as 0.1 and 0.9 miss an exact tie by rounding alone.
DIGITS = 12


class _Groups:
    """Means over the rows that share their keys, several times as quick as pandas gives them."""

    def __init__(self, codes: NDArray[np.integer[Any]]) -> None:
        self.codes = codes
        self.firsts = np.unique(codes, return_index=True)[1]

    def mean(self, values: Floats, among: Flags | bool = True) -> Floats:
        known = ~np.isnan(values) & among
        total = np.bincount(self.codes[known], values[known], len(self.firsts))
        count = np.bincount(self.codes[known], minlength=len(self.firsts))
        means: Floats = total / np.where(count > 0, count, np.nan)
        return means

    def any(self, flags: Flags) -> Flags:
        return np.bincount(self.codes[flags], minlength=len(self.firsts)) > 0


def scores_between(scores: pd.DataFrame, candidate: str, baseline: str) -> pd.DataFrame:
    """The scores from setting these two against each other."""
    names = [candidate, baseline]
    one, other = scores["variant"], scores["compared_with"]
    return scores[one.isin(names) & other.isin(names) & (one != other)]


def case_outcomes(scores: pd.DataFrame, candidate: str, baseline: str) -> pd.DataFrame:
    """Each case's ``value`` for the candidate, from 0 to 1: its mean over the repeats.

    ``worst`` is that value with all that was not seen going against the candidate, and ``worst_pass`` is
    its pass rate likewise. ``flipped`` marks orders that disagreed, and ``failed`` a case that only the
    candidate failed to answer.
    """
    scores = scores_between(scores, candidate, baseline)
    case = scores.groupby(["dimension", "id"], sort=False).ngroup().to_numpy()
    repeat, distinct = pd.factorize(scores["repeat"])
    repeats = _Groups(pd.factorize(case * len(distinct) + repeat)[0])
    ours = (scores["variant"] == candidate).to_numpy()
    each = _by_repeat(scores, repeats, ours)
    cases = _Groups(case[repeats.firsts])

    frame = scores[["id", "dimension", "unit"]].take(repeats.firsts[cases.firsts]).reset_index(drop=True)
    value = cases.mean(each["value"]).round(DIGITS)
    frame["outcome"] = np.select([value > 0.5, value == 0.5, value < 0.5], ["win", "tie", "loss"], "missing")
    frame["value"] = value
    frame["worst"] = cases.mean(each["worst"]).round(DIGITS)
    frame["flipped"] = cases.mean(each["flipped"]) >= 0.5
    frame["failed"] = cases.any(each["failed"])
    frame["ungraded"] = cases.any(each["ungraded"])
    frame["one_order"] = ~cases.any(~each["one_order"])
    frame["identical"] = ~cases.any(~each["identical"])
    frame["baseline_pass"] = cases.mean(each["baseline_pass"])
    frame["candidate_pass"] = cases.mean(each["candidate_pass"])
    frame["worst_pass"] = cases.mean(each["worst_pass"])
    if "amount" in scores:
        amount = scores["amount"].to_numpy(float)
        for name, among in (("baseline_amount", ~ours), ("candidate_amount", ours)):
            frame[name] = cases.mean(repeats.mean(amount, among))
    return frame


def _by_repeat(scores: pd.DataFrame, repeats: _Groups, ours: Flags) -> dict[str, Any]:
    value = scores["value"].to_numpy(float)
    alone = scores["against"].isna().to_numpy()
    failed = scores["failed"].to_numpy(bool)
    only_we_failed = repeats.any(failed & ours) & ~repeats.any(failed & ~ours)

    # Answers that were graded one by one differ by their scores.
    new, old = repeats.mean(value, alone & ours), repeats.mean(value, alone & ~ours)
    lowest_new = np.where(only_we_failed, 0, np.nan_to_num(new))
    highest_old = np.where(repeats.any(scores["error"].notna().to_numpy() & ~ours), 1, old)
    worst_alone = 0.5 + (lowest_new - np.nan_to_num(highest_old, nan=1)) / 2

    # Of two that were read side by side, one wins only if it does in both orders.
    lean = np.sign(value - 0.5) * np.where(ours, 1, -1)
    won, lost = (np.where(np.isnan(lean), np.nan, lean == side) for side in (1, -1))
    wins = np.array([repeats.mean(won, ~alone & order) for order in (ours, ~ours)])
    losses = np.array([repeats.mean(lost, ~alone & order) for order in (ours, ~ours)])
    paired = 0.5 + (wins.min(0) - losses.min(0)) / 2
    worst_paired = 0.5 + (np.nan_to_num(wins).min(0) - np.nan_to_num(losses, nan=1).min(0)) / 2
    first, second = np.sign(wins - losses)

    is_alone = repeats.any(alone)
    return {
        "value": np.where(is_alone, 0.5 + (new - old) / 2, paired),
        "worst": np.where(is_alone, worst_alone, np.where(only_we_failed, 0, worst_paired)),
        "flipped": np.where(np.isnan(paired), np.nan, first != second),
        "failed": only_we_failed,
        "ungraded": np.isnan(np.where(is_alone, new, paired)),
        "one_order": ~is_alone & (repeats.any(ours) != repeats.any(~ours)),
        "identical": repeats.any(scores["identical"].to_numpy(bool) & ours),
        "baseline_pass": old,
        "candidate_pass": new,
        "worst_pass": np.where(repeats.any(failed & ours), 0, np.nan_to_num(new)),
    }
