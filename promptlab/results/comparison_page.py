"""How a comparison reads: the decision first, then the evidence, then the method."""

from collections.abc import Iterator

import pandas as pd

from promptlab.inputs.diff import word_diff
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
)
from promptlab.results.base import CARDS_IN_BRIEF, drawing
from promptlab.results.comparison import Comparison
from promptlab.results.method import run_facts, spent, usage_facts
from promptlab.results.slices import CAVEAT
from promptlab.stats.verdicts import ADVISED_CASES, Reading

_AUTOMATIC_SLICES = 12
_HOW_TO_READ = (
    "Preference is the candidate's share of wins, with a tie as half a win, so 50% is no difference. A "
    "dimension is better or worse when its whole interval is on one side of 50%, and tied when it lies "
    "within the margin."
)


def page(result: Comparison, *, full: bool) -> list[Block]:
    blocks = [banner(result), *statistics(result), *remarks(result)]
    if full:
        blocks += _change(result)
    blocks += _failures(result, full=full)
    if not full:
        return blocks + spent(result.about)
    return [*blocks, *_missing(result), *_hidden_regressions(result), *_judge(result), *_method(result)]


def banner(result: Comparison) -> Banner:
    among = (
        f'"{result.candidate}", of {len(result.candidates)} candidates. '
        if len(result.candidates) > 1
        else ""
    )
    return Banner(Badge(result.decision), among + result.ruling.reason)


def statistics(result: Comparison) -> list[Block]:
    """The table and the plots."""
    lines = pd.DataFrame(
        [
            (
                name + suffix,
                reading.preference,
                reading.low,
                reading.high,
                result.methods[name].margin,
                reading.verdict,
            )
            for name, suffix, reading in _readings(result)
        ],
        columns=["name", "preference", "ci_low", "ci_high", "margin", "verdict"],
    )
    plots = [
        drawing(lambda plots, ax: plots.intervals(lines, ax), len(lines), "Preference with its 95% interval"),
        drawing(
            lambda plots, ax: plots.outcome_bars(result.summary, ax),
            len(result.summary),
            "Wins, ties and losses",
        ),
    ]
    return [_table(result), Plots(plots), Text(_HOW_TO_READ, "quiet"), *_field(result)]


def _readings(result: Comparison) -> Iterator[tuple[str, str, Reading]]:
    for name, finding in result.findings.items():
        corrected = finding.final is not finding.raw
        yield name, " (judge)" if corrected else "", finding.raw
        if corrected:
            yield name, " (corrected)", finding.final


def _table(result: Comparison) -> Table:
    summary = {row["dimension"]: row for row in result.summary.to_dict("records")}
    rows: list[dict[str, str | Badge]] = []
    for name, suffix, reading in _readings(result):
        row, own = summary[name], reading is result.findings[name].raw
        rates = f"{percent(row['baseline_pass_rate'])} → {percent(row['candidate_pass_rate'])}"
        rows.append(
            {
                "Dimension": name + suffix,
                "Verdict": Badge(reading.verdict),
                "Preference": percent(reading.preference, 1),
                "95% interval": span(reading.low, reading.high),
                "Margin": f"±{100 * row['margin']:g}",
                "Win / tie / loss": f"{row['wins']:,} / {row['ties']:,} / {row['losses']:,}" if own else "",
                "Missing": f"{row['n_missing']:,}" if own and row["n_missing"] else "",
                "Pass rate": rates if own and pd.notna(row["candidate_pass_rate"]) else "",
            }
        )
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(header, [[row[name] or "–" for name in header] for row in rows])


def _field(result: Comparison) -> list[Block]:
    if len(result.candidates) < 2:
        return []
    every = pd.concat(
        [rival.summary.assign(candidate=name) for name, rival in result.rivals.items()], ignore_index=True
    )
    heat = drawing(
        lambda plots, ax: plots.heat_map(every, "candidate", ax),
        len(result.rivals),
        "Preference by candidate and dimension",
    )
    rows: list[list[str | Badge]] = [
        [
            name,
            Badge(rival.decision),
            *(f"{percent(f.final.preference)} {f.final.verdict.lower()}" for f in rival.findings.values()),
        ]
        for name, rival in result.rivals.items()
    ]
    return [
        Heading("All candidates"),
        Table(["Candidate", "Decision", *result.findings], rows),
        Plots([heat]),
    ]


def remarks(result: Comparison) -> list[Block]:
    """What a reader must know beside the verdicts."""
    notes = [(name, note) for name in result.findings if (note := " ".join(_notes_on(result, name)))]
    warnings = list(result.about.notes)
    if failed := result.outcomes["id"][result.outcomes["failed"]].nunique():
        warnings.insert(
            0,
            f"Only the candidate failed on {count(failed, 'case')}. A good decision must also hold "
            "with those as losses.",
        )
    if result.calls_failed:
        warnings.insert(0, result.outage)
    fewest = min(
        (f.tally.counts.n for f in result.findings.values() if f.method.sampling != "stopped"),
        default=ADVISED_CASES,
    )
    if fewest < ADVISED_CASES and not result.calls_failed:
        warnings.append(
            f"With {count(fewest, 'case')}, only a large difference can show. Add more cases, to at "
            f"least {ADVISED_CASES}."
        )
    labels = [Text(note, "quiet") for note in result.matched_labels.notes]
    return [
        *([Facts(notes)] if notes else []),
        *(Text(text, "warning") for text in warnings),
        *result.audit.brief(),
        *labels,
    ]


def _notes_on(result: Comparison, name: str) -> Iterator[str]:
    finding, outcomes = result.findings[name], result.by_dimension[name]
    counts, graded = finding.tally.counts, outcomes["candidate_pass"].notna()
    if finding.final.note:
        yield finding.final.note
    if finding.corrected and finding.final is finding.raw:
        yield finding.corrected.note
    if finding.method.sampling == "stopped":
        yield f"Settled after {count(counts.n, 'case')}; the interval allows for stopping early."
    if graded.any() and counts.losses and not finding.method.required:
        yield f"The candidate newly fails {count(counts.losses, 'case')}."
    if 0 < graded.sum() < counts.n:
        yield f"The pass rates leave out {counts.n - int(graded.sum()):,} with identical answers."


def _change(result: Comparison) -> list[Block]:
    old, new = (result.about.prompts.get(side) for side in (result.baseline, result.candidate))
    intent = [Text(f"Intent: {result.about.intent}")] if result.about.intent else []
    diff = [Diff(word_diff(old, new))] if old is not None and new is not None else []
    return [Heading("The change"), *intent, *diff] if intent or diff else []


def _failures(result: Comparison, *, full: bool) -> list[Block]:
    rows = result.browser.select()
    if rows.empty:
        return [Text("The candidate lost no case.", "quiet")]
    total, limit = rows["id"].nunique(), None if full else CARDS_IN_BRIEF
    blocks: list[Block] = [Heading(f"Where the candidate did worse: {count(total, 'case')}")]
    rules = [dimension["id"] for dimension in result.about.dimensions if dimension.get("rule")]
    newly = {
        name: rows["id"][(rows["dimension"] == name) & (rows["outcome"] == "loss")].tolist() for name in rules
    }
    if listed := [(f"Newly fail {name}", ", ".join(ids)) for name, ids in newly.items() if ids]:
        blocks.append(Facts(listed))
    return [*blocks, Cards(result.browser.cards(rows, limit), total, searchable=full)]


def _missing(result: Comparison) -> list[Block]:
    rows = result.browser.select(outcome="missing")
    if rows.empty:
        return []
    why = "An answer, or the verdict in one order, could not be had. Such a case is no tie and no loss."
    return [
        Heading(f"Missing: {count(rows['id'].nunique(), 'case')}"),
        Text(why, "quiet"),
        Cards(result.browser.cards(rows), searchable=True),
    ]


def _hidden_regressions(result: Comparison) -> list[Block]:
    worse = [name for name, finding in result.findings.items() if finding.final.verdict == "WORSE"]
    tables: list[Block] = []
    for column in result.browser.columns:
        if 1 < result.browser.values(column).nunique() <= _AUTOMATIC_SLICES:
            slices = result.slices(column)
            hidden = slices.summary[
                (slices.summary["verdict"] == "WORSE") & ~slices.summary["dimension"].isin(worse)
            ]
            tables += [slices.table(hidden)] if len(hidden) else []
    return [Heading("Slices that look worse"), Text(CAVEAT, "quiet"), *tables] if tables else []


def _judge(result: Comparison) -> list[Block]:
    return [Heading("Can the judge be trusted?"), *result.audit.biases(), *result.audit.agreement(full=True)]


def _method(result: Comparison) -> list[Block]:
    method = next(iter(result.methods.values()))
    text = (
        "A case is a win or a loss only if both orders of its answers agree. Intervals are a Bayesian "
        f"bootstrap over cases ({method.n_resamples:,} draws, seed {method.seed}), or a confidence sequence "
        "where the run stopped early. A verdict is confirmed only if it also holds at one-sided "
        f"0.025 / {method.family}."
    )
    rows = [
        [
            d["id"],
            d.get("grader", ""),
            " ".join([d.get("description", ""), *(f"{k}: {v}" for k, v in d.get("rule", {}).items())]),
        ]
        for d in result.about.dimensions
    ]
    dimensions = [Table(["Dimension", "Grader", "Criterion"], rows)] if rows else []
    usage = [] if result.outputs is None else usage_facts(result.outputs)
    return [
        Heading("Method"),
        Text(text),
        *dimensions,
        Facts(run_facts(result.about, result.outputs, result.rows) + usage),
    ]
