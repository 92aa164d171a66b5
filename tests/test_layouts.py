"""Cases and logs as other tools keep them."""

import json

import openpyxl
import pandas as pd
import pytest

from promptlab.cases.loading import load_cases, read_cases
from promptlab.errors import PromptlabError
from promptlab.inputs.prompts import case_list

ASK, SAY = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Nine."}
REPLY = {"choices": [{"message": SAY}]}


def dumped(name, text):
    return {"lc": 1, "type": "constructor", "id": ["langchain", name], "kwargs": {"content": text}}


LOGS = {
    "fine-tuning": {"messages": [ASK, SAY | {"weight": 1}]},
    "flat log": {"messages": [ASK], "model": "m", **REPLY},
    "request log": {"request": {"model": "m", "messages": [ASK]}, "response": REPLY},
    "batch": {"custom_id": "1", "body": {"messages": [ASK]}, "response": {"body": REPLY}},
    "preference": {"input": {"messages": [ASK]}, "preferred_output": [SAY]},
    "sharegpt": {"conversations": [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "Nine."}]},
    "pairs": {"messages": [["human", "When?"], ["ai", "Nine."]]},
    "typed": {
        "messages": [{"type": "human", "content": "When?"}, {"type": "ai", "data": {"content": "Nine."}}]
    },
    "langsmith": {
        "inputs": {"messages": [[dumped("HumanMessage", "When?")]]},
        "outputs": {"generations": [[{"message": dumped("AIMessage", "Nine.")}]]},
    },
    "langfuse": {"input": [ASK], "output": SAY},
    "langfuse item": {"input": {"messages": [ASK]}, "expectedOutput": "Nine."},
    "deepeval": {"scenario": "Hours", "turns": [ASK | {"user_id": "7"}, SAY]},
}


def saved(folder, rows, suffix):
    path = folder / f"cases.{suffix}"
    if suffix == "csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    else:
        path.write_text("\n".join(map(json.dumps, rows)) if suffix == "jsonl" else json.dumps(rows))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "yaml"])
@pytest.mark.parametrize("row", LOGS.values(), ids=LOGS)
def test_a_logged_answer_is_the_reference_and_is_not_sent(tmp_path, row, suffix):
    (case,) = case_list(load_cases(saved(tmp_path, [row], suffix)))
    assert (case.row["input"], case.references, case.choices) == ([ASK], ["Nine."], "")


@pytest.mark.parametrize(
    ("layout", "name"),
    [("sharegpt", "last_turn"), ("pairs", "reference"), ("typed", "messages"), ("request log", "response")],
)
def test_a_logged_answer_under_test_is_no_reference(layout, name):
    case = read_cases([LOGS[layout]], answers=[name]).iloc[0]
    assert "reference" not in case and "Nine." in case.tolist()


def test_a_logged_tool_call_is_spelled_as_an_answer():
    call = {"id": "x", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}]
    (case,) = case_list(load_cases([{"request": {"messages": messages, "tools": [{"name": "f"}]}}]))
    assert case.references == ['{"tool_calls": [{"arguments": {"a": 1}, "name": "f"}]}']
    assert case.tools == [{"type": "function", "function": {"name": "f"}}]


def test_alpaca():
    rows = [
        {"instruction": "Translate.", "input": "Hi", "output": "Salut"},
        {"instruction": "Count.", "input": "", "output": "1", "system": "Be kind.", "history": [["a", "b"]]},
    ]
    first, second = case_list(load_cases(rows))
    assert (first.question, first.references) == ("Translate.\nHi", ["Salut"])
    assert second.question == "system: Be kind.\n\nuser: a\n\nassistant: b\n\nuser: Count."
    assert read_cases(rows[:1], {"reference": "output"}, placed=["instruction"])["input"].tolist() == ["Hi"]


def test_columns_that_are_partly_or_wholly_empty():
    assert load_cases([{"query": "Where?"}, {"messages": [ASK]}])["input"].tolist() == ["Where?", [ASK]]
    row = {"input": "", "question": "q", "context": None, "retrieval_context": ["a"], "answer": " "}
    assert load_cases([row]).attrs["roles"] == {"input": "question", "context": "retrieval_context"}
    with pytest.raises(PromptlabError, match="could be the reference"):
        load_cases([{"问题": "几点？", "答案": "九点"}])


@pytest.mark.parametrize(
    "row",
    [
        {"context": "['a', 'b']"},
        {"context": '["a", "b"]'},
        {"context": "a|b", "actual_output": "", "retrieval_context": "", "source_file": ""},
    ],
)
def test_passages_in_one_cell(row):
    assert load_cases([{"input": "q", **row}])["context"].tolist() == ["a\n\nb"]


def test_numbers_keep_their_spelling(tmp_path):
    (path := tmp_path / "cases.jsonl").write_text('{"input": "q", "reference": 19.90}')
    book = openpyxl.Workbook()
    book.active.append(["input", "reference"])
    book.active.append(["q", 19.9])
    book.active["B2"].number_format = "0.00"
    book.save(tmp_path / "cases.xlsx")
    assert [load_cases(p)["reference"].iloc[0] for p in (path, tmp_path / "cases.xlsx")] == ["19.90"] * 2
    frame = pd.DataFrame({"input": ["a", "b"], "reference": [42, 0.5]})
    assert load_cases(frame)["reference"].tolist() == ["42", "0.5"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- vars: {q: [a, b], doc: 'file://faq.txt'}", ["a Nine.", "b Nine."]),
        ("- vars: {q: a, doc: 'file://*.txt'}", ["a Nine.", "a Ten."]),
        ("- vars: file://vars.yaml", ["a x"]),
        ("- vars: {q: a, doc: 'on {{q}}'}", ["a on a"]),
        ("- {vars: {q: a, doc: [x]}, options: {disableVarExpansion: true}}", ["a ['x']"]),
        ("defaultTest: {vars: {doc: x}}\ntests: [vars: {q: a}, vars: {q: b, doc: y}]", ["a x", "b y"]),
        ("tests: file://more.csv", ["c Nine."]),
        ("tests:\n- vars: {q: a, doc: x}\n- file://more.csv", ["a x", "c Nine."]),
        ("scenarios: [{config: [vars: {doc: x}, vars: {doc: y}], tests: [vars: {q: a}]}]", ["a x", "a y"]),
    ],
)
def test_promptfoo_variables(tmp_path, text, expected):
    files = {"faq.txt": "Nine.\n", "late.txt": "Ten.", "vars.yaml": "{q: a, doc: x}", "tests.yaml": text}
    for name, content in (files | {"more.csv": "q,doc\nc,file://faq.txt"}).items():
        (tmp_path / name).write_text(content)
    cases = read_cases(tmp_path / "tests.yaml", placed=["q", "doc"])
    assert [f"{q} {doc}" for q, doc in zip(cases["q"], cases["doc"], strict=True)] == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".hidden", "hidden"),
        ("../outside.txt", "outside"),
        ("make.py", "code or media"),
        ("no.txt", "no file"),
    ],
)
def test_a_variable_that_cannot_be_read_stops_the_run(tmp_path, name, cause):
    (folder := tmp_path / "cases").mkdir()
    (folder / ".hidden").write_text("x")
    (tmp_path / "outside.txt").write_text("x")
    with pytest.raises(PromptlabError, match=cause):
        read_cases(saved(folder, [{"vars": {"input": f"file://{name}"}}], "jsonl"), folder=folder)


def test_a_sample_is_the_same_in_every_format_and_outlives_growth(tmp_path):
    rows = [{"input": f"Question {n}"} for n in range(330)]
    lines, sheet = (read_cases(saved(tmp_path, rows[:300], suffix), sample=20) for suffix in ("jsonl", "csv"))
    assert lines["id"].tolist() == sheet["id"].tolist()
    assert lines["input"].tolist() == [f"Question {line - 1}" for line in lines.index]
    assert len(lines) == 20 and lines.index.max() > 200
    assert len(set(lines["id"]) & set(read_cases(rows, sample=20)["id"])) >= 15
    (path := tmp_path / "cases.jsonl").write_text(path.read_text() + '\n{"input": "cut')
    with pytest.raises(PromptlabError, match="line 301: not valid JSON"):
        read_cases(path, sample=20)
