"""Precision and recall by class, and the exact test of whether one class or field got worse."""

import numpy as np
import pandas as pd

from promptlab.stats.outcomes import Floats

PARTS_ALPHA = 0.05
"""The one-sided error that a dimension's classes or fields share."""

# Differences are counted in twelfths, which is exact for up to four repeats.
_STEPS = 12


def class_figures(gold: pd.Series[str], given: pd.Series[str]) -> pd.DataFrame:
    """A row for each class in ``gold``. One that is never given has a precision of 0."""
    hits = (gold == given).groupby(gold).sum()
    wanted, offered = gold.value_counts(), given.value_counts().reindex(hits.index, fill_value=0)
    figures = {"precision": hits / offered, "recall": hits / wanted, "f1": 2 * hits / (wanted + offered)}
    return pd.DataFrame(figures, dtype=float).fillna(0)


def chance_of_loss(differences: Floats) -> float:
    """How often luck would give a total this low, if each difference were as likely to go the other way.

    With passes and failures alone, this is McNemar's exact test.
    """
    from scipy.special import bdtr

    differences = differences[np.abs(differences) > 1e-9]
    if not len(differences):
        return 1.0
    sizes = np.maximum(1, np.rint(np.abs(differences) * _STEPS)).astype(int)
    sizes //= np.gcd.reduce(sizes)
    chances = np.ones(1)
    for size, n in zip(*np.unique(sizes, return_counts=True), strict=True):
        spread = np.zeros(size * n + 1)
        spread[::size] = np.diff(bdtr(np.arange(n + 1), n, 0.5), prepend=0)
        chances = np.convolve(chances, spread)
    return float(chances[: sizes[differences > 0].sum() + 1].sum())
