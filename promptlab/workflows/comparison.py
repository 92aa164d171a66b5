"""The result of a comparison, as users hold it: its frames, its page and its exports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from promptlab.cases.cells import as_text
from promptlab.cases.comparisons import ROWS_FORMAT
from promptlab.errors import check_known
from promptlab.files import StrPath
from promptlab.redaction import redact_data
from promptlab.report.page import (
    Badge,
    Banner,
    Block,
    Diff,
    Facts,
    Heading,
    Plots,
    Table,
    Text,
    count,
    percent,
)
from promptlab.report.plain import JUNIT_KINDS, JUnitCase, csv_text, junit_text
from promptlab.report.result import drawing, without_nan, written
from promptlab.run.record import judgments_from
from promptlab.stats.decision import RANKING
from promptlab.stats.intervals import ALPHA
from promptlab.stats.ratio import mean_interval
from promptlab.stats.verdicts import ADVISED_CASES, Estimate
from promptlab.workflows.audit import Audit
from promptlab.workflows.browsing import EXPLORATORY, Browser, Slices
from promptlab.workflows.pair import ESTIMATE, Pair
from promptlab.workflows.sides import Side, per_case, usage
from promptlab.workflows.themes import next_step, saved_themes, theme_blocks

if TYPE_CHECKING:
    from promptlab.run.store import Saved

Requirement = Literal["better", "no-worse"]
REQUIREMENTS = get_args(Requirement)

_SETTINGS = ("candidate", "baseline", "candidates", "n_resamples", "seed", "require")
_AUTOMATIC_SLICES = 12
_PREFERENCES = {
    "Dimension": "{dimension}",
    "Verdict": "{verdict}",
    "Safe": "{safe}",
    **ESTIMATE,
    "Margin": "±{points:g}",
    "Win / tie / loss": "{wins:,} / {ties:,} / {losses:,}",
    "Missing": "{n_missing:,}",
    "Pass rate": "{baseline_pass_rate:.0%} → {candidate_pass_rate:.0%}",
}
_MEASURES = {
    "Measure": "{dimension}",
    "Verdict": "{verdict}",
    "Safe": "{safe}",
    "Per case": "{old} → {new}",
    "Ratio (95% interval)": "{ratio:.2f} ({ci_low:.2f}–{ci_high:.2f})",
}
_HOW_TO_READ = (
    "Preference is the candidate's share of wins, with a tie as half a win, so 50% is no difference. A "
    "dimension is better or worse when its whole interval is on one side of 50%, and safe when a loss beyond "
    "the margin is unlikely."
)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Pair):
    """A candidate against a baseline. Of several, it is the leader's; ``result[name]`` is another's."""

    require: Requirement = "better"
    """What the run was asked to show, and so what its JUnit file tests."""

    @classmethod
    def opened(cls, saved: Saved, **more: Any) -> Comparison:
        settings: dict[str, Any] = saved.settings | {"candidates": tuple(saved.settings["candidates"])}
        return cls(saved.run, labels=saved.labels, recorded=saved.result, **settings, **more)

    def to_saved(self, content: str) -> Saved:
        from promptlab.run.store import Saved

        settings = {name: getattr(self, name) for name in _SETTINGS}
        return Saved("comparison", self.run, self.to_dict(), settings, self.labels, content=content)

    @property
    def title(self) -> str:  # type: ignore[override]
        title = f"Prompt comparison: {self.candidate} against {self.baseline}"
        return f"{title} · {self.about.experiment}" if self.about.experiment else title

    def __getitem__(self, candidate: str) -> Comparison:
        check_known("candidate", candidate, self.by_candidate)
        return self.by_candidate[candidate]

    @cached_property
    def by_candidate(self) -> dict[str, Comparison]:
        names = self.candidates or (self.candidate,)
        return {name: self if name == self.candidate else replace(self, candidate=name) for name in names}

    def leader(self) -> Comparison:
        """The candidate that is most fit to ship. For "no-worse", that is the cheapest that is safe."""

        def standing(result: Comparison) -> tuple[bool, bool, float, int, float]:
            by_cost = result.safe and self.require == "no-worse"
            cost = result.sides[result.candidate].cost_per_case if by_cost else inf
            return (
                any(metric.dropped for metric in result.methods.values()),
                not result.safe,
                np.nan_to_num(cost, nan=inf),
                RANKING.index(result.decision),
                -np.nan_to_num(result.summary["preference"].mean()),
            )

        candidates = list(self.by_candidate.values())
        return min(candidates, key=standing) if len(candidates) > 1 else self

    @cached_property
    def judgments(self) -> pd.DataFrame:
        """The scores as comparison rows: one for each case, dimension, repeat and order."""
        return judgments_from(self.run.scores, self.baseline)

    @cached_property
    def browser(self) -> Browser:
        return Browser(self)

    @cached_property
    def audit(self) -> Audit:
        """The judge's biases, and its agreement with people."""
        return Audit(self, self.browser)

    @property
    def failures(self) -> pd.DataFrame:
        """The cases that the candidate lost, or has no answer or grade on, with the texts."""
        return self.browser.table(self.browser.select())

    @property
    def still_failing(self) -> pd.DataFrame:
        """The cases that the candidate fails on a pass-or-fail dimension, whatever the baseline did."""
        return self.browser.table(self.browser.select(outcome="failing"))

    def slices(self, column: str) -> Slices:
        """The same statistics for each value of a case column. They are exploratory."""
        return self.browser.slices(column)

    @property
    def calls_failed(self) -> bool:
        """Whether the run's own failures left over 10% of a dimension missing."""
        findings = [finding for each in self.by_candidate.values() for finding in each.findings.values()]
        return bool(self.about.spend) and any(finding.tally.too_many_missing for finding in findings)

    def exit_code(self, require: Requirement | None = None) -> int:
        """0 if the requirement is met, 2 if not, and 1 if the run could not tell."""
        require = require or self.require
        check_known("requirement", require, REQUIREMENTS)
        if self.calls_failed:
            return 1
        return 0 if self.meets(require) else 2

    def check(self, require: Requirement | None = None) -> None:
        """Raise an AssertionError, for a test, unless the requirement is met."""
        __tracebackhide__ = True
        if self.exit_code(require):
            raise AssertionError(f'The candidate does not meet "{require or self.require}".\n{self!r}')

    def to_junit(self, path: StrPath | None = None) -> str:
        """A test that fails exactly when the command does, and one for each dimension."""
        cases: list[JUnitCase] = [
            (self.require, JUNIT_KINDS[self.exit_code()], f"{self.decision}: {self.reason}")
        ]
        for name, finding in self.findings.items():
            message = f"{finding.final.verdict}. {finding.final.doubt or finding.worst.doubt}".strip()
            cases.append((f"{name} is safe", None if finding.safe else "failure", message))
        return written(junit_text("promptlab compare", cases), path)

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        about = self.about
        result: dict[str, Any] = {
            "decision": self.decision,
            "candidate": self.candidate,
            "baseline": self.baseline,
        }
        result |= self.verdicts()
        if len(self.candidates) > 1:
            result["candidates"] = {name: each.verdicts() for name, each in self.by_candidate.items()}
        if about.spend:
            result["sides"] = {name: without_nan(vars(Side.of(self.run, name))) for name in about.sources}
            result |= {"spend": about.spend, "part": about.part, "held_back_uses": about.held_back_uses}
        return result | {"notes": [*about.notes, *self.matched_labels.notes, *self.audit.warnings]}

    def to_comparisons(self, path: StrPath | None = None) -> str:
        """The judgments as JSON Lines, which ``analyze`` reads back to the same verdicts."""
        rows = self.judgments.assign(unconfirmed=self.about.unconfirmed, format=ROWS_FORMAT)
        if self.outputs is not None:
            for side in "ab":
                keys = zip(rows[f"model_{side}"], rows["id"], strict=True)
                rows[f"{side}_hash"] = [self.run.hashes.get(variant, {}).get(case) for variant, case in keys]
        rows = pd.DataFrame(redact_data(rows.to_dict("list")))
        text = rows.to_json(orient="records", lines=True, force_ascii=False, double_precision=15)
        return written(text, path)

    def to_csv(self, path: StrPath | None = None) -> str:
        """Every case and dimension with its outcome, answers and reasons, for a spreadsheet."""
        return written(csv_text(self.browser.table(self.browser.select(outcome="all"))), path)

    def blocks(self, *, full: bool) -> list[Block]:
        """The decision first, then the evidence, then the method."""
        if not full and self.calls_failed and self.run.scores["error"].notna().all():
            return [self.banner(), Text(self.outage, "warning"), *self.spent()]
        blocks = [self.banner(), *per_case(self.sides), *self.statistics()]
        blocks += [*theme_blocks(saved_themes(self)), *self.remarks()]
        onward = next_step(self)
        if self.require == "no-worse" and not self.exit_code():
            onward = [Text("It meets the requirement of being no worse.")]
        if not full:
            return [*blocks, *_failures(self, full=False), *self.spent(), *onward]
        blocks += [*onward, *_change(self), *_failures(self, full=True), *_hidden_regressions(self)]
        judge = [Heading("Can the judge be trusted?"), *self.audit.biases(), *self.audit.agreement(full=True)]
        return [*blocks, *judge, *_method(self)]

    def banner(self) -> Banner:
        which = (
            f'"{self.candidate}", of {len(self.candidates)} candidates. ' if len(self.candidates) > 1 else ""
        )
        return Banner(Badge(self.decision), which + self.reason)

    def statistics(self) -> list[Block]:
        """The tables and the plots."""
        parts = [block for breakdown in self.breakdowns.values() for block in breakdown.blocks()]
        return [*_preferences(self), *_measures(self), *parts, *_all_candidates(self), *_tradeoff(self)]

    def remarks(self) -> list[Block]:
        """What a reader must know beside the verdicts."""
        notes = [(name, note) for name in self.findings if (note := " ".join(_notes_on(self, name)))]
        warnings = [self.outage, *self.about.notes] if self.calls_failed else list(self.about.notes)
        whole = [f.tally for f in self.findings.values() if not f.metric.stop_reason]
        sizes = [tally.counts.n for tally in whole if not tally.n_one_order]
        if sizes and min(sizes) < ADVISED_CASES and not self.calls_failed:
            warnings.append(
                f"With {count(min(sizes), 'case')}, only a large difference can show. Add more cases, to at "
                f"least {ADVISED_CASES}."
            )
        blocks: list[Block] = [Facts(notes)] if notes else []
        blocks += [*(Text(text, "warning") for text in warnings), *self.audit.brief()]
        cases, units = self.outcomes["id"].nunique(), self.outcomes["unit"].nunique()
        if units < cases:
            related = f"Identical and related cases count once, so these {cases:,} count as {units:,}."
            blocks.append(Text(related, "quiet"))
        return [*blocks, *(Text(note, "quiet") for note in self.matched_labels.notes)]


def _preferences(result: Comparison) -> list[Block]:
    """Where labels correct a dimension, it has a line as judged and a line as corrected."""
    lines = []
    for name in result.qualities:
        row, final = result.row(name), result.findings[name].final
        row |= {"points": 100 * row["margin"], "n_missing": row["n_missing"] or ""}
        if result.findings[name].by_labels:
            lines.append(row | {"dimension": f"{name} (judge)", "safe": ""})
            row = {key: row[key] for key in ("safe", "margin", "points")}
            row |= {"dimension": f"{name} (corrected)", "verdict": final.verdict}
            row |= {"preference": final.value, "ci_low": final.low, "ci_high": final.high}
        lines.append(row)
    if not lines:
        return []
    summary = result.summary[result.summary["dimension"].isin(result.qualities)]
    intervals = drawing(
        lambda plots, ax: plots.intervals(
            pd.DataFrame(lines), "dimension", "Preference for the candidate", ax
        ),
        len(lines),
        "Preference with its 95% interval",
    )
    bars = drawing(lambda plots, ax: plots.outcome_bars(summary, ax), len(summary), "Wins, ties and losses")
    return [Table.of(lines, _PREFERENCES), Plots([intervals, bars]), Text(_HOW_TO_READ, "quiet")]


def _measures(result: Comparison) -> list[Block]:
    if not result.measures:
        return []
    from promptlab.graders.measures import amount_text

    lines = []
    for name, measure in result.measures.items():
        row = result.row(name)
        row["old"] = amount_text(measure, row["baseline_value"])
        row["new"] = amount_text(measure, row["candidate_value"])
        # There is no ratio to a baseline that is free.
        known = row["n"] and (row["baseline_value"] or not row["candidate_value"])
        lines.append(row if known else row | dict.fromkeys(["ratio", "ci_low", "ci_high"], ""))
    return [Table.of(lines, _MEASURES)]


def _all_candidates(result: Comparison) -> list[Block]:
    if len(result.candidates) < 2:
        return []
    rows: list[list[str | Badge]] = []
    for number, (name, each) in enumerate(result.by_candidate.items(), 1):
        cells = [
            f"{finding.final.value:.2f} times" if dimension in each.measures else percent(finding.final.value)
            for dimension, finding in each.findings.items()
        ]
        cost = each.sides[name].price
        rows.append([f"{number}. {name}", Badge(each.decision), "yes" if each.safe else "no", cost, *cells])
    table = Table(["Candidate", "Decision", "Safe", "Cost per case", *result.findings], rows)
    every = pd.concat([each.summary.assign(candidate=name) for name, each in result.by_candidate.items()])
    every = every[~every["dimension"].isin(result.measures)].reset_index()
    description = "Preference by candidate and dimension"
    heat = drawing(lambda plots, ax: plots.heat_map(every, "candidate", ax), len(rows), description)
    return [Heading("All candidates"), table, *([Plots([heat])] if len(every) else [])]


def _tradeoff(result: Comparison) -> list[Block]:
    """Each side's weakest quality against its cost, where the sides run on different models."""
    weakest = {result.baseline: Estimate(0.5, 0.5, 0.5)}
    for name, each in result.by_candidate.items():
        if found := [each.findings[d].final for d in each.qualities if each.findings[d].tally.counts.n]:
            weakest[name] = min(found, key=lambda estimate: estimate.value)
    sides = {name: Side.of(result.run, name) for name in weakest}
    total = sum(side.cost_per_case for side in sides.values())
    if len({side.model for side in sides.values()}) < 2 or not total > 0:
        return []

    def point(name: str) -> dict[str, Any]:
        costs = 1000 * usage(result.run, name)["cost"].to_numpy()
        interval = mean_interval(costs, ALPHA) if costs.any() else (0, 0)
        safe = name == result.baseline or result[name].safe
        return {
            "name": name,
            "cost": costs.mean(),
            "cost_interval": interval,
            "safe": safe,
            **vars(weakest[name]),
        }

    chart = drawing(lambda plots, ax: plots.tradeoff(list(map(point, sides)), ax), 6, "Quality against cost")
    return [Plots([chart])]


def _notes_on(result: Comparison, name: str) -> Iterator[str]:
    finding = result.findings[name]
    if finding.safe and finding.final.verdict == "INCONCLUSIVE":
        yield "It is safe, but not shown to be better or tied."
    if finding.final.note:
        yield finding.final.note
    if finding.corrected and not finding.by_labels:
        yield finding.corrected.note
    if finding.tally.nothing_passes:
        example = result.scores[(result.scores["dimension"] == name) & (result.scores["value"] == 0)].iloc[0]
        yield f'Check the dimension. On case "{example["id"]}", for example: {example["reason"]}'
    if why := finding.metric.stop_reason:
        used = count(finding.tally.counts.n, "case")
        yield f"Stopped after {used}: {why}. The interval allows for stopping early."


def _change(result: Comparison) -> list[Block]:
    from promptlab.suggest.diff import word_diff

    about, sides = result.about, (result.baseline, result.candidate)
    blocks: list[Block] = [Text(f"Intent: {about.intent}")] if about.intent else []
    for texts in (about.prompts, about.models):
        old, new = (texts.get(side) for side in sides)
        if old is not None and new is not None and old != new:
            blocks.append(Diff(word_diff(as_text(old), as_text(new))))
    return [Heading("The change"), *blocks] if blocks else []


def _failures(result: Comparison, *, full: bool) -> list[Block]:
    """The cases that the candidate lost, then those that both sides fail."""
    lost, failing = result.browser.select(), result.browser.select(outcome="failing")
    blocks: list[Block] = [Text("The candidate lost no case.", "quiet")]
    if len(lost):
        blocks = [Heading(f"Where the candidate did worse: {count(lost['id'].nunique(), 'case')}")]
        if unseen := lost["id"][lost["ungraded"] | lost["failed"]].nunique():
            blocks.append(Text(f"First come the {unseen:,} that lack an answer or a grade.", "quiet"))
        blocks.append(result.browser.listed(lost, full=full))
    failing = failing[failing["outcome"] != "loss"]
    if failing.empty:
        return blocks
    told = f"Both sides fail a dimension on {count(failing['id'].nunique(), 'case')}"
    if not full:
        return [*blocks, Text(f"{told}. The report lists them, as does `still_failing`.", "quiet")]
    return [*blocks, Heading(told), result.browser.listed(failing, full=True)]


def _hidden_regressions(result: Comparison) -> list[Block]:
    worse = [name for name, finding in result.findings.items() if finding.final.verdict == "WORSE"]
    tables: list[Block] = []
    for column in result.browser.columns:
        if 1 < result.browser.values(column).nunique() <= _AUTOMATIC_SLICES:
            rows = result.slices(column).summary
            if len(hidden := rows[(rows["verdict"] == "WORSE") & ~rows["dimension"].isin(worse)]):
                tables.append(Slices(column, hidden).table())
    return [Heading("Slices that look worse"), Text(EXPLORATORY, "quiet"), *tables] if tables else []


def _method(result: Comparison) -> list[Block]:
    metric = next(iter(result.methods.values()))
    text = (
        "A judge's win or loss counts only if both orders of the answers agree, or with `verdict: "
        "probability`, by their mean log-odds. Intervals are a Bayesian "
        f"bootstrap over cases ({metric.n_resamples:,} draws, seed {metric.seed}), or a confidence sequence "
        "where the run stopped early. A verdict is confirmed only if it also holds at one-sided "
        f"0.025 / {metric.family}."
    )
    rows = []
    for dimension in result.about.dimensions:
        conditions = [f"{key}: {value}" for key, value in dimension.get("rule", {}).items()]
        criterion = " ".join([dimension.get("description", ""), *conditions])
        rows.append([dimension["id"], dimension.get("grader", ""), criterion])
    dimensions = [Table(["Dimension", "Grader", "Criterion"], rows)] if rows else []
    return [Heading("Method"), Text(text), *dimensions, Facts(result.facts())]
