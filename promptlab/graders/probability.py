"""A judge that is asked for one token, and whose odds of A against B are its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from promptlab.errors import PromptlabError, listing
from promptlab.files import digest
from promptlab.graders import questions
from promptlab.graders.base import Grader, Output, Pointwise, Score
from promptlab.graders.judge import CERTAIN, SIMILARITY, Criterion, ModelJudge, PairwiseGrader, PassFailGrader
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import Model
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session
from promptlab.redaction import redact

TIE = 0.1
"""Log-odds below this, about 52 to 48, favour neither answer."""

# A letter that is not among the likeliest tokens has these odds against it.
_SUREST = 20.0
# With less than this on the two letters, the judge was about to say something else.
_LEAST_MASS = 0.1


def by_probability(name: str, verdict: str | None) -> bool:
    return verdict == "probability" or (verdict is None and name.startswith("local/"))


@dataclass(frozen=True)
class ProbabilityJudge(ModelJudge):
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
