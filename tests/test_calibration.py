"""The judge audit: its biases, its agreement with people, and the corrected preference."""

import numpy as np
import pandas as pd
import pytest
from scripted import prefer
from sklearn.metrics import cohen_kappa_score, confusion_matrix
from test_statistics import FLIP, LOSS, TIE, WIN, own_rows, rows_of

from benchmarks import accuracy
from promptlab import analyze, compare
from promptlab.stats.calibration import OUTCOMES, Calibration, length_bias

# What ppi_mean_pointestimate returned in ppi-python 0.2.3, with its default tuning, for these counts
# written out as points: the judge (rows) by people (columns), and the judge on the unlabelled cases.
PPI_PYTHON = [
    ([[14, 1, 2], [2, 3, 2], [1, 1, 10]], [70, 20, 40], 0.5674537097073121),
    ([[3, 0, 9], [5, 0, 6], [10, 0, 2]], [40, 50, 60], 0.5142857142857142),
    ([[8, 2, 5], [3, 4, 3], [4, 1, 7]], [300, 100, 150], 0.5195182242259133),
    ([[12, 0, 0], [0, 6, 0], [0, 0, 12]], [9, 1, 2], 0.5807881773399015),
    ([[10, 0, 0], [12, 0, 11], [0, 0, 9]], [20, 400, 5], 0.5295518207282912),
]


def labels_of(winners, **columns):
    return [{"id": f"c{i}", "winner": winner} | columns for i, winner in enumerate(winners)]


@pytest.fixture(scope="module")
def llmbar(public_data):
    return {judge: accuracy.llmbar(public_data, judge) for judge in accuracy.llmbar_judges(public_data)}


@pytest.mark.parametrize(("confusion", "unlabelled", "expected"), PPI_PYTHON)
def test_the_estimate_matches_ppi_python(confusion, unlabelled, expected):
    assert Calibration(np.array(confusion), np.array(unlabelled)).preference == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_agreement_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    judge = pd.Series(rng.choice(OUTCOMES, 90))
    people = judge.where(rng.random(90) < 0.5, rng.choice(OUTCOMES, 90))
    found = Calibration.of(judge, people.where(people.index < 60), 1000, seed=0)
    kappa, low, high = found.kappa
    assert low < kappa == pytest.approx(cohen_kappa_score(judge[:60], people[:60]))
    assert kappa < high
    assert (found.confusion == confusion_matrix(judge[:60], people[:60], labels=OUTCOMES)).all()
    assert found.agreement[0] == pytest.approx((judge[:60] == people[:60]).mean())


def test_the_correction_covers_people_on_llmbar(llmbar):
    for judge, result in llmbar.items():
        found = accuracy.correction(result.outcomes, draws=200, n_resamples=2000)
        assert found["coverage"] >= 0.93, judge
        assert found["width_ratio"] <= (0.85 if judge.startswith("GPT-4") else 1.05), judge


def test_the_correction_holds_where_a_biased_judge_misses(llmbar):
    for judge, result in llmbar.items():
        biased = accuracy.favouring_the_candidate(result.outcomes)
        found = accuracy.correction(biased, draws=200, n_resamples=2000)
        assert not found["raw_holds"], judge
        assert found["coverage"] >= 0.93, judge


def test_the_correction_covers_when_the_cases_are_a_sample_too():
    rng, cells = np.random.default_rng(0), np.array([[40, 5, 15], [3, 6, 6], [2, 3, 20]]) / 100
    intervals = [
        Calibration(
            rng.multinomial(30, cells.ravel()).reshape(3, 3), rng.multinomial(200, cells.sum(1)), 1000
        ).interval()
        for _ in range(600)
    ]
    truth = cells.sum(0) @ [1, 0.5, 0]
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.93


def test_falcon_is_called_out_and_gpt4_is_not(llmbar, public_data):
    by_subset = analyze(public_data / "llmbar" / "comparisons" / "Falcon__CoT.jsonl")
    for falcon in (llmbar["Falcon__CoT"], by_subset):
        assert "Position bias" in repr(falcon)
        assert "TIED" not in falcon.summary["verdict"].tolist()
    assert llmbar["GPT-4__Vanilla"].audit.warnings == llmbar["GPT-4__Metrics_Reference"].audit.warnings == []
    assert "agrees poorly" in llmbar["ChatGPT__Vanilla"].audit.warnings[0]


@pytest.mark.parametrize(("n_labels", "decision"), [(29, "BETTER"), (30, "WORSE")])
def test_thirty_labels_overrule_the_judge(n_labels, decision):
    result = analyze(rows_of([WIN] * 100), labels=labels_of(["baseline"] * n_labels))
    entry = result.to_dict()["by_dimension"]["overall"]
    assert (result.decision, entry["verdict"]) == (decision, "BETTER")
    assert entry["calibration"].keys() >= {"preference", "ci95", "kappa", "n_labels", "verdict"}
    assert (entry["calibration"]["n_labels"], entry["calibration"]["preference"]) == (n_labels, 0)
    assert ("Label 1 more" if n_labels < 30 else "overall (corrected)") in repr(result)


@pytest.mark.parametrize("winners", [["candidate"] * 30, ["tie"] * 100, ["candidate"] * 100])
def test_labels_never_turn_a_confirmed_loss_into_a_ship(winners):
    result = analyze(rows_of([LOSS] * 100), labels=labels_of(winners))
    assert (result.exit_code(), result.exit_code("no-worse")) == (2, 2)
    assert "labels dispute" in result.reason


def test_a_missing_repeat_does_not_hand_the_decision_back_to_the_judge():
    rows = rows_of([WIN] * 100) + rows_of([WIN] * 100)
    rows = pd.DataFrame(rows).assign(repeat=np.repeat([0, 1], 200), format="promptlab-comparisons/1")
    rows.loc[0, "score"] = None
    result = analyze(rows, labels=labels_of(["tie"] * 30))
    finding = result.findings["overall"]
    assert (finding.final.verdict, finding.worst.verdict) == ("TIED", "BETTER")
    assert result.exit_code() == 2


def test_labels_on_every_case_are_the_answer():
    result = analyze(rows_of([WIN, LOSS] * 20), labels=labels_of(["candidate"] * 30 + ["tie"] * 10))
    assert result.findings["overall"].final.value == pytest.approx(35 / 40)


def test_unanimous_labels_leave_kappa_undefined_and_the_report_whole():
    result = analyze(rows_of([WIN] * 40), labels=labels_of(["candidate"] * 30))
    assert result.to_dict()["by_dimension"]["overall"]["calibration"]["kappa"] is None
    assert "kappa undefined" in repr(result.audit)


def test_crashes_count_against_a_corrected_verdict_too():
    scores, labels = [WIN] * 25 + [LOSS] * 11, labels_of(["candidate"] * 25 + ["baseline"] * 11)
    assert analyze(own_rows(scores), labels=labels).exit_code() == 0
    assert analyze(own_rows(scores, crashes=4), labels=labels).exit_code() == 2


def test_disagreements_come_with_the_judges_reasons():
    result = analyze(rows_of([WIN, LOSS], reason="It is longer."), labels=labels_of(["baseline"] * 2))
    (row,) = result.audit.disagreements.to_dict("records")
    assert (row["id"], row["outcome"], row["label"]) == ("c0", "win", "loss")
    assert "It is longer." in row["reasons"]


def test_a_sound_judge_gets_one_quiet_line():
    (line,) = analyze(rows_of([WIN] * 10 + [LOSS] * 6 + [TIE] * 3 + [FLIP])).audit.brief()
    assert line.tone == "quiet"
    assert "flip rate 5%, true ties 15%" in line.text


def test_length_bias_is_found_and_adjusted_for():
    longer = [True] * 45 + [False] * 15
    cases = [
        {"id": f"c{i}", "input": "Q", "baseline": "x" * 100, "candidate": "y" * (100 + (i + 1 if up else -i))}
        for i, up in enumerate(longer)
    ]
    scores = [WIN if up else LOSS for up in longer]
    audit = analyze(rows_of(scores, "tone") + rows_of(scores, "conciseness"), cases=cases).audit
    tone, conciseness = audit.summary.to_dict("records")
    assert (tone["longer_won"], tone["preference"]) == (1, 0.75)
    assert tone["length_adjusted"] == pytest.approx(0.5)
    assert np.isnan(conciseness["length_adjusted"])
    assert [warning.split(":")[0] for warning in audit.warnings] == ["Length bias on tone"]


def test_length_is_not_adjusted_beyond_the_data():
    found = length_bias(np.ones(50), np.arange(50.0) + 101, np.full(50, 100.0))
    assert (found.longer_rate, found.adjusted, found.marked) == (1, None, False)


def test_a_model_that_judges_itself_is_called_out(server, write_experiment):
    server.script = lambda call: prefer(call, len) if call.quoted("answer_A") else call.system
    keys = {
        "baseline": {"text": "Old."},
        "candidate": {"text": "Newer."},
        "dimensions": [{"id": "tone", "description": "Kind.", "grader": "pairwise"}],
        "model": server.model("writer"),
    }
    alone = compare(write_experiment(3, **keys), progress=False)
    assert "model under test" in repr(alone)
    assert not compare(write_experiment(3, **keys, judge=server.model("j")), progress=False).audit.warnings
