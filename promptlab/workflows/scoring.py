"""One prompt alone: its pass rates, and the cases that it still gets wrong."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.cases.loading import input_text
from promptlab.errors import PromptlabError
from promptlab.files import StrPath
from promptlab.graders.base import Answered
from promptlab.graders.measures import amount_text
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.report.page import INTERVAL, Badge, Banner, Block, Facts, Heading, Table, Text, count
from promptlab.report.plain import csv_text
from promptlab.report.result import without_nan, written
from promptlab.run import store
from promptlab.run.engine import Engine, Task
from promptlab.run.held_back import Part, choose_part
from promptlab.run.history import save_attempt
from promptlab.run.plan import Plan, dry_run
from promptlab.run.reasons import add_reasons
from promptlab.run.record import Result
from promptlab.run.rubric import Rubric
from promptlab.stats.drift import Check, dimension_check, worst
from promptlab.stats.intervals import ALPHA
from promptlab.stats.ratio import mean_interval
from promptlab.stats.verdicts import PassRate, too_many_missing
from promptlab.workflows.breakdown import Breakdown, breakdowns
from promptlab.workflows.browsing import Casebook
from promptlab.workflows.sides import Side, per_case

_RATES = {
    "Dimension": "{dimension}",
    "Pass rate": "{pass_rate:.1%}",
    "95% interval": INTERVAL,
    "Cases": "{n:,}",
    "Its limit": "{outcome}",
}


@dataclass(frozen=True, eq=False, repr=False)
class Scoring(Result):
    candidate: str

    @classmethod
    def opened(cls, saved: store.Saved, **more: Any) -> Scoring:
        return cls(saved.run, **saved.settings, **more)

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"Prompt scores · {self.about.experiment}"

    @cached_property
    def _marks(self) -> dict[str, pd.DataFrame]:
        scores = self.run.marks[self.run.marks["measure"].isna()]
        return {str(name): rows for name, rows in scores.groupby("dimension", sort=False)}

    @cached_property
    def checks(self) -> list[Check]:
        checks, no_baseline = [], pd.Series(dtype=float)
        for name, rows in self._marks.items():
            first = rows.iloc[0]
            floor = None if pd.isna(first["min_pass_rate"]) else first["min_pass_rate"]
            checks.append(dimension_check(name, rows, no_baseline, required=first["required"], floor=floor))
        return checks

    @property
    def calls_failed(self) -> bool:
        ungraded = [rows["value"].isna() for rows in self._marks.values()]
        return any(too_many_missing(flags.sum(), (~flags).sum()) for flags in ungraded)

    @property
    def decision(self) -> str:
        """PASS, BLOCK or COULD_NOT_EVALUATE."""
        return worst(self.checks) if self.checks else "PASS"

    @property
    def _limited(self) -> bool:
        return bool((self.run.scores["required"] | self.run.scores["min_pass_rate"].notna()).any())

    @property
    def reason(self) -> str:
        if self.calls_failed:
            return self.outage
        if missed := [check.reason for check in self.checks if check.outcome != "PASS"]:
            return " ".join(missed)
        scores = self.run.scores
        met = "Every floor and requirement is met." if self._limited else "No floor or requirement is set."
        failing, cases = self.failures["id"].nunique(), count(scores["id"].nunique(), "case")
        told = f"It fails a dimension on {failing:,} of {cases}. {met}"
        return f"{told} It is not confirmed on held-back cases." if self.about.unconfirmed else told

    @property
    def exit_code(self) -> int:
        if self.calls_failed:
            return 1
        return 0 if self.decision == "PASS" and not self.about.unconfirmed else 2

    def check(self) -> None:
        """Raise an AssertionError, for a test, unless the command would exit 0."""
        __tracebackhide__ = True
        if self.exit_code:
            raise AssertionError(repr(self))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each pass-or-fail dimension. Related cases count once in ``n``."""
        rows = []
        for check in self.checks:
            marks = self._marks[check.name]
            rate, graded = PassRate().estimate(marks), marks.dropna(subset="value")
            n, missing = graded["unit"].nunique(), marks["id"].nunique() - graded["id"].nunique()
            rows.append((check.name, n, missing, rate.value, rate.low, rate.high, check.outcome))
        names = ["dimension", "n", "n_missing", "pass_rate", "ci_low", "ci_high", "outcome"]
        return Frame(rows, columns=names)

    @cached_property
    def breakdowns(self) -> dict[str, Breakdown]:
        """The classes or fields of each dimension that has them."""
        return breakdowns(self.run.scores, self.candidate)

    @cached_property
    def _means(self) -> dict[str, tuple[str, float, float, float]]:
        """For each measure: what it measures, its mean and the interval of that."""
        found = {}
        for (name, measure), rows in self.run.scores.groupby(["dimension", "measure"], sort=False):
            amounts = rows.groupby("unit")["amount"].mean().dropna()
            bounds = mean_interval(amounts.to_numpy(), ALPHA) if amounts.sum() else (amounts.mean(),) * 2
            found[str(name)] = (str(measure), amounts.mean(), bounds[0], bounds[1])
        return found

    @cached_property
    def failures(self) -> pd.DataFrame:
        """Each answer that fails a dimension or has no grade on it, with the texts."""
        assert self.cases is not None and self.outputs is not None
        scores = self.run.marks
        rows = scores[scores["measure"].isna() & (scores["value"] != 1)]
        rows = rows.sort_values("value", na_position="first", kind="stable")
        rows = rows.assign(reason=rows["error"].astype(object).fillna(rows["reason"]))
        answers = self.outputs[["id", "repeat", "text"]].rename(columns={"text": "answer"})
        asked = self.cases.filter(["id", "input", "reference"])
        asked = asked.assign(input=asked["input"].map(input_text))
        return Frame(rows[["id", "dimension", "repeat", "value", "reason"]].merge(asked).merge(answers))

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        by_dimension: dict[Any, Any] = self.summary.set_index("dimension").to_dict("index")
        for entry in by_dimension.values():
            entry["ci95"] = [entry.pop("ci_low"), entry.pop("ci_high")]
        for name, (_, mean, low, high) in self._means.items():
            by_dimension[name] = {"value": mean, "ci95": [low, high]}
        for name, breakdown in self.breakdowns.items():
            by_dimension[name] |= breakdown.to_dict()
        return {
            "decision": self.decision,
            "candidate": self.candidate,
            "reason": self.reason,
            "by_dimension": without_nan(by_dimension),
            "failures": without_nan(self.failures[["id", "dimension", "reason"]].to_dict("records")),
            "sides": {self.candidate: without_nan(vars(Side.of(self.run, self.candidate)))},
            "spend": self.about.spend,
            "notes": self.about.notes,
        }

    def to_csv(self, path: StrPath | None = None) -> str:
        """The failures, for a spreadsheet."""
        return written(csv_text(self.failures), path)

    def blocks(self, *, full: bool) -> list[Block]:
        side = Side.of(self.run, self.candidate)
        # With nothing to pass, a PASS would read as approval.
        word = "SCORED" if self.decision == "PASS" and not self._limited else self.decision
        blocks = [Banner(Badge(word), self.reason), *per_case({self.candidate: side})]
        if self.checks:
            limits = ["" if check.threshold == "no drop" else check.outcome for check in self.checks]
            blocks.append(Table.of(self.summary.assign(outcome=limits).to_dict("records"), _RATES))
        means = []
        for name, (measure, *figures) in self._means.items():
            mean, low, high = (amount_text(measure, figure) for figure in figures)
            means.append((name, f"{mean} a case ({low} to {high})"))
        blocks += [Facts(means), *(Text(note, "warning") for note in self.about.notes)]
        blocks += [block for breakdown in self.breakdowns.values() for block in breakdown.blocks()]
        if len(rows := self.failures.drop_duplicates(["id", "dimension"])):
            rows = rows.assign(outcome=rows["value"].isna().map({True: "missing", False: "fails"}))
            cards = Casebook(self.run, [self.candidate], self.run.marks).listed(rows, full=full)
            blocks += [Heading(f"What it gets wrong: {count(cards.total, 'case')}"), cards]
        return [*blocks, Heading("Method"), Facts(self.facts())] if full else [*blocks, *self.spent()]


def plan_score(
    experiment: ExperimentLike, candidate: str | None = None, *, confirm: bool = False, refresh: bool = False
) -> Plan:
    """The calls, tokens and price of ``score``. No call is made."""
    rubric, engine, part = _prepared(experiment, candidate, confirm=confirm)
    return dry_run(rubric.setup, engine, part.notes, refresh=refresh)


def score(
    experiment: ExperimentLike,
    candidate: str | None = None,
    *,
    confirm: bool = False,
    refresh: bool = False,
    dask: Any = None,
    progress: bool | Monitor = True,
) -> Scoring:
    """Grade the candidate alone, with no baseline."""
    rubric, engine, part = _prepared(experiment, candidate, confirm=confirm)
    setup = rubric.setup
    name = engine.variants[0].name

    async def work(session: Session) -> None:
        await engine.run(session)
        await add_reasons(session, setup.judge, engine, lambda: [(name, case.id) for case in engine.cases])

    setup.call(work, setup.models(engine), progress, dask, refresh=refresh)
    dimensions = [task.grader.dimension for task in engine.tasks if not isinstance(task.grader, Answered)]
    result = Scoring(setup.record(engine, dimensions, **part.about()), name)
    saved = store.Saved("scoring", result.run, result.to_dict() | {"failures": []}, {"candidate": name})
    return replace(result, path=save_attempt(setup.experiment, saved))


def _prepared(
    experiment: ExperimentLike, candidate: str | None, *, confirm: bool
) -> tuple[Rubric, Engine, Part]:
    experiment = as_experiment(experiment)
    rubric, name = Rubric(experiment), experiment.contender(candidate)
    part = choose_part(rubric.setup, confirm=confirm)
    dimensions = rubric.alone
    if not dimensions:
        raise PromptlabError(
            f"{experiment.name}: no dimension can grade one answer alone. "
            "Add a `rule`, or use `grader: judge`."
        )
    if paired := [d.id for d in rubric.dimensions if d not in dimensions]:
        part.notes.append(f"Not applied, since they need two sides to compare: {', '.join(paired)}.")
    graders = [rubric.grader(dimension, name, alone=True) for dimension in dimensions]
    graders.append(Answered(dimensions))
    tasks = [Task([rubric.setup.variants[name]], grader) for grader in graders]
    return rubric, Engine(part.cases, tasks, range(experiment.repeats)), part
