"""Slips that a run points out."""

import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall as ToolCall

import promptlab as pl
from promptlab.inputs.pitfalls import prompt_warnings

CASES = [{"Question": "Why?", "Retrieved context": "Because.", "Expected answer": "So."}]
SHORT = [{"id": "short", "rule": {"max_words": 9}}]


@pytest.mark.parametrize(
    ("candidate", "warned"),
    [
        ('Use {{Retrieved context}}. Reply as {"Question": 1}.', []),
        ("Use {Retrieved context}.", ["candidate prompt does not place", "write {{Retrieved context}}"]),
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
