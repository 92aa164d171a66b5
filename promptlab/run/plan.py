"""A dry run: the real one with the sends left out, so the count cannot drift from what it would do."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import pandas as pd

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.chats import message_text
from promptlab.cases.roles import roles_text
from promptlab.graders.base import Answered
from promptlab.graders.judge import PairwiseGrader, PassFailGrader, ProbabilityJudge
from promptlab.graders.questions import probe_request, reason_request
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.prompts import Messages
from promptlab.inputs.settings import Model
from promptlab.local.sender import LocalSender
from promptlab.models import loop
from promptlab.models.budget import Budget, dollars, price, retiring
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.session import Schema, Session
from promptlab.report.page import Block, Heading, Quote, Table, Text, count, percent
from promptlab.report.result import Presentable
from promptlab.run.engine import Engine, Task
from promptlab.run.reasons import MOST_REASONS
from promptlab.run.setup import Setup

_STAND_IN = "Here goes answer"
_COUNTS = ["calls", "cached_calls", "input_tokens", "output_tokens"]


@dataclass(frozen=True, repr=False)
class Plan(Presentable):
    """What a run would take. ``steps`` has a row each for answering and judging; a null cost is unknown."""

    steps: pd.DataFrame
    n_cases: int
    columns: dict[str, str]
    dimensions: list[str]
    judge_requests: dict[str, Messages]
    """For each dimension, the messages that the judge gets for the first case."""
    notes: list[str]
    detectable_preference: float | None = None
    remarks: list[str] = field(default_factory=list)
    first_requests: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each side with a prompt, the messages and any tools that are sent for the first case."""
    unused_columns: list[str] = field(default_factory=list)
    fewest_calls: int | None = None
    """Where the length of an exchange is not known, ``calls`` is the most and this the fewest."""

    @property
    def calls(self) -> int:
        """The calls that are not cached."""
        return int(self.steps["calls"].sum())

    @property
    def cached_calls(self) -> int:
        return int(self.steps["cached_calls"].sum())

    @property
    def cost(self) -> float | None:
        return None if self.steps["cost"].isna().any() else float(self.steps["cost"].sum())

    def to_dict(self) -> dict[str, Any]:
        totals = {name: int(self.steps[name].sum()) for name in _COUNTS}
        names = [
            "cost",
            "fewest_calls",
            "n_cases",
            "detectable_preference",
            "columns",
            "dimensions",
            "judge_requests",
            "first_requests",
            "unused_columns",
            "notes",
        ]
        return totals | {name: getattr(self, name) for name in names}

    def bill(self) -> list[Block]:
        """The calls and their price."""
        amount = "at no cost"
        if self.cost != 0:
            amount = "at an unknown price" if self.cost is None else f"about {dollars(self.cost)}"
        needed = f"Up to {count(self.calls, 'new call')}, {amount}" if self.calls else "No new calls"
        if self.fewest_calls is not None and self.fewest_calls < self.calls:
            needed = f"From {self.fewest_calls:,} to {count(self.calls, 'new call')}, {amount}"
            needed += " at most" if self.cost else ""
        blocks: list[Block] = [Text(f"{needed}; {self.cached_calls:,} cached.")]
        if rows := [_step_row(step) for step in self.steps.to_dict("records")]:
            blocks.append(Table(["Step", "Model", "New calls", "Cached", "Tokens in / out", "Price"], rows))
        return blocks

    def _first_requests(self) -> list[Block]:
        blocks: list[Block] = []
        for name, request in self.first_requests.items():
            blocks.append(Heading(f"The first request for {name}"))
            blocks += [Quote(message["role"], message_text(message)) for message in request["messages"]]
            if "tools" in request:
                blocks.append(Quote("tools", as_text(request["tools"])))
        return blocks

    def requests(self) -> list[Block]:
        blocks: list[Block] = []
        for name, messages in self.judge_requests.items():
            blocks.append(Heading(f"The judge's request for {name}"))
            blocks += [Quote(message["role"], message["content"]) for message in messages]
        return blocks

    def blocks(self, *, full: bool) -> list[Block]:
        cases = count(self.n_cases, "case")
        if self.detectable_preference == 1:
            cases += " cannot reliably detect any difference"
        elif self.detectable_preference:
            least = percent(self.detectable_preference)
            cases += f" can reliably detect a preference of {least} or more (50% is no difference)"
        lines = [
            f"{cases}.",
            f"Columns: {roles_text(self.columns)}.",
            f"Dimensions: {', '.join(self.dimensions)}.",
        ]
        if self.unused_columns:
            lines.append(
                f"Unused columns, which can only slice the results: {', '.join(self.unused_columns)}."
            )
        return [
            *self.bill(),
            *(Text(line, "quiet") for line in [*lines, *self.remarks]),
            *(Text(note, "warning") for note in self.notes),
            *self._first_requests(),
            *(self.requests() if full else []),
        ]


def _step_row(step: dict[Any, Any]) -> list[str]:
    tokens = f"{step['input_tokens']:,} / {step['output_tokens']:,}"
    cost = "unknown" if pd.isna(step["cost"]) else dollars(step["cost"])
    return [step["step"], step["model"], f"{step['calls']:,}", f"{step['cached_calls']:,}", tokens, cost]


class _DryRun(Session):
    def __init__(self, experiment: Experiment, *, refresh: bool) -> None:
        folder, local = experiment.folder, LocalSender(experiment.folder)
        super().__init__(folder, [], loop.Monitor(), Budget(None, None), refresh=refresh, local=local)
        self.unsent: dict[str, Request] = {}
        self._outside = 0
        self._experiment = experiment

    def most_calls(self, request: Request) -> int:
        """A stand-in calls no tool, where the model may do so until its steps run out."""
        looping = self._experiment.tool_results and "tools" in request.settings
        return self._experiment.max_steps if looping else 1

    def fewest_calls(self) -> int | None:
        if not self._experiment.has_exchanges:
            return None
        # A played user may stop at any turn, and what follows a function's result may be cached.
        every_turn = not self._outside and not self._experiment.user_model
        return sum(
            _STAND_IN not in str(request.messages) or (every_turn and not request.judging)
            for request in self.unsent.values()
        )

    async def fetch(self, request: Request, schema: Schema) -> Reply:
        self.unsent[request.key] = request
        if request.judging:
            raise CallError("It is not cached.")
        return Reply(f"{_STAND_IN} {request.key[:12]}.", time=time.time())

    async def outside(self, call: Callable[[], Awaitable[Reply]], topic: str = "", key: Any = None) -> Reply:
        # The user's function may cost money of its own.
        self._outside += 1
        return Reply(f"{_STAND_IN} {self._outside}.", latency=0)


def dry_run(
    setup: Setup, engine: Engine, notes: Sequence[str] = (), *, refresh: bool = False, fresh: bool = False
) -> Plan:
    """``refresh`` counts every call as new, and ``fresh`` every answer."""
    experiment = setup.experiment
    # What costs nothing is answered but not graded.
    tasks = [Task(task.variants, task.grader if task.grader.paid else Answered([])) for task in engine.tasks]
    rehearsal = Engine(engine.cases, tasks, engine.repeats)

    async def rehearse() -> tuple[pd.DataFrame, int | None]:
        async with _DryRun(experiment, refresh=refresh) as session:
            session.salt = "dry run" if fresh else ""
            await rehearsal.answer_and_grade(session)
            if isinstance(setup.judge, ProbabilityJudge) and engine.judged:
                verdicts = [request for request in session.unsent.values() if request.judging]
                for request in [
                    probe_request(setup.judge.model),
                    *map(reason_request, verdicts[:MOST_REASONS]),
                ]:
                    with suppress(CallError):
                        await session.ask(request)
            return _steps(session, Request(experiment.model, [])), session.fewest_calls()

    steps, fewest_calls = loop.run(rehearse())
    case, requests = engine.cases[0], {}
    for task in tasks:
        if isinstance(task.grader, PairwiseGrader | PassFailGrader):
            outputs = [rehearsal.outputs[variant.name, case.id, 0] for variant in task.variants]
            shown = outputs if task.grader.pairwise else outputs[:1]
            requests[task.grader.dimension.id] = task.grader.criterion.request(case, shown).messages
    warnings = [*notes, *setup.notes, *retiring(setup.models(engine), date.today())]
    limits = {"calls": experiment.max_calls, "cost": experiment.max_cost}
    if any(limit is not None and steps[name].sum() > limit for name, limit in limits.items()):
        warnings.append("This is over the budget, so the run may stop part way. Running again resumes it.")
    names = [task.grader.dimension.id for task in engine.tasks if not isinstance(task.grader, Answered)]
    plan = Plan(
        steps, len(engine.cases), setup.frame.provenance.roles, list(dict.fromkeys(names)), requests, warnings
    )
    return replace(
        plan,
        first_requests=setup.first_requests(case),
        unused_columns=setup.unused_columns,
        fewest_calls=fewest_calls,
    )


def _steps(session: _DryRun, answering: Request) -> pd.DataFrame:
    answer_tokens, _ = session.usage.expected(answering, 0)
    rows: list[tuple[Any, ...]] = [(*step, 0, cached, 0, 0, 0.0) for step, cached in session.reused.items()]
    for request in session.unsent.values():
        read = request.input_tokens + str(request.messages).count(_STAND_IN) * answer_tokens
        written, cost = session.usage.expected(request, read)
        rows += [(request.judging, request.model.name, 1, 0, read, written, cost)] * session.most_calls(
            request
        )
    calls = pd.DataFrame(rows, columns=["step", "model", *_COUNTS, "cost"]).astype({"cost": float})
    calls["step"] = calls["step"].map({False: "answering", True: "judging"})
    unpriced = calls["cost"].isna().groupby([calls["step"], calls["model"]]).transform("any")
    calls["cost"] = calls["cost"].mask(unpriced)
    return Frame(calls.groupby(["step", "model"], as_index=False).sum(min_count=1))


def with_step(plan: Plan, step: str, model: Model, calls: int, read: int, written: int = 500) -> Plan:
    """Add calls that a dry run cannot rehearse, since they depend on replies. The tokens are for each."""
    tokens = {"input_tokens": calls * read, "output_tokens": calls * written}
    row = {"step": step, "model": model.name, "calls": calls, "cached_calls": 0, **tokens}
    rows = [*plan.steps.to_dict("records"), row | {"cost": price(model, **tokens)}]
    return replace(plan, steps=pd.DataFrame(rows))
