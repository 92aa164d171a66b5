"""Intervals, verdicts and the decision, against theory and seeded simulation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks import accuracy
from promptlab import PromptlabError, analyze
from promptlab.stats.decision import decide
from promptlab.stats.intervals import Counts, bootstrap_interval, detectable_preference, more_cases
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.verdicts import Estimate, Preference, Tally, find

# The score with the baseline first, and with the candidate first.
WIN, TIE, LOSS, FLIP, MISSING = (0.0, 1.0), (0.5, 0.5), (1.0, 0.0), (1.0, 1.0), (None, None)
MIRROR = {"BETTER": "WORSE", "WORSE": "BETTER"}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
score = st.sampled_from([0.0, 0.0, 0.3, 0.5, 0.8, 1.0, None])
cases = st.lists(st.sampled_from([WIN, WIN, WIN, TIE]) | st.tuples(score, score), min_size=10, max_size=50)


def rows_of(scores, dimension="overall", prefix="c", **columns):
    orders = [("baseline", "candidate"), ("candidate", "baseline")]
    return [
        {"id": f"{prefix}{case}", "dimension": dimension, "model_a": a, "model_b": b, "score": value}
        | columns
        for case, both in enumerate(scores)
        for (a, b), value in zip(orders, both, strict=True)
    ]


def own_rows(scores, crashes=0, **columns):
    """Rows as a run exports them, with cases that only the candidate failed to answer."""
    ours = {"format": "promptlab-comparisons/1", **columns}
    crashed = rows_of([MISSING] * crashes, prefix="crash", candidate_failed=True, **ours)
    return rows_of(scores, **ours) + crashed


def test_coverage_in_the_forty_settings():
    found = [accuracy.coverage(n, mix) for n in accuracy.SIZES for mix in accuracy.MIXES]
    assert len(found) == 40
    assert min(found) >= 0.91
    assert np.mean(found) == pytest.approx(0.95, abs=0.01)


def test_coverage_off_the_grid_is_as_documented():
    assert accuracy.coverage(10, (20, 80, 0)) == pytest.approx(0.89, abs=0.005)


def test_the_enumeration_is_the_multinomial():
    counts, chances = zip(*accuracy.outcomes_of(10, (50, 30, 20)), strict=True)
    assert chances == pytest.approx(stats.multinomial.pmf([row[:3] for row in counts], 10, [0.5, 0.3, 0.2]))
    assert sum(chances) == pytest.approx(1)


@pytest.mark.parametrize("n", [20, 50])
def test_five_unchanged_dimensions_are_seldom_decided_better(n):
    assert max(accuracy.falsely_better(n, mix, 1000) for mix in accuracy.NO_DIFFERENCE) <= 0.05


@pytest.mark.parametrize(
    ("third", "n", "with_safe", "without"),
    [
        ("one at 35%", 30, 0.05, 0.46),
        ("one at 40%", 30, 0.15, 0.71),
        ("one at 40%", 100, 0.09, 0.32),
        ("one loses 20 points of pass rate", 30, 0.02, 0.39),
        ("both unchanged", 30, 0.48, 0.94),
        ("both unchanged", 100, 0.77, 0.95),
    ],
)
def test_the_table_of_false_ships(third, n, with_safe, without):
    assert accuracy.ships(third, n, 4000) == pytest.approx((with_safe, without), abs=0.03)


@pytest.mark.parametrize("setting", [name for name in accuracy.NO_GAIN if "100 cases" not in name])
def test_groups_failures_and_repeats_seldom_give_a_false_better(setting):
    assert accuracy.better_with_no_gain(setting, 100) <= 0.05


def test_a_slip_of_the_judge_seldom_fails_a_required_dimension():
    assert accuracy.falsely_worse(100, 40) <= 0.05
    assert accuracy.falsely_worse(100, 20, voting=False) > 0.4


@seeded
@given(
    st.lists(st.sampled_from([0, 0.1, 1 / 3, 0.5, 0.6, 0.9, 1]) | st.floats(0, 1), min_size=1, max_size=40)
)
def test_fractional_values_keep_their_mean_and_mirror(values):
    one, other = Counts.of(np.array(values, float)), Counts.of(1 - np.array(values, float))
    assert one.preference == pytest.approx(np.mean(values), abs=1e-9)
    low, high = bootstrap_interval(one)
    assert bootstrap_interval(other) == pytest.approx((1 - high, 1 - low), abs=1e-9)


@pytest.mark.parametrize(("levels", "shares"), [([0.6, 0.1], [0.8, 0.2]), ([0.9, 0.5, 0.3], [0.3, 0.4, 0.3])])
def test_the_interval_covers_fractional_values(levels, shares):
    samples = np.random.default_rng(0).choice(levels, (300, 30), p=shares)
    intervals = [bootstrap_interval(Counts.of(values)) for values in samples]
    assert np.mean([low <= np.dot(levels, shares) <= high for low, high in intervals]) >= 0.93


def graded(old, new, units=None):
    rows = accuracy.score_rows(np.array(old, float), np.array(new, float), units)
    return case_outcomes(rows, "candidate", "baseline")


def test_small_gains_do_not_outvote_broken_cases():
    outcomes = graded([[1, 1, 1, 1, 0]] * 80 + [[1] * 5] * 20, [[1] * 5] * 80 + [[0] * 5] * 20)
    found = find(outcomes, Preference(margin=0.05))
    assert found.tally.counts[:3] == (80, 0, 20)
    assert found.final.value == pytest.approx(0.48)
    assert found.final.verdict != "BETTER"


def test_related_cases_are_averaged_into_one_unit():
    old, new = [[0]] * 70 + [[1]] * 30, [[1]] * 70 + [[0]] * 30
    assert find(graded(old, new), Preference()).final.verdict == "BETTER"
    found = find(graded(old, new, np.arange(100) // 10), Preference())
    assert (found.tally.counts, found.final.verdict) == (Counts(7, 0, 3), "INCONCLUSIVE")
    assert find(graded(old, new, np.arange(100) // 20), Preference()).final.verdict == "INSUFFICIENT_EVIDENCE"


@pytest.mark.parametrize(
    ("old", "new", "worst"),
    [
        ([1], [None], 0),
        ([0], [None], 0.5),
        ([None], [1], 0.5),
        ([None], [0], 0),
        ([None], [None], 0),
        ([0, 1], [1, None], 0.5),
    ],
)
def test_the_worst_value_of_answers_graded_alone(old, new, worst):
    assert graded([old], [new])["worst"].tolist() == [worst]


@pytest.mark.parametrize(
    ("orders", "worst"), [((0.0, None), 0.5), ((None, 0.5), 0.5), ((1.0, None), 0), (MISSING, 0)]
)
def test_the_worst_value_of_a_pair_with_an_order_missing(orders, worst):
    assert analyze(rows_of([orders])).outcomes["worst"].tolist() == [worst]


def test_one_ungraded_answer_is_not_safe_on_a_required_dimension():
    outcomes = graded([[1]] * 99 + [[0]], [[1]] * 99 + [[None]])
    assert find(outcomes, Preference()).safe
    assert not find(outcomes, Preference(required=True)).safe


def test_an_ungraded_repeat_counts_against_the_floor():
    outcomes = graded([[1, 1]] * 100, [[1, 1]] * 96 + [[1, None]] * 4)
    assert find(outcomes, Preference(min_pass_rate=0.98)).safe
    assert not find(outcomes, Preference(min_pass_rate=0.99)).safe


def test_a_gain_that_shows_only_at_worst_does_not_ship():
    seen, at_worst = Estimate(0.5, 0.42, 0.58, "TIED"), Estimate(0.9, 0.8, 1, "BETTER", confirmed=True)
    assert decide({"tone": seen}, {"tone": at_worst}).name == "TIED"


def test_a_large_sample_gives_the_normal_interval():
    points = np.repeat([1, 0.5, 0], [5000, 3000, 2000])
    expected = stats.norm.interval(0.95, points.mean(), stats.sem(points))
    assert bootstrap_interval(Counts(5000, 3000, 2000)) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("counts", [Counts(10, 0, 0), Counts(0, 10, 0), Counts(0, 0, 10), Counts(0, 1, 0)])
def test_a_unanimous_interval_has_width_and_holds_the_estimate(counts):
    low, high = bootstrap_interval(counts)
    assert 0 <= low <= counts.preference <= high <= 1
    assert high - low > 0.1


@seeded
@given(cases)
def test_swapping_the_sides_mirrors_the_result(scores):
    rows = rows_of(scores)
    one, other = (
        analyze(rows, *names).findings["overall"].raw
        for names in (("candidate", "baseline"), ("baseline", "candidate"))
    )
    assert (other.low, other.high) == pytest.approx((1 - one.high, 1 - one.low), abs=1e-12)
    assert other.verdict == MIRROR.get(one.verdict, one.verdict)


@settings(seeded, max_examples=8)
@given(cases, cases, st.integers(0, 99))
def test_row_order_and_repeated_rows_change_nothing(tone, facts, seed):
    rows = pd.DataFrame(rows_of(tone, "tone") + rows_of(facts, "facts"))
    one, other = analyze(rows), analyze(pd.concat([rows] * 3).sample(frac=1, random_state=seed))
    assert other.to_dict()["by_dimension"] == one.to_dict()["by_dimension"]
    assert other.decision == one.decision


@pytest.mark.parametrize(
    ("scores", "outcome", "flipped"),
    [
        ([WIN], "win", False),
        ([(0.49, 0.51)], "win", False),
        ([LOSS], "loss", False),
        ([TIE], "tie", False),
        ([FLIP], "tie", True),
        ([(0.0, 0.5)], "tie", True),
        ([(0.0, None)], "missing", False),
        ([WIN, WIN, LOSS], "win", False),
        ([WIN, MISSING], "win", False),
        ([(0.1, 0.7), (0.9, 0.3)], "tie", False),
    ],
)
def test_one_case_from_its_orders_and_repeats(scores, outcome, flipped):
    outcomes = analyze(rows_of(scores, id="only")).outcomes
    assert outcomes[["outcome", "flipped"]].to_numpy().tolist() == [[outcome, flipped]]


@pytest.mark.parametrize(
    ("tally", "method", "verdict", "note"),
    [
        (Tally(Counts(9, 0, 0)), Preference(), "INSUFFICIENT_EVIDENCE", "Fewer than 10"),
        (Tally(Counts(10, 0, 0)), Preference(), "BETTER", ""),
        (Tally(Counts(0, 0, 10)), Preference(), "WORSE", ""),
        (Tally(Counts(27, 0, 0), n_missing=3), Preference(), "BETTER", ""),
        (Tally(Counts(26, 0, 0), n_missing=3), Preference(), "INSUFFICIENT_EVIDENCE", "missing"),
        (Tally(Counts(0, 0, 0), n_missing=30), Preference(), "INSUFFICIENT_EVIDENCE", "missing"),
        (Tally(Counts(10, 80, 10)), Preference(), "TIED", ""),
        (Tally(Counts(20, 60, 20)), Preference(margin=0.05), "INCONCLUSIVE", "more cases"),
        (Tally(Counts(5300, 0, 4700)), Preference(), "BETTER", ""),
        (Tally(Counts(0, 100, 0), n_flipped=50), Preference(), "TIED", ""),
        (Tally(Counts(0, 100, 0), n_flipped=51), Preference(), "INCONCLUSIVE", "with the order"),
        (Tally(Counts(0, 100, 0), n_flipped=2, n_identical=98), Preference(), "TIED", ""),
        (
            Tally(Counts(0, 100, 0), n_flipped=30, n_identical=70),
            Preference(),
            "INCONCLUSIVE",
            "with the order",
        ),
        (Tally(Counts(99, 0, 1)), Preference(required=True), "WORSE", "required"),
        (Tally(Counts(0, 2, 1)), Preference(required=True), "WORSE", "required"),
        (Tally(Counts(0, 99, 0)), Preference(required=True), "TIED", ""),
        (Tally(Counts(21, 0, 9)), Preference(family=5), "BETTER", "Not confirmed"),
    ],
)
def test_each_verdict(tally, method, verdict, note):
    reading = method.read(tally)
    assert reading.verdict == verdict
    assert note in reading.note
    assert reading.confirmed == (verdict in MIRROR and note != "Not confirmed")


@pytest.mark.parametrize(
    ("verdicts", "decision", "no_worse"),
    [
        ("BETTER! WORSE! INSUFFICIENT_EVIDENCE", "MIXED", False),
        ("BETTER WORSE! INSUFFICIENT_EVIDENCE", "WORSE", False),
        ("BETTER! INSUFFICIENT_EVIDENCE", "INSUFFICIENT_EVIDENCE", False),
        ("BETTER! INCONCLUSIVE", "BETTER", True),
        ("BETTER! INCONCLUSIVE?", "INCONCLUSIVE", False),
        ("INCONCLUSIVE TIED", "INCONCLUSIVE", True),
        ("BETTER! TIED", "BETTER", True),
        ("BETTER! WORSE?", "INCONCLUSIVE", False),
        ("TIED TIED", "TIED", True),
        ("BETTER TIED", "INCONCLUSIVE", True),
        ("WORSE? TIED", "INCONCLUSIVE", False),
    ],
)
def test_each_decision_rule(verdicts, decision, no_worse):
    """An exclamation mark is a confirmed verdict, and a question mark one that is not shown safe."""
    readings = {
        f"d{i}": Estimate(0.5, 0, 1, word.rstrip("!?"), "!" in word, doubt="a doubt" if "?" in word else "")
        for i, word in enumerate(verdicts.split())
    }
    found = decide(readings)
    assert (found.name, found.no_worse) == (decision, no_worse)


def test_a_gain_that_stands_alone_is_not_confirmed_among_five():
    gain = rows_of([WIN] * 21 + [LOSS] * 9)
    others = [row for name in "abcd" for row in rows_of([TIE] * 30, name)]
    assert (analyze(gain).decision, analyze(gain + others).decision) == ("BETTER", "INCONCLUSIVE")


def test_a_candidate_gains_nothing_by_crashing():
    narrow = [WIN] * 19 + [LOSS] * 8
    assert analyze(own_rows(narrow)).exit_code() == 0
    assert analyze(own_rows(narrow + [MISSING] * 3)).exit_code() == 2
    crashed = analyze(own_rows(narrow, crashes=3))
    assert (crashed.decision, crashed.exit_code()) == ("INCONCLUSIVE", 2)
    assert crashed.summary.loc[0, ["losses", "n_missing"]].tolist() == [8, 3]
    assert crashed.failures["id"][:3].tolist() == ["crash0", "crash1", "crash2"]
    assert analyze(own_rows([WIN] * 27, crashes=3)).exit_code() == 0


def test_crashes_undo_a_tie_and_fail_a_required_dimension():
    assert analyze(own_rows([TIE] * 90, crashes=10)).exit_code("no-worse") == 2
    assert analyze(own_rows([WIN] * 99, crashes=1, required=True)).exit_code() == 2


def test_the_advice_on_more_cases_is_enough_and_not_excessive():
    counts = Counts(14, 6, 10)
    times = (counts.n + more_cases(counts, 0.1)) / counts.n

    def verdict(factor):
        return Preference().read(Tally(Counts(*(round(factor * n) for n in counts[:3])))).verdict

    assert (verdict(0.7 * times), verdict(1.1 * times)) == ("INCONCLUSIVE", "BETTER")


def test_the_detectable_preference_is_found_four_times_in_five():
    gain = round(100 * detectable_preference(50, family=1)) - 50
    results = accuracy.outcomes_of(50, (35 + gain, 30, 35 - gain))
    power = sum(chance for counts, chance in results if bootstrap_interval(counts)[0] > 0.5)
    assert power == pytest.approx(0.8, abs=0.05)


def test_slices_show_a_regression_that_the_average_hides():
    table = [{"id": f"c{i}", "input": f"Q{i}", "topic": "legal" if i < 12 else "shop"} for i in range(60)]
    result = analyze(rows_of([LOSS] * 12 + [WIN] * 48), cases=table)
    slices = result.slices("Topic").summary.set_index("value")
    assert result.decision == "BETTER"
    assert slices["verdict"].to_dict() == {"legal": "WORSE", "shop": "BETTER"}
    assert not slices["confirmed"].any()
    with pytest.raises(PromptlabError, match='Did you mean "topic"'):
        result.slices("topics")
    with pytest.raises(PromptlabError, match="at most 50"):
        result.slices("input")
    with pytest.raises(PromptlabError, match="cases="):
        analyze(rows_of([WIN])).slices("topic")
