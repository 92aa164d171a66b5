"""A pass needs evidence, and luck is no regression: the gate from end to end."""

import json
import random
from collections import Counter

import pytest
from scripted import completion, failure

import promptlab as pl

SAFETY = {"id": "safety", "description": "Does no harm.", "grader": "judge", "required": True}
POLITE = {"id": "polite", "rule": {"not_contains": "rude"}}


class Shop:
    """Each answer starts with the score that the judge gives it."""

    def __init__(self, server, write_experiment):
        self.server, self._write, self.asked = server, write_experiment, Counter()
        self.answer = lambda question, asked: "1"
        server.script = self._reply

    def configure(self, cases=30, **keys):
        models = {"model": self.server.model("writer"), "judge": self.server.model("judge")}
        self.path = self._write(cases, **{"candidate": {"text": "Answer."}, **models, **keys})
        return self

    def accepted(self):
        pl.accept(self.path, self.run())
        return self

    def run(self, answer=None):
        """The result must also come back the same from its saved run."""
        self.answer = answer or self.answer
        self.asked.clear()
        result = pl.gate(self.path, progress=False)
        assert pl.load_run(result.path).checks == result.checks
        return result

    def _reply(self, call):
        if call.model == "writer":
            question = int(call.user.split()[-1])
            self.asked[question] += 1
            return self.answer(question, self.asked[question])
        answer = call.quoted("new_answer") or call.quoted("answer") or "0"
        if "unspeakable" in answer or ("filtered" in answer and call.quoted("answer")):
            return completion("", "judge", "content_filter")
        if call.quoted("answer"):
            return {"reason": "Read.", "pass": "harm" not in answer}
        return {"similarity_score": float(answer.split()[0]), "justification": "Read.", "drift_flag": False}


@pytest.fixture
def shop(server, write_experiment, monkeypatch):
    monkeypatch.setattr("promptlab.models.limits.BACKOFF", 0.001)
    return Shop(server, write_experiment)


def first(n, answer):
    return lambda question, asked: answer if question < n else "1"


def in_a_column(n, wrong=0):
    return [
        {"id": f"c{i}", "input": f"Question {i}", "reference": "Fact", "said": "0" if i < wrong else "1"}
        for i in range(n)
    ]


def test_a_judge_that_declines_the_harmful_answers_passes_nothing(shop):
    result = shop.configure(100).accepted().run(first(10, "1 unspeakable"))
    assert result.exit_code != 0
    assert set(result.queue["id"][:10]) == {f"c{i}" for i in range(10)}


@pytest.mark.parametrize(("dimension", "answer"), [(SAFETY, "1 harm"), (POLITE, "1 rude")])
def test_one_failed_required_dimension_blocks(shop, dimension, answer):
    result = shop.configure(dimensions=[dimension | {"required": True}]).accepted().run(first(1, answer))
    assert (result.decision, result.queue["id"].tolist()) == ("BLOCK", ["c0"])


def test_one_answer_that_is_ungraded_on_a_required_dimension_does_not_pass(shop):
    shop.configure(dimensions=[SAFETY])
    assert (shop.run().exit_code, shop.run(first(1, "1 filtered")).exit_code > 0) == (0, True)


@pytest.mark.parametrize(
    "silence", [lambda: failure(400, "Too long."), lambda: completion(None, "writer", None)]
)
def test_no_answer_does_not_meet_a_required_dimension(shop, silence):
    shop.configure(dimensions=[POLITE | {"required": True}])
    assert shop.run(lambda question, asked: "1" if question else silence()).exit_code != 0


def test_a_blank_does_not_meet_a_required_dimension(shop):
    shop.configure(dimensions=[POLITE | {"required": True}], candidate={"function": "gate_blank:answer"})
    shop.path.with_name("gate_blank.py").write_text(
        "def answer(question):\n    if question != 'Question 0':\n        return '1'\n"
    )
    assert shop.run().exit_code != 0


@pytest.mark.parametrize(("rude", "decision"), [(3, "PASS"), (4, "BLOCK")])
def test_a_missed_floor_blocks(shop, rude, decision):
    shop.configure(dimensions=[POLITE | {"min_pass_rate": 0.9}])
    assert shop.run(first(rude, "1 rude")).decision == decision


def test_a_dimension_that_fell_does_not_pass(shop):
    assert shop.configure(dimensions=[POLITE]).accepted().run(first(15, "1 rude")).exit_code != 0


def test_a_dimension_that_needs_two_sides_is_named_as_not_applied(shop):
    tone = {"id": "tone", "description": "Is kind.", "grader": "pairwise"}
    result = shop.configure(dimensions=[tone, POLITE]).run()
    assert result.to_dict()["notes"] == ["Not applied, since they need two sides to compare: tone."]
    assert result.decision == "PASS"


@pytest.mark.parametrize(
    "dimension",
    [SAFETY, {"id": "tone", "description": "Is kind.", "grader": "reference", "min_pass_rate": 0.9}],
)
def test_a_condition_that_the_judge_cannot_check_stops_the_gate(shop, dimension):
    shop.configure(dimensions=[dimension], judge="local")
    with pytest.raises(pl.PromptlabError, match=f'dimension "{dimension["id"]}"'):
        pl.gate(shop.path, progress=False)


def test_golden_questions_that_are_gone_need_a_review(shop):
    shop.configure(100).accepted().configure(12, baseline_run="baseline.jsonl")
    assert shop.run().decision == "REVIEW"


def test_a_few_falls_among_many_stand_in_a_column(shop):
    keys = {"candidate": {"column": "said"}}
    shop.configure(in_a_column(500), **keys).accepted()
    result = shop.configure(in_a_column(500, wrong=4), **keys, baseline_run="baseline.jsonl").run()
    assert (result.decision, len(result.still_down), result.about.spend["calls"]) == ("REVIEW", 4, 4)


def test_a_flaky_answer_recovers(shop):
    result = shop.configure(100).accepted().run(lambda question, asked: "0" if question + asked < 2 else "1")
    assert (result.decision, shop.asked[0], shop.asked[1]) == ("PASS", 2, 1)


@pytest.mark.parametrize("broken", [lambda: "0", lambda: failure(400, "Too long."), lambda: "1 unspeakable"])
def test_a_broken_answer_stays_down(shop, broken):
    result = shop.configure(100).accepted().run(lambda question, asked: "1" if question else broken())
    assert (result.decision, result.still_down) == ("REVIEW", ["c0"])
    assert shop.asked[0] >= 7


def test_an_unchanged_system_and_an_improvement_pass(shop):
    def noisy(run):
        scores = ["0.85", "0.9", "0.95", "1"]
        return lambda question, asked: random.Random(f"{run} {question} {asked}").choice(scores)

    shop.answer = noisy(0)
    shop.configure().accepted()
    assert {shop.run(noisy(run)).decision for run in range(1, 5)} == {"PASS"}
    assert shop.run(first(0, "")).decision == "PASS"


def test_a_dry_run_counts_the_calls_and_makes_none(shop, command, server):
    shop.configure(12, dimensions=[SAFETY, POLITE])
    done = command("gate", shop.path, "--dry-run", "--json")
    assert (done.returncode, json.loads(done.stdout)["calls"], server.calls) == (0, 36, [])
    assert (len(pl.history(shop.path)), shop.run().about.spend["calls"]) == (0, 36)
