"""Finding the edit that did the harm: undo each in turn, and measure it against the whole candidate."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.graders.base import Answered, Grader
from promptlab.inputs.experiment import BASELINE, ExperimentLike
from promptlab.models.loop import Monitor
from promptlab.report.page import Badge, Banner, Block, Plots, Quote, Table, Text, count
from promptlab.report.result import drawing, without_nan
from promptlab.run.engine import Engine, Task
from promptlab.run.held_back import choose_part
from promptlab.run.plan import Plan, dry_run
from promptlab.run.record import Result
from promptlab.run.rubric import Rubric
from promptlab.stats.intervals import ALPHA
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.verdicts import Preference, find, too_many_missing
from promptlab.suggest.diff import Edit
from promptlab.workflows.pair import ESTIMATE, summary_row

RACE_FROM = 100
"""With fewer cases, stopping early would save little, and miss more culprits."""


@dataclass(frozen=True, eq=False, repr=False)
class Blame(Result):
    dimension: str
    candidate: str
    undone: dict[str, Edit]
    """Each edit, under the name of the variant that lacks it."""

    title = "Which edit did the harm?"

    @cached_property
    def edits(self) -> pd.DataFrame:
        """A row for each, most harmful first: the candidate with it against that without it."""
        scores, rows = self.run.scores, []
        metric = Preference(scores["margin"].iloc[0], alpha=ALPHA / len(self.undone))
        for name, edit in self.undone.items():
            outcomes = case_outcomes(scores, self.candidate, name)
            sampling = scores["sampling"][scores["variant"] == name].iloc[0]
            found = find(outcomes, replace(metric, sampling=sampling))
            figures = summary_row(self.dimension, outcomes, found)
            rows.append({"text": edit.text, **figures, "prompt_without": edit.undone})
        return Frame(rows).sort_values(["preference", "ci_high"], kind="stable", ignore_index=True)

    @property
    def culprits(self) -> pd.DataFrame:
        return self.edits[self.edits["verdict"] == "WORSE"]

    @property
    def suggestion(self) -> str | None:
        """The candidate without the most harmful edit, if one is shown to harm."""
        return str(self.culprits["prompt_without"].iloc[0]) if len(self.culprits) else None

    @property
    def calls_failed(self) -> bool:
        return any(map(too_many_missing, self.edits["n_missing"], self.edits["n"], strict=True))

    @property
    def conclusion(self) -> str:
        if len(self.culprits):
            others = len(self.culprits) - 1
            more = f" So {'does' if others == 1 else 'do'} {count(others, 'other')}." if others else ""
            return f"This edit harms {self.dimension}: “{self.culprits['text'].iloc[0]}”{more}"
        if self.calls_failed:
            return self.outage
        return (
            f"No single edit explains a loss on {self.dimension}. The edits may harm only together, or "
            "the effect may be too small for this many cases."
        )

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        edits = self.edits[["text", "verdict", "n", "n_missing", "stopped", "preference"]]
        edits = edits.assign(candidate_ci95=self.edits[["ci_low", "ci_high"]].to_numpy().tolist())
        return {
            "dimension": self.dimension,
            "edits": without_nan(edits.to_dict("records")),
            "conclusion": self.conclusion,
            "suggestion": self.suggestion,
            "spend": self.about.spend,
        }

    def blocks(self, *, full: bool) -> list[Block]:
        formats = {"Edit": "{text}", **ESTIMATE, "Cases": "{n:,}", "Stopped since": "{stopped}"}
        chart = drawing(
            lambda plots, ax: plots.intervals(self.edits, "text", "Preference for keeping the edit", ax),
            len(self.edits),
            "Each edit's effect",
        )
        allowance = f"The intervals allow for testing {count(len(self.edits), 'edit')}."
        return [
            Banner(Badge("WORSE" if len(self.culprits) else "INCONCLUSIVE"), self.conclusion),
            Table.of(self.edits.to_dict("records"), formats),
            Plots([chart]),
            Text(f"Below 50%, the candidate is better off without the edit. {allowance}", "quiet"),
            *([] if self.suggestion is None else [Quote("The candidate without it", self.suggestion)]),
            *self.spent(),
        ]


def plan_blame(
    experiment: ExperimentLike, dimension: str, *, candidate: str | None = None, refresh: bool = False
) -> Plan:
    """The most that ``blame`` would cost. It makes no call."""
    rubric = Rubric(experiment)
    return dry_run(rubric.setup, _engine(rubric, dimension, candidate)[0], refresh=refresh)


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
    rubric = Rubric(experiment)
    setup = rubric.setup
    engine, undone = _engine(rubric, dimension, candidate)
    race = partial(engine.run, stop_early=len(engine.cases) >= RACE_FROM, require="blame")
    setup.call(race, setup.models(engine), progress, dask, refresh=refresh)
    run = setup.record(engine, [engine.tasks[0].grader.dimension])
    return Blame(run, dimension, setup.experiment.contender(candidate), undone)


def _engine(rubric: Rubric, dimension: str, candidate: str | None) -> tuple[Engine, dict[str, Edit]]:
    setup, experiment = rubric.setup, rubric.setup.experiment
    name, known = experiment.contender(candidate), {d.id: d for d in rubric.dimensions}
    answered = Answered(rubric.dimensions)
    if dimension not in known and dimension != answered.dimension.id:
        raise PromptlabError(
            f'{experiment.name}: no dimension "{dimension}". {did_you_mean(dimension, known)}'
        )
    if setup.prompts.get(BASELINE) is None or setup.prompts[name] is None:
        raise PromptlabError(
            f"{experiment.name}: blame needs a prompt on both sides. Give each a `file` or a `text`."
        )
    undone = {f"without edit {n}": edit for n, edit in enumerate(rubric.diff(name).edits, 1)}
    if not undone:
        raise PromptlabError(
            f"{experiment.name}: the two prompts say the same, so there is no edit to blame."
        )
    grader: Grader = answered
    if dimension in known:
        # Not `required`: one answer that fails by chance would accuse every edit at once. The judge keeps
        # the instructions of the original comparison, which no edit is part of.
        grader = rubric.grader(known[dimension].model_copy(update={"required": False}), name)
    tasks = [
        Task((setup.variant(side, name, edit.undone), setup.variants[name]), grader)
        for side, edit in undone.items()
    ]
    return Engine(choose_part(setup, confirm=False).cases, tasks, range(experiment.repeats)), undone
