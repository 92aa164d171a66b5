"""How often the verdicts are right: the figures in docs/verdicts.md, docs/gate.md and docs/judge.md.

    python benchmarks/accuracy.py PUBLIC_DATA

PUBLIC_DATA holds the `llmbar` folder. Everything is seeded, and the tests share these simulations.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import comb
from pathlib import Path

import numpy as np
import pandas as pd

from promptlab import analyze
from promptlab.inputs.settings import Thresholds
from promptlab.stats.calibration import Calibration
from promptlab.stats.decision import decide
from promptlab.stats.drift import run_checks, worst
from promptlab.stats.intervals import N_RESAMPLES, Counts, bootstrap_interval
from promptlab.stats.outcomes import POINTS, Floats
from promptlab.stats.sampling import rounds
from promptlab.stats.verdicts import Estimate, Preference, Tally

Mix = tuple[int, int, int]
"""Percentages of wins, ties and losses."""
Scores = Callable[[np.random.Generator, int], tuple[Floats, Floats]]
"""Draws two runs of an unchanged system on the same questions."""

SIZES = (10, 20, 30, 50)
MIXES: list[Mix] = [
    (50, 0, 50), (45, 10, 45), (35, 30, 35), (10, 80, 10), (3, 94, 3),
    (60, 10, 30), (50, 30, 20), (85, 10, 5), (15, 83, 2), (95, 3, 2),
]  # fmt: skip
NO_DIFFERENCE = [mix for mix in MIXES if mix[0] == mix[2]]
N_LABELS = 50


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


def _decisions(drawn: list[list[Counts]], metrics: list[Preference]) -> list[str]:
    """The decision of each run, from the counts on each of its dimensions."""
    read = cache(lambda position, counts: metrics[position].read(Tally(counts)))
    return [decide({str(i): read(i, counts) for i, counts in enumerate(run)}).name for run in drawn]


def _draw(n: int, mixes: list[Mix], runs: int) -> list[list[Counts]]:
    drawn = np.random.default_rng(0).multinomial(n, np.divide(mixes, 100), (runs, len(mixes)))
    return [[Counts(*row) for row in run] for run in drawn.tolist()]


def falsely_better(n: int, mix: Mix, runs: int, dimensions: int = 5) -> float:
    """The share of runs that are decided BETTER, with independent dimensions."""
    metrics = [Preference(family=dimensions)] * dimensions
    return _decisions(_draw(n, [mix] * dimensions, runs), metrics).count("BETTER") / runs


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


def stepped(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    """Like a hosted judge: each question has its level, and a score is near it, in steps of 0.05."""
    scores = rng.normal(0.92, 0.05, n) + rng.normal(0, 0.03, (2, n))
    return tuple(np.clip(np.round(scores * 20) / 20, 0, 1))


def continuous(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    """The worst case for KS: no two scores are equal, and no question keeps its level."""
    return tuple(rng.uniform(0.85, 1, (2, n)))


def flaky(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    """Answers are right or wrong, and any one is wrong 3% of the time."""
    return tuple((rng.random((2, n)) > 0.03).astype(float))


SCORES: list[Scores] = [stepped, continuous, flaky]


def gate_runs(scores: Scores, n: int, runs: int, newly_wrong: float = 0) -> pd.DataFrame:
    """A row for each run under the default thresholds: its decision, and what it said of KS."""
    rng, limits, rows = np.random.default_rng(0), Thresholds(), []
    for _ in range(runs):
        before, after = scores(rng, n)
        after[np.flatnonzero(after > 0.5)[: round(newly_wrong * n)]] = 0
        checks = run_checks(pd.Series(after), pd.Series(before), limits)
        ks = next(check for check in checks if check.name == "KS statistic")
        said = re.search(r"like noise: .* about (\d+)% of runs. About (\d+) questions", ks.reason)
        stated = (int(said[1]) / 100, int(said[2])) if said else (np.nan, np.nan)
        rows.append((worst(checks), ks.outcome != "PASS", *stated))
    return pd.DataFrame(rows, columns=["decision", "over_ks", "stated_rate", "cure"])


def ks_noise(scores: Scores, n: int, runs: int) -> dict[str, float]:
    """How often KS alone is over its limit, what the output then says, and whether its cure works."""
    found = gate_runs(scores, n, runs)
    over = found[found["over_ks"]]
    figures = {"over_ks": len(over) / runs, "called_noise": over["cure"].notna().mean()}
    if over["cure"].notna().any():
        cure = int(over["cure"].median())
        cured = gate_runs(scores, cure, runs)["over_ks"].mean()
        figures |= {"stated_rate": over["stated_rate"].median(), "cure": cure, "over_ks_at_cure": cured}
    return figures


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


def _comparison_figures() -> None:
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
    settings = product(SCORES, [(30, 0), (100, 0), (500, 0), (500, 0.05)])
    runs = {(s.__name__, n, wrong): gate_runs(s, n, 2000, wrong)["decision"] for s, (n, wrong) in settings}
    _show(
        "The gate's decisions, by scores, questions and share newly wrong (2,000 runs)",
        {key: {d: (found == d).mean() for d in ("BLOCK", "REVIEW", "PASS")} for key, found in runs.items()},
    )
    _show(
        "KS on an unchanged system (2,000 runs)",
        {(scores.__name__, n): ks_noise(scores, n, 2000) for scores, n in product(SCORES, (30, 100))},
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
    parser.add_argument("data", type=Path, help="the public data folder, which holds llmbar/")
    data = parser.parse_args().data
    if not llmbar_judges(data):
        parser.error(f"{data} has no llmbar/comparisons/*.jsonl")
    _judge_figures(data)
    _comparison_figures()
    _gate_figures()


if __name__ == "__main__":
    main()
