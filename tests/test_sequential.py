"""Stopping early: how much it saves, and that looking often adds no false verdicts."""

import numpy as np
import pytest

from benchmarks import accuracy
from promptlab import analyze, compare
from promptlab.stats.intervals import Counts, betting_interval
from promptlab.stats.sampling import rounds
from promptlab.stats.verdicts import Preference, Tally

IDS = [f"c{i}" for i in range(1000)]


def test_a_clear_gain_takes_a_fifth_of_the_cases():
    found = accuracy.sequential((50, 30, 20), runs=300)
    assert found["cases"] <= 200
    assert found["BETTER"] == 1
    assert found["coverage"] >= 0.95


def test_no_difference_is_seldom_better():
    found = accuracy.sequential((35, 30, 35), runs=300)
    assert found["BETTER"] <= 0.05
    assert found["coverage"] >= 0.93


def test_a_small_gain_is_not_hidden_by_an_early_tie():
    assert accuracy.sequential((45, 30, 25), runs=100)["TIED"] == 0


def test_the_sequence_holds_at_every_look():
    rng = np.random.default_rng(0)
    paths = rng.multinomial(1, [0.7, 0, 0.3], (300, 60)).cumsum(axis=1).tolist()
    missed = [any(betting_interval(Counts(*seen), 0.1)[0] > 0.7 for seen in path) for path in paths]
    assert 0 < np.mean(missed) <= 0.1


@pytest.mark.parametrize(
    ("tally", "if_failures_lose", "method", "stops"),
    [
        (Tally(Counts(20, 0, 0)), None, Preference(), True),
        (Tally(Counts(0, 0, 20)), None, Preference(), True),
        (Tally(Counts(20, 0, 0)), None, Preference(required=True), False),
        (Tally(Counts(17, 0, 0), n_missing=3), None, Preference(), False),
        (Tally(Counts(0, 60, 0)), None, Preference(), False),
        (Tally(Counts(0, 200, 0)), None, Preference(), True),
        (Tally(Counts(0, 200, 0), n_flipped=200), None, Preference(), False),
        (Tally(Counts(30, 0, 7)), None, Preference(), True),
        (Tally(Counts(30, 0, 7)), None, Preference(family=50), False),
        (Tally(Counts(30, 0, 7), n_missing=4), Tally(Counts(30, 0, 11)), Preference(), False),
    ],
)
def test_when_a_dimension_is_settled(tally, if_failures_lose, method, stops):
    assert method.settled(tally, if_failures_lose or tally) == stops


def test_rounds_take_each_case_once_in_an_order_that_ignores_the_file():
    def order(ids, seed):
        return [ids[position] for batch in rounds(ids, seed) for position in batch]

    assert sorted(order(IDS, 0)) == sorted(IDS)
    assert order(IDS, 0) == order(IDS[::-1], 0) != order(IDS, 1)


def test_a_real_run_stops_where_the_simulation_does(write_experiment):
    # The wins come first in the file, so only a random order gives a fair sample.
    outcomes = np.repeat([0, 1, 2], [500, 300, 200])
    answers = [("bad", "good"), ("good", "good"), ("good", "bad")]
    cases = [
        {"id": case, "input": case, "old": answers[outcome][0], "new": answers[outcome][1]}
        for case, outcome in zip(IDS, outcomes, strict=True)
    ]
    rule = {"id": "good", "description": "Says good.", "rule": {"contains": "good"}}
    path = write_experiment(cases, baseline={"column": "old"}, candidate={"column": "new"}, dimensions=[rule])
    result = compare(path, stop_early=True, progress=False)
    batches = [Counts(*np.bincount(outcomes[batch], minlength=3)) for batch in rounds(IDS, 0)]
    used, reading = accuracy.stop_early(batches)
    assert result.findings["good"].raw == reading
    assert result.outputs["id"].nunique() == used < 1000
    assert reading.low < 0.65 < reading.high
    assert analyze(result.judgments).findings["good"].raw == reading
