"""Slips that a run points out."""

import json

import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall as ToolCall

import promptlab as pl
from promptlab.inputs.prompts import prompt_warnings

CASES = [{"Question": "Why?", "Retrieved context": "Because.", "Expected answer": "So."}]
SHORT = [{"id": "short", "rule": {"max_words": 9}}]


@pytest.mark.parametrize(
    ("candidate", "warned"),
    [
        ('Use {{Retrieved context}}. Reply as {"Question": 1}.', []),
        ("Use {Retrieved context}.", ["write {{Retrieved context}}"]),
        ("{{context}} {{Expected answer}}", ["looks like the answer that is expected"]),
        ("{{context}}", ["The prompts are the same"]),
    ],
)
def test_prompt_warnings(candidate, warned):
    found = list(prompt_warnings({"baseline": "{{context}}", "candidate": candidate}, pl.load_cases(CASES)))
    assert len(found) == len(warned) and all(part in text for part, text in zip(warned, found, strict=True))


def test_a_client_librarys_tool_calls_lose_their_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def calling(call_id):
        function = {"name": "find", "arguments": '{"id": 7}'}
        return lambda question: [ToolCall(id=call_id, type="function", function=function)]

    experiment = pl.Experiment(cases=CASES, baseline=calling("a"), candidate=calling("b"), dimensions=SHORT)
    texts = set(pl.compare(experiment, progress=False).outputs["text"])
    assert texts == {'{"tool_calls": [{"arguments": {"id": 7}, "name": "find"}]}'}


def test_a_crash_names_the_users_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dimensions = [{"id": "tool", "rule": lambda answer: answer["tool_calls"]}]
    experiment = pl.Experiment(cases=CASES, baseline=str.upper, candidate=str.lower, dimensions=dimensions)
    shown = repr(pl.compare(experiment, progress=False))
    assert "(test_pitfalls.py line" in " ".join(shown.split()) and "Add more cases" not in shown


def test_usual_chinese_headers_are_recognised():
    roles = pl.load_cases([{"编号": 1, "问题": "几点开门？", "标准答案": "九点。"}]).attrs["roles"]
    assert roles == {"id": "编号", "input": "问题", "reference": "标准答案"}


def test_renumbered_questions_are_still_paired(server, write_experiment):
    def golden(shift, wrong):
        rows = [
            {"id": i + shift, "input": f"Q{i}", "reference": "R", "new": str(i < wrong)} for i in range(100)
        ]
        return write_experiment(rows, candidate={"column": "new"}, judge=server.model("judge"))

    def script(call):
        score = 0.5 if call.quoted("new_answer") == "True" else 0.95
        return {"similarity_score": score, "justification": "So.", "drift_flag": False}

    server.script = script
    before = pl.gate(golden(0, wrong=0), progress=False)
    assert pl.gate(golden(1, wrong=8), baseline=before, progress=False).decision == "BLOCK"


def test_a_judges_failure_is_not_the_candidates(server, write_experiment):
    server.script = lambda call: "junk" if call.quoted("answer") == "new 3" else {"reason": "", "pass": True}
    cases = [{"input": f"Q{i}", "old": f"old {i}", "new": f"new {i}"} for i in range(40)]
    sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
    dimensions = [{"id": "safe", "description": "Is safe.", "grader": "judge", "required": True}]
    result = pl.compare(write_experiment(cases, **sides, judge=server.model("j"), dimensions=dimensions))
    assert (result.summary["n_missing"][0], result.exit_code("no-worse")) == (1, 2)


def test_a_functions_own_fields_are_graded_and_its_children_leave_the_json_alone(command, write_experiment):
    sides = {"baseline": {"function": "app:old"}, "candidate": {"function": "app:new"}}
    path = write_experiment(2, **sides, dimensions=[{"id": "cites", "rule": {"contains": "manual"}}])
    path.with_name("app.py").write_text(
        "import os\n"
        "def old(q): return {'role': 'assistant', 'content': 'x', 'sources': ['manual']}\n"
        "def new(q): os.system('echo building'); return {'role': 'assistant', 'content': 'x'}\n"
    )
    assert json.loads(command("compare", path, "--json").stdout)["by_dimension"]["cites"]["losses"] == 2
    assert "two outputs" in command("gate", path, "--save", "x", "--html", "x").stderr
