"""How often the verdicts are right: the figures in docs/simulations.md.

    python benchmarks/accuracy.py [PUBLIC_DATA] [--only ships gate ...]

PUBLIC_DATA holds the `llmbar` folder, which only the judges' figures need. Everything is seeded, and the
tests share these simulations.
"""

import argparse
import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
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
from promptlab.stats.decision import decide
from promptlab.stats.drift import ASK_AGAIN, fallen, run_checks, worst
from promptlab.stats.intervals import LEVELS, N_RESAMPLES, Counts, bootstrap_interval
from promptlab.stats.outcomes import POINTS, Floats, case_outcomes
from promptlab.stats.sampling import rounds
from promptlab.stats.verdicts import MARGIN, PASS_FAIL_MARGIN, Estimate, Preference, Tally, find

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


def stop_early(batches: list[Counts]) -> tuple[int, Estimate]:
    """The cases that a run uses and the reading that it reports, from the outcomes of each round."""
    totals = [Tally(Counts(*row)) for row in np.cumsum([batch[:3] for batch in batches], axis=0).tolist()]
    for tally in totals[:-1]:
        if Preference().settled(tally, tally):
            return tally.counts.n, Preference(sampling="stopped").read(tally)
    return totals[-1].counts.n, Preference(sampling="exhausted").read(totals[-1])


def sequential(mix: Mix, runs: int, n: int = 1000) -> dict[str, float]:
    rng, truth = np.random.default_rng(0), Counts(*mix).preference
    sizes = [len(batch) for batch in rounds([str(case) for case in range(n)], seed=0)]
    ends = [
        stop_early([Counts(*row) for row in rng.multinomial(sizes, np.divide(mix, 100))]) for _ in range(runs)
    ]
    verdicts = [reading.verdict for _, reading in ends]
    return {
        "cases": np.mean([used for used, _ in ends]),
        **{name: verdicts.count(name) / runs for name in ("BETTER", "WORSE", "TIED")},
        "coverage": np.mean([_holds((reading.low, reading.high), truth) for _, reading in ends]),
    }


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
    mixes = [(50, 30, 20), (45, 30, 25), (40, 30, 30), (35, 30, 35), (3, 94, 3)]
    _show("Stopping early among 1,000 cases (2,000 runs)", {mix: sequential(mix, 2000) for mix in mixes})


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
