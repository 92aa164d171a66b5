"""A rehearsal: the real run with the sends left out, so the count cannot drift from what it would do."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from promptlab.frames import Frame
from promptlab.graders.questions import criterion_request
from promptlab.models import loop
from promptlab.models.budget import Budget, price
from promptlab.models.request import CallError, Check, Reply, Request
from promptlab.models.session import Session
from promptlab.results.steps import Plan
from promptlab.stats.intervals import detectable_preference
from promptlab.workflows.study import Study
from promptlab.workflows.trial import Trial

_STAND_IN = "Here goes answer"
_FIGURES = ["calls", "cached_calls", "input_tokens", "output_tokens", "cost"]


class _Rehearsal(Session):
    def __init__(self, study: Study) -> None:
        super().__init__(study.experiment.folder, [], loop.Monitor(), Budget(None, None))
        self.steps: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(_FIGURES))
        self._counted: set[str] = set()
        self._answer_tokens = Request(study.experiment.model, []).output_tokens
        self._outside = 0

    async def ask(self, request: Request, check: Check | None = None, *, refresh: bool = False) -> Reply:
        reply = None if refresh else self.cache.get(request)
        judging = check is not None
        if request.key not in self._counted:
            self._counted.add(request.key)
            tokens = (
                request.input_tokens + str(request.messages).count(_STAND_IN) * self._answer_tokens,
                request.output_tokens,
            )
            cost = price(request.model, *tokens)
            figures = [0, 1, 0, 0, 0] if reply else [1, 0, *tokens, float("nan") if cost is None else cost]
            step = ("judging" if judging else "answering", request.model.name)
            self.steps[step] = [
                total + figure for total, figure in zip(self.steps[step], figures, strict=True)
            ]
        if reply is None and judging:
            raise CallError("It is not cached.")
        return reply or Reply(f"{_STAND_IN} {request.key[:12]}.")

    async def outside(self, call: Callable[[], Awaitable[Reply]]) -> Reply:
        # The user's function may cost money of its own.
        self._outside += 1
        return Reply(f"{_STAND_IN} {self._outside}.")


def rehearse(study: Study, trial: Trial, notes: Sequence[str] = ()) -> Plan:
    judged = [contest for contest in trial.contests if contest.grader.paid]
    for contest in trial.contests:
        contest.skipped = contest not in judged

    async def count() -> _Rehearsal:
        async with _Rehearsal(study) as session:
            await trial.run(session)
        return session

    rows = [[*step, *figures] for step, figures in sorted(loop.run(count()).steps.items())]
    steps = Frame(rows, columns=["step", "model", *_FIGURES]).astype(dict.fromkeys(_FIGURES[:-1], int))
    case, requests = trial.cases[0], {}
    for contest in judged:
        answers = [side.outputs[case.id, 0].text or "" for side in (contest.baseline, contest.candidate)]
        shown = answers[: 1 if contest.grader.pass_fail else 2]
        request = criterion_request(study.judge, contest.grader.dimension, case, contest.told(case), shown, 0)
        requests[contest.grader.dimension.id] = request.messages
    experiment = study.experiment
    over = (experiment.max_calls is not None and steps["calls"].sum() > experiment.max_calls) or (
        experiment.max_cost is not None and steps["cost"].sum() > experiment.max_cost
    )
    warnings = [
        *notes,
        *study.notes,
        "This is over the budget, so the run may stop part way. Running again resumes it." * bool(over),
    ]
    reach = detectable_preference(len(trial.cases), len(trial.contests))
    names = list(dict.fromkeys(contest.grader.dimension.id for contest in trial.contests))
    roles, said = study.frame.attrs["roles"], list(filter(None, warnings))
    return Plan(steps, len(trial.cases), reach, roles, requests, said, names, not experiment.dimensions)
