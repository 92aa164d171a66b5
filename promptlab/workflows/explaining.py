"""How the answers differ, in plain words. Themes are proposed on some cases and counted on others."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, export, state_folder
from promptlab.graders.base import Answered
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import BASELINE, Experiment, ExperimentLike
from promptlab.inputs.prompts import Case
from promptlab.models.loop import Monitor
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.redaction import redact_data
from promptlab.report.page import Block, Text, count
from promptlab.run.engine import Engine, Task
from promptlab.run.held_back import FEWEST_IN_A_PART, choose_part
from promptlab.run.plan import Plan, dry_run
from promptlab.run.result import Result
from promptlab.run.rubric import Rubric
from promptlab.stats.intervals import ALPHA, N_RESAMPLES, Counts, bootstrap_interval, rate_interval
from promptlab.stats.verdicts import too_many_missing
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.evidence import Tagger, evidence, failing, propose_themes, sampled, shows
from promptlab.workflows.themes import Theme, theme_blocks, themes_path
from promptlab.workflows.writing import with_step, writer

_READ, _COUNTED, _EXAMPLES = 50, 100, 3


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    themes: list[Theme]
    n_cases: int
    n_missing: int

    title = "Themes in the answers"

    @property
    def calls_failed(self) -> bool:
        return too_many_missing(self.n_missing, self.n_cases)

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        sizes = {"n_cases": self.n_cases, "n_missing": self.n_missing}
        return {"themes": list(map(asdict, self.themes)), **sizes, "spend": self.about.spend}

    def blocks(self, *, full: bool) -> list[Block]:
        if not self.themes:
            return [Text(self.outage if self.calls_failed else "The cases that were read show no theme.")]
        test = "commoner in failing answers" if self.themes[0].baseline_rate is None else "a real difference"
        method = (
            f"Counted on {count(self.n_cases, 'case')}, none of which suggested the themes. Confirmed means "
            f"{test}, allowing for {count(len(self.themes), 'theme')}."
        )
        return [*theme_blocks(self.themes), Text(method, "quiet"), *self.spent()]


class _Explainer:
    def __init__(self, experiment: ExperimentLike, candidate: str | None) -> None:
        self.rubric = Rubric(experiment)
        self.setup = setup = self.rubric.setup
        self.name, self.judge = setup.experiment.contender(candidate), writer(setup, "themes")
        cases = sampled(choose_part(setup, confirm=False).cases)
        if len(cases) < FEWEST_IN_A_PART:
            raise PromptlabError(
                f"{setup.experiment.name}: {count(len(cases), 'case')} are too few to find themes on some "
                f"and count them on others. It takes {FEWEST_IN_A_PART}: add some with `promptlab cases`."
            )
        first = min(len(cases) // 3, _READ)
        self.read, self.counted = cases[:first], cases[first : first + _COUNTED]
        self.sides = [setup.variants[side] for side in (BASELINE, self.name) if side in setup.variants]
        self.alone = len(self.sides) == 1
        dimensions = [dimension for dimension in self.rubric.dimensions if not dimension.measure]
        if not dimensions and not self.alone:
            dimensions = self.rubric.dimensions
        if not dimensions:
            raise PromptlabError(f"{setup.experiment.name}: nothing grades one answer. Add a dimension.")
        tasks = [Task(self.sides, self.rubric.grader(d, self.name, alone=self.alone)) for d in dimensions]
        # One prompt has no other side, so its failing answers are set against its passing ones.
        self.grading = Engine(self.read + self.counted if self.alone else self.read, tasks)
        self.tagging = self.grading

    async def run(self, session: Session) -> dict[str, str]:
        await self.grading.run(session)
        try:
            themes = await propose_themes(session, self.judge, evidence(self.grading, self.read))
        except CallError as error:
            raise PromptlabError(f"The judge could not propose themes: {error} Run again.") from None
        if themes:
            self.tagging = Engine(self.counted, [Task(self.sides, Tagger(self.judge, themes))])
            self.tagging.outputs = self.grading.outputs
            await self.tagging.run(session)
        return themes

    def theme(self, name: str, description: str, cases: Sequence[Case], alpha: float) -> Theme:
        marks = [self.tagging.tasks[0].scores[case.id, 0] for case in cases]
        seen = np.array([[shows(score, name) for score in pair] for pair in marks], float)
        rates = seen.mean(axis=0).tolist()
        if self.alone:
            interval = list(rate_interval(seen.sum(), len(seen)))
            failed = np.array([bool(failing(self.grading, case)) for case in cases])
            confirmed = _commoner(seen[failed], seen[~failed], alpha)
        else:
            counts = Counts.of(0.5 + (seen[:, 1] - seen[:, 0]) / 2)
            interval = [2 * bound - 1 for bound in bootstrap_interval(counts, alpha)]
            confirmed = interval[0] > 0 or interval[1] < 0
        side = -1 if rates[-1] >= rates[0] else 0
        showing = [case for case, shown in zip(cases, seen[:, side], strict=True) if shown]
        answers = [self.tagging.outputs[self.sides[side].name, case.id, 0].text for case in showing]
        examples = [
            {"id": case.id, "input": case.question, "answer": answer}
            for case, answer in zip(showing[:_EXAMPLES], answers, strict=False)
        ]
        before, ids = None if self.alone else rates[0], [case.id for case in showing]
        return Theme(name, description, before, rates[-1], interval, confirmed, redact_data(examples), ids)


def _commoner(one: Any, other: Any, alpha: float) -> bool:
    rng = np.random.default_rng(0)
    high, low = (rng.beta(x.sum() + 0.5, len(x) - x.sum() + 0.5, N_RESAMPLES) for x in (one, other))
    return bool(len(one) and len(other) and np.mean(high <= low) < alpha)


def plan_explain(experiment: ExperimentLike, *, candidate: str | None = None) -> Plan:
    """What ``explain`` would cost. It makes no call."""
    job = _Explainer(experiment, candidate)
    plan = with_step(dry_run(job.setup, job.grading), "proposing themes", job.judge, 1, 3000)
    if not job.alone:
        rest = dry_run(job.setup, Engine(job.counted, [Task(job.sides, Answered([]))]))
        steps = [*plan.steps.to_dict("records"), *rest.steps.assign(step="more answers").to_dict("records")]
        plan = replace(plan, steps=pd.DataFrame(steps))
    plan = with_step(plan, "tagging", job.judge, len(job.counted) * len(job.sides), 700, 20)
    return replace(plan, n_cases=len(job.read + job.counted), judge_requests={})


def explain(
    experiment: ExperimentLike, *, candidate: str | None = None, progress: bool | Monitor = True
) -> Explanation:
    """Themes in how the sides' answers differ, or in one prompt's failures, from 150 cases at most."""
    job = _Explainer(experiment, candidate)
    setup = job.setup
    proposed = setup.call(job.run, [*setup.models(job.grading), job.judge], progress)
    marks = job.tagging.tasks[0].scores
    tried = [case for case in job.tagging.cases if (case.id, 0) in marks]
    cases = [case for case in tried if all(score.value is not None for score in marks[case.id, 0])]
    themes = []
    if not too_many_missing(len(tried) - len(cases), len(cases)):
        themes = [job.theme(*theme, cases, ALPHA / len(proposed)) for theme in proposed.items()]
    themes.sort(key=lambda theme: (not theme.confirmed, (theme.baseline_rate or 0) - theme.candidate_rate))
    run = setup.record(job.tagging, job.rubric.dimensions)
    if themes and not job.alone:
        pair = Comparison(run, job.name)
        saved = {"themes": list(map(asdict, themes)), "answers": pair.answer_hashes}
        export(themes_path(state_folder(setup.experiment.folder), pair), json.dumps(saved))
    return Explanation(run, themes, len(cases), len(tried) - len(cases))


def watch_theme(file: StrPath, theme: Theme) -> Experiment:
    """Add a dimension to the experiment file, which an answer fails if it shows the theme."""
    name = "_".join(["avoids", *theme.name.lower().split()])
    description = f"The answer is free of this fault: {theme.description}"
    new = Dimension(id=name, description=description, grader="judge")
    return edit(file, dimensions=[*(d for d in Rubric(file).dimensions if d.id != name), new])
