"""Judging by the odds of one token."""

import json
import math
import random

import pytest
from aiohttp import web
from scripted import completion, failure

import promptlab as pl
from promptlab.run.reasons import MOST_REASONS

TONE = {"id": "tone", "description": "Is kind.", "grader": "pairwise"}


def token(**probabilities):
    top = [{"token": t, "logprob": math.log(p), "bytes": None} for t, p in probabilities.items()]
    top.sort(key=lambda each: -each["logprob"])
    body = json.loads(completion(top[0]["token"], "judge", "length").body)
    body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
    return web.json_response(body)


def odds(log_odds):
    return token(A=1 / (1 + math.exp(-log_odds)), B=1 / (1 + math.exp(log_odds)))


def judge(lean=0, merit=lambda text: 2 * ("good" in text) - 1):
    def script(call):
        if not call.body.get("logprobs"):
            return "It is curt."
        if alone := call.quoted("answer") or call.quoted("new_answer"):
            return odds(3 * merit(alone))
        return odds(lean + merit(call.quoted("answer_A")) - merit(call.quoted("answer_B")))

    return script


@pytest.fixture
def experiment(server, write_experiment):
    def write(old="good", new="bad", n=14, sender="sdk", verdict="probability", **keys):
        cases = [
            {"input": f"Q{i}", "reference": "R", "old": f"{old} {i}", "new": f"{new} {i}."} for i in range(n)
        ]
        sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}, "dimensions": [TONE]}
        return write_experiment(cases, judge=server.model("judge", sender, verdict=verdict), **sides | keys)

    return write


def test_a_lean_cancels_and_the_rows_read_back(server, experiment, sender, tmp_path):
    server.script = judge(lean=6)
    result = pl.compare(experiment("bad", "good", sender=sender))
    assert (result.decision, result.summary["wins"][0]) == ("BETTER", 14)
    assert {call.body["max_tokens"] for call in server.calls} == {1}
    result.to_comparisons(tmp_path / "rows.jsonl")
    assert pl.analyze(tmp_path / "rows.jsonl").verdicts()["by_dimension"] == result.verdicts()["by_dimension"]


@pytest.mark.parametrize("reply", [lambda: odds(5), lambda: token(A=0.99, The=0.01)])
def test_a_judge_that_sees_only_the_position_shows_no_tie(server, experiment, reply):
    server.script = lambda call: reply()
    result = pl.compare(experiment(n=30))
    assert (result.decision, result.exit_code("no-worse")) == ("INCONCLUSIVE", 2)
    assert not result.audit.offers_probability


def test_even_odds_are_a_tie(server, experiment):
    server.script = judge(merit=lambda text: 0.05 * ("good" in text))
    row = pl.compare(experiment()).summary.iloc[0]
    assert (row["ties"], row["flip_rate"]) == (14, 0)


def test_equal_answers_split_evenly_however_hard_the_judge_leans(server, experiment):
    server.script = judge(lean=12, merit=lambda text: random.Random(text).gauss())
    assert 0.38 < pl.compare(experiment("one", "other", n=100)).summary["preference"][0] < 0.62


def test_one_order_alone_could_be_a_loss(server, experiment):
    server.script = lambda call: token(Hmm=0.99, A=0.001) if "good" in call.quoted("answer_A") else odds(5)
    result = pl.compare(experiment())
    assert set(result.outcomes["worst"]) == {0}
    assert 'began its reply with "Hmm"' in result.scores["error"].iloc[0]


@pytest.mark.parametrize("cause", ["refused logprobs", "sent no log-probabilities"])
def test_a_judge_with_no_odds_is_refused_before_any_answer(server, experiment, cause):
    def script(call):
        refuses = "refused" in cause and "logprobs" in call.body
        return failure(400, "logprobs is not supported") if refuses else "A"

    server.script = script
    path = experiment(model=server.model("writer"), candidate={"text": "Be kind."})
    with pytest.raises(pl.PromptlabError, match=f"{cause}.*verdict: reason"):
        pl.compare(path)
    assert {call.model for call in server.calls} == {"judge"}
    server.script = judge()
    assert pl.compare(path).decision == "WORSE"


@pytest.mark.parametrize("grader", ["pairwise", "judge"])
def test_the_first_losses_get_reasons_within_the_plan(server, experiment, grader):
    server.script = judge()
    path = experiment(dimensions=[TONE | {"grader": grader}])
    planned, result = pl.plan(path).calls, pl.compare(path)
    explained = result.failures["reasons"].str.contains("It is curt.").tolist()
    assert explained == [True] * MOST_REASONS + [False] * (14 - MOST_REASONS)
    assert (result.decision, len(server.calls)) == ("WORSE", planned)
    assert pl.plan(path).calls == pl.compare(path).about.spend["calls"] == 0


def test_a_budget_that_leaves_nothing_for_reasons_still_gives_the_verdict(server, experiment):
    server.script = judge()
    assert pl.compare(experiment(max_calls=30)).decision == "WORSE"


def test_a_flipping_judge_is_offered_the_setting(server, experiment):
    server.script = lambda call: {"reason": "It is first.", "winner": "A"}
    audit = pl.compare(experiment(verdict="reason")).audit
    assert audit.offers_probability
    assert "verdict: probability" in " ".join(audit.warnings)


def test_the_gate_scores_the_chance_of_a_yes_and_tells_the_judges_apart(server, experiment):
    server.script = lambda call: {"similarity_score": 1, "justification": "Same.", "drift_flag": False}
    reasoned = pl.gate(experiment(new="good", verdict="reason"))
    server.script = judge()
    good = pl.gate(experiment(new="good"))
    assert (good.decision, good.mean) == ("PASS", 1)
    assert pl.gate(experiment(new="good"), baseline=reasoned).decision == "COULD_NOT_EVALUATE"
    bad = pl.gate(experiment(), baseline=good)
    assert (bad.decision, bad.mean) == ("BLOCK", pytest.approx(1 / (1 + math.exp(3))))
    assert "It is curt." in bad.queue["justification"].iloc[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"name": "openai/a", "verdict": "reason"}, "judge": "openai/b"}, "only answers"),
        ({"candidate": {"text": "B", "model": {"name": "openai/a", "verdict": "reason"}}}, "only answers"),
        ({"judge": {"name": "local", "verdict": "probability"}}, "takes no `verdict`.*6.2 GB"),
    ],
)
def test_a_verdict_that_would_go_unused_is_refused(write_experiment, keys, message):
    with pytest.raises(pl.PromptlabError, match=message):
        pl.plan(write_experiment(**{"baseline": {"text": "A"}, "candidate": {"text": "B"}} | keys))
