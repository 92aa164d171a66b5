"""What a grader reads, what it gives, and the base of every grader."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from promptlab.graders.transcript import said
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case, Messages
from promptlab.models.loop import together
from promptlab.models.request import CallError, Reply
from promptlab.models.session import Session
from promptlab.stats.decision import ANSWERED

FRESH_FOR = 24 * 3600
"""The seconds by which two replies may differ in age. The model behind a name can change overnight."""


@dataclass(frozen=True, slots=True)
class Output:
    """One variant's answer to one case. It has a text or an error; a figure that is None is unknown."""

    id: str
    variant: str
    repeat: int
    text: str | None = None
    error: str | None = None
    messages: Messages | None = None
    """All that followed the input: replies, tool calls with their ids, results and the user's later turns."""
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    latency: float | None = None
    cached: bool = False
    truncated: bool = False
    time: float | None = None
    """When a model gave its oldest reply, in seconds since 1970."""
    transcript: str | None = None
    """The whole exchange as a judge reads it, where there is more to it than the text."""

    @classmethod
    def of(cls, case: Case, repeat: int, replies: Sequence[Reply], **fields: Any) -> Output:
        """With the totals of a side's own replies. The variant gives it its name."""
        for name in ("input_tokens", "output_tokens", "cost", "latency"):
            amounts = [getattr(reply, name) for reply in replies]
            fields[name] = sum(amounts) if amounts and None not in amounts else None
        return cls(
            case.id,
            "",
            repeat,
            model=", ".join(sorted({reply.model for reply in replies if reply.model})) or None,
            cached=bool(replies) and all(reply.cached for reply in replies),
            truncated=any(reply.truncated for reply in replies),
            **fields,
        )

    @property
    def shown(self) -> str | None:
        return self.transcript or self.text

    @property
    def turns(self) -> list[str]:
        """Each thing that it said to the user. The last is the text."""
        earlier = [said(message) for message in (self.messages or [])[:-1] if message["role"] == "assistant"]
        return [*(text for text in earlier if text.strip()), self.text or ""]

    @property
    def steps(self) -> int:
        """How often the model was called."""
        return max(1, sum(message["role"] == "assistant" for message in self.messages or []))

    def answers(self, case: Case) -> bool:
        return self.text is not None and (bool(self.text.strip()) or case.expects_empty)

    def score(self, value: float | None = None, reason: str | None = None, **more: Any) -> Score:
        return Score(self.id, self.variant, self.repeat, value, reason, **more)

    def missing(self) -> Score:
        return self.score(error=f"{self.variant}: {self.error}")


@dataclass(frozen=True, slots=True)
class Score:
    """What one answer scored, from 0 to 1, or None if it could not be graded.

    With ``against``, it was shown before that variant's answer, and 1 means that it won.
    """

    id: str
    variant: str
    repeat: int
    value: float | None = None
    reason: str | None = None
    against: str | None = None
    error: str | None = None
    judge: str | None = None
    """The version of the model that gave it."""
    dropped: str = ""
    """Those of our settings that the judge refused."""
    metadata: dict[str, Any] | None = None
    amount: float | None = None
    """What a measure found, in its own unit."""


class Grader(ABC):
    pairwise = False
    """Whether it reads two answers side by side. Otherwise it passes or fails each alone."""
    paid = False

    def __init__(self, dimension: Dimension) -> None:
        self.dimension = dimension

    @abstractmethod
    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        """A score for each of the outputs: one alone, or the baseline's and the candidate's."""


class Pointwise(Grader):
    """The base of a grader that reads each answer alone."""

    @abstractmethod
    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        """The score of an output that has a text. A CallError leaves it ungraded."""

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        # Identical answers are graded once, so that a grader's noise cannot set them apart.
        distinct = {output.shown: output for output in outputs if output.text is not None}
        marks = await together(*(caught(o, self.mark, session, case, o) for o in distinct.values()))
        by_text = dict(zip(distinct, marks, strict=True))
        return [
            o.missing() if o.text is None else replace(by_text[o.shown], variant=o.variant) for o in outputs
        ]


async def caught(output: Output, scoring: Callable[..., Awaitable[Score]], *arguments: object) -> Score:
    """The scoring is started here, so that a stop before this runs leaves no coroutine behind."""
    try:
        return await scoring(*arguments)
    except CallError as error:
        return output.score(error=error.message)


class Answered(Grader):
    """Whether there is an answer at all. A crash or a blank must not pass for brevity."""

    def __init__(self, others: Sequence[Dimension]) -> None:
        usual, other = ANSWERED
        name = other if any(dimension.id == usual for dimension in others) else usual
        super().__init__(Dimension(id=name, description="Gives an answer.", grader="judge"))

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        return [
            output.score(1.0, "It answered.")
            if output.answers(case)
            else output.score(0.0, output.error or "The answer is empty.", error=output.error)
            for output in outputs
        ]
