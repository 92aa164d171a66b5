"""The gate's checks, against theory, seeded simulation and people's labels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import accuracy
from promptlab.inputs.settings import Thresholds
from promptlab.stats.drift import ks_gap, paired_drop, run_checks, worst


def failing(new, old=None, **limits):
    before = None if old is None else pd.Series(old, dtype=float)
    checks = run_checks(pd.Series(new, dtype=float), before, Thresholds(**limits))
    return {check.name: check for check in checks if check.outcome != "PASS"}


@pytest.mark.parametrize("scores", accuracy.SCORES)
def test_ks_and_the_paired_test_match_scipy(scores):
    before, after = scores(np.random.default_rng(0), 80)
    assert ks_gap(before, after[:50])[0] == pytest.approx(stats.ks_2samp(before, after[:50]).statistic)
    p = stats.ttest_rel(before, after, alternative="greater").pvalue
    assert paired_drop(before, after) == pytest.approx(((before - after).mean(), p))


@pytest.mark.parametrize("scores", accuracy.SCORES)
@pytest.mark.parametrize("n", [30, 100, 500])
def test_an_unchanged_system_is_seldom_stopped(scores, n):
    decisions = accuracy.gate_runs(scores, n, 150)
    assert (decisions != "PASS").mean() <= 0.05
    assert (decisions == "BLOCK").mean() <= 0.02


@pytest.mark.parametrize("scores", accuracy.SCORES)
def test_an_improvement_passes(scores):
    assert (accuracy.gate_runs(scores, 30, 50, improved=True) == "PASS").all()


@pytest.mark.parametrize("scores", accuracy.SCORES)
def test_one_answer_that_stays_broken_is_stopped(scores):
    assert (accuracy.gate_runs(scores, 100, 100, broken=1) != "PASS").mean() >= 0.95


@pytest.mark.parametrize("scores", [accuracy.stepped, accuracy.continuous])
def test_one_answer_in_twenty_going_wrong_is_blocked(scores):
    assert (accuracy.gate_runs(scores, 500, 40, broken=25) == "BLOCK").mean() >= 0.95


def test_among_answers_that_flip_at_random_it_is_blocked_or_reviewed():
    """Here the paired test falls short of blocking 95% of runs, as docs/simulations.md says."""
    decisions = accuracy.gate_runs(accuracy.flaky, 500, 200, broken=25)
    assert (decisions == "BLOCK").mean() >= 0.9
    assert (decisions != "PASS").all()


def test_peoples_labels_block_the_step_down_from_gpt4_only(public_data):
    gpt4, gpt35 = (
        pd.read_json(public_data / "evouna" / f"{name}.jsonl", lines=True).set_index("question_id")[
            "equivalent"
        ]
        for name in ("gpt4", "gpt35")
    )
    assert failing(gpt35, gpt4)["Drop on the same questions"].outcome == "BLOCK"
    assert "BLOCK" not in {check.outcome for check in failing(gpt4, gpt35).values()}


@pytest.mark.parametrize(
    ("new", "old", "limits", "expected"),
    [
        ([1] * 9, None, {}, {"Scored pairs": "COULD_NOT_EVALUATE"}),
        ([1] * 18 + [None] * 2, None, {}, {}),
        ([1] * 17 + [None] * 2, None, {}, {"Unscored pairs": "COULD_NOT_EVALUATE"}),
        ([None] * 20, None, {}, dict.fromkeys(["Scored pairs", "Unscored pairs"], "COULD_NOT_EVALUATE")),
        ([1] * 20, [1] * 9, {}, {"Shared questions": "COULD_NOT_EVALUATE"}),
        ([0.85] * 30, None, {}, {}),
        ([0.84] * 30, None, {}, {"Mean": "BLOCK"}),
        ([0.9] * 10 + [1] * 90, [1] * 100, {}, {"Drop on the same questions": "BLOCK"}),
        ([0.9] * 9 + [1] * 91, [1] * 100, {}, {}),
        ([0.75] * 4 + [1] * 96, [1] * 100, {}, {"Drop on the same questions": "REVIEW"}),
        ([0.75] * 3 + [1] * 47, [1] * 50, {}, {}),
        ([0.71] + [1] * 29, [1] * 30, {}, {}),
        ([0.7] + [1] * 29, [1] * 30, {}, {"Answers that broke": "REVIEW"}),
        ([0] + [1] * 29, [1] * 30, {}, {"Answers that broke": "REVIEW"}),
        ([0.4] + [1] * 29, [0.79] + [1] * 29, {}, {}),
        (
            [0] + [1] * 29,
            [1] * 30,
            {"chance": 1},
            dict.fromkeys(["Growth of the spread", "Answers that broke"], "REVIEW"),
        ),
        ([1] * 3 + [0.9] * 17, [0.9] * 20, {"chance": 1}, {}),
        ([1] * 4 + [0.9] * 16, [0.9] * 20, {"chance": 1}, {"KS statistic": "REVIEW"}),
        ([1] * 30, [0.9] * 30, {}, {}),
        ([0.8, 1] * 30, [0.9] * 60, {}, {"KS statistic": "REVIEW", "Growth of the spread": "REVIEW"}),
        ([1] * 90, [1] * 100, {}, {}),
        ([1] * 89, [1] * 100, {}, {"Questions dropped": "REVIEW"}),
        ([0.8] + [1] * 29, None, {"max_flagged": 0}, {}),
        ([0.79] + [1] * 29, None, {"max_flagged": 0}, {"Drifted pairs": "REVIEW"}),
    ],
)
def test_each_check_at_its_limit(new, old, limits, expected):
    assert {name: check.outcome for name, check in failing(new, old, **limits).items()} == expected


def test_a_fall_is_forgiven_only_for_the_question_that_recovered():
    before, after = pd.Series([1.0] * 100).rename(str), pd.Series([0.0] * 2 + [1.0] * 98).rename(str)
    assert worst(run_checks(after, before, Thresholds(), recovered={"0"})) == "REVIEW"
    assert worst(run_checks(after, before, Thresholds(), recovered={"0", "1"})) == "PASS"


def test_questions_are_paired_by_id_in_any_order():
    before, after = map(pd.Series, accuracy.continuous(np.random.default_rng(0), 30))
    checks = run_checks(after, before, Thresholds())
    assert run_checks(after.sample(frac=1, random_state=0), before[::-1], Thresholds()) == checks
    assert worst(checks) == "PASS"
