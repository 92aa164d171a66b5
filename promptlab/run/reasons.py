"""Written reasons from a judge that gave only odds, for the first cases that the user will read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from promptlab.errors import PromptlabError
from promptlab.graders.base import Score
from promptlab.graders.judge import ProbabilityJudge, verdict_request
from promptlab.graders.questions import reason_request
from promptlab.models.loop import together
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session
from promptlab.redaction import redact
from promptlab.run.engine import Engine

MOST_REASONS = 10

Reading = Iterable[tuple[str, str]]
"""Each variant and case that the result will show, in its order."""


async def add_reasons(session: Session, judge: object, engine: Engine, shown: Callable[[], Reading]) -> None:
    if isinstance(judge, ProbabilityJudge):
        wanted = islice(_losses(engine, shown()), MOST_REASONS)
        await together(*(_add(session, *loss) for loss in wanted))


def _losses(engine: Engine, shown: Reading) -> Iterator[tuple[list[Score], Request]]:
    cases = {case.id: case for case in engine.cases}
    for variant, case in dict.fromkeys(shown):
        for task in engine.tasks:
            graded = (task.scores.get((case, repeat)) for repeat in engine.repeats)
            scores = next((scores for scores in graded if scores and _lost(scores)), None)
            if scores and task.variants[-1].name == variant:
                outputs = [engine.outputs[v.name, case, scores[0].repeat] for v in task.variants]
                if request := verdict_request(task.grader, cases[case], outputs):
                    yield scores, request


def _lost(scores: list[Score]) -> bool:
    ours, theirs = scores[-1].value, scores[0].value if len(scores) > 1 else 0.5
    return ours is not None and theirs is not None and ours < theirs and scores[-1].judge is not None


async def _add(session: Session, scores: list[Score], request: Request) -> None:
    # The verdicts are in, and neither a spent budget nor a failed call may cost the user those.
    with suppress(CallError, PromptlabError):
        reply = await session.ask(reason_request(request))
        # The first row of a pair is the order in which the reason was asked for.
        row = 0 if scores[0].against else -1
        reason = f"{scores[row].reason} Asked why afterwards: {redact(reply.text)}"
        scores[row] = replace(scores[row], reason=reason)
