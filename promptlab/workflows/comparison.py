"""The result of a comparison, as users hold it: its frames, its page and its exports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.comparisons import ROWS_FORMAT
from promptlab.errors import check_known
from promptlab.files import StrPath
from promptlab.graders.measures import amount_text
from promptlab.redaction import redact_data
from promptlab.report.page import (
    Badge,
    Banner,
    Block,
    Cards,
    Diff,
    Facts,
    Heading,
    Plots,
    Table,
    Text,
    count,
    percent,
    span,
)  # fmt: skip
from promptlab.report.plain import JUnitCase, csv_text, junit_text
from promptlab.report.result import CARDS_IN_BRIEF, drawing, written
from promptlab.run.record import judgments_from
from promptlab.run.store import Saved
from promptlab.stats.decision import RANKING
from promptlab.stats.verdicts import ADVISED_CASES, Estimate
from promptlab.suggest.diff import word_diff
from promptlab.workflows.audit import Audit
from promptlab.workflows.browsing import EXPLORATORY, Browser, Slices
from promptlab.workflows.pair import Pair, answer_hash
from promptlab.workflows.sides import Side, draw_tradeoff, per_case
from promptlab.workflows.themes import next_step, saved_themes, theme_blocks

Requirement = Literal["better", "no-worse"]
REQUIREMENTS = get_args(Requirement)

_SETTINGS = ("candidate", "baseline", "candidates", "n_resamples", "seed", "require")
_AUTOMATIC_SLICES = 12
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
    def opened(cls, saved: Saved, **more: Any) -> "Comparison":
        settings: dict[str, Any] = saved.settings | {"candidates": tuple(saved.settings["candidates"])}
        return cls(saved.run, labels=saved.labels, recorded=saved.result, **settings, **more)

    def to_saved(self, content: str) -> Saved:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return Saved("comparison", self.run, self.to_dict(), settings, self.labels, content=content)

    @property
    def title(self) -> str:  # type: ignore[override]
        title = f"Prompt comparison: {self.candidate} against {self.baseline}"
        return f"{title} · {self.about.experiment}" if self.about.experiment else title

    def __getitem__(self, candidate: str) -> "Comparison":
        check_known("candidate", candidate, self.by_candidate)
        return self.by_candidate[candidate]

    @cached_property
    def by_candidate(self) -> dict[str, "Comparison"]:
        names = self.candidates or (self.candidate,)
        return {name: self if name == self.candidate else replace(self, candidate=name) for name in names}

    def leader(self) -> "Comparison":
        """The candidate that is most fit to ship. For "no-worse", that is the cheapest that is safe."""

        def standing(result: Comparison) -> tuple[bool, bool, float, int, float]:
            safe = all(finding.safe for finding in result.findings.values())
            cost = result.sides[result.candidate].cost if safe and self.require == "no-worse" else inf
            preference = result.summary["preference"].mean()
            return (
                any(metric.dropped for metric in result.methods.values()),
                not safe,
                np.nan_to_num(cost, nan=inf),
                RANKING.index(result.decision),
                -np.nan_to_num(preference),
            )

        candidates = list(self.by_candidate.values())
        return min(candidates, key=standing) if len(candidates) > 1 else self

    def with_labels(self, labels: Frame | None) -> "Comparison":
        """The same run under other labels. If they say something new, it is decided again."""
        changed = replace(self, labels=labels)
        same = changed.matched_labels.sample == self.matched_labels.sample
        return changed if same else replace(changed, recorded={})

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
        kind = {0: None, 1: "error", 2: "failure"}[self.exit_code()]
        cases: list[JUnitCase] = [(self.require, kind, f"{self.decision}: {self.reason}")]
        for name, finding in self.findings.items():
            doubt = finding.final.doubt or finding.worst.doubt
            cases.append(
                (f"{name} is safe", "failure" if doubt else None, f"{finding.final.verdict}. {doubt}".strip())
            )
        return written(junit_text("promptlab compare", cases), path)

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        about = self.about
        result = {
            "decision": self.decision,
            "candidate": self.candidate,
            "baseline": self.baseline,
            **self.verdicts(),
        }
        if len(self.candidates) > 1:
            result["candidates"] = {name: each.verdicts() for name, each in self.by_candidate.items()}
        if about.spend:
            result["sides"] = {name: Side.of(self.run, name).to_dict() for name in about.sources}
            result |= {"spend": about.spend, "part": about.part, "held_back_uses": about.held_back_uses}
        return result | {"notes": [*about.notes, *self.matched_labels.notes, *self.audit.warnings]}

    def to_comparisons(self, path: StrPath | None = None) -> str:
        """The judgments as JSON Lines, which ``analyze`` reads back to the same verdicts."""
        rows = self.judgments.assign(unconfirmed=self.about.unconfirmed, format=ROWS_FORMAT)
        if self.outputs is not None:
            hashes = {
                (variant, case): answer_hash(text)
                for variant in [self.baseline, *self.by_candidate]
                for case, text in self.run.answers(variant, whole=True).items()
            }
            for side in "ab":
                rows[f"{side}_hash"] = [
                    hashes.get(key) for key in zip(rows[f"model_{side}"], rows["id"], strict=True)
                ]
        rows = pd.DataFrame(redact_data(rows.to_dict("list")))
        return written(
            rows.to_json(orient="records", lines=True, force_ascii=False, double_precision=15), path
        )

    def to_csv(self, path: StrPath | None = None) -> str:
        """Every case and dimension with its outcome, answers and reasons, for a spreadsheet."""
        return written(csv_text(self.browser.table(self.browser.select(outcome="all"))), path)

    def blocks(self, *, full: bool) -> list[Block]:
        """The decision first, then the evidence, then the method."""
        top = [*self.headline(), *self.statistics(), *theme_blocks(saved_themes(self)), *self.remarks()]
        if not full:
            return [
                *top,
                *_failures(self, full=False),
                *_still_failing(self, full=False),
                *self.spent(),
                *next_step(self),
            ]
        judge = [Heading("Can the judge be trusted?"), *self.audit.biases(), *self.audit.agreement(full=True)]
        return [
            *top,
            *next_step(self),
            *_change(self),
            *_failures(self, full=True),
            *_still_failing(self, full=True),
            *_hidden_regressions(self),
            *judge,
            *_method(self),
        ]

    def headline(self) -> list[Block]:
        """The decision, and what each side costs."""
        return [self.banner(), *per_case(list(self.sides.values()))]

    def banner(self) -> Banner:
        if len(self.candidates) > 1:
            return Banner(
                Badge(self.decision),
                f'"{self.candidate}", of {len(self.candidates)} candidates. {self.reason}',
            )
        return Banner(Badge(self.decision), self.reason)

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
        cases, units = self.outcomes["id"].nunique(), self.outcomes["unit"].nunique()
        related = [f"Identical and related cases count once, so these {cases:,} count as {units:,}."]
        return [
            *([Facts(notes)] if notes else []),
            *(Text(text, "warning") for text in warnings),
            *self.audit.brief(),
            *(
                Text(note, "quiet")
                for note in [*(related if units < cases else []), *self.matched_labels.notes]
            ),
        ]


def _preferences(result: Comparison) -> list[Block]:
    summary = result.summary[~result.summary["dimension"].isin(result.measures)]
    if summary.empty:
        return []
    lines = pd.DataFrame(
        [
            (label, e.value, e.low, e.high, result.methods[name].margin, e.verdict)
            for name, label, e in _lines(result)
        ],
        columns=["name", "preference", "ci_low", "ci_high", "margin", "verdict"],
    )
    plots = [
        drawing(lambda plots, ax: plots.intervals(lines, ax), len(lines), "Preference with its 95% interval"),
        drawing(lambda plots, ax: plots.outcome_bars(summary, ax), len(summary), "Wins, ties and losses"),
    ]
    return [_table(result), Plots(plots), Text(_HOW_TO_READ, "quiet")]


def _measures(result: Comparison) -> list[Block]:
    rows: list[list[str | Badge]] = []
    for row in result.summary[result.summary["dimension"].isin(result.measures)].to_dict("records"):
        old, new = (
            amount_text(result.measures[row["dimension"]], row[f"{side}_value"])
            for side in ("baseline", "candidate")
        )
        ratio = f"{row['ratio']:.2f} ({row['ci_low']:.2f}–{row['ci_high']:.2f})" if row["n"] else "–"
        rows.append(
            [row["dimension"], Badge(row["verdict"]), "yes" if row["safe"] else "no", f"{old} → {new}", ratio]
        )
    return [Table(["Measure", "Verdict", "Safe", "Per case", "Ratio (95% interval)"], rows)] if rows else []


def _tradeoff(result: Comparison) -> list[Block]:
    """Quality against cost, where the sides run on different models."""
    points = [(result.sides[result.baseline], Estimate(0.5, 0.5, 0.5), True)]
    for name, each in result.by_candidate.items():
        if each.weakest:
            points.append((each.sides[name], each.weakest, all(f.safe for f in each.findings.values())))
    sides = [side for side, _, _ in points]
    if len({side.model for side in sides}) < 2 or not sum(side.cost for side in sides) > 0:
        return []
    return [Plots([drawing(lambda plots, ax: draw_tradeoff(plots, ax, points), 6, "Quality against cost")])]


def _lines(result: Comparison) -> Iterator[tuple[str, str, Estimate]]:
    """Each line of the table: its dimension, its label and its estimate."""
    for name, finding in result.findings.items():
        if name in result.measures:
            continue
        if finding.by_labels:
            yield name, f"{name} (judge)", finding.raw
        yield name, f"{name} (corrected)" if finding.by_labels else name, finding.final


def _table(result: Comparison) -> Table:
    summary = {row["dimension"]: row for row in result.summary.to_dict("records")}
    rows: list[dict[str, str | Badge]] = []
    for name, label, estimate in _lines(result):
        row, finding = summary[name], result.findings[name]
        cells: dict[str, str | Badge] = {"Dimension": label, "Verdict": Badge(estimate.verdict)}
        cells["Safe"] = (
            "" if finding.by_labels and estimate is finding.raw else "yes" if finding.safe else "no"
        )
        cells["Preference"] = percent(estimate.value, 1)
        cells["95% interval"] = span(estimate.low, estimate.high)
        cells["Margin"] = f"±{100 * row['margin']:g}"
        cells["Win / tie / loss"] = f"{row['wins']:,} / {row['ties']:,} / {row['losses']:,}"
        cells["Missing"] = f"{row['n_missing']:,}" if row["n_missing"] else ""
        rates = f"{percent(row['baseline_pass_rate'])} → {percent(row['candidate_pass_rate'])}"
        cells["Pass rate"] = "" if rates == "– → –" else rates
        if finding.by_labels and estimate is finding.final:
            cells |= dict.fromkeys(["Win / tie / loss", "Missing", "Pass rate"], "")
        rows.append(cells)
    header = [name for name in rows[0] if any(cells[name] for cells in rows)]
    return Table(header, [[cells[name] or "–" for name in header] for cells in rows])


def _all_candidates(result: Comparison) -> list[Block]:
    if len(result.candidates) < 2:
        return []
    field = result.by_candidate
    rows: list[list[str | Badge]] = []
    for number, (name, each) in enumerate(field.items(), 1):
        cells = [
            f"{f.final.value:.2f} times" if dimension in each.measures else percent(f.final.value)
            for dimension, f in each.findings.items()
        ]
        safe = "yes" if all(finding.safe for finding in each.findings.values()) else "no"
        rows.append(
            [
                f"{number}. {name}",
                Badge(each.decision),
                safe,
                amount_text("cost", each.sides[name].cost),
                *cells,
            ]
        )
    blocks: list[Block] = [
        Heading("All candidates"),
        Table(["Candidate", "Decision", "Safe", "Cost per case", *result.findings], rows),
    ]
    every = pd.concat(
        [each.summary.assign(candidate=name) for name, each in field.items()], ignore_index=True
    )
    every = every[~every["dimension"].isin(result.measures)]
    heat = drawing(
        lambda plots, ax: plots.heat_map(every, "candidate", ax),
        len(field),
        "Preference by candidate and dimension",
    )
    return [*blocks, Plots([heat])] if len(every) else blocks


def _notes_on(result: Comparison, name: str) -> Iterator[str]:
    finding = result.findings[name]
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
    alone = name not in result.side_by_side and name not in result.measures
    if alone and finding.tally.cases.losses and not finding.metric.required:
        yield f"The candidate newly fails {count(finding.tally.cases.losses, 'case')}."


def _change(result: Comparison) -> list[Block]:
    old, new = (result.about.prompts.get(side) for side in (result.baseline, result.candidate))
    intent = [Text(f"Intent: {result.about.intent}")] if result.about.intent else []
    diff: list[Block] = (
        [Diff(word_diff(old, new))] if old is not None and new is not None and old != new else []
    )
    models = [as_text(result.about.models.get(side)) for side in (result.baseline, result.candidate)]
    if all(models) and len(set(models)) > 1:
        diff.append(Diff(word_diff(*models)))
    return [Heading("The change"), *intent, *diff] if intent or diff else []


def _failures(result: Comparison, *, full: bool) -> list[Block]:
    rows = result.browser.select()
    if rows.empty:
        return [Text("The candidate lost no case.", "quiet")]
    total = rows["id"].nunique()
    blocks: list[Block] = [Heading(f"Where the candidate did worse: {count(total, 'case')}")]
    if unseen := rows["id"][rows["ungraded"] | rows["failed"]].nunique():
        blocks.append(Text(f"First come the {unseen:,} that lack an answer or a grade.", "quiet"))
    losses = rows[rows["outcome"] == "loss"].groupby("dimension")["id"].agg(", ".join)
    rules = [dimension["id"] for dimension in result.about.dimensions if dimension.get("rule")]
    if listed := [(f"Newly fail {name}", losses[name]) for name in rules if name in losses]:
        blocks.append(Facts(listed))
    return [
        *blocks,
        Cards(result.browser.cards(rows, None if full else CARDS_IN_BRIEF), total, searchable=full),
    ]


def _still_failing(result: Comparison, *, full: bool) -> list[Block]:
    rows = result.browser.select(outcome="failing")
    rows = rows[rows["outcome"] != "loss"]
    if rows.empty:
        return []
    told = f"Both sides fail a dimension on {count(rows['id'].nunique(), 'case')}"
    if not full:
        return [Text(f"{told}. The report lists them, as does `still_failing`.", "quiet")]
    return [Heading(told), Cards(result.browser.cards(rows), searchable=True)]


def _hidden_regressions(result: Comparison) -> list[Block]:
    worse = [name for name, finding in result.findings.items() if finding.final.verdict == "WORSE"]
    tables: list[Block] = []
    for column in result.browser.columns:
        if 1 < result.browser.values(column).nunique() <= _AUTOMATIC_SLICES:
            slices = result.slices(column)
            rows = slices.summary
            if len(hidden := rows[(rows["verdict"] == "WORSE") & ~rows["dimension"].isin(worse)]):
                tables.append(slices.table(hidden))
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
        rows.append(
            [
                dimension["id"],
                dimension.get("grader", ""),
                " ".join([dimension.get("description", ""), *conditions]),
            ]
        )
    dimensions = [Table(["Dimension", "Grader", "Criterion"], rows)] if rows else []
    return [Heading("Method"), Text(text), *dimensions, Facts(result.facts())]
