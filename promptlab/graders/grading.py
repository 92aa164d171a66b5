"""The four graders behind one call: two answers in, a judgment for each order out."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from promptlab.graders import entailment, keyless
from promptlab.graders.questions import criterion_request
from promptlab.graders.replies import read_pass, read_winner
from promptlab.graders.rules import RuleCheck
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.functions import Importer
from promptlab.inputs.prompts import Case
from promptlab.inputs.settings import Model
from promptlab.models.loop import together
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.stats.verdicts import MARGIN, PASS_FAIL_MARGIN


@dataclass(frozen=True, slots=True)
class Pair:
    """One case's two answers, and the instructions that both were given."""

    case: Case
    baseline: str
    candidate: str
    instructions: str
    repeat: int


@dataclass(frozen=True, slots=True)
class Judgment:
    """One order's result. With a pass-or-fail grader, the reason is about the answer that is first."""

    score: float | None = None
    reason: str | None = None
    error: str | None = None
    a_pass: float | None = None
    b_pass: float | None = None
    identical: bool = False
    candidate_failed: bool = False
    judge: str | None = None
    dropped: str = ""


class Grader:
    """Grades one dimension."""

    def __init__(
        self, dimension: Dimension, judge: Model, cases: pd.DataFrame, importer: Importer, folder: Path
    ) -> None:
        self.dimension, self._judge = dimension, judge
        owner = f'the rule of dimension "{dimension.id}"'
        self._rule = dimension.rule and RuleCheck(dimension.rule, cases, importer, folder, owner)
        self.paid = not (self._rule or judge.local)
        self.pass_fail = not self.paid or dimension.grader == "judge"
        self.margin = dimension.margin or (PASS_FAIL_MARGIN if self.pass_fail else MARGIN)

    async def grade(self, session: Session, pair: Pair) -> tuple[Judgment, Judgment]:
        """The judgment with the baseline first, and the one with the candidate first."""
        same = pair.baseline == pair.candidate
        if same and self.paid:
            tie = Judgment(0.5, "The answers are identical.", identical=True)
            return tie, tie
        if not self.pass_fail:
            orders = [[pair.baseline, pair.candidate], [pair.candidate, pair.baseline]]
            first, second = await together(
                *(_caught(self._ask, session, pair, answers) for answers in orders)
            )
            return first, second
        answers = [pair.baseline] if same else [pair.baseline, pair.candidate]
        marks = await together(*(_caught(self._mark, session, pair, [answer]) for answer in answers))
        old, new = marks[0], marks[-1]
        if old.score is None or new.score is None:
            # An answer that crashes a rule is broken; a judge that fails is no fault of the answer.
            blamed = old.score is not None and not self.paid
            broken = Judgment(error=new.error or old.error, candidate_failed=blamed)
            return broken, broken
        score = 0.5 if old.score == new.score else float(old.score > new.score)
        return (
            replace(old, score=score, a_pass=old.score, b_pass=new.score, identical=same),
            replace(new, score=1 - score, a_pass=new.score, b_pass=old.score, identical=same),
        )

    async def _mark(self, session: Session, pair: Pair, answers: list[str]) -> Judgment:
        if self._rule:
            return Judgment(*await self._rule(pair.case, answers[0]))
        if self.paid:
            return await self._ask(session, pair, answers)
        by_reference = self.dimension.grader == "reference"
        found = await keyless.score(
            session, self._judge, pair.case, answers[0], against_reference=by_reference
        )
        return Judgment(float(found.value >= entailment.PASS), found.reason, judge=keyless.identity())

    async def _ask(self, session: Session, pair: Pair, answers: list[str]) -> Judgment:
        read = partial(read_pass if len(answers) == 1 else read_winner, answers=answers)
        request = criterion_request(
            self._judge, self.dimension, pair.case, pair.instructions, answers, pair.repeat
        )
        reply = await session.ask(request, read)
        return Judgment(*read(reply.text), judge=reply.model, dropped=reply.dropped)


async def _caught(
    work: Callable[[Session, Pair, list[str]], Awaitable[Judgment]],
    session: Session,
    pair: Pair,
    answers: list[str],
) -> Judgment:
    try:
        return await work(session, pair, answers)
    except CallError as error:
        return Judgment(error=error.message)
