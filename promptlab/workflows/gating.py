"""The QA release gate, and accepting a run as its baseline."""

from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, digest, refuse_overwriting, state_folder
from promptlab.frames import Frame
from promptlab.graders.keyless import Unreadable
from promptlab.graders.similarity import Scorer
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import Experiment, ExperimentLike, as_experiment
from promptlab.inputs.prompts import Case
from promptlab.models import loop
from promptlab.models.cache import Cache
from promptlab.models.loop import Monitor
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.results.about import now
from promptlab.results.regression import RegressionRun
from promptlab.results.storage import read_run, save_gate
from promptlab.workflows.answers import Answerer, truncation_notes
from promptlab.workflows.runs import run_path
from promptlab.workflows.study import Study

Run = RegressionRun | StrPath

_UNSCORED = dict.fromkeys(["similarity_score", "justification", "drift_reason", "judge", "dropped"])


def gate(
    experiment: ExperimentLike,
    *,
    baseline: Run | Literal[False] | None = None,
    save: StrPath | None = None,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> RegressionRun:
    """Answer the golden questions afresh, score the answers against the references, and decide.

    ``baseline`` replaces the experiment's ``baseline_run``; False runs with none. The run is recorded
    in ``.promptlab/runs``, and also at ``save``.
    """
    study = Study(experiment)
    experiment, earlier = study.experiment, _baseline(study.experiment, baseline, save)
    refuse_overwriting(experiment.files, [save])
    study.require("reference", "the gate")
    own_prompt = experiment.judge_prompt.prompt(experiment.folder) if experiment.judge_prompt else None
    if experiment.judge_prompt and own_prompt is None:
        raise PromptlabError(f"{experiment.name}: judge_prompt takes {{file: ...}} or {{text: ...}}.")
    scorer = Scorer(study.judge, own_prompt, experiment.thresholds.acceptable_variance)
    side = Answerer(study, study.candidate())
    resume_key = digest([experiment.name, study.answers_fingerprint])

    async def score_all() -> list[dict[str, Any]]:
        async with study.session(study.models(judged=True), monitor, dask) as session:
            side.salt, monitor.total = session.cache.begin(resume_key), len(study.cases)
            return await session.each(
                study.cases, lambda case: _score(session, side, scorer, case, experiment.repeats)
            )

    with loop.watching(progress) as monitor:
        scored = Frame(loop.run(score_all(), monitor)).astype({"similarity_score": float})
    notes = [*study.notes, *truncation_notes([side])]
    if resumed := sum(output.cached for output in side.outputs.values()):
        notes.append(f"{resumed:,} answers come from a run that was interrupted.")
    about = study.about(monitor, judged=True, fingerprint=study.answers_fingerprint, notes=notes)
    record = run_path(experiment, about)
    run = RegressionRun(scored, experiment.thresholds, about, scorer.prompt_hash, earlier, path=record)
    save_gate(run, record)
    # Only now are the answers safe without the cache.
    with closing(Cache(state_folder(experiment.folder))) as cache:
        cache.finish(resume_key)
    if save is not None:
        save_gate(run, save)
    return run


def accept(experiment: ExperimentLike, run: Run, note: str = "") -> RegressionRun:
    """Make a run the baseline, and record the reviewer's note in it. Nothing else replaces a baseline."""
    experiment, run = as_experiment(experiment), _opened(run)
    record = run_path(experiment, run.about)
    # Thresholds that were tried out afterwards must not rewrite what the gate decided.
    recorded = _opened(record) if record.exists() else run
    accepted = {"time": now(), "note": note, "decision": recorded.decision}
    alone = replace(run, baseline=None, accepted=accepted)
    if alone.decision == "COULD_NOT_EVALUATE":
        raise PromptlabError(f"This run cannot be a baseline. {alone.reasons[0]} Run the gate again.")
    target = experiment.folder / (experiment.baseline_run or "baseline.jsonl")
    taken = target.exists() and target.resolve() != Path(run.path or "").resolve()
    if taken and experiment.baseline_run is None:
        raise PromptlabError(
            f"{target} may be another gate's baseline. "
            f"Name this one's file with `baseline_run` in {experiment.name}."
        )
    save_gate(alone, target)
    # The next acceptance replaces the baseline's file, so each also leaves a record of its own.
    save_gate(replace(recorded, accepted=accepted), record)
    if experiment.baseline_run is None and experiment.path:
        edit(experiment.path, baseline_run=target.name)
    return replace(alone, path=target)


def _opened(run: Run) -> RegressionRun:
    opened = run if isinstance(run, RegressionRun) else read_run(run)
    if not isinstance(opened, RegressionRun):
        raise PromptlabError(
            f"{run} is a comparison. Name a run of the gate, as `promptlab gate --save` writes."
        )
    return opened


def _baseline(
    experiment: Experiment, chosen: Run | Literal[False] | None, save: StrPath | None
) -> RegressionRun | None:
    stored = experiment.baseline_run and experiment.folder / experiment.baseline_run
    in_use = [
        Path(path).resolve() for path in (stored, chosen) if path and not isinstance(path, RegressionRun)
    ]
    if save is not None and Path(save).resolve() in in_use and Path(save).exists():
        raise PromptlabError(
            f"{save} is the baseline, which no run replaces by itself. "
            "Save elsewhere, then use `promptlab accept`."
        )
    if chosen is None and stored and not stored.exists():
        raise PromptlabError(
            f"{stored}: the baseline_run does not exist. Restore it from git, or make a first one: "
            f"`promptlab gate {experiment.name} --no-baseline --save first.jsonl`, "
            f"then `promptlab accept {experiment.name} first.jsonl`."
        )
    source = stored if chosen is None else chosen
    return replace(_opened(source), baseline=None) if source else None


async def _score(
    session: Session, side: Answerer, scorer: Scorer, case: Case, repeats: int
) -> dict[str, Any]:
    """The score is the mean over the repeats, and the rest of the row is from the worst of them."""
    rows = await loop.together(
        *(_score_once(session, side, scorer, case, repeat) for repeat in range(repeats))
    )
    scores = [row["similarity_score"] for row in rows if row["error"] is None]
    shown = min(rows, key=lambda row: 2 if row["error"] else row["similarity_score"])
    failures = [row["error"] for row in rows if row["failed"]]
    return shown | {
        # The mean of equal scores can differ from them by rounding, which KS would see as a shift.
        "similarity_score": round(fmean(scores), 9) if scores else None,
        "failed": bool(failures),
        "error": failures[0] if failures else shown["error"],
    }


async def _score_once(
    session: Session, side: Answerer, scorer: Scorer, case: Case, repeat: int
) -> dict[str, Any]:
    output = await side.answer(session, case, repeat)
    row = {
        "id": case.id,
        "question": case.question,
        "references": case.references,
        "answer": output.text,
    } | _UNSCORED
    row |= {key: value for key, value in asdict(output).items() if key not in ("text", "variant", "repeat")}
    if output.text is None:
        return row | {"failed": True}
    try:
        verdict, judge, dropped = await scorer.score(session, case, output.text)
    except CallError as error:
        # The references are English, so an answer that is not must not slip by as merely unscored.
        return row | {"error": error.message, "failed": isinstance(error, Unreadable)}
    found = [verdict.score, verdict.justification, verdict.drift_reason, judge, dropped]
    return row | dict(zip(_UNSCORED, found, strict=True)) | {"failed": False}
