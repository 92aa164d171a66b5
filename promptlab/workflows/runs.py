"""An experiment's saved runs: listing them, opening one, and going back to one."""

import os
import re
from dataclasses import replace
from pathlib import Path

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, digest, export, state_folder
from promptlab.inputs.comparisons import load_labels
from promptlab.inputs.editing import edit, set_prompt
from promptlab.inputs.experiment import BASELINE, Experiment, ExperimentLike, as_experiment, names_experiment
from promptlab.results.about import About
from promptlab.results.comparison import Comparison
from promptlab.results.history import Attempt, History
from promptlab.results.regression import RegressionRun
from promptlab.results.storage import read_attempt, read_run


def run_path(experiment: Experiment, about: About) -> Path:
    state_folder(experiment.folder)
    return _folder(experiment) / f"{re.sub('[-:.]', '', about.time[:26])}.jsonl"


def _folder(experiment: Experiment) -> Path:
    return experiment.folder / ".promptlab" / "runs" / Path(experiment.name).stem


def history(experiment: ExperimentLike) -> History:
    """Every saved run of the experiment, with its change, its verdicts and its cost."""
    attempts: list[Attempt] = []
    unreadable = []
    for path in sorted(_folder(as_experiment(experiment)).glob("*.jsonl")):
        if attempt := read_attempt(path, len(attempts) + 1):
            attempts.append(attempt)
        else:
            unreadable.append(path)
    return History(attempts, unreadable)


def load_run(source: ExperimentLike, attempt: int = -1) -> Comparison | RegressionRun:
    """Open a saved run by its path. Given an experiment, open its latest run, with today's labels."""
    if isinstance(source, str | os.PathLike) and not names_experiment(source):
        return read_run(source)
    experiment = as_experiment(source)
    attempts = history(experiment)
    # An older run must not pass for the latest one.
    if (
        attempt == -1
        and attempts.unreadable
        and (not attempts or attempts.unreadable[-1] > attempts[-1].path)
    ):
        return read_run(attempts.unreadable[-1])
    if not attempts:
        raise PromptlabError(f"{experiment.name} has no saved run. Run it first.")
    run = read_run(attempts[attempt].path)
    if isinstance(run, Comparison):
        path = experiment.labels_path
        return replace(run, labels=load_labels(path) if path.exists() else None).leader()
    return run


def go_back(path: StrPath, attempt: int) -> Experiment:
    """Make that attempt's prompt the candidate again."""
    found = history(path)[attempt]
    return replace_candidate(path, _prompt(found), found.result.get("candidate"))


def replace_candidate(path: StrPath, prompt: str, candidate: str | None = None) -> Experiment:
    """The prompt that this replaces is kept in .promptlab/drafts, since it may never have been run."""
    experiment = Experiment.load(path)
    side = candidate if candidate in experiment.rivals else next(iter(experiment.rivals))
    _keep_draft(experiment, side)
    return set_prompt(path, side, prompt)


def promote(path: StrPath, attempt: int = -1) -> Experiment:
    """Make that attempt's prompt the baseline, in the experiment file. The old baseline's file stays."""
    prompt = _prompt(history(path)[attempt])
    _keep_draft(Experiment.load(path), BASELINE)
    return edit(path, baseline={"text": prompt})


def _keep_draft(experiment: Experiment, side: str) -> None:
    if draft := experiment.draft(side):
        export(state_folder(experiment.folder) / "drafts" / f"{digest(draft)}.md", draft)


def _prompt(attempt: Attempt) -> str:
    if (prompt := attempt.prompts[1]) is None:
        raise PromptlabError(
            f"Attempt {attempt.number} took its answers from a column or a function, so it has no prompt."
        )
    return prompt
