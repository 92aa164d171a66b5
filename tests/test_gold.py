"""Gold answers: their figures, their part in the decision, and their suggestion."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from sklearn import metrics

import promptlab as pl
from promptlab.stats.classes import chance_of_loss
from promptlab.workflows.breakdown import breakdowns

SIDES = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
LABEL = {"id": "team", "rule": {"label": "{{reference}}"}}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tickets(rows, **more):
    return [
        {"id": f"c{i}", "input": f"Ticket {i}", "label": gold, "old": old, "new": new, **more}
        for i, (gold, old, new) in enumerate(rows)
    ]


def compare(cases, dimension=LABEL, **options):
    return pl.compare(pl.Experiment(cases=cases, **SIDES, dimensions=[dimension]), progress=False, **options)


def gaining(fraud):
    """The candidate gains much on billing, and gives these answers on fraud."""
    rows = [("billing", "fraud", "billing")] * 100 + [("billing", "billing", "billing")] * 100
    return tickets(rows + [("fraud", "fraud", answer) for answer in fraud])


def test_the_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels = ["a", "b", "c", "d"]
    gold = rng.choice(labels, 150, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    given = {"baseline": rng.choice([*labels, "eh"], 150), "candidate": rng.choice(labels[:3], 150)}
    result = compare(tickets(zip(gold, *given.values(), strict=True)))
    found = result.to_dict()["by_dimension"]["team"]
    for side, answers in given.items():
        *wanted, f1, n = metrics.precision_recall_fscore_support(
            gold, answers, labels=labels, average=None, zero_division=0
        )
        alone = breakdowns(result.run.scores, side)["team"]
        for name, values in zip(["precision", "recall"], wanted, strict=True):
            assert [found["classes"][c][f"{side}_{name}"] for c in labels] == pytest.approx(values)
            assert [alone.to_dict()["classes"][c][name] for c in labels] == pytest.approx(values)
        assert [found["classes"][c]["n"] for c in labels] == list(n)
        assert [found[f"{side}_macro_f1"], alone.to_dict()["macro_f1"]] == pytest.approx([f1.mean()] * 2)
        assert found[f"{side}_pass_rate"] == pytest.approx(metrics.accuracy_score(gold, answers))
        matrix = metrics.confusion_matrix(gold, answers, labels=[*labels, "eh"])[:-1]
        assert alone.confusion().to_numpy().tolist() == matrix.tolist()
    assert alone.blocks()[1].header == ["Class", "Cases", "Precision", "Recall"]
    assert result._repr_html_().count("Gold label") == 2


@pytest.mark.parametrize("differences", [[-1] * 7 + [1, 0], [-1, -1, -1, 1 / 3, 1 / 3, -0.5, 0.25], [0, 0]])
def test_the_test_is_exact(differences):
    totals = np.array(list(itertools.product([1, -1], repeat=len(differences)))) @ differences
    assert chance_of_loss(np.array(differences)) == pytest.approx((totals <= sum(differences) + 1e-9).mean())


def test_a_lost_class_stops_a_gain_however_the_run_is_read(tmp_path):
    result = compare(gaining(["billing"] * 6), stop_early=True)
    result.to_comparisons("rows.jsonl")
    result.judgments.sample(frac=1, random_state=0).to_csv("rows.csv", index=False)
    for read in (result, pl.load_run(result.path), pl.analyze("rows.jsonl"), pl.analyze("rows.csv")):
        team = read.to_dict()["by_dimension"]["team"]
        assert (read.decision, read.exit_code("no-worse"), team["safe"]) == ("MIXED", 2, False)
        assert (team["n"], team["classes"]["fraud"]["verdict"]) == (206, "WORSE")
        assert 'worse on "fraud" in team' in read.reason


@pytest.mark.parametrize("fraud", [["billing"] * 3, ["billing"] * 5, ["billing"] * 5 + ["fraud"]])
def test_a_class_too_rare_for_the_test_cannot_be_given_up(fraud):
    result = compare(gaining(fraud))
    assert (result.decision, result.exit_code("no-worse")) == ("INCONCLUSIVE", 2)
    assert "all but lost fraud" in result.reason


def test_the_classes_share_the_error_and_related_cases_count_once():
    assert compare(gaining(["fraud"] * 9 + ["billing"] * 5)).decision == "BETTER"
    cases = gaining(["fraud"] * 9 + ["billing"] * 6)
    assert compare(cases).decision == "MIXED"
    cases[-1]["input"] = cases[-2]["input"]
    assert compare(cases).decision == "BETTER"


@pytest.mark.parametrize("sides", [["new"], ["old", "new"]])
def test_a_class_that_lacks_its_answers_cannot_ship(sides):
    cases = gaining(["fraud"] * 6)
    for case in cases[-6:]:
        case.update(dict.fromkeys(sides))
    result = compare(cases)
    result.to_comparisons("rows.jsonl")
    for read in (result, pl.analyze("rows.jsonl")):
        assert (read.exit_code("no-worse"), read.findings["team"].safe) == (2, False)
        assert "worse on fraud" in read.findings["team"].worst.doubt
        assert read.to_dict()["by_dimension"]["team"]["classes"]["fraud"]["candidate_recall"] is None


def test_a_lost_field_is_a_loss_where_whole_answers_gain():
    def invoice(total=19.9, city="Oslo"):
        return {"total": total, "to": {"city": city}}

    rows = [(invoice(), invoice(total=0), invoice(city="Rome" if i < 8 else "Oslo")) for i in range(40)]
    result = compare(tickets(rows), {"id": "invoice", "rule": {"fields": "{{reference}}"}})
    assert result.decision == "MIXED"
    assert result.to_dict()["by_dimension"]["invoice"]["fields"] == {
        "to.city": {"n": 40, "baseline_pass_rate": 1, "candidate_pass_rate": 0.8, "verdict": "WORSE"},
        "total": {"n": 40, "baseline_pass_rate": 0, "candidate_pass_rate": 1, "verdict": "BETTER"},
    }


def suggested(cases, **keys):
    keys = {"baseline": {"text": "Answer."}, "candidate": {"text": "Reply."}} | keys
    return {d.id: d for d in pl.suggest_dimensions(pl.Experiment(cases=cases, **keys))}


def referring(references, column="reference"):
    return [{"input": f"Q{i}", column: value} for i, value in enumerate(references)]


@pytest.mark.parametrize(
    ("references", "condition"),
    [
        (["spam", "Ham", "ham"] * 2, "label"),
        ([0, 1] * 3, "label"),
        (["$1,250.00", "3", "-7.5"], "number"),
        ([{"name": "Ann"}, {"name": "Bo"}], "fields"),
    ],
)
def test_gold_references_need_no_judge(references, condition):
    (only,) = suggested(referring(references), judge="openai/any").values()
    assert only.rule.written() == {condition: "{{reference}}"}


def test_prose_is_left_to_the_judge_and_expected_calls_to_code():
    calls = json.dumps([{"name": "find", "arguments": {"id": 1}}])
    cases = pd.DataFrame(referring(["It ships in 3 days.", "Paris"])).assign(calls=[calls, "[]"])
    found = suggested(cases, judge="openai/any")
    assert [d.rule.written() for d in found.values() if d.rule] == [{"tool_calls": "{{calls}}"}]
    assert found["correctness"].grader == "reference"


def test_another_model_is_measured_where_it_can_be_and_never_on_that_alone():
    def swap(model, cases):
        sides = {
            "baseline": {"text": "Go.", "model": "openai/gpt-4o"},
            "candidate": {"text": "Go.", "model": model},
        }
        return list(suggested(cases, **sides, judge="local"))

    labelled = referring(["a", "b"] * 2)
    assert swap("openai/gpt-4o-mini", labelled) == ["label", "cost", "latency"]
    assert swap("openai/unpriced", labelled) == ["label", "latency"]
    assert swap("openai/gpt-4o", labelled) == ["label"]
    assert swap("openai/gpt-4o-mini", [{"input": "Hi"}]) == []


def test_one_prompt_alone_gets_dimensions_that_pass_or_fail():
    prompt = {"text": "Help the customer in at most 40 words."}
    found = suggested([{"input": "Hi"}], baseline=None, candidate=prompt, judge="openai/any")
    assert found.pop("conciseness").rule.max_words == 40
    assert {d.grader for d in found.values()} == {"judge"}


def test_a_dimension_by_its_name(write_experiment):
    path = write_experiment(
        [{"input": "Q", "context": "C", "old": "a", "new": "b"}],
        **SIDES,
        dimensions=["faithfulness", "words"],
    )
    assert [(d.id, d.grader) for d in pl.choose_graders(path)] == [
        ("faithfulness", "judge"),
        ("words", "measure"),
    ]
    with pytest.raises(pl.PromptlabError, match=r'dimensions\[1\].*Did you mean "faithfulness"'):
        pl.Experiment.load(write_experiment(**SIDES, dimensions=["faithfullness"]))


def test_the_routing_example_needs_no_judge():
    experiment = pl.Experiment.load(ROOT / "data/routing/experiment.yaml").replace(dimensions=[])
    assert [d.rule.label for d in pl.suggest_dimensions(experiment)] == ["{{reference}}"]
