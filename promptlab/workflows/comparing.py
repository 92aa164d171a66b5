"""The comparison, and its steps one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, check_known, did_you_mean
from promptlab.files import digest
from promptlab.graders.base import Answered
from promptlab.inputs.experiment import BASELINE, ExperimentLike, as_experiment, names_experiment
from promptlab.inputs.prompts import Case
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.report.page import Block, Card, Cards
from promptlab.report.result import Presentable
from promptlab.run.engine import Engine, Task, outputs_frame
from promptlab.run.held_back import Part, choose_part
from promptlab.run.history import save_attempt
from promptlab.run.plan import Plan, dry_run
from promptlab.run.reasons import Reading, add_reasons
from promptlab.run.rubric import Dimensions, Rubric
from promptlab.run.setup import Setup
from promptlab.stats.intervals import detectable_preference
from promptlab.suggest.changes import PromptDiff
from promptlab.suggest.dimensions import MOST, ranked_dimensions, tailored, with_grader
from promptlab.workflows.browsing import answers_in
from promptlab.workflows.comparison import REQUIREMENTS, Comparison, Requirement
from promptlab.workflows.labelling import read_labels
from promptlab.workflows.runs import labelled


def diff_prompts(baseline: ExperimentLike, candidate: str | None = None, intent: str = "") -> PromptDiff:
    """Step 1, from the texts of two prompts, or from an experiment and, if it has several, a candidate."""
    if candidate is not None and isinstance(baseline, str) and not names_experiment(baseline):
        return PromptDiff(baseline, candidate, intent)
    experiment = as_experiment(baseline)
    return Rubric(experiment).diff(experiment.contender(candidate or next(iter(experiment.contenders))))


def suggest_dimensions(
    source: ExperimentLike | PromptDiff, candidate: str | None = None, *, tailor: bool = False
) -> Dimensions:
    """Step 2, from an experiment, a diff or two prompts. With ``tailor``, the judge rewords them."""
    if isinstance(source, str) and candidate is not None and not names_experiment(source):
        source = PromptDiff(source, candidate)
    if isinstance(source, PromptDiff):
        if tailor:
            raise PromptlabError("Tailoring needs a judge. Pass the experiment.")
        return Dimensions(ranked_dimensions(source, ["context"] if source.has_context else [])[:MOST])
    experiment = as_experiment(source)
    if candidate is not None:
        only = experiment.contenders[experiment.contender(candidate)]
        experiment = experiment.replace(candidate=only, candidates={})
    rubric = Rubric(experiment)
    setup, drafts = rubric.setup, rubric.suggested()
    if not tailor:
        return drafts
    judge, change = setup.writer("dimensions"), diff_prompts(experiment)
    found = setup.call(lambda session: tailored(session, judge, change, drafts), [judge])
    return Dimensions(with_grader(dimension, setup.frame.columns) for dimension in found)


def choose_graders(experiment: ExperimentLike) -> Dimensions:
    """Step 3: a run's dimensions, each with its grader, checked against the cases and the judge."""
    rubric = Rubric(experiment)
    _engine(rubric, [])
    return Dimensions((d.model_copy(update={"why": ""}) for d in rubric.dimensions), rubric.dimensions.note)


def plan(experiment: ExperimentLike, *, confirm: bool = False, refresh: bool = False) -> Plan:
    """The calls, tokens and price of ``compare``, and the smallest effect it can detect. No call is made."""
    rubric, engine, part = _prepared(experiment, confirm=confirm)
    setup = rubric.setup
    found = dry_run(setup, engine, part.notes, refresh=refresh)
    tests = len(rubric.dimensions) * len(setup.experiment.contenders)
    reach = detectable_preference(len({case.unit for case in part.cases}), tests)
    suggested = "They are suggested, and later runs keep them. List `dimensions` to choose your own."
    remarks = [] if setup.experiment.dimensions else [suggested]
    return replace(found, detectable_preference=reach, remarks=remarks)


def compare(
    experiment: ExperimentLike,
    *,
    require: Requirement = "better",
    stop_early: bool = False,
    confirm: bool = False,
    refresh: bool = False,
    seed: int = 0,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> Comparison:
    """Run all six steps, and save the run.

    With ``require="no-worse"``, the leader among several candidates is the cheapest that is safe.
    ``stop_early`` stops judging a dimension once it is settled. ``confirm`` runs on the held-back
    cases. ``refresh`` fetches the answers and the verdicts again. ``dask`` is a Client or its address.
    """
    check_known("requirement", require, REQUIREMENTS)
    rubric, engine, part = _prepared(experiment, confirm=confirm)
    setup = rubric.setup
    names = tuple(setup.experiment.contenders)

    def result() -> Comparison:
        run = setup.record(engine, rubric.dimensions, **part.about())
        return Comparison(run, names[0], BASELINE, names, seed=seed, require=require)

    def shown() -> Reading:
        draft = result().leader()
        return [(draft.candidate, case) for case in draft.browser.select()["id"]]

    async def work(session: Session) -> None:
        await engine.run(session, stop_early=stop_early, seed=seed, require=require)
        await add_reasons(session, setup.judge, engine, shown)

    setup.call(work, setup.models(engine), progress, dask, refresh=refresh)
    leader = labelled(result(), setup.experiment).leader()
    saved = leader.to_saved(digest(sorted(leader.matched_labels.sample.items())))
    # In place, since a copy would work out every verdict again.
    object.__setattr__(leader, "path", save_attempt(setup.experiment, saved))
    return leader


def _prepared(source: ExperimentLike, *, confirm: bool) -> tuple[Rubric, Engine, Part]:
    rubric = Rubric(source)
    experiment, part = rubric.setup.experiment, choose_part(rubric.setup, confirm=confirm)
    engine = _engine(rubric, part.cases)
    labels = read_labels(experiment.labels_path, BASELINE, list(experiment.contenders))
    named = set() if labels is None else set(labels["dimension"])
    if "overall" in named and len(rubric.dimensions) == 1:
        named.add(rubric.dimensions[0].id)
    for task in engine.tasks:
        task.labelled = task.grader.dimension.id in named
    return rubric, engine, part


def _engine(rubric: Rubric, cases: Sequence[Case]) -> Engine:
    experiment, variants = rubric.setup.experiment, rubric.setup.variants
    if experiment.baseline is None:
        raise PromptlabError(
            f"{experiment.name}: a comparison needs a `baseline`. "
            "Add one, or grade the one prompt with `promptlab score` or `promptlab gate`."
        )
    if not rubric.dimensions:
        raise PromptlabError(f"{experiment.name}: {rubric.dimensions.note}")
    tasks = []
    for name in experiment.contenders:
        graders = [rubric.grader(dimension, name) for dimension in rubric.dimensions]
        graders.append(Answered(rubric.dimensions))
        tasks += [Task((variants[BASELINE], variants[name]), grader) for grader in graders]
    return Engine(cases, tasks, range(experiment.repeats))


@dataclass(frozen=True, repr=False)
class Sample(Presentable):
    """Every side's answer to one case, ungraded."""

    case: Case
    outputs: pd.DataFrame

    def blocks(self, *, full: bool) -> list[Block]:
        answers = [answer for repeats in answers_in(self.outputs).values() for answer in repeats]
        sides = [(answer.label, answer.text) for answer in answers]
        transcripts = {answer.text: answer.turns for answer in answers if answer.turns}
        given = [("Input", self.case.question)]
        return [Cards([Card(self.case.id, [], given, sides, transcripts=transcripts)])]


def try_case(
    experiment: ExperimentLike, case: str | None = None, *, progress: bool | Monitor = False
) -> Sample:
    """Every side's answer to one case, by default the first. A later run reuses the replies."""
    setup = Setup(experiment)
    cases = {found.id: found for found in choose_part(setup, confirm=False).cases}
    if (chosen := cases.get(next(iter(cases)) if case is None else str(case))) is None:
        raise PromptlabError(f'No case to iterate on has the id "{case}". {did_you_mean(str(case), cases)}')
    variants = list(setup.variants.values())
    models = [variant.model for variant in variants if variant.model]
    outputs = setup.call(lambda session: Engine([], []).answer(session, chosen, variants), models, progress)
    return Sample(chosen, outputs_frame(outputs))
