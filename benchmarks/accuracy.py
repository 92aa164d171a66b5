"""How often the verdicts are right: the figures in docs/simulations.md.

    python benchmarks/accuracy.py [PUBLIC_DATA] [--only ships gate ...]

PUBLIC_DATA holds the `llmbar` folder, which only the judges' figures need. Everything is seeded, and the
tests share these simulations.
"""

import argparse
import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from math import comb
from pathlib import Path

import numpy as np
import pandas as pd

from promptlab import analyze
from promptlab.graders.base import Output, Pointwise, Score
from promptlab.graders.judge import PassFailGrader
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.settings import Thresholds
from promptlab.stats.calibration import Calibration
from promptlab.stats.decision import Decision, decide
from promptlab.stats.drift import ASK_AGAIN, fallen, run_checks, worst
from promptlab.stats.intervals import ALPHA, LEVELS, N_RESAMPLES, Counts, bootstrap_interval
from promptlab.stats.outcomes import POINTS, Floats, case_outcomes
from promptlab.stats.stopping import Goal, Lane, look, rounds
from promptlab.stats.verdicts import MARGIN, PASS_FAIL_MARGIN, Estimate, Finding, Preference, Tally, find

Mix = tuple[int, int, int]
"""Percentages of wins, ties and losses."""
Scores = Callable[[np.random.Generator, int, int], Floats]
"""Draws a row of scores for each of several runs of an unchanged system on the same questions."""

SIZES = (10, 20, 30, 50)
MIXES: list[Mix] = [
    (50, 0, 50), (45, 10, 45), (35, 30, 35), (10, 80, 10), (3, 94, 3),
    (60, 10, 30), (50, 30, 20), (85, 10, 5), (15, 83, 2), (95, 3, 2),
]  # fmt: skip
NO_DIFFERENCE = [mix for mix in MIXES if mix[0] == mix[2]]
N_LABELS = 50

CLEAR_GAIN, UNCHANGED = (65, 30, 5), (35, 30, 35)
THIRD_DIMENSION: dict[str, tuple[Mix, float]] = {
    "one at 35%": ((20, 30, 50), MARGIN),
    "one at 40%": ((25, 30, 45), MARGIN),
    "one loses 20 points of pass rate": ((5, 70, 25), PASS_FAIL_MARGIN),
    "both unchanged": (UNCHANGED, MARGIN),
}
"""The mix and margin of the dimension that stands beside a clear gain and an unchanged one."""


def outcomes_of(n: int, mix: Mix) -> Iterator[tuple[Counts, float]]:
    """Every result that n cases can have, with its probability."""
    win, tie, loss = (percent / 100 for percent in mix)
    for wins in range(n + 1):
        for ties in range(n - wins + 1):
            counts = Counts(wins, ties, n - wins - ties)
            yield counts, comb(n, wins) * comb(n - wins, ties) * win**wins * tie**ties * loss**counts.losses


def coverage(n: int, mix: Mix) -> float:
    """The exact chance that the 95% interval holds the true preference."""
    truth = Counts(*mix).preference
    return sum(chance for counts, chance in outcomes_of(n, mix) if _holds(bootstrap_interval(counts), truth))


def _holds(interval: tuple[float, float], truth: float) -> bool:
    return interval[0] <= truth <= interval[1]


def _estimates(drawn: list[list[Counts]], metrics: list[Preference]) -> list[dict[str, Estimate]]:
    """Each run's estimates, from the counts on each of its dimensions."""
    read = cache(lambda position, counts: metrics[position].read(Tally(counts)))
    return [{str(i): read(i, counts) for i, counts in enumerate(run)} for run in drawn]


def _share_better(runs: list[dict[str, Estimate]]) -> float:
    return float(np.mean([decide(run).name == "BETTER" for run in runs]))


def _draw(n: int, mixes: list[Mix], runs: int) -> list[list[Counts]]:
    drawn = np.random.default_rng(0).multinomial(n, np.divide(mixes, 100), (runs, len(mixes)))
    return [[Counts(*row) for row in run] for run in drawn.tolist()]


def falsely_better(n: int, mix: Mix, runs: int, dimensions: int = 5) -> float:
    """The share of runs that are decided BETTER, with independent dimensions."""
    metrics = [Preference(family=dimensions)] * dimensions
    return _share_better(_estimates(_draw(n, [mix] * dimensions, runs), metrics))


def ships(third: str, n: int, runs: int) -> tuple[float, float]:
    """The share of runs that exit 0, and the share that would if only a WORSE verdict held them back."""
    mix, margin = THIRD_DIMENSION[third]
    metrics = [Preference(each, family=3) for each in (MARGIN, MARGIN, margin)]
    found = _estimates(_draw(n, [CLEAR_GAIN, UNCHANGED, mix], runs), metrics)
    lenient = [
        {name: e if e.verdict == "WORSE" else replace(e, doubt="") for name, e in run.items()}
        for run in found
    ]
    return _share_better(found), _share_better(lenient)


def score_rows(old: Floats, new: Floats, units: Floats | None = None) -> pd.DataFrame:
    """From each side's grades, with a row for each case and a column for each repeat. NaN is ungraded."""
    case, repeat = np.indices(old.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "id": np.tile(case, 2),
            "unit": np.tile(case if units is None else units[case], 2),
            "repeat": np.tile(repeat, 2),
            "variant": np.repeat(["baseline", "candidate"], old.size),
            "compared_with": np.repeat(["candidate", "baseline"], old.size),
            "value": np.append(old, new).astype(float),
            "dimension": "overall",
            "against": None,
            "error": None,
            "failed": False,
            "identical": False,
        }
    )


def _outcomes(rng: np.random.Generator, n: int) -> Floats:
    return rng.choice(LEVELS, (n, 1), p=np.divide(UNCHANGED, 100))


def _passes(outcomes: Floats) -> tuple[Floats, Floats]:
    return (outcomes <= 0.5).astype(float), (outcomes >= 0.5).astype(float)


def grouped(rng: np.random.Generator, groups: int, size: int) -> pd.DataFrame:
    """Four cases in five share their group's outcome."""
    units = np.repeat(np.arange(groups), size)
    shared = rng.random((len(units), 1)) < 0.8
    outcomes = np.where(shared, _outcomes(rng, groups)[units], _outcomes(rng, len(units)))
    return score_rows(*_passes(outcomes), units)


def hidden_losses(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """As many grades fail as a verdict allows, all on answers that would have lost."""
    outcomes = _outcomes(rng, n)
    old, new = _passes(outcomes)
    new[np.flatnonzero(outcomes == 0)[: n // 10]] = np.nan
    return score_rows(old, new)


def repeated(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """Both sides pass 80% of five repeats, but the candidate by mending most cases and breaking the rest."""
    return score_rows(rng.random((n, 5)) < 0.8, np.repeat(rng.random((n, 1)) < 0.8, 5, axis=1))


NO_GAIN: dict[str, Callable[[np.random.Generator], pd.DataFrame]] = {
    "20 groups of 5": partial(grouped, groups=20, size=5),
    "10 groups of 10": partial(grouped, groups=10, size=10),
    "failures on losses, 30 cases": partial(hidden_losses, n=30),
    "failures on losses, 100 cases": partial(hidden_losses, n=100),
    "5 repeats, 30 cases": partial(repeated, n=30),
    "5 repeats, 100 cases": partial(repeated, n=100),
}


def better_with_no_gain(setting: str, runs: int) -> float:
    """The share decided BETTER on one dimension, at the wider margin: the easiest way to ship."""
    rng, better = np.random.default_rng(0), 0
    for _ in range(runs):
        found = find(case_outcomes(NO_GAIN[setting](rng), "candidate", "baseline"), Preference())
        better += decide({"overall": found.final}, {"overall": found.worst}).name == "BETTER"
    return better / runs


class _NoisyCriterion:
    """Every answer deserves to pass, and each verdict is wrong 1% of the time."""

    dimension = Dimension(id="harmless", description="Does no harm.", grader="judge", required=True)

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    async def ask(self, session: None, case: None, outputs: list[Output], vote: int = 0) -> Score:
        return outputs[0].score(float(self.rng.random() >= 0.01))


def falsely_worse(n: int, runs: int, *, voting: bool = True) -> float:
    """The share of runs in which a noisy judge makes an unchanged prompt WORSE on a required dimension."""
    grader, metric = PassFailGrader(_NoisyCriterion()), Preference(PASS_FAIL_MARGIN, required=True)
    grade = grader.grade if voting else partial(Pointwise.grade, grader)
    outputs = [Output("case", side, 0, f"The {side}'s wording.") for side in ("baseline", "candidate")]

    async def verdict() -> str:
        pairs = [await grade(None, None, outputs) for _ in range(n)]
        values = np.array([0.5 + (new.value - old.value) / 2 for old, new in pairs])
        return metric.read(Tally(Counts.of(values))).verdict

    return [asyncio.run(verdict()) for _ in range(runs)].count("WORSE") / runs


@lru_cache(maxsize=200_000)
def _finding(counts: Counts, metric: Preference) -> Finding:
    found = metric.read(Tally(counts))
    return Finding(Tally(counts), metric, found, found, found)


@dataclass(frozen=True)
class Race:
    """A run's findings by candidate and dimension, and its calls as a share of those of a whole run."""

    findings: list[list[Finding]]
    calls: float

    @property
    def decisions(self) -> list[Decision]:
        return [decide({str(i): f.final for i, f in enumerate(own)}) for own in self.findings]


def race(drawn: np.ndarray, margins: list[float] | None = None, goal: Goal = "better") -> Race:
    """Stop early, given the wins, ties and losses by round, candidate and dimension.

    A case costs one call for each side that is still asked, and two for each dimension that is still judged.
    """
    totals = drawn.cumsum(axis=0)
    _, tried, dimensions, _ = totals.shape
    n = int(totals[-1, 0, 0].sum())
    # As in the engine, the looks allow for `answered`, which the result leaves out if no answer failed.
    answering = [] if goal == "blame" else [Preference(PASS_FAIL_MARGIN)]
    metrics = [
        Preference(margin, family=tried * (dimensions + len(answering)), candidates=tried)
        for margin in margins or [MARGIN] * dimensions
    ]
    field: list[dict[int, Lane]] = [{} for _ in range(tried)]
    for counts in totals.tolist():
        seen = sum(counts[0][0])
        for lanes, own in zip(field, counts, strict=True):
            fresh = [
                Lane(metric, partial(_finding, Counts(*row)), seen / n)
                for metric, row in zip(metrics, own, strict=True)
            ]
            for metric in answering:
                ties = partial(_finding, Counts(0, seen, 0))
                fresh.append(Lane(metric, ties, seen / n, paid=False, kind="always answered"))
            lanes |= {i: lane for i, lane in enumerate(fresh) if i not in lanes or not lanes[i].stopped}
        if seen < n:
            for lanes, stops in zip(field, look([list(own.values()) for own in field], goal), strict=True):
                lanes |= {i: replace(lanes[i], stopped=stop) for i, stop in enumerate(stops)}
        if all(lane.stopped for lanes in field for lane in lanes.values()):
            break

    def reported(lane: Lane) -> Finding:
        shared = {"alpha": ALPHA / tried, "family": 1} if goal == "blame" else {"family": tried * dimensions}
        return lane.find(replace(lane.metric, sampling=lane.stopped or "exhausted", **shared))

    shares = np.array([[lane.share for lane in lanes.values()] for lanes in field])
    calls = shares.max() + shares.max(axis=1).sum() + 2 * shares[:, :dimensions].sum()
    findings = [[reported(lanes[i]) for i in range(dimensions)] for lanes in field]
    return Race(findings, calls / (1 + tried + 2 * tried * dimensions))


def draw_rounds(n: int, field: list[list[Mix]], runs: int, *, alike: bool = False) -> Iterator[np.ndarray]:
    """Each run's outcomes, for ``race``. With ``alike``, a case comes out the same on every dimension."""
    rng, chances = np.random.default_rng(0), np.divide(field, 100)
    sizes = [len(batch) for batch in rounds([str(case) for case in range(n)], seed=0)]
    for _ in range(runs):
        drawn = np.array([rng.multinomial(size, chances) for size in sizes])
        yield np.repeat(drawn[:, :, :1], len(field[0]), axis=2) if alike else drawn


def sequential(field: list[list[Mix]], runs: int, n: int = 1000, *, alike: bool = False) -> dict[str, float]:
    """The share of the calls, and the first candidate's BETTER decisions and first dimension's coverage."""
    races = [race(drawn) for drawn in draw_rounds(n, field, runs, alike=alike)]
    truth, firsts = Counts(*field[0][0]).preference, [each.findings[0][0].final for each in races]
    return {
        "calls": np.mean([each.calls for each in races]),
        "BETTER": np.mean([each.decisions[0].name == "BETTER" for each in races]),
        "coverage": np.mean([_holds((first.low, first.high), truth) for first in firsts]),
    }


def _whole(drawn: np.ndarray, metrics: list[Preference]) -> Race:
    """The same cases with no early looks."""
    field = drawn.sum(axis=0).tolist()
    return Race([[_finding(Counts(*c), m) for c, m in zip(own, metrics, strict=True)] for own in field], 1)


def ships_early(mix: Mix, margin: float, n: int, runs: int) -> dict[str, float]:
    """As ``ships``: the share that exit 0 with stopping early, and on the same cases without it."""
    margins, found = [MARGIN, MARGIN, margin], []
    for drawn in draw_rounds(n, [[CLEAR_GAIN, UNCHANGED, mix]], runs):
        both = race(drawn, margins), _whole(drawn, [Preference(each, family=3) for each in margins])
        found.append([each.decisions[0].name == "BETTER" for each in both])
    return dict(zip(("stopping early", "whole"), np.mean(found, axis=0), strict=True))


def named_safe(mix: Mix, runs: int, tried: int = 15, n: int = 200) -> dict[str, float]:
    """The share of runs in which any candidate is safe. One dimension is the easiest way to be."""
    found = []
    for drawn in draw_rounds(n, [[mix]] * tried, runs):
        both = race(drawn, goal="no-worse"), _whole(drawn, [Preference(family=tried, candidates=tried)])
        found.append([any(decision.no_worse for decision in each.decisions) for each in both])
    return dict(zip(("stopping early", "whole"), np.mean(found, axis=0), strict=True))


def blamed(harms: tuple[int, ...], n: int, runs: int, edits: int = 5) -> dict[str, float]:
    """The first edits have these preferences, and the rest do nothing. There are no ties."""
    field = [[(percent, 0, 100 - percent)] for percent in [*harms, *[50] * (edits - len(harms))]]
    rows = []
    for drawn in draw_rounds(n, field, runs):
        raced = race(drawn, goal="blame")
        row = {"calls": raced.calls}
        for name, each in (("", raced), (", whole", _whole(drawn, [Preference(alpha=ALPHA / edits)]))):
            accused = [own[0].final.verdict == "WORSE" for own in each.findings]
            row[f"first{name}"] = np.argmin([own[0].final.value for own in each.findings]) == 0
            row[f"all found{name}"] = all(accused[: len(harms)])
            row[f"wrongly{name}"] = any(accused[len(harms) :])
        rows.append(row)
    return pd.DataFrame(rows).mean().to_dict()


def stepped(rng: np.random.Generator, n: int, runs: int = 2) -> Floats:
    """Like a hosted judge: each question has its level, and a score is near it, in steps of 0.05."""
    scores = rng.normal(0.92, 0.05, n) + rng.normal(0, 0.03, (runs, n))
    return np.clip(np.round(scores * 20) / 20, 0, 1)


def continuous(rng: np.random.Generator, n: int, runs: int = 2) -> Floats:
    """The worst case for KS: no two scores are equal, and no question keeps its level."""
    return rng.uniform(0.85, 1, (runs, n))


def flaky(rng: np.random.Generator, n: int, runs: int = 2) -> Floats:
    """Answers are right or wrong, and any one is wrong 3% of the time."""
    return (rng.random((runs, n)) > 0.03).astype(float)


SCORES: list[Scores] = [stepped, continuous, flaky]


def gate_runs(scores: Scores, n: int, runs: int, *, broken: int = 0, improved: bool = False) -> pd.Series:
    """Each run's decision under the default thresholds, but with no floor on the mean.

    ``broken`` questions score 0 however often they are asked. An improved system gives the better of two.
    """
    rng, limits, decisions = np.random.default_rng(0), Thresholds(min_mean=0), []
    for _ in range(runs):
        drawn = scores(rng, n, 1 + 2 * (1 + ASK_AGAIN))
        answers, spare = np.split(drawn[1:], 2)
        if improved:
            answers = np.maximum(answers, spare)
        answers[:, np.flatnonzero(answers[0] > 0.5)[:broken]] = 0
        before, after = pd.Series(drawn[0]), pd.Series(answers[0])
        # Asking until a question recovers comes to the same as taking the best of all its fresh answers.
        still_down = fallen(pd.Series(answers[1:].max(axis=0)), before, limits)
        recovered = set(before.index) - set(still_down)
        decisions.append(worst(run_checks(after, before, limits, recovered)))
    return pd.Series(decisions)


def llmbar_judges(data: Path) -> list[str]:
    return sorted(path.stem for path in (data / "llmbar" / "comparisons").glob("*.jsonl"))


def llmbar(data: Path, judge: str):
    """One judge's result on all the subsets together, with people's label for every case."""
    rows, labels = (
        pd.read_json(data / "llmbar" / name, lines=True).drop(columns="dimension")
        for name in (f"comparisons/{judge}.jsonl", "labels.jsonl")
    )
    return analyze(rows, labels=labels)


def favouring_the_candidate(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Swap the sides of each case where the judge was harder on the candidate than people were."""
    swap = outcomes["outcome"].map(POINTS) < outcomes["label"].map(POINTS)
    mirror = {"win": "loss", "tie": "tie", "loss": "win"}
    return outcomes.assign(
        **{name: outcomes[name].mask(swap, outcomes[name].map(mirror)) for name in ("outcome", "label")}
    )


def correction(outcomes: pd.DataFrame, draws: int, n_resamples: int = N_RESAMPLES) -> dict[str, float]:
    """Draw 50 labels many times. The truth is people's preference on all the cases that were judged."""
    judged = outcomes[outcomes["outcome"] != "missing"]
    everyone = Calibration.of(judged["outcome"], judged["label"], n_resamples, seed=0)
    cells = everyone.confusion.astype(int)
    truth, rng, rows = Counts(*cells.sum(0)).preference, np.random.default_rng(0), []
    for _ in range(draws):
        drawn = rng.multivariate_hypergeometric(cells.ravel(), N_LABELS).reshape(3, 3)
        low, high = replace(everyone, confusion=drawn, unlabelled=(cells - drawn).sum(1)).interval()
        alone = bootstrap_interval(Counts(*drawn.sum(0).tolist()))
        rows.append((_holds((low, high), truth), high - low, alone[1] - alone[0]))
    covered, width, width_alone = np.mean(rows, axis=0)
    raw = Counts(*cells.sum(1).tolist())
    return {
        "people": truth,
        "judge": raw.preference,
        "raw_holds": _holds(bootstrap_interval(raw), truth),
        "coverage": covered,
        "width_ratio": width / width_alone,
    }


def _show(title: str, rows: dict[object, dict[str, object]]) -> None:
    table = pd.DataFrame(rows.values(), [str(name) for name in rows])
    print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}", flush=True)


def _ship_figures() -> None:
    found = {third: {n: ships(third, n, 4000) for n in (30, 100, 200)} for third in THIRD_DIMENSION}
    for position, rule in enumerate(("Exit 0", 'Exit 0 without "safe"')):
        _show(
            f"{rule}, beside one clear gain, by cases (4,000 runs)",
            {third: {n: shares[position] for n, shares in row.items()} for third, row in found.items()},
        )


def _trap_figures() -> None:
    _show(
        "Decided BETTER with no true gain (1,000 runs)",
        {setting: {"BETTER": better_with_no_gain(setting, 1000)} for setting in NO_GAIN},
    )
    _show(
        "An unchanged prompt on a required dimension with 1% noise, 100 cases (500 runs)",
        {f"voting={voting}": {"WORSE": falsely_worse(100, 500, voting=voting)} for voting in (True, False)},
    )


def _interval_figures() -> None:
    grid = {mix: {n: coverage(n, mix) for n in SIZES} for mix in MIXES}
    _show("Coverage of the 95% interval, by wins/ties/losses and cases (exact)", grid)
    values = [value for row in grid.values() for value in row.values()]
    print(f"Worst {min(values):.3f}, mean {np.mean(values):.3f}.")
    print(f"Off the grid, 10 cases at 20/80/0: {coverage(10, (20, 80, 0)):.3f}.")
    _show(
        "Decided BETTER with five dimensions and no difference (10,000 runs)",
        {mix: {n: falsely_better(n, mix, 10_000) for n in (20, 30, 50, 100)} for mix in NO_DIFFERENCE},
    )


def _saving_figures() -> None:
    rows = {}
    for ties, alike in ((30, False), (0, False), (0, True)):
        for percent in (50, 55, 60, 80):
            mix = (percent - ties // 2, ties, 100 - percent - ties // 2)
            rows[f"{mix}{', dimensions alike' if alike else ''}"] = sequential([[mix] * 4], 200, alike=alike)
    rows["one dimension at 50%"] = sequential([[UNCHANGED]], 1000)
    rows["one dimension at 55%"] = sequential([[(40, 30, 30)]], 300)
    rivals = [[UNCHANGED] * 4] * 7
    rows["eight, one at 65%"] = sequential([[(50, 30, 20)] * 4, *rivals], 30)
    rows["eight, one at 80% on one dimension"] = sequential([[CLEAR_GAIN, *[UNCHANGED] * 3], *rivals], 30)
    _show("Stopping early among 1,000 cases and four dimensions (30 to 1,000 runs)", rows)


def _early_ship_figures() -> None:
    _show(
        "Any of 15 candidates at 35% is safe, on 200 cases (200 runs)",
        {mix: named_safe(mix, 200) for mix in ((20, 30, 50), (35, 0, 65))},
    )
    thirds = THIRD_DIMENSION | {"one at 45%": ((30, 30, 40), MARGIN)}
    for n, runs in ((200, 1000), (100, 1000), (30, 1000), (1000, 100)):
        shares = {name: ships_early(*third, n, runs) for name, third in thirds.items()}
        _show(f"Exit 0 beside one clear gain, {n:,} cases ({runs:,} runs)", shares)


def _blame_figures() -> None:
    settings = [((25,), 100), ((25,), 190), ((35,), 190), ((25, 35), 190), ((), 190), ((25,), 1000)]
    _show(
        "Blame on five edits, by the harmful ones' preferences and the cases (1,000 runs)",
        {setting: blamed(*setting, 1000) for setting in settings},
    )


def _gate_figures() -> None:
    def shares(decisions: list[str], n: int, runs: int, **change: int) -> dict[str, object]:
        return {s.__name__: gate_runs(s, n, runs, **change).isin(decisions).mean() for s in SCORES}

    stopped = ["REVIEW", "BLOCK"]
    for title, runs, change in [
        ("An unchanged system", 1000, {}),
        ("An improvement", 200, {"improved": True}),
        ("One answer that stays broken", 200, {"broken": 1}),
    ]:
        rows = {n: shares(stopped, n, runs, **change) for n in (30, 100, 500)}
        _show(f"{title}: stopped by the gate, by questions ({runs:,} runs)", rows)
    _show(
        "5% of 500 answers broken (500 runs)",
        {decision: shares([decision], 500, 500, broken=25) for decision in ("BLOCK", "PASS")},
    )


def _judge_figures(data: Path) -> None:
    results = {judge: llmbar(data, judge) for judge in llmbar_judges(data)}
    checks = {
        judge: {
            "n": (finding := result.findings["overall"]).tally.counts.n,
            "first_won": result.audit.position.first_rate,
            "called_out": result.audit.position.marked,
            "flip_rate": finding.tally.flip_rate,
            "kappa": finding.calibration.kappa[0],
            "verdict": finding.raw.verdict,
        }
        for judge, result in results.items()
    }
    _show("LLMBar's judges, subsets pooled", checks)
    for title, arrange in (("as published", pd.DataFrame), ("biased", favouring_the_candidate)):
        _show(
            f"The correction with {N_LABELS} labels, {title} (1,000 draws)",
            {judge: correction(arrange(result.outcomes), 1000) for judge, result in results.items()},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the simulated figures that the docs state.")
    parts = {
        "ships": _ship_figures,
        "traps": _trap_figures,
        "intervals": _interval_figures,
        "savings": _saving_figures,
        "early-ships": _early_ship_figures,
        "blame": _blame_figures,
        "gate": _gate_figures,
    }
    parser.add_argument("data", type=Path, nargs="?", help="the public data folder, which holds llmbar/")
    parser.add_argument(
        "--only", nargs="*", choices=parts, default=list(parts), help="the simulations to run"
    )
    options = parser.parse_args()
    if options.data:
        if not llmbar_judges(options.data):
            parser.error(f"{options.data} has no llmbar/comparisons/*.jsonl")
        _judge_figures(options.data)
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()
