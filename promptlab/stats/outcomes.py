"""From comparison rows to one outcome for each case and dimension."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

POINTS = {"loss": 0.0, "tie": 0.5, "win": 1.0}
"""What each outcome adds to the preference for the candidate."""

# Averaged repeats such as 0.1 and 0.9 miss an exact tie by rounding alone.
_ROUNDING = 1e-12


def case_outcomes(rows: pd.DataFrame, candidate: str, baseline: str) -> pd.DataFrame:
    """Win, tie, loss or missing for the candidate, from the rows that compare the two names.

    A case is a win or a loss only if both orders agree. ``flipped`` marks orders that disagreed, and
    ``failed`` a case that only the candidate failed to answer.
    """
    leads = ((rows["model_a"] == candidate) & (rows["model_b"] == baseline)).to_numpy()
    follows = ((rows["model_a"] == baseline) & (rows["model_b"] == candidate)).to_numpy()
    rows, leads = rows[leads | follows], leads[leads | follows]
    case = rows.groupby(["dimension", "id"], sort=False).ngroup().to_numpy()
    frame = rows[["id", "dimension"]].iloc[np.unique(case, return_index=True)[1]].reset_index(drop=True)

    def mean(values: Floats) -> Floats:
        known = ~np.isnan(values)
        total = np.bincount(case[known], values[known], len(frame))
        count = np.bincount(case[known], minlength=len(frame))
        return total / np.where(count > 0, count, np.nan)

    def column(name: str) -> Floats:
        return rows[name].to_numpy(float, na_value=np.nan) if name in rows else np.full(len(rows), np.nan)

    lean = (column("score") - 0.5) * np.where(leads, 1, -1)
    first, second = (_side(mean(np.where(order, lean, np.nan))) for order in (leads, ~leads))
    missing = np.isnan(first + second)
    agreed = [missing, first + second == 2, first + second == -2]
    frame["outcome"] = np.select(agreed, ["missing", "win", "loss"], "tie")
    frame["flipped"] = ~missing & (first != second)
    frame["failed"] = mean(column("candidate_failed")) > 0
    frame["identical"] = mean(column("identical")) == 1
    a_pass, b_pass = column("a_pass"), column("b_pass")
    frame["baseline_pass"] = mean(np.where(leads, b_pass, a_pass))
    frame["candidate_pass"] = mean(np.where(leads, a_pass, b_pass))
    return frame


def _side(lean: Floats) -> Floats:
    return np.sign(np.where(np.abs(lean) < _ROUNDING, 0.0, lean))
