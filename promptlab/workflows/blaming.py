"""Finding the edit that did the harm: undo each in turn, and measure it against the whole candidate."""

from typing import Any

from promptlab.errors import PromptlabError
from promptlab.frames import Frame
from promptlab.inputs.diff import Edit
from promptlab.inputs.experiment import BASELINE, ExperimentLike
from promptlab.inputs.settings import Source
from promptlab.models.loop import Monitor
from promptlab.results.blame import Blame
from promptlab.results.comparison import summary_row
from promptlab.results.steps import Plan
from promptlab.stats.intervals import ALPHA
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.verdicts import Method, find
from promptlab.workflows.answers import Answerer
from promptlab.workflows.held_back import choose_part
from promptlab.workflows.planning import rehearse
from promptlab.workflows.study import Study
from promptlab.workflows.trial import Contest, Trial, instructions


def plan_blame(
    experiment: ExperimentLike, dimension: str, *, candidate: str | None = None, refresh: bool = False
) -> Plan:
    """What ``blame`` would cost. It makes no call."""
    study = Study(experiment)
    return rehearse(study, _trial(study, dimension, candidate, refresh=refresh)[0])


def blame(
    experiment: ExperimentLike,
    dimension: str,
    *,
    candidate: str | None = None,
    refresh: bool = False,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> Blame:
    """Rank the edits between the two prompts by the harm that they do on one dimension."""
    study = Study(experiment)
    trial, edits = _trial(study, dimension, candidate, refresh=refresh)
    monitor = trial.execute(study, progress, dask)
    judgments, rows = trial.judgments(), []
    for edit, contest in zip(edits, trial.contests, strict=True):
        outcomes = case_outcomes(judgments, contest.candidate.name, contest.baseline.name)
        # Not `required`: one answer that fails by chance would accuse every edit at once.
        method = Method(contest.grader.margin, alpha=ALPHA / len(edits))
        rows.append(
            {
                "text": edit.text,
                **summary_row(dimension, outcomes, find(outcomes, method)),
                "prompt_without": edit.undone,
            }
        )
    ranked = Frame(rows).sort_values(["preference", "ci_high"], kind="stable", ignore_index=True)
    return Blame(dimension, ranked, judgments, study.about(monitor, judged=trial.judged))


def _trial(study: Study, dimension: str, candidate: str | None, *, refresh: bool) -> tuple[Trial, list[Edit]]:
    (grader,), name = study.graders(dimension), study.candidate(candidate)
    if study.prompts[BASELINE] is None or study.prompts[name] is None:
        raise PromptlabError(
            f"{study.experiment.name}: blame needs a prompt on both sides. Give each a `file` or a `text`."
        )
    if not (edits := study.diff(name).edits):
        raise PromptlabError(
            f"{study.experiment.name}: the two prompts say the same, so there is no edit to blame."
        )
    # The judge keeps the instructions of the original comparison, which no edit is part of.
    whole, told = Answerer(study, name, refresh=refresh), instructions(study, name)
    contests = [
        Contest(
            Answerer(study, f"without edit {number}", Source(text=edit.undone), refresh=refresh),
            whole,
            grader,
            told,
        )
        for number, edit in enumerate(edits, 1)
    ]
    return Trial(contests, choose_part(study, confirm=False).cases, study.experiment.repeats), edits
