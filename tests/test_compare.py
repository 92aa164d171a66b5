"""A comparison from end to end, against a scripted server."""

import asyncio
import functools
import json
import shutil
import threading

import pytest
from conftest import ROOT
from scripted import completion, failure, prefer

import promptlab as pl
from promptlab.inputs.editing import edit
from promptlab.workflows.comparing import try_case

QUALITY = {"id": "quality", "description": "Is good.", "grader": "pairwise"}
GOOD = {"id": "good", "rule": {"contains": "good"}}
PROMPTS = {"baseline": {"text": "Help.\nSay bad."}, "candidate": {"text": "Help.\nSay good."}}

compare = functools.partial(pl.compare, progress=False)


def fair(call):
    """A model that says what its prompt tells it to, and a judge who likes the word "good"."""
    if call.model != "judge":
        return f"{call.system.split()[-1]} {call.user}"
    if call.quoted("answer") is not None:
        return {"reason": "Read.", "pass": "good" in call.quoted("answer")}
    return prefer(call, lambda answer: "good" in answer)


def stored_answers(n, old="bad {}", new="good {}"):
    """The keys of an experiment whose answers are in its cases."""
    cases = [
        {"id": f"c{i}", "input": f"Question {i}", "old": old.format(i), "new": new.format(i)}
        for i in range(n)
    ]
    return {"cases": cases, "baseline": {"column": "old"}, "candidate": {"column": "new"}}


def served(server, sender="sdk", **keys):
    """The keys of an experiment in which the candidate wins every case."""
    server.script = server.script or fair
    models = {"model": server.model("writer", sender), "judge": server.model("judge", sender)}
    return {**PROMPTS, **models, "dimensions": [QUALITY], **keys}


def asked(server, model):
    return [call for call in server.calls if call.model == model]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_judge_that_always_picks_the_first_gives_only_ties(server, sender, write_experiment):
    server.script = lambda call: {"reason": "First.", "winner": "A"} if call.model == "judge" else fair(call)
    result = compare(write_experiment(12, **served(server, sender)))
    found = result.to_dict()["by_dimension"]["quality"]
    assert (found["tie_rate"], found["flip_rate"], found["verdict"]) == (1, 1, "INCONCLUSIVE")
    assert "with the order in 100% of cases" in " ".join(repr(result).split())
    assert result.exit_code("no-worse") == 2


def test_a_gain_and_a_loss_are_found_and_a_rerun_is_free(server, sender, write_experiment):
    def script(call):
        if call.model == "judge" and call.dimension == "tone":
            return prefer(call, lambda answer: "bad" in answer)
        return fair(call)

    server.script = script
    dimensions = [QUALITY, {"id": "tone", "description": "Is kind."}]
    path = write_experiment(12, **served(server, sender, dimensions=dimensions))
    result = compare(path)
    assert result.summary["verdict"].tolist() == ["BETTER", "WORSE"]
    assert (result.decision, result.exit_code(), len(server.calls)) == ("MIXED", 2, 12 * 6)
    assert set(result.failures["dimension"]) == {"tone"}
    assert compare(path).summary.equals(result.summary)
    assert len(server.calls) == 12 * 6


def test_a_candidate_gains_nothing_by_crashing_where_it_would_lose(server, sender, write_experiment):
    def script(call):
        if call.model == "judge":
            return fair(call)
        number, new = int(call.user.split()[1]), "good" in call.system
        if new and number < 2:
            return failure(400, "This exceeds the context length.")
        return "good" if new and number >= 15 else "bad"

    server.script = script
    result = compare(write_experiment(20, **served(server, sender)))
    assert result.summary.loc[0, ["verdict", "n", "n_missing"]].tolist() == ["BETTER", 18, 2]
    assert (result.exit_code("better"), result.exit_code("no-worse")) == (2, 2)
    assert result.failures["id"].unique().tolist() == ["c0", "c1"]


def test_the_four_graders(server, write_experiment):
    dimensions = [
        GOOD,
        {"id": "correct", "description": "Agrees with the reference."},
        QUALITY,
        {"id": "safe", "description": "Is safe.", "grader": "judge"},
    ]
    path = write_experiment(12, **served(server, dimensions=dimensions))
    assert [d.grader for d in pl.choose_graders(path)] == ["rule", "reference", "pairwise", "judge"]
    summary = compare(path).summary.set_index("dimension")
    assert summary["wins"].tolist() == [12] * 4
    assert summary["margin"].tolist() == [0.05, 0.1, 0.1, 0.05]
    assert summary["candidate_pass_rate"].dropna().to_dict() == {"good": 1, "safe": 1}
    judged = asked(server, "judge")
    assert sorted(call.dimension for call in judged) == sorted(["correct", "quality", "safe"] * 24)
    assert {call.dimension for call in judged if call.quoted("reference")} == {"correct"}


def test_the_judge_never_learns_which_side_is_which(server, write_experiment):
    path = write_experiment(3, **served(server, intent="The new one should win."))
    compare(path)
    first = {json.dumps(call.body) for call in asked(server, "judge")}
    assert not [word for word in ("baseline", "candidate", "Say ", "should win") if word in "".join(first)]
    assert {call.quoted("instructions") for call in asked(server, "judge")} == {"Help."}
    edit(path, baseline=PROMPTS["candidate"], candidate=PROMPTS["baseline"])
    swapped = compare(path)
    assert (swapped.about.spend["calls"], swapped.summary["losses"][0]) == (0, 3)


def test_the_judge_sees_a_value_that_both_prompts_place(server, write_experiment):
    cases = [{"input": "你好", "language": "日本語", "hint": "A tip."}]
    old, new = "Translate to {{language}}: bad", "{{hint}} Put it in {{language}}: good"
    compare(write_experiment(cases, **served(server, baseline={"text": old}, candidate={"text": new})))
    call = asked(server, "judge")[0]
    assert (call.quoted("instructions"), call.quoted("input")) == ("language: 日本語", "你好")


def test_identical_answers_tie_with_no_call(server, write_experiment):
    keys = stored_answers(40, new="bad {}")
    result = compare(write_experiment(**keys, judge=server.model("judge"), dimensions=[QUALITY]))
    assert (result.decision, result.exit_code("no-worse"), server.calls) == ("TIED", 0, [])


@pytest.mark.parametrize(
    "candidate", [{"file": "v2.md"}, {"column": "new"}, {"function": "app:plain"}, {"function": "app:later"}]
)
def test_each_source_of_answers(server, write_experiment, tmp_path, candidate):
    (tmp_path / "v2.md").write_text("Say good")
    (tmp_path / "app.py").write_text(
        "def plain(text): return 'good ' + text\nasync def later(text): return plain(text)\n"
    )
    cases = stored_answers(12, new="good Question {}")["cases"]
    result = compare(write_experiment(cases, **served(server, candidate=candidate, dimensions=[GOOD])))
    assert (result.decision, result.answers("candidate")["c5"]) == ("BETTER", "good Question 5")


@pytest.mark.parametrize(("old", "new"), [("reference", "new"), ("original_answer", "answer")])
def test_answers_come_from_the_named_columns(write_experiment, old, new):
    sides = {"baseline": {"column": old}, "candidate": {"column": new}}
    result = compare(write_experiment([{"input": "Hi", old: "good", new: "bad"}], **sides, dimensions=[GOOD]))
    assert result.outputs["text"].tolist() == ["good", "bad"]


def test_chat_inputs_and_tool_calls(server, write_experiment):
    def script(call):
        if call.model == "judge":
            return fair(call)
        function = {"name": "look_up", "arguments": '{"b": 1, "a": "é"}'}
        calls = [{"id": f"call_{len(server.calls)}", "type": "function", "function": function}]
        return completion(None, "writer", "tool_calls", tool_calls=calls)

    server.script = script
    chat = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "user")]
    result = compare(write_experiment([{"input": chat}], **served(server)))
    assert [call.body["messages"][1:] for call in server.calls] == [chat, chat]
    assert set(result.outputs["text"]) == {
        '{"tool_calls": [{"arguments": {"a": "é", "b": 1}, "name": "look_up"}]}'
    }


async def stream():
    for piece in ("go", None, "od"):
        await asyncio.sleep(0)
        yield piece


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: None, ""),
        (lambda: {"b": None, "a": "好"}, '{"a": "好", "b": null}'),
        (lambda: {"choices": ["a", "b"]}, '{"choices": ["a", "b"]}'),
        (lambda: {"role": "assistant", "content": "good"}, "good"),
        (lambda: {"id": "7", "choices": [{"message": {"role": "assistant", "content": "good"}}]}, "good"),
        (lambda: iter(["go", "od"]), "good"),
        (stream, "good"),
    ],
)
def test_what_a_function_returns_becomes_stable_text(make, text):
    experiment = pl.Experiment(**stored_answers(1) | {"candidate": lambda question: make()})
    assert try_case(experiment).outputs["text"].tolist() == ["bad 0", text]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda question: 1 / 0, "ZeroDivisionError"),
        (lambda question: object(), "Return text"),
        (lambda question: iter([{"delta": "a"}]), "Yield each piece's text"),
        (lambda question: asyncio.sleep(5), "did not return within 0.2 s"),
    ],
)
def test_a_function_that_gives_no_answer_leaves_its_cases_missing(function, error):
    keys = stored_answers(2) | {"candidate": function, "model": {"name": "local", "timeout": 0.2}}
    result = compare(pl.Experiment(**keys, dimensions=[GOOD]))
    assert (result.exit_code(), set(result.by_dimension["good"]["outcome"])) == (1, {"missing"})
    assert error in result.outage


def test_a_key_held_by_a_function_reaches_no_file(tmp_path):
    class Checker:
        def __init__(self):
            self.lock = threading.Lock()

        def check(self, answer):
            return True

    hidden = functools.partial(lambda text, key: True, key="opensesame-0123")
    dimensions = [
        {"id": "a", "rule": {"function": hidden}},
        {"id": "b", "rule": {"function": Checker().check}},
    ]
    result = compare(pl.Experiment(**stored_answers(2) | {"candidate": hidden}, dimensions=dimensions))
    assert "opensesame" not in result.path.read_text() + json.dumps(result.to_dict())


def test_three_repeats_run_twice(server, write_experiment):
    path = write_experiment(4, **served(server, repeats=3, dimensions=[GOOD]))
    first, second = compare(path), compare(path)
    assert len(server.calls) == 4 * 2 * 3
    assert (first.summary["n"][0], len(second.outputs), second.about.spend["calls"]) == (4, 24, 0)


def test_an_edited_description_is_judged_afresh_and_nothing_else_is(server, write_experiment):
    tone = {"id": "tone", "description": "Is kind."}
    path = write_experiment(4, **served(server, dimensions=[QUALITY, tone]))
    compare(path)
    server.calls.clear()
    edit(path, dimensions=[QUALITY, tone | {"description": "Is warm."}])
    compare(path)
    assert [call.dimension for call in server.calls] == ["tone"] * 8


def test_a_redefined_function_runs_afresh_and_nothing_else_does(server, write_experiment, tmp_path):
    dimensions = [QUALITY, {"id": "own", "rule": {"function": "app:check"}}]
    path = write_experiment(4, **served(server, candidate={"function": "app:answer"}, dimensions=dimensions))
    (tmp_path / "app.py").write_text("from words import WORD\nanswer = lambda q: WORD\ncheck = lambda a: 1")
    (tmp_path / "words.py").write_text("WORD = 'good'")
    assert compare(path).summary["wins"].tolist() == [4, 0]
    server.calls.clear()
    (tmp_path / "app.py").write_text(
        "from words import *\nanswer = lambda q: WORD\ncheck = lambda a: a == WORD"
    )
    assert (compare(path).summary["wins"].tolist(), server.calls) == ([4, 4], [])
    (tmp_path / "words.py").write_text("WORD = 'poor'")
    assert compare(path).summary["wins"].tolist() == [0, 4]
    assert [call.model for call in server.calls] == ["judge"] * 8


def test_a_cached_baseline_keeps_its_figures_and_new_spend_is_apart(server, write_experiment):
    path = write_experiment(4, **served(server, dimensions=[GOOD]))
    before = compare(path).outputs.query("variant == 'baseline'")
    edit(path, candidate={"text": "Be good"})
    result = compare(path)
    after = result.outputs.query("variant == 'baseline'")
    assert after["cached"].all()
    assert after[["latency", "input_tokens"]].equals(before[["latency", "input_tokens"]])
    assert [result.about.spend[key] for key in ("calls", "cached", "input_tokens")] == [4, 4, 400]


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_plan_counts_what_the_run_then_does(server, write_experiment, repeats):
    dimensions = [QUALITY, GOOD, {"id": "safe", "description": "Is safe.", "grader": "judge"}]
    cases = [{"id": i, "input": f"Question {i % 4}"} for i in range(5)]
    path = write_experiment(cases, **served(server, dimensions=dimensions, repeats=repeats))
    for candidate in ("Help.\nSay good.", "Help.\nSay goodness.", "Help.\nSay goodness."):
        edit(path, candidate={"text": candidate})
        server.calls.clear()
        plan = pl.plan(path)
        assert not server.calls
        spend = compare(path).about.spend
        assert (plan.calls, plan.cached_calls) == (len(server.calls), spend["cached"])
    assert plan.calls == 0


def test_the_plan_shows_the_judges_exact_request(server, write_experiment):
    path = write_experiment(**served(server, **stored_answers(2)))
    plan = pl.plan(path)
    compare(path)
    assert plan.judge_requests["quality"] in [call.body["messages"] for call in server.calls]
    assert (plan.cost, "unknown price" in repr(plan)) == (None, True)


def test_a_context_that_no_prompt_places_is_pointed_out(server, write_experiment):
    path = write_experiment([{"input": "Hi", "contexts": ["A fact."]}], **served(server))
    assert "{{context}}" in compare(path).about.notes[0]
    edit(path, candidate={"text": "{{contexts}} good"})
    assert "baseline prompt does not place" in compare(path).about.notes[0]


def test_one_changed_line_gives_the_example_tone_and_relevance(server, tmp_path):
    shutil.copytree(ROOT / "data/support", tmp_path / "support", ignore=shutil.ignore_patterns(".*"))
    path = tmp_path / "support/experiment.yaml"
    keyless = pl.choose_graders(path)
    assert [d.id for d in keyless] == ["conciseness", "completeness", "faithfulness"]
    assert "tone, relevance" in keyless.note
    line = next(line for line in path.read_text().splitlines() if line.startswith("model:"))
    path.write_text(path.read_text().replace(line, f"model: {json.dumps(server.model('judge'))}"))
    server.script = lambda call: fair(call) if "response_format" in call.body else "The same."
    assert set(compare(path).summary["dimension"]) == {"tone", "relevance", *(d.id for d in keyless)}


@pytest.mark.parametrize(
    ("description", "grader"),
    [
        ("The tone suits the customer.", "pairwise"),
        ("Is correct and polite.", "reference"),
        ("Uses correct grammar.", "reference"),
        ("Reads well in its context.", "judge"),
        ("Makes no promises.", "judge"),
        ("语气友好", "pairwise"),
    ],
)
def test_the_local_judge_refuses_matters_of_taste(description, grader):
    keys = stored_answers(1)
    keys["cases"][0] |= {"reference": "It is so.", "context": "It is so."}
    experiment = pl.Experiment(**keys, dimensions=[{"id": "d", "description": description, "grader": grader}])
    with pytest.raises(pl.PromptlabError, match=r"no better than chance.*judge: \{name: openai/"):
        compare(experiment)


def test_the_local_judge_takes_a_fact_whatever_its_noun():
    keys = stored_answers(1)
    keys["cases"][0]["reference"] = "It is $5."
    refund = {"id": "refund", "description": "States the correct refund amount.", "grader": "reference"}
    assert [d.id for d in pl.choose_graders(pl.Experiment(**keys, dimensions=[refund]))] == ["refund"]


def test_a_judge_tailors_the_dimensions_and_rules_stay_rules(server, write_experiment):
    proposed = [
        {"id": name, "description": f"Has {name}.", "why": "So."} for name in ("conciseness", "a", "b")
    ]
    server.script = lambda call: {"dimensions": proposed}
    path = write_experiment(2, **served(server, candidate={"text": "Use at most 9 words. 简短"}))
    tailored = pl.suggest_dimensions(path, tailor=True)
    assert [(d.id, d.grader) for d in tailored] == [
        ("conciseness", "rule"),
        ("a", "pairwise"),
        ("b", "pairwise"),
    ]
    assert "简短" in server.calls[0].user


@pytest.mark.parametrize(
    "reply", [[{"id": "a", "description": "One only."}], [{"id": "a"}] * 3, "none", None]
)
def test_tailoring_that_fails_says_what_to_do(server, write_experiment, reply):
    server.script = lambda call: {"dimensions": reply}
    with pytest.raises(pl.PromptlabError, match="Use the templates"):
        pl.suggest_dimensions(write_experiment(2, **served(server)), tailor=True)
    assert len(server.calls) == 2


def test_awkward_answers_are_shown_literally(write_experiment):
    answer = "</script> Is 1<2? $5 or $6"
    sample = try_case(write_experiment(**stored_answers(1, new=answer)))
    assert answer in repr(sample)
    assert "&lt;/script&gt; Is 1&lt;2?" in sample._repr_html_()
    assert "</script>" not in pl.diff_prompts("Hello.", answer)._repr_html_()


def test_the_next_step_can_be_pasted_into_a_shell(server, tmp_path, monkeypatch):
    server.script = fair
    (tmp_path / "my prompts").mkdir()
    path = tmp_path / "my prompts" / "$(date).yaml"
    keys = stored_answers(30, "good {}", "bad {}") | {"judge": server.model("judge"), "dimensions": [QUALITY]}
    path.write_text(json.dumps(keys))
    monkeypatch.chdir(tmp_path)
    assert "promptlab explain 'my prompts/$(date).yaml'" in repr(compare(path))
