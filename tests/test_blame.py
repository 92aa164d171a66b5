"""Finding the edit that did the harm."""

import json
import os
import random

import pytest
from scripted import failure, prefer
from test_compare import GOOD, asked, served

import promptlab as pl
from promptlab.models.request import Reply
from promptlab.models.session import Session
from promptlab.workflows.blame import plan_blame

BASELINE = "You help customers."
EDITS = ["Greet them.", "Use their name.", "Skip the details.", "Offer more help.", "Sign off."]
HARMFUL = EDITS[2]
CANDIDATE = "\n".join([BASELINE, *EDITS])
SIDES = {"baseline": {"text": BASELINE}, "candidate": {"text": CANDIDATE}}
RUNS = int(os.environ.get("BLAME_RUNS", "8"))


def merit(prompt, question, seed, *, harmed):
    """A noisy answer's merit. A harmed one beats an unharmed one a quarter of the time."""
    return random.Random(f"{seed} {prompt} {question}").random() - harmed * (1 - 0.5**0.5)


def scripted(harmed, seed=0):
    def script(call):
        if call.model == "judge":
            return prefer(call, float)
        return str(merit(call.system, call.user, seed, harmed=harmed(call.system)))

    return script


def blame(experiment, dimension="quality", **options):
    return pl.blame(experiment, dimension, progress=False, **options)


def test_the_harmful_edit_is_found_at_the_planned_cost(server, write_experiment):
    server.script = scripted(lambda prompt: HARMFUL in prompt)
    path = write_experiment(50, **served(server, **SIDES))
    plan, result = plan_blame(path, "quality"), blame(path)
    assert plan.calls == len(server.calls) == 50 * (6 + 5 * 2)
    assert result.culprits["text"].tolist() == [HARMFUL]
    assert result.suggestion == CANDIDATE.replace(f"{HARMFUL}\n", "")
    assert HARMFUL in result.conclusion
    assert {call.quoted("instructions") for call in asked(server, "judge")} == {BASELINE}
    edits = json.loads(json.dumps(result.to_dict(), allow_nan=False))["edits"]
    assert [edit["preference"] for edit in edits] == sorted(edit["preference"] for edit in edits)
    assert edits[0]["candidate_ci95"][0] < 0.25 < edits[0]["candidate_ci95"][1] < 0.5


def test_with_many_cases_the_edits_race(server, write_experiment):
    server.script = scripted(lambda prompt: HARMFUL in prompt)
    result = blame(write_experiment(190, **served(server, **SIDES)))
    assert result.culprits["text"].tolist() == [HARMFUL]
    assert len(server.calls) <= 3040 / 2
    assert "unlikely to show harm" in result.to_dict()["edits"][-1]["stopped"]


def test_blame_on_answering_when_every_side_answers(server, write_experiment):
    assert blame(write_experiment(12, **served(server, **SIDES)), "answered").culprits.empty


@pytest.mark.parametrize("harmful", [True, False])
def test_over_seeded_runs(write_experiment, monkeypatch, harmful):
    """BLAME_RUNS=300 with -s prints the figures that docs/simulations.md gives."""

    async def ask(session, request, check=None, *, refresh=False):
        prompt, question = (message["content"] for message in request.messages)
        return Reply(str(merit(prompt, question, seed, harmed=harmful and HARMFUL in prompt)))

    # The rule's score stands in for a judge who always prefers the answer with more merit.
    async def rate(rule, case, answer):
        return (float(answer) + 1) / 2, ""

    monkeypatch.setattr(Session, "ask", ask)
    monkeypatch.setattr("promptlab.graders.rules.RuleGrader.check", rate)
    experiment = pl.Experiment.load(write_experiment(50, **SIDES, dimensions=[GOOD]))
    first = accused = 0
    for seed in range(RUNS):  # noqa: B007
        result = blame(experiment, "good")
        first += result.edits["text"][0] == HARMFUL
        accused += result.suggestion is not None
    print(f"Of {RUNS} runs, {first} rank the third edit first and {accused} accuse an edit.")
    assert first >= 0.95 * RUNS if harmful else accused <= 0.05 * RUNS


def test_edits_that_harm_alike_leave_no_single_one_to_blame(server, write_experiment):
    server.script = lambda call: "bad" if "Greet" in call.system or "Sign" in call.system else "good"
    result = blame(write_experiment(12, **served(server, **SIDES, dimensions=[GOOD])), "good")
    assert (result.suggestion, result.conclusion[:14]) == (None, "No single edit")


def test_one_chance_failure_of_a_required_rule_accuses_nobody(server, write_experiment):
    server.script = lambda call: "bad" if (call.system, call.user) == (CANDIDATE, "Question 3") else "good"
    path = write_experiment(12, **served(server, **SIDES, dimensions=[GOOD | {"required": True}]))
    assert blame(path, "good").culprits.empty


def test_failed_calls_are_reported_in_place_of_a_conclusion(server, write_experiment):
    server.script = lambda call: failure(400, "This exceeds the context length.")
    result = blame(write_experiment(2, **served(server, **SIDES)))
    assert result.calls_failed
    assert "context length" in json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("keys", "dimension", "message"),
    [
        ({}, "qualty", 'Did you mean "quality"'),
        ({"candidate": {"column": "reference"}}, "quality", "a prompt on both sides"),
        ({"candidate": {"text": f"{BASELINE}\n"}}, "quality", "no edit to blame"),
        ({"candidate": None, "candidates": {"a": {"text": "A"}, "b": {"text": "B"}}}, "quality", '"a", "b"'),
    ],
)
def test_what_cannot_be_blamed_costs_no_call(server, write_experiment, keys, dimension, message):
    with pytest.raises(pl.PromptlabError, match=message):
        blame(write_experiment(2, **served(server, **SIDES | keys)), dimension)
    assert not server.calls
