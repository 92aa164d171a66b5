"""A model as the judge: by its reasoned verdicts, or by the odds of its one-token reply."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from promptlab.errors import PromptlabError, listing
from promptlab.files import digest
from promptlab.graders import questions
from promptlab.graders.base import Grader, Output, Pointwise, Score, caught
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import Model
from promptlab.models.loop import together
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session
from promptlab.redaction import redact

SIMILARITY = Dimension(id="(similarity)", description="Means the same as the reference.", grader="reference")
"""The gate's own dimension."""

CERTAIN = 0.9
"""The gate records this and above as 1: KS would take a move from 0.997 to 0.992 for drift."""

_LEAD, _MOST_VOTES = 2, 6
# Each further vote is a request of its own, under a number that no repeat has.
_VOTE_NUMBERS = 1000

TIE = 0.1
"""Log-odds below this, about 52 to 48, favour neither answer."""

# A letter that is not among the likeliest tokens has these odds against it.
_SUREST = 20.0
# With less than this on the two letters, the judge was about to say something else.
_LEAST_MASS = 0.1


@dataclass(frozen=True)
class Judge:
    """A chat model that is asked for each verdict. The other kinds of judge derive from it."""

    model: Model
    writes: bool = True
    """Whether it can write text of its own, such as dimensions."""

    def obstacle(self, dimension: Dimension, columns: Collection[str]) -> str | None:
        """Why it cannot grade this dimension, and the remedy."""
        return None

    def check(self, dimension: Dimension, case: Case) -> None:
        """Refuse a case on which it cannot grade this dimension. A chat model takes any."""

    def grades_alone(self, dimension: Dimension) -> bool:
        """Whether one answer can pass or fail this dimension, with no other beside it."""
        # A floor on the pass rate asks for a pass or a fail.
        return dimension.grader in ("rule", "judge") or dimension.min_pass_rate is not None

    def grader(self, dimension: Dimension, instructions: Template, *, alone: bool) -> Grader:
        """With ``alone`` there is one answer, so it must pass or fail."""
        criterion = Criterion(self.model, dimension, instructions)
        if alone or self.grades_alone(dimension):
            return PassFailGrader(criterion)
        return PairwiseGrader(criterion)

    def similarity(self, prompt: str | None, threshold: float) -> tuple[Grader, str]:
        """The gate's grader, and a hash of its prompt."""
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
            scores = await together(*(caught(o[0], self.criterion.ask, session, case, o) for o in orders))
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
            votes.append(await caught(output, self.criterion.ask, session, case, [output], number))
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


def by_probability(name: str, verdict: str | None) -> bool:
    return verdict == "probability" or (verdict is None and name.startswith("local/"))


@dataclass(frozen=True)
class ProbabilityJudge(Judge):
    def grader(self, dimension: Dimension, instructions: Template, *, alone: bool) -> Grader:
        criterion = OddsCriterion(self.model, dimension, instructions)
        if alone or self.grades_alone(dimension):
            return PassFailGrader(criterion)
        return _MeanOdds(criterion)

    def similarity(self, prompt: str | None, threshold: float) -> tuple[Grader, str]:
        if prompt is not None:
            raise PromptlabError(
                "A judge that goes by probability takes no judge_prompt. Remove it, or set `verdict: reason`."
            )
        return _Sameness(self.model), digest(questions.SAME)

    async def probe(self, session: Session) -> None:
        """Ask one question, so that a judge that gives no odds costs no answers."""
        try:
            await _ask(session, questions.probe_request(self.model), Output("", "", 0))
        except CallError as error:
            raise PromptlabError(f"The judge failed a trial question, so nothing was run. {error}") from None


class OddsCriterion(Criterion):
    def request(self, case: Case, outputs: Sequence[Output], vote: int = 0) -> Request:
        return questions.one_token(
            super().request(case, outputs, vote), questions.PASSES if len(outputs) == 1 else questions.BETTER
        )

    async def ask(self, session: Session, case: Case, outputs: Sequence[Output], vote: int = 0) -> Score:
        score, odds = await _ask(session, self.request(case, outputs, vote), outputs[0])
        said = "that it passes" if len(outputs) == 1 else "that A is better, in this order"
        reason = f"The judge gives {_probability(odds):.1%} {said}."
        return replace(score, value=float(odds > 0), reason=reason, metadata={"log_odds": odds})


class _MeanOdds(PairwiseGrader):
    """Both orders carry the verdict of their mean log-odds, in which a lean to one position cancels."""

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        scores = await super().grade(session, case, outputs)
        if error := next((score.error for score in scores if score.error), None):
            # One order alone says more about the lean than about the answers.
            return [replace(score, value=None, reason=None, error=error) for score in scores]
        first, second = (score.metadata["log_odds"] if score.metadata else 0.0 for score in scores)
        merit, lean = (first - second) / 2, (first + second) / 2
        # Where only the position told the answers apart, it stays a flip, which is no evidence of a tie.
        deciding = (merit, -merit) if abs(merit) >= TIE else (lean, lean)
        return [
            replace(score, value=0.5 if abs(odds) < TIE else float(odds > 0))
            for score, odds in zip(scores, deciding, strict=True)
        ]


class _Sameness(Pointwise):
    """The gate's score is the probability of a yes."""

    paid = True

    def __init__(self, judge: Model) -> None:
        super().__init__(SIMILARITY)
        self._judge = judge

    def request(self, case: Case, output: Output) -> Request:
        request = questions.similarity_request(self._judge, case, output.text or "", None, 0, output.repeat)
        return questions.one_token(request, questions.SAME)

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        if not output.answers(case):
            return output.score(0.0, "The answer is empty.")
        score, odds = await _ask(session, self.request(case, output), output)
        same = _probability(odds)
        reason = f"The judge gives {same:.1%} that it says the same as a reference."
        return replace(score, value=1.0 if same >= CERTAIN else same, reason=reason)


def verdict_request(grader: Grader, case: Case, outputs: Sequence[Output]) -> Request | None:
    """How the last of the outputs was put to the judge, if it gave only odds. Of a pair, it is answer B."""
    if isinstance(grader, _Sameness):
        return grader.request(case, outputs[-1])
    if isinstance(grader, PairwiseGrader | PassFailGrader) and isinstance(grader.criterion, OddsCriterion):
        return grader.criterion.request(case, outputs if grader.pairwise else outputs[-1:])
    return None


async def _ask(session: Session, request: Request, output: Output) -> tuple[Score, float]:
    """A score that has no value yet, and the log-odds of A against B."""
    reply = await session.ask(request)
    if reply.cached and not reply.logprobs:
        # The server may have been mended since.
        reply = await session.ask(request, refresh=True)
    if not reply.logprobs:
        cause = f"refused {reply.dropped}" if "logprobs" in reply.dropped else "sent no log-probabilities"
        raise PromptlabError(
            f"{request.model.name} {cause}, which `verdict: probability` needs. Set the judge's "
            "`verdict: reason`, or use a judge that gives them. If it allows only a few, set `top_logprobs`."
        )
    a, b = (
        sum(math.exp(logprob) for token, logprob in reply.logprobs.items() if token.strip() == letter)
        for letter in "AB"
    )
    if not a + b >= _LEAST_MASS:
        likeliest = redact(listing([max(reply.logprobs, key=reply.logprobs.__getitem__)]))
        raise CallError(
            f"The judge began its reply with {likeliest}, not with A or B. Turn its reasoning off, or set "
            "`verdict: reason`."
        )
    least = math.exp(-_SUREST) * max(a, b)
    odds = math.log(max(a, least) / max(b, least))
    return output.score(judge=reply.model, dropped=reply.dropped), odds


def _probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
