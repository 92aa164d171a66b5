"""One decision from the verdicts on all dimensions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from promptlab.stats.verdicts import Estimate

ANSWERED = ("answered", "answered at all")
"""The name of the dimension of giving an answer, and its name where the user has taken the first."""
RANKING = ["BETTER", "TIED", "INCONCLUSIVE", "INSUFFICIENT_EVIDENCE", "MIXED", "WORSE"]
"""Decisions from the most to the least fit to ship."""


@dataclass(frozen=True)
class Decision:
    """The decision, the sentences that explain it, and whether every dimension is safe."""

    name: str
    reason: str
    no_worse: bool = False


def decide(
    seen: Mapping[str, Estimate],
    at_worst: Mapping[str, Estimate] | None = None,
    answering: Collection[str] = (),
) -> Decision:
    """Decide. A favourable decision must also hold ``at_worst``, with the missing cases against it."""
    at_worst = at_worst or seen
    # A gain in answering that does not hold at worst is only the baseline's outage.
    credited = {name: at_worst[name] if name in answering else e for name, e in seen.items()}
    gains, harms = _confirmed(credited, "BETTER"), _confirmed(seen, "WORSE")
    if gains and harms:
        reason = f"The candidate is confirmed better on {gains}, and confirmed worse on {harms}."
        return Decision("MIXED", reason)
    if harms:
        return Decision("WORSE", f"The candidate is confirmed worse on {harms}, with no confirmed gain.")
    if thin := {name: e.doubt for name, e in seen.items() if e.verdict == "INSUFFICIENT_EVIDENCE"}:
        return Decision("INSUFFICIENT_EVIDENCE", f"There is too little to go on for {_explained(thin)}.")

    doubts = {name: doubt for name, e in seen.items() if (doubt := e.doubt or at_worst[name].doubt)}
    if doubts:
        lead = "No gain is confirmed, and the candidate"
        if gains:
            lead = f"The candidate is better on {gains}, but"
        return Decision("INCONCLUSIVE", f"{lead} is not shown to be safe on {_explained(doubts)}.")
    # At worst there may be too few labels left to correct a gain, so it must have been seen as well.
    gained = {name: at_worst[name] for name, e in seen.items() if e.verdict == "BETTER" and e.confirmed}
    if sure := _confirmed(gained, "BETTER"):
        name, reason = "BETTER", f"The candidate is confirmed better on {sure}, and safe on every dimension."
    elif gains:
        name = "INCONCLUSIVE"
        reason = f"The candidate would be better on {gains}, but not if the missing cases went against it."
    elif all(estimate.verdict == "TIED" for estimate in seen.values()):
        name, reason = "TIED", "The two are tied on every dimension: any difference is within the margin."
    else:
        name, reason = "INCONCLUSIVE", "No gain is confirmed, but the candidate is safe on every dimension."
    return Decision(name, reason, no_worse=True)


def joined(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _confirmed(estimates: Mapping[str, Estimate], verdict: str) -> str:
    return joined([name for name, e in estimates.items() if e.verdict == verdict and e.confirmed])


def _explained(doubts: Mapping[str, str]) -> str:
    sharing: dict[str, list[str]] = {}
    for name, doubt in doubts.items():
        sharing.setdefault(doubt, []).append(name)
    return joined([f"{joined(names)} ({doubt})" for doubt, names in sharing.items()])
