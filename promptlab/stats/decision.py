"""One decision from the verdicts on all dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass

from promptlab.stats.verdicts import Reading

RANKING = ["BETTER", "TIED", "INCONCLUSIVE", "INSUFFICIENT_EVIDENCE", "MIXED", "WORSE"]
"""Decisions from the most to the least fit to ship."""


@dataclass(frozen=True)
class Decision:
    """The decision, a sentence that says which rule gave it, and whether no dimension got worse."""

    name: str
    reason: str
    no_worse: bool


def decide(
    readings: Mapping[str, Reading], if_failures_lose: Mapping[str, Reading] | None = None
) -> Decision:
    """Decide. A favourable decision must also hold with the candidate's failures counted as losses."""
    name, reason = _first_match(readings)
    worst = if_failures_lose or readings
    if name in ("BETTER", "TIED") and _first_match(worst)[0] != name:
        reason = (
            f"The candidate would be {name.lower()}, but not once the cases that only it failed to answer "
            "count as losses."
        )
        name = "INCONCLUSIVE"
    no_worse = all(r.verdict in ("BETTER", "TIED") for r in (*readings.values(), *worst.values()))
    return Decision(name, reason, no_worse)


def _first_match(readings: Mapping[str, Reading]) -> tuple[str, str]:
    def having(verdict: str, *, confirmed: bool = False) -> str:
        names = [d for d, r in readings.items() if r.verdict == verdict and r.confirmed >= confirmed]
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

    gains, harms = having("BETTER", confirmed=True), having("WORSE", confirmed=True)
    if gains and harms:
        return "MIXED", f"The candidate is confirmed better on {gains}, and confirmed worse on {harms}."
    if harms:
        return "WORSE", f"The candidate is confirmed worse on {harms}, with no confirmed gain."
    if thin := having("INSUFFICIENT_EVIDENCE"):
        return "INSUFFICIENT_EVIDENCE", f"There are too few usable cases to judge {thin}."
    if gains and not having("WORSE"):
        return (
            "BETTER",
            f"The candidate is confirmed better on {gains}, and no dimension is shown to be worse.",
        )
    if all(r.verdict == "TIED" for r in readings.values()):
        return "TIED", "The two are tied on every dimension: any difference is within the margin."
    if gains:
        return (
            "INCONCLUSIVE",
            f"The candidate is confirmed better on {gains}, but may be worse on {having('WORSE')}.",
        )
    return "INCONCLUSIVE", "No gain or loss is confirmed, and not every dimension is shown to be tied."
