"""Cost, latency and length as dimensions. They need no judge, and lower is better."""

import math
from collections.abc import Sequence

from promptlab.graders.base import Grader, Output, Score
from promptlab.graders.reading import count_words
from promptlab.inputs.prompts import Case
from promptlab.models.budget import dollars
from promptlab.models.session import Session


def amount_text(measure: str, amount: float) -> str:
    if math.isnan(amount):
        return "unknown"
    if measure == "cost":
        return dollars(amount)
    return f"{amount:.2f} s" if measure == "latency" else f"{round(amount, 1):,g} {measure}"


def _amount(measure: str, output: Output) -> float | None:
    if measure == "words":
        return sum(map(count_words, output.turns))
    if measure == "steps":
        return output.steps
    if measure == "tokens":
        return None if output.input_tokens is None else output.input_tokens + (output.output_tokens or 0)
    return output.cost if measure == "cost" else output.latency


class MeasureGrader(Grader):
    """Each score holds its ``amount``, and its value says which of the two is the lower."""

    pairwise = True

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        return [self._score(one, other) for one, other in zip(outputs, outputs[::-1], strict=True)]

    def _score(self, output: Output, other: Output) -> Score:
        measure = str(self.dimension.measure)
        own, theirs = (None if o.text is None else _amount(measure, o) for o in (output, other))
        if own is None or theirs is None:
            lacking = output if own is None else other
            remedy = "A function must return its whole completion, from a model with a known price."
            error = lacking.error or f"its {measure} is unknown. {remedy}"
            return output.score(against=other.variant, amount=own, error=f"{lacking.variant}: {error}")
        value = 0.5 if own == theirs else float(own < theirs)
        reason = f"{amount_text(measure, own)} against {amount_text(measure, theirs)}."
        return output.score(value, reason, against=other.variant, amount=own)
