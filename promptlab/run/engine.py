"""The one engine: answer and grade, case by case, until the cases run out or every verdict is settled."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.errors import PromptlabError, listing
from promptlab.graders.base import FRESH_FOR, Answered, Grader, Output, Score
from promptlab.inputs.prompts import Case
from promptlab.models.loop import together
from promptlab.models.session import Session
from promptlab.redaction import redact_data
from promptlab.run.variants import Variant
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.ratio import Ratio
from promptlab.stats.stopping import Goal, Kind, Lane, look, rounds, uniform_hash
from promptlab.stats.verdicts import MARGIN, PASS_FAIL_MARGIN, Finding, Preference, Sampling, find

_SCORE_FIELDS = [column.name for column in fields(Score)]
_OUTPUT_FIELDS = [column.name for column in fields(Output)]
TIMED_TOGETHER = 600
"""In place of FRESH_FOR where latencies are compared, since a server's load changes by the hour."""


@dataclass(eq=False)
class Task:
    """One grader on one variant, or on a baseline and a candidate."""

    variants: Sequence[Variant]
    grader: Grader
    sampling: Sampling = "fixed"
    scores: dict[tuple[str, int], list[Score]] = field(default_factory=dict)
    labelled: bool = False
    """Whether people have labelled it, so that the judge's word cannot stop it."""

    @property
    def margin(self) -> float:
        return self.grader.dimension.margin or (MARGIN if self.grader.pairwise else PASS_FAIL_MARGIN)

    @property
    def dormant(self) -> bool:
        """Answering is a dimension only once a side has failed to answer."""
        marks = (score.value for scores in self.scores.values() for score in scores)
        return isinstance(self.grader, Answered) and all(marks)

    @property
    def kind(self) -> Kind:
        dimension = self.grader.dimension
        if self.labelled:
            return "labelled"
        # A rare class or field, like the one case that fails a required dimension, may come last.
        if dimension.has_parts or dimension.required or dimension.min_pass_rate is not None:
            return "every case"
        if isinstance(self.grader, Answered):
            return "always answered" if self.dormant else "answered"
        return "measure" if dimension.measure else "graded"


class Engine:
    """It keeps its outputs, so a second pass over a case does not ask again for what it has."""

    def __init__(self, cases: Sequence[Case], tasks: Sequence[Task], repeats: Iterable[int] = (0,)) -> None:
        self.cases, self.tasks, self.repeats = cases, tasks, list(repeats)
        self.variants = _variants(tasks)
        self._timed = any(task.grader.dimension.measure == "latency" for task in tasks)
        self._fresh_for = TIMED_TOGETHER if self._timed else FRESH_FOR
        self.outputs: dict[tuple[str, str, int], Output] = {}

    @property
    def judged(self) -> bool:
        """Whether any dimension needs the judge."""
        return any(
            t.grader.dimension.grader not in ("rule", "measure") and not isinstance(t.grader, Answered)
            for t in self.tasks
        )

    async def run(
        self, session: Session, *, stop_early: bool = False, seed: int = 0, require: Goal = "better"
    ) -> None:
        session.timed = self._timed
        await self.answer_and_grade(session, stop_early=stop_early, seed=seed, goal=require)
        await self._keep_to_one_judge(session)

    async def answer_and_grade(
        self, session: Session, *, stop_early: bool = False, seed: int = 0, goal: Goal = "better"
    ) -> None:
        batches, running = self._batches(seed), list(self.tasks)
        if not stop_early:
            batches = [list(chain(*batches))]
        pairs = defaultdict(list)
        for task in self.tasks:
            pairs[tuple(task.variants)].append(task)
            if len(batches) > 1 and (goal == "blame" or task.kind not in ("every case", "labelled")):
                task.sampling = "exhausted"
        lanes: dict[Task, Lane] = {}
        session.monitor.total += len(self.cases)
        for batch in batches:
            await session.each(batch, partial(self._play, session, tasks=running))
            if batch is batches[-1]:
                break
            lanes |= {task: self._lane(task, seed, goal) for task in running}
            stops = look([[lanes[task] for task in tasks] for tasks in pairs.values()], goal)
            for task, stop in zip(chain(*pairs.values()), chain(*stops), strict=True):
                if stop and stop != lanes[task].stopped:
                    task.sampling = stop
                    lanes[task] = replace(lanes[task], stopped=stop)
            running = [task for task in running if not lanes[task].stopped]
            if not running:
                break

    def _lane(self, task: Task, seed: int, goal: Goal) -> Lane:
        (baseline, candidate), dimension = task.variants, task.grader.dimension
        outcomes = case_outcomes(self.scores([task]), candidate.name, baseline.name)
        # Answering counts among the tests from the start, or a later failure could undo a confirmed verdict.
        tests, tried = len(self.tasks), len(self.variants) - 1
        metric = Preference(task.margin, dimension.required, family=tests, candidates=tried, seed=seed)
        kind = "graded" if goal == "blame" else task.kind

        def read(metric: Preference) -> Finding:
            return Ratio(metric).find(outcomes) if kind == "measure" else find(outcomes, metric)

        return Lane(metric, read, len(outcomes) / len(self.cases), task.grader.paid, kind)

    def _batches(self, seed: int) -> list[list[Case]]:
        units = defaultdict(list)
        for case in self.cases:
            units[case.unit].append(case)
        members = list(units.values())
        return [[case for unit in batch for case in members[unit]] for batch in rounds(list(units), seed)]

    async def _play(self, session: Session, case: Case, tasks: Sequence[Task]) -> None:
        await self.answer(session, case, _variants(tasks))
        await together(
            *(self._grade(session, case, task, repeat) for task in tasks for repeat in self.repeats)
        )

    async def answer(self, session: Session, case: Case, variants: Sequence[Variant]) -> list[Output]:
        """Every variant's answers to one case, none of them much older than another."""
        wanted = [(variant, repeat) for variant in variants for repeat in self.repeats]
        # A busy server answers the first call sooner, so no side may always go first.
        wanted.sort(key=lambda which: uniform_hash(case.id, f"turn {which[0].name} {which[1]}"))
        outputs = await together(*(self._output(session, case, *which) for which in wanted))
        started = time.time()
        # What the user's function answers is as new as can be.
        times = [output.time for output in outputs if output.time is not None]
        times += [started for output in outputs if output.time is None and output.latency is not None]
        stale = [False] * len(outputs)
        if times and max(times) - min(times) > self._fresh_for:
            stale = [o.time is not None and started - o.time > self._fresh_for for o in outputs]
        # A cached answer was timed under another load than the fresh one beside it.
        if self._timed and (any(stale) or not all(output.cached for output in outputs if not output.error)):
            stale = [output.cached for output in outputs]
        if any(stale):
            again = zip(wanted, stale, strict=True)
            await together(*(self._output(session, case, *which, refresh=old) for which, old in again))
        return [
            self.outputs[variant.name, case.id, repeat] for variant in variants for repeat in self.repeats
        ]

    async def _output(
        self, session: Session, case: Case, variant: Variant, repeat: int, *, refresh: bool = False
    ) -> Output:
        key = (variant.name, case.id, repeat)
        known = self.outputs.get(key)
        # A call that failed may work on a second pass. A function's crash is its answer.
        if known is None or refresh or (known.error is not None and variant.model):
            self.outputs[key] = await variant.answer(session, case, repeat, refresh=refresh)
        return self.outputs[key]

    async def _grade(self, session: Session, case: Case, task: Task, repeat: int) -> None:
        outputs = [self.outputs[variant.name, case.id, repeat] for variant in task.variants]
        old, new = outputs[0], outputs[-1]
        asked = {variant.model and (variant.model.name, variant.model.api_base) for variant in task.variants}
        if len(asked) == 1 and None not in asked and old.model and new.model and old.model != new.model:
            raise PromptlabError(
                f'Case "{case.id}": {old.variant} was answered by {old.model} and {new.variant} by '
                f"{new.model}, so a verdict would mix the prompt's effect with the model's. Pin the model's "
                "version, and fetch the answers again with --refresh (in Python, refresh=True)."
            )
        task.scores[case.id, repeat] = await task.grader.grade(session, case, outputs)

    async def _keep_to_one_judge(self, session: Session) -> None:
        """Cached verdicts of a judge's earlier version must not be set against those of its present one."""
        mixed = [task for task in self.tasks if len(task.variants) > 1 and len(_judges(task)) > 1]
        session.only_current_versions = bool(mixed)
        for task in mixed:
            cases = self._graded(task)
            session.monitor.total += len(cases)
            await session.each(cases, partial(self._play, session, tasks=[task]))
            if len(versions := _judges(task)) > 1:
                raise PromptlabError(
                    f"{task.grader.dimension.id} was judged by {listing(sorted(versions))}, so a verdict "
                    "would mix the prompt's effect with the judge's. Pin the judge's version, and run again "
                    "with --refresh (in Python, refresh=True)."
                )

    def _graded(self, task: Task) -> list[Case]:
        return [case for case in self.cases if (case.id, self.repeats[0]) in task.scores]

    def _reported(self) -> list[Task]:
        answering = [task for task in self.tasks if isinstance(task.grader, Answered)]
        quiet = all(task.dormant for task in answering)
        return [task for task in self.tasks if not (quiet and task in answering)] or answering

    def scores(self, tasks: Sequence[Task] | None = None) -> pd.DataFrame:
        return Frame(pd.concat([self._rows(task) for task in tasks or self._reported()], ignore_index=True))

    def _rows(self, task: Task) -> pd.DataFrame:
        own, rows = attrgetter(*_SCORE_FIELDS), []
        for case in self.cases:
            for repeat in self.repeats:
                if (case.id, repeat) not in task.scores:
                    continue
                outputs = [self.outputs[variant.name, case.id, repeat] for variant in task.variants]
                for score, output, other in zip(
                    task.scores[case.id, repeat], outputs, outputs[::-1], strict=True
                ):
                    paired = other is not output
                    same = paired and output.text is not None and output.shown == other.shown
                    rival = other.variant if paired else None
                    rows.append((*own(score), case.unit, rival, not output.answers(case), same))
        frame = pd.DataFrame(rows, columns=[*_SCORE_FIELDS, "unit", "compared_with", "failed", "identical"])
        dimension = task.grader.dimension
        frame.insert(1, "dimension", dimension.id)
        return frame.assign(
            value=frame["value"].astype(float),
            reason=redact_data(frame["reason"].tolist()),
            metadata=redact_data(frame["metadata"].tolist()),
            amount=frame["amount"].astype(float),
            measure=dimension.measure,
            margin=task.margin,
            required=dimension.required,
            min_pass_rate=float("nan") if dimension.min_pass_rate is None else dimension.min_pass_rate,
            sampling=task.sampling,
        )

    def answers(self) -> pd.DataFrame:
        keys = (
            (v.name, case.id, repeat) for case in self.cases for repeat in self.repeats for v in self.variants
        )
        return outputs_frame([self.outputs[key] for key in keys if key in self.outputs])


def outputs_frame(outputs: Sequence[Output]) -> Frame:
    """Answers are graded as they were given, but no key goes further than that."""
    values: Any = attrgetter(*_OUTPUT_FIELDS)
    frame = Frame(redact_data([values(output) for output in outputs]), columns=_OUTPUT_FIELDS)
    # Messages that hold nothing but the text would only double the size of a saved run.
    more = [bool(turns) and (len(turns) > 1 or len(turns[0]) > 2) for turns in frame["messages"]]
    frame["messages"] = frame["messages"].astype(object).where(np.array(more, bool), None)
    return frame


def _variants(tasks: Sequence[Task]) -> list[Variant]:
    return list(dict.fromkeys(variant for task in tasks for variant in task.variants))


def _judges(task: Task) -> set[str]:
    return {score.judge for scores in task.scores.values() for score in scores if score.judge}
