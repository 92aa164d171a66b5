"""The comparison, and its steps one by one."""

from dataclasses import replace
from typing import Any

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.files import digest
from promptlab.graders import keyless, tailoring
from promptlab.inputs.experiment import BASELINE, Experiment, ExperimentLike, names_experiment
from promptlab.inputs.suggestions import MOST, ranked_dimensions, with_grader
from promptlab.models import loop
from promptlab.models.loop import Monitor
from promptlab.results.comparison import Comparison
from promptlab.results.steps import Dimensions, Plan, PromptDiff, Sample
from promptlab.results.storage import save_comparison
from promptlab.workflows.answers import Answerer, truncation_notes
from promptlab.workflows.held_back import Part, choose_part
from promptlab.workflows.planning import rehearse
from promptlab.workflows.runs import history, run_path
from promptlab.workflows.study import Study
from promptlab.workflows.trial import Contest, Trial, instructions, outputs_frame


def diff_prompts(baseline: ExperimentLike, candidate: str | None = None, intent: str = "") -> PromptDiff:
    """Step 1, from the texts of two prompts, or from an experiment and, if it has several, a candidate."""
    if candidate is not None and isinstance(baseline, str) and not names_experiment(baseline):
        return PromptDiff(baseline, candidate, intent)
    return Study(baseline).diff(candidate)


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
    study = Study(source)
    if candidate is not None:
        only = study.experiment.rivals[study.candidate(candidate)]
        study = Study(study.experiment.replace(candidate=only, candidates={}))
    if not tailor:
        return study.suggested()
    if study.judge.local:
        raise PromptlabError(
            f"The local judge cannot write dimensions. Set a judge such as `{keyless.HOSTED_JUDGE}`."
        )

    async def ask() -> Dimensions:
        async with study.session([study.judge], Monitor()) as session:
            found = await tailoring.tailor(session, study.judge, study.diff(), study.suggested())
        return Dimensions(with_grader(dimension, study.frame.columns) for dimension in found)

    return loop.run(ask())


def choose_graders(experiment: ExperimentLike) -> Dimensions:
    """Step 3: a run's dimensions, each with its grader, checked against the cases and the judge."""
    study = Study(experiment)
    return Dimensions(
        (grader.dimension.model_copy(update={"why": ""}) for grader in study.graders()), study.dimensions.note
    )


def plan(experiment: ExperimentLike, *, confirm: bool = False, refresh: bool = False) -> Plan:
    """The calls, tokens and price of ``compare``, and the smallest effect it can detect. No call is made."""
    study = Study(experiment)
    part = choose_part(study, confirm=confirm)
    trial, _ = _trial(study, part, refresh), study.labels()
    return rehearse(study, trial, [part.note])


def compare(
    experiment: ExperimentLike,
    *,
    stop_early: bool = False,
    confirm: bool = False,
    refresh: bool = False,
    seed: int = 0,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> Comparison:
    """Run all six steps, and save the run.

    ``stop_early`` stops judging a dimension once it is settled. ``confirm`` runs on the held-back
    cases. ``refresh`` fetches the answers again. ``dask`` is a Client or a scheduler's address.
    """
    study = Study(experiment)
    part = choose_part(study, confirm=confirm)
    trial, labels = _trial(study, part, refresh), study.labels()
    monitor = trial.execute(study, progress, dask, stop_early=stop_early, seed=seed)
    about = study.about(
        monitor,
        judged=trial.judged,
        fingerprint=study.fingerprint,
        dimensions=[dimension.written() for dimension in study.dimensions],
        notes=[*filter(None, [part.note]), *study.notes, *truncation_notes(trial.answerers)],
        part=part.name,
        held_back_uses=part.uses,
    )
    names = tuple(study.experiment.rivals)
    result = Comparison(
        trial.judgments(), names[0], BASELINE, names, study.frame, trial.outputs(), labels, about, seed=seed
    )
    return _saved(result.leader(), study.experiment)


def try_case(
    experiment: ExperimentLike, case: str | None = None, *, progress: bool | Monitor = False
) -> Sample:
    """Every side's answer to one case, by default the first. A later run reuses the replies."""
    study = Study(experiment)
    cases = {found.id: found for found in choose_part(study, confirm=False).cases}
    if (chosen := cases.get(next(iter(cases)) if case is None else str(case))) is None:
        raise PromptlabError(f'No case to iterate on has the id "{case}". {did_you_mean(str(case), cases)}')
    sides = [Answerer(study, name) for name in study.prompts]

    async def answer() -> Sample:
        async with study.session(study.models(judged=False), monitor) as session:
            outputs = await loop.together(*(side.answer(session, chosen, 0) for side in sides))
        return Sample(chosen.question, outputs_frame(outputs))

    with loop.watching(progress) as monitor:
        return loop.run(answer(), monitor)


def _trial(study: Study, part: Part, refresh: bool) -> Trial:
    graders = study.graders()
    sides = {name: Answerer(study, name, refresh=refresh) for name in study.prompts}
    told = {name: instructions(study, name) for name in study.experiment.rivals}
    contests = [
        Contest(sides[BASELINE], sides[name], grader, told[name]) for name in told for grader in graders
    ]
    return Trial(contests, part.cases, study.experiment.repeats)


def _saved(result: Comparison, experiment: Experiment) -> Comparison:
    assert result.outputs is not None
    about, attempts = result.about, history(experiment).attempts
    labelled = sorted(result.matched_labels.sample.items())
    content = digest(
        [
            about.fingerprint,
            about.part,
            result.judgments["score"].tolist(),
            result.outputs["text"].tolist(),
            labelled,
        ]
    )
    # Running a notebook again is no new attempt, but every look at the held-back cases counts.
    if (
        attempts
        and attempts[-1].content == content
        and not about.spend["calls"]
        and about.part != "held-back"
    ):
        return result.saved_at(attempts[-1].path)
    try:
        return result.saved_at(save_comparison(result, run_path(experiment, about), content))
    except PromptlabError as error:
        return replace(result, about=replace(about, notes=[*about.notes, f"This run is not saved. {error}"]))
