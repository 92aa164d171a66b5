"""Stopping early: how much it saves, and that looking often adds no false verdicts."""

import json
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scripted import prefer
from test_compare import GOOD, QUALITY, asked, compare, served, stored_answers

from benchmarks import accuracy
from promptlab import Dimension, analyze, load_run
from promptlab.run.engine import Task
from promptlab.stats.decision import decide
from promptlab.stats.intervals import Counts, betting_interval
from promptlab.stats.stopping import Lane, look, rounds
from promptlab.stats.verdicts import Estimate, Finding, Preference, Tally

IDS = [f"c{i}" for i in range(1000)]
EVEN = accuracy.UNCHANGED


def test_a_clear_gain_takes_a_fifth_of_the_calls():
    found = accuracy.sequential([[(50, 30, 20)]], runs=50)
    assert found["calls"] <= 0.2
    assert found["BETTER"] == 1
    assert found["coverage"] >= 0.95


def test_no_difference_takes_half_the_calls_and_is_seldom_better():
    found = accuracy.sequential([[(50, 0, 50)]], runs=100)
    assert found["calls"] <= 0.5
    assert found["BETTER"] <= 0.05
    assert found["coverage"] >= 0.93


def test_a_small_gain_is_seldom_given_up():
    assert accuracy.sequential([[(55, 0, 45)]], runs=100)["BETTER"] >= 0.7


def test_a_race_of_eight_takes_a_quarter_of_the_calls():
    found = accuracy.sequential([[(50, 30, 20)] * 4, *[[EVEN] * 4] * 7], runs=2)
    assert found["calls"] <= 0.25
    assert found["BETTER"] == 1


def test_the_last_look_makes_up_for_the_early_ones():
    tally = Tally(Counts(61, 60, 79))
    assert Preference().read(tally).safe
    assert not Preference(sampling="exhausted").read(tally).safe


def test_of_fifteen_harmful_candidates_none_is_named_safe():
    assert max(accuracy.named_safe((35, 0, 65), runs=50).values()) <= 0.02


def test_blame_finds_the_same_culprit_for_fewer_calls():
    found = accuracy.blamed((25,), 190, runs=100)
    assert found["calls"] <= 0.4
    assert min(found["first"], found["all found"]) >= 0.98
    assert found["wrongly"] <= 0.05


def test_the_sequence_holds_at_every_look():
    rng = np.random.default_rng(0)
    paths = rng.multinomial(1, [0.7, 0, 0.3], (300, 60)).cumsum(axis=1).tolist()
    missed = [any(betting_interval(Counts(*seen), 0.1)[0] > 0.7 for seen in path) for path in paths]
    assert 0 < np.mean(missed) <= 0.1


def lane(*counts, worst=None, family=1, share=0.5, kind="graded", paid=True, **tally):
    seen = Tally(Counts(*counts), **tally)
    lowest = Tally(Counts(*worst)) if worst else seen

    def find(metric):
        return Finding(seen, metric, metric.read(seen), metric.read(seen), metric.read(lowest))

    return Lane(Preference(family=family), find, share, paid, kind)


GAIN, LOSS, SAFE, OPEN = (partial(lane, *c) for c in [(40, 0, 0), (0, 0, 40), (0, 70, 0), (20, 0, 20)])


@pytest.mark.parametrize(
    ("lanes", "stops"),
    [
        ([GAIN(), LOSS(), OPEN()], ["stopped", "stopped", None]),
        ([GAIN(kind="every case"), LOSS(kind="labelled")], [None, None]),
        ([lane(17, 0, 0, n_missing=3, share=0.02)], [None]),
        ([lane(17, 0, 0, n_missing=30)], ["exhausted"]),
        ([SAFE(share=0.01)], [None]),
        ([SAFE(share=0.5)], ["futile"]),
        ([lane(0, 200, 0, share=0.01)], ["futile"]),
        ([lane(0, 200, 0, n_flipped=200)], [None]),
        ([SAFE(worst=(0, 63, 7))], [None]),
        ([lane(700, 0, 790)], [None]),
        ([GAIN(), SAFE(share=0.01)], ["stopped", "decided"]),
        ([GAIN(kind="labelled"), SAFE(share=0.01)], [None, None]),
        ([GAIN(paid=False), OPEN()], [None, None]),
        ([GAIN(), lane(0, 20, 0, kind="always answered", paid=False)], ["stopped", None]),
        ([lane(30, 0, 7, share=0.05)], ["stopped"]),
        ([lane(30, 0, 7, share=0.05, family=50)], [None]),
        ([lane(30, 0, 7, share=0.05, n_missing=4, worst=(30, 0, 11))], [None]),
    ],
)
def test_when_a_dimension_stops(lanes, stops):
    assert look([lanes]) == [stops]


@pytest.mark.parametrize(
    ("other", "own", "goal", "stop"),
    [
        ([GAIN(), GAIN()], [OPEN(), OPEN()], "better", "outrun"),
        ([GAIN(), GAIN()], [OPEN(), OPEN()], "no-worse", None),
        ([GAIN(), OPEN()], [OPEN(), OPEN()], "better", None),
        ([GAIN(), GAIN(kind="every case")], [OPEN(), OPEN(kind="every case")], "better", None),
        ([GAIN(), SAFE()], [GAIN(), OPEN()], "better", None),
        ([OPEN(), OPEN()], [LOSS(), OPEN()], "no-worse", "harmful"),
        ([OPEN(), OPEN()], [LOSS(kind="labelled"), OPEN()], "better", None),
        ([LOSS(), OPEN()], [LOSS(), OPEN()], "better", None),
        ([GAIN(), GAIN()], [LOSS(), OPEN(n_missing=5, share=0.05)], "better", None),
    ],
)
def test_when_a_candidate_is_dropped(other, own, goal, stop):
    assert look([other, own], goal)[1][-1] == stop


def test_rounds_take_each_case_once_in_an_order_that_ignores_the_file():
    def order(ids, seed):
        return [ids[position] for batch in rounds(ids, seed) for position in batch]

    assert sorted(order(IDS, 0)) == sorted(IDS)
    assert order(IDS, 0) == order(IDS[::-1], 0) != order(IDS, 1)


def read_back(result):
    """The saved run and the exported rows give every candidate the same verdicts."""
    rows = result.path.with_suffix(".rows.ndjson")
    result.to_comparisons(rows)
    assert load_run(result.path).to_dict() == result.to_dict()
    for name, each in result.by_candidate.items():
        assert analyze(rows, name).verdicts() == each.verdicts()
    return result


@pytest.mark.parametrize(("mix", "why"), [((500, 300, 200), "settled"), ((100, 800, 100), "out of reach")])
def test_a_real_run_stops_where_the_simulation_does(write_experiment, mix, why):
    # The wins come first in the file, so only a random order gives a fair sample.
    outcomes = np.repeat([0, 1, 2], mix)
    answers = [("bad", "good"), ("good", "good"), ("good", "bad")]
    cases = [
        {"id": case, "input": case, "old": answers[outcome][0], "new": answers[outcome][1]}
        for case, outcome in zip(IDS, outcomes, strict=True)
    ]
    rule = {"id": "good", "description": "Says good.", "rule": {"contains": "good"}}
    path = write_experiment(cases, baseline={"column": "old"}, candidate={"column": "new"}, dimensions=[rule])
    result = read_back(compare(path, stop_early=True))
    drawn = np.array([[[np.bincount(outcomes[batch], minlength=3)]] for batch in rounds(IDS, 0)])
    simulated = accuracy.race(drawn, [0.05]).findings[0][0]
    assert result.findings["good"].raw == simulated.raw
    assert result.outputs["id"].nunique() == simulated.tally.counts.n < 1000
    assert why in result.to_dict()["by_dimension"]["good"]["stopped"]
    assert why in " ".join(str(result).split())


def contest(write_experiment, n=300):
    keys = stored_answers(n)
    for case in keys["cases"]:
        luck = random.Random(case["id"]).random()
        case["old"] = "good!" if luck < 0.3 else "bad!" if luck < 0.9 else "bad"
        case |= {"best": "good!", "same": "good!" if 0.2 < luck < 0.5 else "bad!", "broken": "good"}
    candidates = {name: {"column": name} for name in ("broken", "same", "best")}
    dimensions = [GOOD, {"id": "keen", "rule": {"contains": "!"}}]
    return write_experiment(**keys | {"candidate": None}, candidates=candidates, dimensions=dimensions)


def test_a_dropped_candidate_says_why_and_cannot_ship(write_experiment):
    path = contest(write_experiment)
    result = read_back(compare(path, stop_early=True))
    assert (result.candidate, result.exit_code()) == ("best", 0)
    assert [result[name].exit_code("no-worse") for name in ("same", "broken")] == [2, 2]
    assert "dropped, being well behind" in result["same"].reason
    assert "dropped for a confirmed loss" in result["broken"].summary["stopped"][0]
    assert result.outputs["id"].nunique() < 100
    assert compare(path, stop_early=True, require="no-worse")["same"].exit_code("no-worse") == 0


def test_a_rule_on_classes_or_fields_sees_every_case():
    def kind(**rule):
        dimension = Dimension(id="d", rule=rule)
        return Task([], SimpleNamespace(dimension=dimension)).kind

    assert [kind(label="a"), kind(fields="a"), kind(contains="a")] == ["every case", "every case", "graded"]


def test_a_measure_holds_a_run_open_only_while_in_doubt(write_experiment):
    def used(words):
        keys = stored_answers(150, old="bad " * 10 + "{}")
        for number, case in enumerate(keys["cases"]):
            case["new"] = "good " * words(number)
        path = write_experiment(**keys, dimensions=[GOOD, {"id": "length", "measure": "words"}])
        result = read_back(compare(path, stop_early=True))
        return result.summary["n"].tolist(), result.decision

    assert used(lambda number: 10 + number % 3) == ([40, 40], "BETTER")
    assert used(lambda number: 2 + number % 2 * 20) == ([150, 150], "INCONCLUSIVE")


def test_the_judge_cannot_stop_what_people_have_labelled(server, write_experiment):
    server.script = lambda call: prefer(call, lambda answer: "good" in answer)
    path = write_experiment(**served(server, **stored_answers(60), dimensions=[QUALITY]))
    assert compare(path, stop_early=True).summary["n"].tolist() == [20]
    path.with_name("labels.jsonl").write_text(json.dumps({"id": "c1", "winner": "baseline"}))
    assert compare(path, stop_early=True).summary["n"].tolist() == [60]
    assert len(asked(server, "judge")) == 120


def test_a_baseline_outage_is_no_gain_in_the_decision():
    gain, tie = Estimate(0.6, 0.55, 0.65, "BETTER", True), Estimate(0.5, 0.48, 0.52, "TIED")
    loss = Estimate(0.2, 0.1, 0.3, "WORSE", True, doubt="it lost")

    def decided(other, at_worst):
        return decide({"a": other, "answered": gain}, {"a": other, "answered": at_worst}, ["answered"])

    assert (decided(loss, tie).name, decided(loss, gain).name) == ("WORSE", "MIXED")
    assert decided(tie, tie).reason.startswith("No gain is confirmed")


def test_rows_in_one_order_are_told_so():
    rows = [{"id": case, "model_a": "candidate", "model_b": "baseline", "score": 1} for case in IDS[:50]]
    shown = " ".join(str(analyze(rows)).split())
    assert "50 of 50 cases were judged in one order only" in shown
    assert "more cases" not in shown
    failed = [row | {"model_a": "baseline", "model_b": "candidate", "score": None} for row in rows]
    assert "one order" not in analyze(rows + failed).reason
