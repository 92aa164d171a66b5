"""Opening a saved run, and going back to one."""

import os
from pathlib import Path

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, digest, state_folder, write_atomically
from promptlab.inputs.editing import edit, set_prompt
from promptlab.inputs.experiment import BASELINE, Experiment, ExperimentLike, as_experiment, names_experiment
from promptlab.inputs.settings import Model
from promptlab.redaction import reveal
from promptlab.run import store
from promptlab.run.history import Attempt, history
from promptlab.run.setup import Setup
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.labelling import with_labels
from promptlab.workflows.regression import RegressionRun
from promptlab.workflows.scoring import Scoring

_VIEWS: dict[str, type[Comparison | RegressionRun | Scoring]] = {"gate": RegressionRun, "scoring": Scoring}


def load_run(
    source: ExperimentLike, attempt: int = -1, *, kind: str = ""
) -> Comparison | RegressionRun | Scoring:
    """Open a saved run by its path. Given an experiment, open its latest run, with today's labels.

    With ``kind``, it is the latest "comparison", "gate" or "scoring".
    """
    if isinstance(source, str | os.PathLike) and not names_experiment(source):
        return _open(Path(source))
    experiment = as_experiment(source)
    attempts = history(experiment)
    # An older run must not pass for the latest one.
    wanted = [each for each in attempts if kind in ("", each.kind) and each.kind != "search"]
    paths = [*attempts.unreadable, *(each.path for each in wanted)]
    if not paths:
        raise PromptlabError(f"{experiment.name} has no saved {kind or 'run'}. Run it first.")
    run = _open(max(paths) if attempt == -1 else attempts[attempt].path)
    if not isinstance(run, Comparison):
        return run
    result = labelled(run, experiment)
    return result if result.recorded else result.leader()


def _open(path: Path) -> Comparison | RegressionRun | Scoring:
    saved = store.read(path)
    with store.explaining_damage(path):
        run = _VIEWS.get(saved.kind, Comparison).opened(saved, path=path)
        # A missing field would otherwise show only when someone asks for the verdict.
        run.to_dict()
    return run


def labelled(result: Comparison, experiment: Experiment) -> Comparison:
    """The result with the experiment's labels as they are today."""
    saved = [attempt.path for attempt in history(experiment) if attempt.kind == "comparison"]
    return with_labels(result, experiment.labels_path, saved)


def go_back(path: StrPath, attempt: int) -> Experiment:
    """Make that attempt's prompt the candidate again."""
    found = history(path)[attempt]
    return replace_candidate(path, _prompt(found), found.candidate)


def replace_candidate(path: StrPath, prompt: str, candidate: str | None = None) -> Experiment:
    """The prompt that this replaces is kept in .promptlab/drafts, since it may never have been run."""
    experiment = Experiment.load(path)
    side = candidate if candidate in experiment.contenders else next(iter(experiment.contenders))
    keep_draft(experiment, side)
    return set_prompt(path, side, prompt)


def promote(path: StrPath, attempt: int = -1) -> Experiment:
    """Make that attempt's candidate the baseline, in the experiment file. The old baseline's file stays."""
    found, experiment = history(path)[attempt], Experiment.load(path)
    entry: dict[str, object] = {"text": _prompt(found)}
    model = experiment.baseline and experiment.baseline.model
    if (used := found.about.models[found.candidate]) != found.about.models.get(BASELINE, used):
        model = _still_named(experiment, used)
    keep_draft(experiment, BASELINE)
    return edit(path, baseline=entry | {"model": model} if model else entry)


def _still_named(experiment: Experiment, used: dict[str, object]) -> Model:
    """A run does not record how a model is reached, such as its key, so the file must still have it."""
    for side, settings in Setup(experiment).settings.items():
        if settings == used:
            return experiment.model_of(side)
    raise PromptlabError(f"That attempt ran on {used['name']}. Give the candidate that model again first.")


def drafts(experiment: Experiment) -> list[Path]:
    """The prompts that were replaced before they were ever run, newest first."""
    ran = {found for attempt in history(experiment) for found in attempt.about.prompt_hashes.values()}
    kept = [path for path in experiment.folder.glob(".promptlab/drafts/*.md") if path.stem not in ran]
    return sorted(kept, key=lambda path: -path.stat().st_mtime)


def keep_draft(experiment: Experiment, side: str) -> None:
    if draft := experiment.draft(side):
        # It is the only copy, so it is kept exactly as the user wrote it.
        write_atomically(state_folder(experiment.folder) / "drafts" / f"{digest(draft)}.md", draft)


def _prompt(attempt: Attempt) -> str:
    if (prompt := attempt.prompts[1]) is None:
        raise PromptlabError(
            f"Attempt {attempt.number} took its answers from a column or a function, so it has no prompt."
        )
    whole = reveal(prompt)
    if whole is None or digest(whole) != attempt.about.prompt_hashes[attempt.candidate]:
        raise PromptlabError(
            f"Attempt {attempt.number}'s prompt held a secret, which was not saved with it. Set that "
            "environment variable as it was then, or take the prompt from your own files."
        )
    return whole
