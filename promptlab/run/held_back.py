"""Which of the cases a run may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from promptlab.errors import PromptlabError
from promptlab.inputs.prompts import Case
from promptlab.report.page import count
from promptlab.run.history import history
from promptlab.run.setup import Setup
from promptlab.stats.stopping import uniform_hash

FEWEST_IN_A_PART = 15


@dataclass(frozen=True)
class Part:
    """The cases that a run uses. ``uses`` counts the runs that saw the held-back ones, this one included."""

    name: str
    cases: list[Case]
    uses: int
    notes: list[str]
    unconfirmed: bool = False

    def about(self) -> dict[str, Any]:
        return {
            "part": self.name,
            "held_back_uses": self.uses,
            "notes": self.notes,
            "unconfirmed": self.unconfirmed,
        }


def nearest_share(cases: Sequence[Case], share: float) -> float:
    """The share nearest to this one that leaves enough units in each part, if any does."""
    lots = sorted(uniform_hash(unit, "held back") for unit in {case.unit for case in cases})
    if len(lots) < 2 * FEWEST_IN_A_PART:
        return share
    return min(max(share, lots[FEWEST_IN_A_PART]), lots[-FEWEST_IN_A_PART])


def choose_part(setup: Setup, *, confirm: bool) -> Part:
    """Cases are held back from iteration, to confirm the chosen prompt on ones that it was not fitted to."""
    experiment, cases = setup.experiment, setup.cases
    if not experiment.held_back:
        if confirm:
            raise PromptlabError(
                f"{experiment.name} holds no cases back. Add `held_back: true`, iterate, and then confirm."
            )
        return Part("all", cases, 0, [])
    held = [case for case in cases if uniform_hash(case.unit, "held back") < experiment.held_back]
    rest = [case for case in cases if uniform_hash(case.unit, "held back") >= experiment.held_back]
    if min(len(held), len(rest)) < FEWEST_IN_A_PART:
        note = (
            f"Unconfirmed: {count(len(cases), 'case')} are too few to hold some back: they split "
            f"{len(rest)} to {len(held)}, and each part needs {FEWEST_IN_A_PART}. Add cases, or remove "
            "`held_back`."
        )
        return Part("all", cases, 0, [note], unconfirmed=True)
    # A run on all the cases saw the held-back ones too.
    uses = sum(a.kind != "gate" and a.about.part != "iteration" for a in history(experiment))
    if confirm:
        wear = " Each use makes them less of a fresh test." if uses else ""
        note = f"These are the {len(held):,} held-back cases, now used {count(uses + 1, 'time')}.{wear}"
        return Part("held-back", held, uses + 1, [note])
    note = (
        f"Unconfirmed: these are the {len(rest):,} iteration cases. Confirm the prompt that you choose "
        f"on the {len(held):,} held back, so far used {count(uses, 'time')}."
    )
    return Part("iteration", rest, uses, [note], unconfirmed=True)
