"""Cases kept back from iteration, to confirm the chosen prompt on ones that it was not fitted to."""

from dataclasses import dataclass

from promptlab.errors import PromptlabError
from promptlab.inputs.prompts import Case
from promptlab.report.page import count
from promptlab.stats.sampling import lot
from promptlab.workflows.runs import history
from promptlab.workflows.study import Study

FEWEST_IN_A_PART = 15


@dataclass(frozen=True)
class Part:
    """The cases that a run uses. ``uses`` counts the runs that saw the held-back ones, this one included."""

    name: str
    cases: list[Case]
    uses: int = 0
    note: str = ""


def choose_part(study: Study, *, confirm: bool) -> Part:
    experiment, cases = study.experiment, study.cases
    if not experiment.held_back:
        if confirm:
            raise PromptlabError(
                f"{experiment.name} holds no cases back. Add `held_back: true`, iterate, and then confirm."
            )
        return Part("all", cases)
    held = {case.id for case in cases if lot(case.id, "held back") < experiment.held_back}
    if min(len(held), len(cases) - len(held)) < FEWEST_IN_A_PART:
        note = (
            f"Unconfirmed: {count(len(cases), 'case')} are too few to hold some back, since each part needs "
            f"{FEWEST_IN_A_PART}."
        )
        return Part("all", cases, note=note)
    # A run on all the cases saw the held-back ones too.
    uses = (
        sum(not attempt.is_gate and attempt.about.part != "iteration" for attempt in history(experiment))
        + confirm
    )
    if confirm:
        wear = " Each use makes them less of a fresh test." if uses > 1 else ""
        note = f"These are the {len(held):,} held-back cases, now used {count(uses, 'time')}.{wear}"
    else:
        note = (
            f"Unconfirmed: these are the {len(cases) - len(held):,} iteration cases. Confirm the prompt that "
            f"you choose on the {len(held):,} held back, so far used {count(uses, 'time')}."
        )
    return Part(
        "held-back" if confirm else "iteration",
        [case for case in cases if (case.id in held) == confirm],
        uses,
        note,
    )
