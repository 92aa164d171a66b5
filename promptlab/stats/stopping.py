"""Stopping early: a seeded order of the cases, and ``look``, which the engine calls between its rounds."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, sqrt
from statistics import NormalDist
from typing import Literal

from promptlab.stats.intervals import ALPHA
from promptlab.stats.verdicts import MAX_MISSING, ROUNDING, Finding, Preference, Sampling

FIRST_ROUND = 20


def uniform_hash(case_id: str, purpose: str) -> float:
    """A number in [0, 1) that is as good as random, and fixed for this id and purpose."""
    digest = hashlib.sha256(f"{purpose}\0{case_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def rounds(ids: Sequence[str], seed: int) -> Iterator[list[int]]:
    """Positions of the cases in a seeded random order, in rounds that each add a quarter.

    Stopping only between rounds keeps the result apart from the order in which replies arrive.
    """
    order = sorted(range(len(ids)), key=lambda position: uniform_hash(ids[position], f"order {seed}"))
    start = 0
    while start < len(order):
        end = start + max(FIRST_ROUND, ceil(start / 4))
        yield order[start:end]
        start = end


Goal = Literal["better", "no-worse", "blame"]
Kind = Literal["graded", "measure", "answered", "always answered", "every case", "labelled"]

# A side that fails on 9% of cases gets through 20 one time in seven, and through this many one time in forty.
_ALWAYS_ANSWERS = 40
# We give up on a verdict that the remaining cases have less than this chance to confirm. That can only lose
# a verdict, never make one.
_GAIN_CHANCE, _CULPRIT_CHANCE, _NEXT_CULPRIT_CHANCE = 0.1, 0.03, 0.2
_z = NormalDist().inv_cdf


@dataclass(frozen=True)
class Lane:
    """One dimension of one candidate, after a ``share`` of the cases."""

    metric: Preference
    find: Callable[[Preference], Finding]
    share: float
    paid: bool = True
    kind: Kind = "graded"
    stopped: Sampling | None = None

    @cached_property
    def early(self) -> Finding:
        return self.find(replace(self.metric, sampling="stopped"))

    @cached_property
    def plain(self) -> Finding:
        """What a run of only these cases would say."""
        return self.find(self.metric)

    def shows(self, verdict: str) -> bool:
        if self.kind in ("labelled", "always answered"):
            return False
        return all(e.verdict == verdict and e.confirmed for e in (self.early.final, self.early.worst))

    @property
    def safe(self) -> bool:
        return self.kind == "always answered" or (self.early.safe and self.plain.safe)

    def out_of_reach(self, direction: int, chance: float) -> bool:
        """Whether all the cases have less than that chance to confirm a gain (1) or a loss (-1)."""
        now = self.plain.final
        gain = 1 - now.value if self.kind == "measure" else now.value - 0.5
        error = (now.high - now.low) / 2 / _z(1 - ALPHA)
        needed = _z(1 - ALPHA / self.metric.family) * error * sqrt(self.share)
        return direction * gain + _z(1 - chance) * error * sqrt(1 - self.share) <= needed


def look(field: Sequence[Sequence[Lane]], goal: Goal = "better") -> list[list[Sampling | None]]:
    """Why each lane stops, or None if it goes on. ``field`` has each candidate's, or in blame each edit's."""
    harmed = [any(lane.shows("WORSE") for lane in lanes) for lanes in field]
    if goal == "blame":
        return [_stops(lanes, goal, any(harmed)) for lanes in field]
    stops = [_stops(lanes, goal, any(lane.shows("BETTER") for lane in lanes)) for lanes in field]
    finished = [lanes for lanes, own in zip(field, stops, strict=True) if all(own)]
    for lanes, own, loses in zip(field, stops, harmed, strict=True):
        # A few failed calls must not pass for an outage because their run was cut short.
        if all(own) or any(lane.early.tally.too_many_missing for lane in lanes):
            continue
        # Someone must be left to lead, and under "no-worse" any safe candidate may: the cheapest does.
        if loses and not all(harmed):
            own[:] = ["harmful"] * len(own)
        elif goal == "better" and any(_outruns(rival, lanes) for rival in finished):
            own[:] = ["outrun"] * len(own)
    return stops


def _stops(lanes: Sequence[Lane], goal: Goal, found: bool) -> list[Sampling | None]:
    """``found`` says that a gain of this candidate's is confirmed, or in blame a culprit."""
    stops = [lane.stopped or _stop(lane, goal, found) for lane in lanes]
    # While the answers are fetched anyway, what is free to grade goes on.
    return [stop if lane.paid or all(stops) else None for lane, stop in zip(lanes, stops, strict=True)]


def _stop(lane: Lane, goal: Goal, found: bool) -> Sampling | None:
    tally = lane.early.tally
    if tally.n_missing * lane.share > MAX_MISSING * (tally.n_missing + tally.cases.n) + ROUNDING:
        return "exhausted"  # With this many missing, no more cases could give a verdict.
    if lane.kind == "always answered":
        return "exhausted" if tally.counts.n >= _ALWAYS_ANSWERS else None
    if lane.kind in ("every case", "labelled") or lane.early.final.verdict == "INSUFFICIENT_EVIDENCE":
        return None
    if lane.shows("WORSE"):
        return "stopped"
    if goal == "blame":
        chance = _NEXT_CULPRIT_CHANCE if found else _CULPRIT_CHANCE
        return "cleared" if lane.out_of_reach(-1, chance) else None
    if not lane.safe:
        return None
    if lane.shows("BETTER") or lane.kind == "answered":
        return "stopped"
    if found:
        return "decided"
    # However many cases are left, a gain of under half the margin is not worth them.
    small = lane.early.final.high <= 0.5 + lane.metric.margin / 2
    return "futile" if small or lane.out_of_reach(1, _GAIN_CHANCE) else None


def _outruns(rival: Sequence[Lane], lanes: Sequence[Lane]) -> bool:
    """Whether the rival is shown BETTER, with a mean preference above even the top of these intervals."""
    better = any(lane.shows("BETTER") for lane in rival) and all(lane.safe for lane in rival)
    pairs = zip(rival, lanes, strict=True)
    return (
        better and sum(a.plain.final.value - b.plain.final.high for a, b in pairs if a.kind == "graded") > 0
    )
