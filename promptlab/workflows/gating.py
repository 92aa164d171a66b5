"""The QA release gate, and accepting a run as its baseline."""

import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.errors import PromptlabError
from promptlab.files import StrPath, digest, refuse_overwriting, state_folder
from promptlab.graders.judge import SIMILARITY
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import Experiment, ExperimentLike, as_experiment
from promptlab.inputs.functions import code_changed
from promptlab.inputs.prompts import Case
from promptlab.models.cache import Cache
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.run import store
from promptlab.run.engine import Engine, Task
from promptlab.run.history import run_path
from promptlab.run.plan import Plan, dry_run
from promptlab.run.reasons import Reading, add_reasons
from promptlab.run.record import Run, now
from promptlab.run.rubric import Rubric
from promptlab.run.variants import ColumnSolver
from promptlab.stats.drift import ASK_AGAIN, FALL
from promptlab.stats.stopping import uniform_hash
from promptlab.suggest.dimensions import with_grader
from promptlab.workflows.regression import ASKED_AGAIN, RegressionRun
from promptlab.workflows.runs import load_run

GateRun = RegressionRun | StrPath

_BASELINE = "baseline.jsonl"
# A service can be deployed anew with no trace in the experiment. So a run that goes on more than this many
# seconds after it began checks that many of its answers, and starts afresh if their mean moves by this much.
_SAME_SITTING, _SPOT_CHECKS, _MOVED = 600, 10, 0.05


class _Gate:
    """One variant, scored for similarity and on the file's pass-or-fail dimensions."""

    def __init__(self, rubric: Rubric) -> None:
        setup, experiment = rubric.setup, rubric.setup.experiment
        self.setup, self.variant = setup, setup.variants[experiment.contender()]
        rubric.check_cases(SIMILARITY, "the gate")
        prompt = experiment.judge_prompt.prompt(experiment.folder) if experiment.judge_prompt else None
        if experiment.judge_prompt and prompt is None:
            raise PromptlabError(f"{experiment.name}: judge_prompt takes {{file: ...}} or {{text: ...}}.")
        threshold = experiment.thresholds.acceptable_variance
        self.similarity, self.prompt_hash = setup.judge.similarity(prompt, threshold)

        dimensions = [with_grader(dimension, setup.frame.columns) for dimension in experiment.dimensions]
        # A floor is never left out: if this judge cannot check it, the gate stops and says so.
        self.dimensions = [
            d
            for d in dimensions
            if not d.measure and (d.min_pass_rate is not None or setup.judge.grades_alone(d))
        ]
        self.notes = []
        if others := [dimension.id for dimension in dimensions if dimension not in self.dimensions]:
            self.notes.append(f"Not applied, since they need two sides to compare: {', '.join(others)}.")
        graders = [rubric.grader(dimension, self.variant.name) for dimension in self.dimensions]
        self._graders = [self.similarity, *graders]
        self.engine = self._engine(setup.cases, range(experiment.repeats))

    def _engine(self, cases: Sequence[Case], repeats: Sequence[int]) -> Engine:
        return Engine(cases, [Task([self.variant], grader) for grader in self._graders], repeats)

    async def evaluate(self, session: Session, run: str) -> None:
        """Go on with that run if it was interrupted, unless the system no longer answers as it did then."""
        lately = session.cache.noted(run, "salt", within=_SAME_SITTING)
        session.salt = session.cache.begin(run)
        await self.engine.run(session)
        if not lately and await self._has_changed(session):
            session.cache.finish(run)
            session.salt = session.cache.begin(run)
            self.engine = self._engine(self.engine.cases, self.engine.repeats)
            await self.engine.run(session)

    async def _has_changed(self, session: Session) -> bool:
        """Whether a few of the questions whose answers were kept score otherwise when asked again."""
        cached = {output.id for output in self.engine.outputs.values() if output.cached}
        kept = [case for case in self.engine.cases if case.id in cached]
        if not kept:
            return False
        sample = sorted(kept, key=lambda case: uniform_hash(case.id, "spot check"))[:_SPOT_CHECKS]
        check, salt = self._engine(sample, [0]), session.salt
        session.salt = uuid.uuid4().hex
        await check.run(session)
        session.salt = salt
        both = check.scores().merge(self.engine.scores(), on=["id", "dimension", "repeat"])
        moves = both["value_x"].fillna(0) - both["value_y"].fillna(0)
        shift = moves[both["dimension"] == SIMILARITY.id].mean()
        return bool(moves.abs().max() >= FALL or abs(shift) >= _MOVED)

    def result(self, baseline: RegressionRun | None) -> RegressionRun:
        run = self.setup.record(self.engine, self.dimensions, notes=self.notes)
        if resumed := sum(output.cached for output in self.engine.outputs.values()):
            run.about.notes.append(f"{resumed:,} answers come from a run that was interrupted.")
        # A baseline is kept in git, so it holds no more of the cases than it needs.
        rows = [(case.id, case.question, case.references) for case in self.setup.cases]
        run = replace(run, cases=Frame(rows, columns=["id", "input", "references"]))
        return RegressionRun(run, self.setup.experiment.thresholds, self.prompt_hash, baseline)

    async def ask_again(self, session: Session, result: RegressionRun) -> RegressionRun:
        """Give each question that fell fresh chances, until it recovers or luck is ruled out."""
        if isinstance(self.variant.solver, ColumnSolver) or result.exit_code in (1, 2):
            return result
        again, first = replace(self.variant, name=ASKED_AGAIN), self.setup.experiment.repeats
        for repeat in range(first, first + ASK_AGAIN):
            down = set(result.still_down)
            if not down:
                break
            cases = [case for case in self.setup.cases if case.id in down]
            engine = Engine(cases, [Task([again], self.similarity)], [repeat])
            await engine.run(session)
            outputs = Frame(pd.concat([result.outputs, engine.answers()], ignore_index=True))
            scores = Frame(pd.concat([result.run.scores, engine.scores()], ignore_index=True))
            result = replace(result, run=Run(result.cases, outputs, scores, result.about))
        return result


def plan_gate(experiment: ExperimentLike) -> Plan:
    """The calls, tokens and price of ``gate``. No call is made."""
    work = _Gate(Rubric(experiment))
    again = f"A question that falls by {FALL} is asked up to {ASK_AGAIN} more times."
    return replace(dry_run(work.setup, work.engine, work.notes, fresh=True), remarks=[again])


def is_current(rubric: Rubric, run: RegressionRun) -> bool:
    """Whether the run tested what the gate would test now."""
    work = _Gate(rubric)
    same_judge = (run.about.judge or {}).get("name") == work.setup.judge.model.name
    return (
        work.setup.fingerprint(work.dimensions) == run.about.fingerprint
        and same_judge
        and work.prompt_hash == run.judge_prompt_hash
        and not code_changed(work.setup.experiment.folder, run.about.code)
    )


def gate(
    experiment: ExperimentLike,
    *,
    baseline: GateRun | Literal[False] | None = None,
    save: StrPath | None = None,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> RegressionRun:
    """Answer the golden questions afresh, score the answers against the references, and decide.

    ``baseline`` replaces the experiment's ``baseline_run``; False runs with none. The run is recorded
    in ``.promptlab/runs``, and also at ``save``.
    """
    experiment = as_experiment(experiment)
    earlier = _baseline(experiment, baseline, save)
    refuse_overwriting(experiment.files, [save])
    work = _Gate(Rubric(experiment))
    setup = work.setup
    resume_key = digest([experiment.name, setup.fingerprint()])

    def shown() -> Reading:
        return [(work.variant.name, case) for case in work.result(earlier).queue["id"]]

    async def evaluate(session: Session) -> RegressionRun:
        await work.evaluate(session, resume_key)
        await add_reasons(session, setup.judge, work.engine, shown)
        return await work.ask_again(session, work.result(earlier))

    result = setup.call(evaluate, setup.models(work.engine), progress, dask)
    result.about.spend.update(vars(setup.spend))
    saved = result.to_saved()
    path = store.write(saved, run_path(experiment, result.about))
    # Only now are the answers safe without the cache.
    with closing(Cache(state_folder(experiment.folder))) as cache:
        cache.finish(resume_key)
    if save is not None:
        store.write(saved, save)
    return replace(result, path=path)


def accept(experiment: ExperimentLike, run: GateRun, note: str = "") -> RegressionRun:
    """Make a run the baseline, and record the reviewer's note in it. Nothing else replaces a baseline."""
    experiment, run = as_experiment(experiment), _opened(run)
    record = run_path(experiment, run.about)
    # Thresholds that were tried out afterwards must not rewrite what the gate decided.
    original = _opened(record) if record.exists() else run
    acceptances = [*original.acceptances, {"time": now(), "note": note, "decision": original.decision}]
    alone = replace(run, baseline=None, recorded={}, acceptances=acceptances)
    if alone.decision == "COULD_NOT_EVALUATE":
        raise PromptlabError(f"This run cannot be a baseline. {alone.reasons[0]} Run the gate again.")
    if original.decision == "BLOCK" and not note.strip():
        raise PromptlabError("This run was blocked. Give a note that says why it is acceptable.")
    target = experiment.folder / (experiment.baseline_run or _BASELINE)
    taken = target.exists() and target.resolve() != Path(run.path or "").resolve()
    if taken and experiment.baseline_run is None:
        raise PromptlabError(
            f"{target} may be another gate's baseline. "
            f"Name this one's file with `baseline_run` in {experiment.name}."
        )
    store.write(alone.to_saved(), target)
    # The next acceptance replaces the baseline's file, so each also leaves a record of its own.
    store.write(replace(original, acceptances=acceptances).to_saved(), record)
    if experiment.baseline_run is None and experiment.path:
        edit(experiment.path, baseline_run=target.name)
    return replace(alone, path=target)


def _opened(run: GateRun) -> RegressionRun:
    opened = run if isinstance(run, RegressionRun) else load_run(run)
    if not isinstance(opened, RegressionRun):
        raise PromptlabError(
            f"{run} is a comparison. Name a run of the gate, as `promptlab gate --save` writes."
        )
    return opened


def _was_accepted(experiment: Experiment) -> bool:
    """Whether its baseline is there, as when CI has that file but not the edit that names it."""
    with suppress(PromptlabError):
        if experiment.path and (experiment.folder / _BASELINE).exists():
            found = _opened(experiment.folder / _BASELINE)
            return found.about.experiment == experiment.name and found.accepted is not None
    return False


def _baseline(
    experiment: Experiment, chosen: GateRun | Literal[False] | None, save: StrPath | None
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
    if chosen is None and not stored and _was_accepted(experiment):
        raise PromptlabError(
            f"{_BASELINE} was accepted for {experiment.name}, which does not name it. Add "
            f"`baseline_run: {_BASELINE}` and commit that, or run with --no-baseline."
        )
    source = stored if chosen is None else chosen
    return replace(_opened(source), baseline=None, recorded={}) if source else None
