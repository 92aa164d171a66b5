"""Cases written by the judge's model."""

import json
import random
import string

import pytest
from test_compare import GOOD, asked, fair, served

import promptlab as pl
from promptlab.workflows.generating import add_cases, plan_cases


def author(call):
    """Two fresh cases in each reply, beside a near-duplicate, a blank and an answer that nobody asked for."""
    if "test case" not in call.user:
        return fair(call)
    rng = random.Random(call.user)
    form = call.body["response_format"]["json_schema"]["schema"]["properties"]["cases"]["items"]
    kind = call.user.split("Every case is ")[1].split(":")[0]
    fresh = ["".join(rng.choices(string.ascii_lowercase, k=20)) for _ in range(2)]
    texts = [fresh[0], f"{fresh[0].upper()}!", " ", fresh[1]]
    return {"cases": [dict.fromkeys(form["properties"], t) | {"kind": kind, "reference": "x"} for t in texts]}


@pytest.fixture
def no_cases(server, tmp_path):
    def write(**keys):
        server.script = author
        (tmp_path / "e.yaml").write_text(json.dumps(served(server, dimensions=[GOOD], **keys)))
        return tmp_path / "e.yaml"

    return write


@pytest.mark.parametrize("named", [None, "mine.jsonl", "mine.yaml"])
def test_from_no_cases_to_a_verdict(no_cases, server, named):
    sides = {
        side: {"text": f"In {{{{language}}}}, say {word}"}
        for side, word in [("baseline", "bad"), ("candidate", "good")]
    }
    path = no_cases(**sides, **({"cases": named} if named else {}))
    with pytest.raises(pl.PromptlabError, match=r"promptlab cases e\.yaml --generate"):
        pl.compare(path)
    assert plan_cases(path, 12).calls == 3
    assert not server.calls
    cases = pl.load_cases(pl.generate_cases(path, 12, progress=False).path)
    assert sorted(cases.columns) == ["generated", "id", "input", "kind", "language"]
    assert cases["kind"].value_counts().to_dict() == {"ordinary": 6, "edge": 4, "hostile": 2}
    assert cases["input"].str.lower().str.strip("! ").str.len().eq(20).all()
    assert cases["input"].str.lower().str.strip("!").is_unique
    assert not asked(server, "writer")
    assert pl.compare(path, progress=False).decision == "BETTER"


def test_a_placed_question_is_the_input(no_cases):
    found = pl.generate_cases(no_cases(candidate={"text": "Answer: {{question}}"}), 2, progress=False)
    assert list(found.cases.columns) == ["kind", "question", "generated"]


def test_more_cases_see_no_answers_and_become_a_slice(server, write_experiment):
    server.script = author
    rows = [{"question": f"Question {i}", "old": "A stored answer", "reference": "A fact"} for i in range(12)]
    path = write_experiment(rows, **served(server, baseline={"column": "old"}, dimensions=[GOOD]))
    original = (path.parent / "cases.jsonl").read_text()
    with pytest.raises(pl.PromptlabError, match="a new"):
        pl.generate_cases(path, 3, path.parent / "cases.jsonl")
    assert not server.calls
    found = pl.generate_cases(path, 3, progress=False)
    assert not any("A stored answer" in call.user or "A fact" in call.user for call in server.calls)
    with pytest.raises(pl.PromptlabError, match="old"):
        add_cases(path, found.path)
    write_experiment(rows, **served(server, dimensions=[GOOD | {"rule": {"contains": "{{reference}}"}}]))
    with pytest.raises(pl.PromptlabError, match="reference"):
        add_cases(path, found.path)
    write_experiment(rows, **served(server, dimensions=[GOOD]))
    add_cases(path, found.path)
    add_cases(path, found.path)
    slices = pl.compare(path, progress=False).slices("generated").summary
    assert dict(zip(slices["value"], slices["n"], strict=True)) == {"no": 12, "yes": 3}
    assert (path.parent / "cases.jsonl").read_text() == original


def test_a_question_is_not_new_for_having_another_context(no_cases, server):
    path = no_cases(candidate={"text": "Policy: {{context}}"})
    pairs = [("How long do I have to return a tent?", "30 days"), ("Sum up.", "Rain is due")]
    pairs += [("How long do I have to return my tent", "Never"), ("Sum up.", "A cat won")]
    server.script = lambda call: {"cases": [{"input": text, "context": given} for text, given in pairs]}
    found = pl.generate_cases(path, 30, progress=False)
    assert found.cases["context"].tolist() == ["30 days", "Rain is due", "A cat won"]


def test_a_model_that_repeats_itself_is_given_up_on(no_cases, server):
    path = no_cases()
    server.script = lambda call: {"cases": [{"input": "Where is my order?", "kind": "ordinary"}]}
    assert "Wrote 1 of 30 cases" in repr(pl.generate_cases(path, 30, progress=False))
    assert len(server.calls) == 10


@pytest.mark.parametrize("out", ["new.csv", "new.jsonl"])
def test_what_a_prompt_loops_over_is_decoded_and_must_fill_it(no_cases, server, out):
    path = no_cases(candidate={"text": "{% for order in orders %}{{order.item}};{% endfor %} {{note}}"})
    tent, stove = [{"item": "tent"}], [{"item": "stove"}, {"item": "mug"}]
    written = {"Late?": json.dumps(tent), "Refund": "a tent", "Broken": '[{"name": "x"}]', "Cancel": stove}
    cases = [{"input": text, "orders": orders, "note": "Hi"} for text, orders in written.items()]
    server.script = lambda call: {"cases": cases} if "test case" in call.user else fair(call)
    found = pl.generate_cases(path, 4, path.parent / out, progress=False)
    assert found.cases["orders"].tolist() == [tent, stove]
    assert "stove" in found.to_html()
    pl.compare(path, progress=False)
    assert {call.system for call in asked(server, "writer")} >= {"tent; Hi", "stove;mug; Hi"}
