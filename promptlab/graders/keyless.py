"""What the local judge can grade, and its calls. It checks facts and never stands in for taste."""

import json
import re
from collections.abc import Collection

from promptlab.graders import entailment
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case
from promptlab.inputs.settings import Model
from promptlab.models import nli
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session

HOSTED_JUDGE = "judge: {name: openai/gpt-4o-2024-08-06}"

_TASTE = re.compile(
    r"\b(tone|style|kind|polite|friendl|warm|empath|helpful|relevan|clear|clarity|fluen|concis|brief|readab"
    r"|engag|creativ|format|citation|tool|bug|professional|natural|appropriate|suit(s|abl)|humo|funny|witty"
    r"|persua|gramma|spelling|punctuat|length|amount)"
)
_AGAINST_REFERENCE = re.compile(r"correct|accura|agree|reference|factual|equival|complete|covers|\bright\b")
_AGAINST_CONTEXT = re.compile(
    r"faithful|ground(ed|ing)|hallucinat|supported by"
    r"|\b(true|consistent|agree|contradict|stick|only|nothing|based|beyond|outside|claim|fact).*\bcontext\b"
)


class Unreadable(CallError):
    """The answer is in a language that the local judge does not read."""


def refusal(dimension: Dimension, columns: Collection[str]) -> str | None:
    """Why the local judge cannot grade this dimension with its grader, or None if it can."""
    if dimension.grader == "rule":
        return None
    if not _TASTE.search(dimension.wording):
        if dimension.grader == "reference" and _AGAINST_REFERENCE.search(dimension.wording):
            return None
        if dimension.grader != "reference" and _AGAINST_CONTEXT.search(dimension.wording):
            return (
                None
                if "context" in columns
                else "the local judge needs a context column to check this against"
            )
    return (
        "the local judge checks only correctness against a reference and faithfulness to a context, and is "
        "no better than chance on anything else"
    )


def check_for(case: Case, answer: str, *, against_reference: bool) -> entailment.Check:
    if against_reference:
        return entailment.equivalence(case.question, case.references, answer)
    return entailment.faithfulness(case.question, case.context, answer)


def identity() -> str:
    return f"{nli.version()} scoring {entailment.VERSION}"


async def score(
    session: Session, judge: Model, case: Case, answer: str, *, against_reference: bool
) -> entailment.Score:
    try:
        check = check_for(case, answer, against_reference=against_reference)
    except entailment.NotEnglish as error:
        raise Unreadable(str(error)) from None
    if not check.pairs:
        return check.score([])
    revision = [{"role": "system", "content": nli.version()}]
    reply = await session.ask(Request(judge, revision, pairs=tuple(check.pairs)))
    return check.score(json.loads(reply.text))
