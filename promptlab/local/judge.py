"""The keyless judge. It checks facts with an entailment model, and never stands in for taste."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from promptlab.errors import PromptlabError
from promptlab.graders.base import Grader, Output, Pointwise, Score
from promptlab.graders.judge import CERTAIN, SIMILARITY, Judge, ProbabilityJudge, by_probability
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import HOSTED_JUDGE, Model
from promptlab.local import entailment, nli
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session

KEYLESS_JUDGE = "`judge: {name: local/HuggingFaceTB/SmolLM3-3B}`, which needs no key and downloads 6.2 GB"

_TASTE = re.compile(
    r"\b(tone|style|polite|friendl|warm|empath|helpful|relevan|clarity|fluen|concis|readab|engag|creativ"
    r"|citation|tool|bug|gramma|spelling|punctuat)"
)
_AGAINST_REFERENCE = re.compile(r"correct|accura|agree|reference|factual|equival|complete|covers|\bright\b")
_AGAINST_CONTEXT = re.compile(
    r"faithful|ground(ed|ing)|hallucinat|supported by"
    r"|\b(true|consistent|agree|contradict|stick|only|nothing|based|beyond|outside|claim|fact).*\bcontext\b"
)


def judge_for(model: Model) -> Judge:
    if model.name == "local":
        if model.verdict:
            raise PromptlabError(
                f"The small local judge takes no `verdict`. Remove it, or set {KEYLESS_JUDGE}."
            )
        return EntailmentJudge(model)
    return ProbabilityJudge(model) if by_probability(model.name, model.verdict) else Judge(model)


@dataclass(frozen=True)
class EntailmentJudge(Judge):
    writes: bool = False

    def obstacle(self, dimension: Dimension, columns: Collection[str]) -> str | None:
        remedy = f"Set a judge such as `{HOSTED_JUDGE}`, or {KEYLESS_JUDGE}."
        factual = _AGAINST_REFERENCE if dimension.grader == "reference" else _AGAINST_CONTEXT
        if not factual.search(dimension.wording) or _TASTE.search(dimension.wording):
            return (
                "the local judge checks only correctness against a reference and faithfulness to a context, "
                f"and is no better than chance on anything else. {remedy}"
            )
        if dimension.grader != "reference" and "context" not in columns:
            return f"the local judge needs a context column to check this against. {remedy}"
        return None

    def check(self, dimension: Dimension, case: Case) -> None:
        if dimension.grader != "reference" and not case.context:
            raise PromptlabError(
                f'no context, which dimension "{dimension.id}" needs. Fill it in or remove the case.'
            )
        _check_for(dimension, case, "Yes.")

    def grades_alone(self, dimension: Dimension) -> bool:
        return dimension.grader in ("rule", "judge") or self.obstacle(dimension, ["context"]) is None

    def grader(self, dimension: Dimension, instructions: Template, *, alone: bool) -> Grader:
        return _Entailment(dimension, self.model)

    def similarity(self, prompt: str | None, threshold: float) -> tuple[Grader, str]:
        if prompt is not None:
            raise PromptlabError(
                f"The local judge takes no judge_prompt. Remove it, or set `{HOSTED_JUDGE}`."
            )
        return _Entailment(SIMILARITY, self.model), ""


class _Entailment(Pointwise):
    def __init__(self, dimension: Dimension, model: Model) -> None:
        super().__init__(dimension)
        self._model = model

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        # A reference is for the last answer, but no turn may go beyond the context.
        turns = output.turns[-1:] if self.dimension.grader == "reference" else output.turns
        try:
            check = _check_for(self.dimension, case, "\n\n".join(turns))
        except entailment.NotEnglish as error:
            raise CallError(str(error)) from None
        probabilities = []
        if check.pairs:
            revision = [{"role": "system", "content": nli.version()}]
            reply = await session.ask(Request(self._model, revision, pairs=tuple(check.pairs)))
            probabilities = json.loads(reply.text)
        found = check.score(probabilities)
        score = output.score(found.value, found.reason, judge=f"{nli.version()} scoring {entailment.VERSION}")
        if self.dimension is not SIMILARITY:
            return replace(score, value=float(found.value >= entailment.PASS))
        return replace(score, value=1.0) if found.value >= CERTAIN else score


def _check_for(dimension: Dimension, case: Case, answer: str) -> entailment.Check:
    if dimension.grader == "reference":
        return entailment.equivalence(case.question, case.references, answer)
    return entailment.faithfulness(case.question, case.context, answer)
