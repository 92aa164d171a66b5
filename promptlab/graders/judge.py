"""The graders that ask a model, and the protocol by which a judge supplies them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from promptlab.errors import PromptlabError, listing
from promptlab.files import digest
from promptlab.graders import questions
from promptlab.graders.base import Grader, Output, Pointwise, Score, caught
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import Model
from promptlab.models.loop import together
from promptlab.models.request import Request
from promptlab.models.session import Session

SIMILARITY = Dimension(id="(similarity)", description="Means the same as the reference.", grader="reference")
"""The gate's own dimension."""

CERTAIN = 0.9
"""The gate records this and above as 1: KS would take a move from 0.997 to 0.992 for drift."""

_LEAD, _MOST_VOTES = 2, 6
# Each further vote is a request of its own, under a number that no repeat has.
_VOTE_NUMBERS = 1000


class Judge(Protocol):
    """What the rest of promptlab knows of a judge, hosted or keyless."""

    @property
    def model(self) -> Model: ...

    @property
    def writes(self) -> bool:
        """Whether it can write text of its own, such as dimensions."""

    def obstacle(self, dimension: Dimension, columns: Collection[str]) -> str | None:
        """Why it cannot grade this dimension, and the remedy."""

    def check(self, dimension: Dimension, case: Case) -> None:
        """Refuse a case on which it cannot grade this dimension."""

    def grades_alone(self, dimension: Dimension) -> bool:
        """Whether one answer can pass or fail this dimension, with no other beside it."""

    def grader(self, dimension: Dimension, instructions: Template, *, alone: bool) -> Grader:
        """With ``alone`` there is one answer, so it must pass or fail."""

    def similarity(self, prompt: str | None, threshold: float) -> tuple[Grader, str]:
        """The gate's grader, and a hash of its prompt."""


@dataclass(frozen=True)
class ModelJudge:
    """A chat model that is asked for each verdict."""

    model: Model
    writes: bool = True

    def obstacle(self, dimension: Dimension, columns: Collection[str]) -> str | None:
        return None

    def check(self, dimension: Dimension, case: Case) -> None:
        """It reads any language, and needs no context."""

    def grades_alone(self, dimension: Dimension) -> bool:
        # A floor on the pass rate asks for a pass or a fail.
        return dimension.grader in ("rule", "judge") or dimension.min_pass_rate is not None

    def grader(self, dimension: Dimension, instructions: Template, *, alone: bool) -> Grader:
        criterion = Criterion(self.model, dimension, instructions)
        if alone or self.grades_alone(dimension):
            return PassFailGrader(criterion)
        return PairwiseGrader(criterion)

    def similarity(self, prompt: str | None, threshold: float) -> tuple[Grader, str]:
        needed = questions.PLACEHOLDERS[1:3]
        if prompt is not None and (lacking := [name for name in needed if name not in prompt]):
            raise PromptlabError(
                f"judge_prompt lacks {listing(lacking)}, so the judge would not see that text. Add it."
            )
        prompt_hash = digest((prompt or questions.SIMILARITY).strip())
        return SimilarityGrader(self.model, prompt, threshold), prompt_hash


@dataclass(frozen=True)
class Criterion:
    """One dimension, as it is put to a judge. ``instructions`` are those that both sides were given."""

    judge: Model
    dimension: Dimension
    instructions: Template

    def request(self, case: Case, outputs: Sequence[Output], vote: int = 0) -> Request:
        # The judge sees these two in full, each in its own place.
        told = self.instructions.fill({**case.row, "input": "(the input)", "context": "(the context)"})
        answers = [output.shown or "" for output in outputs]
        repeat = outputs[0].repeat + vote * _VOTE_NUMBERS
        return questions.criterion_request(self.judge, self.dimension, case, told, answers, repeat)

    async def ask(self, session: Session, case: Case, outputs: Sequence[Output], vote: int = 0) -> Score:
        """Whether one output passes, or whether the first of two is the better."""
        form = questions.Pass if len(outputs) == 1 else questions.Winner
        reply = await session.ask(self.request(case, outputs, vote), reply=form)
        return outputs[0].score(
            reply.parsed.value, reply.parsed.reason, judge=reply.model, dropped=reply.dropped
        )


class PairwiseGrader(Grader):
    """The judge picks the better of two answers, in both orders."""

    pairwise = True
    paid = True

    def __init__(self, criterion: Criterion) -> None:
        super().__init__(criterion.dimension)
        self.criterion = criterion

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        old, new = outputs
        orders = [(old, new), (new, old)]
        if old.text is None or new.text is None:
            broken = new if new.text is None else old
            scores = [output.score(error=broken.missing().error) for output in outputs]
        elif old.shown == new.shown:
            scores = [output.score(0.5, "The answers are identical.") for output in outputs]
        else:
            scores = await together(*(caught(o[0], self.criterion.ask(session, case, o)) for o in orders))
        return [replace(score, against=order[1].variant) for score, order in zip(scores, orders, strict=True)]


class PassFailGrader(Pointwise):
    """The judge passes or fails each answer alone."""

    paid = True

    def __init__(self, criterion: Criterion) -> None:
        super().__init__(criterion.dimension)
        self.criterion = criterion

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        return await self.criterion.ask(session, case, [output])

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        scores = await super().grade(session, case, outputs)
        if not self.dimension.required or [score.value for score in scores] not in ([0], [1, 0]):
            return scores
        # One lost case would decide the whole run, so a slip of the judge must not be enough.
        return await together(
            *(self._vote(session, case, *both) for both in zip(outputs, scores, strict=True))
        )

    async def _vote(self, session: Session, case: Case, output: Output, first: Score) -> Score:
        """Judge it again until one verdict leads by two. If none does, the first one stands."""
        votes = [first]
        for number in range(1, _MOST_VOTES):
            votes.append(await caught(output, self.criterion.ask(session, case, [output], number)))
            tally = Counter(vote.value for vote in votes)
            if abs(tally[1] - tally[0]) >= _LEAD:
                return votes[-1]
            if votes[-1].value is None:
                break
        return first


class SimilarityGrader(Pointwise):
    """The judge says how near an answer is to the reference."""

    paid = True

    def __init__(self, judge: Model, prompt: str | None, threshold: float) -> None:
        super().__init__(SIMILARITY)
        self._judge, self._prompt, self._threshold = judge, prompt, threshold

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        request = questions.similarity_request(
            self._judge, case, output.text or "", self._prompt, self._threshold, output.repeat
        )
        reply = await session.ask(request, reply=questions.Similarity)
        found, metadata = reply.parsed, {"drift_reason": reply.parsed.drift_reason}
        return output.score(
            found.value, found.reason, judge=reply.model, dropped=reply.dropped, metadata=metadata
        )
