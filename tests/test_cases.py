"""Roles, ids and peer formats."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptlab.cases.cells import as_text
from promptlab.cases.loading import input_text, load_cases, read_cases
from promptlab.cases.tables import place
from promptlab.errors import PromptlabError

PEERS = Path(__file__).resolve().parents[2] / "shared" / "data" / "peer-formats"
CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "你好"}]
needs_peers = pytest.mark.skipif(not PEERS.is_dir(), reason="../shared/data/peer-formats is absent")


def roles(names, columns=None, **options):
    return read_cases([dict.fromkeys(names.split(","), "x")], columns, **options).provenance.roles


@needs_peers
@pytest.mark.parametrize(
    ("name", "rows", "taken"),
    [
        ("deepeval/chatbot_dataset.json", 3, "input expected"),
        ("deepeval/goldens.csv", 15, "input expected_output context"),
        ("deepeval/goldens.json", 15, "input expected_output context"),
        ("inspect/theory_of_mind.jsonl", 10, "input target"),
        ("langsmith/titanic_qa.csv", 50, "input_question output_text"),
        ("openai-evals/samples.jsonl", 10, "input ideal"),
        ("promptfoo/config-jsonl-test-cases.cases.jsonl", 2, "text"),
        ("promptfoo/csv-metadata.tests.csv", 3, "topic"),
        ("promptfoo/self-grading.tests.csv", 10, "question"),
        ("ragas/hf_doc_qa_eval.csv", 66, "question expected_answer"),
        ("ragas/support_triage.csv", 20, "id text"),
    ],
)
def test_peer_files(name, rows, taken):
    cases = load_cases(PEERS / name)
    assert list(cases.attrs["roles"].values()) == taken.split()
    assert cases["id"].nunique() == len(cases) == rows


@needs_peers
@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("inspect/biology_qa.jsonl", {"columns": {"reference": "answer"}}),
        ("promptfoo/simple-csv.tests.csv", {"placed": ["language", "body"]}),
    ],
)
def test_ambiguous_peer_files_ask(name, remedy):
    with pytest.raises(PromptlabError, match="columns:"):
        load_cases(PEERS / name)
    assert len(read_cases(PEERS / name, **remedy))


def test_usual_names():
    assert roles("User Input,Ground-Truth,contexts,answer") == {
        "input": "User Input",
        "reference": "Ground-Truth",
        "context": "contexts",
    }
    assert roles("input,question,prompt") == {"input": "input"}
    assert roles("question,prompt,__expected,output_a,input_tokens") == {"input": "question"}
    assert list(roles("input_question,input_context,output_answer,output_tokens").values()) == [
        "input_question",
        "output_answer",
        "input_context",
    ]


def test_answers_and_placed_columns_are_not_references():
    assert roles("input,answer", answers=["Answer"]) == {"input": "input"}
    assert roles("input,expected", answers=["expected"]) == {"input": "input"}
    assert roles("input,target,answer", placed=["target", "answer"]) == {"input": "input"}
    assert roles("input,answer", {"reference": ""}) == {"input": "input"}


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        ("question,answer", None, "columns: {reference: answer}"),
        ("question,query", None, "columns: {input: question}"),
        ("input,ideal,target", None, "the reference could be"),
        ("Frage,Antwort", None, 'no input column among "Frage", "Antwort"'),
        ("question", {"input": "qestion"}, 'Did you mean "question"'),
        ("question", {"question": "input"}, "not a role"),
    ],
)
def test_unclear_columns_are_refused(names, columns, message):
    with pytest.raises(PromptlabError, match=message):
        roles(names, columns)


def test_a_displaced_column_is_kept():
    case = load_cases([{"input": "a", "q": "b", "reference": "c"}], {"input": "q", "reference": None}).iloc[0]
    assert (case["input"], case["original_input"], case["original_reference"]) == ("b", "a", "c")
    assert "reference" not in case


def test_nested_fields_become_columns():
    cases = read_cases([{"vars": {"city": city, "day": "Monday"}} for city in "ab"], placed=["city", "day"])
    assert cases[["input", "city"]].to_numpy().tolist() == [["", "a"], ["", "b"]]
    case = load_cases([{"inputs": {"question": "q"}, "outputs": {"answer": "a"}}]).iloc[0]
    assert (case["input"], case["reference"]) == ("q", "a")


def test_references():
    given = [["a", "b"], 0, " ", None, [{"tool": "x"}], "[1, 2]"]
    cases = load_cases([{"input": "q", "ideal": value} for value in given])
    assert cases["reference"].tolist() == ["a", "0", None, None, '[{"tool": "x"}]', "[1, 2]"]
    assert cases["references"].tolist()[:4] == [["a", "b"], ["0"], [], []]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_lists_survive_a_save_from_pandas(tmp_path, suffix):
    row = {"input": CHAT, "reference": "a", "references": ["b", "a"], "contexts": ["one", "it's two"]}
    frame, path = pd.DataFrame([row]), tmp_path / f"cases.{suffix}"
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path)
    case = load_cases(path).iloc[0]
    assert (case["input"], case["references"], case["context"]) == (CHAT, ["a", "b"], "one\n\nit's two")
    assert case["id"] == load_cases([row])["id"].iloc[0]


def test_json_that_is_not_a_chat_is_text():
    content = json.dumps([{"role": "admin", "name": "Sam"}])
    assert load_cases([{"input": content}])["input"].tolist() == [content]


def test_yaml_text_stays_text(tmp_path):
    texts = ["no", "007", "1.10", "2024-01-02", "True", "42", "1e3", "0x1F", "12:30"]
    (path := tmp_path / "cases.yaml").write_text("".join(f"- {{input: {t}, note: {t}}}\n" for t in texts))
    cases = load_cases(path)
    assert cases["input"].tolist() == cases["note"].tolist() == texts


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy")), min_size=1, max_size=8), st.data())
def test_ids_are_unique_and_survive_reordering(pairs, data):
    def identified(pairs):
        cases = load_cases([{"input": question, "plan": plan} for question, plan in pairs])
        assert cases["id"].is_unique
        return sorted(cases[["id", "input", "plan"]].to_numpy().tolist())

    assert identified(pairs) == identified(data.draw(st.permutations(pairs)))


def test_ids():
    ids = load_cases(pd.DataFrame({"id": [1, np.nan], "input": ["a", "b"]}))["id"].tolist()
    assert ids == ["1", load_cases([{"Question": "b", "reference": "edited"}])["id"].iloc[0]]


def test_loading_twice_changes_nothing():
    cases = load_cases([{"question": "q", "ideal": ["a", "b"], "contexts": ["c"]}])
    assert load_cases(cases).to_dict("records") == cases.to_dict("records")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,input\na,x\nb,y\na,z\n", 'line 4: the id "a" is also on line 2'),
        ("id,input\na,x\nb, \n", 'line 3: "input" is empty'),
        (
            'input\n"[{""role"": ""user"", ""content"": ""a""}, {""content"": ""b""}]"',
            "line 2: a chat message",
        ),
        ("id,input\n", "no cases"),
        ("", "no cases"),
    ],
)
def test_faults_name_their_place(tmp_path, content, message):
    (path := tmp_path / "cases.csv").write_text(content)
    with pytest.raises(PromptlabError, match=message):
        load_cases(path)


def test_cases_keep_their_places(tmp_path):
    (path := tmp_path / "cases.csv").write_text("Mein Titel\nFrage;Antwort\n\nWo?;Hier\n")
    cases = load_cases(path, {"input": "frage"})
    assert place(cases, cases.index[0]) == f"{path} line 4"


def test_values_as_text():
    assert [as_text(value) for value in (None, np.nan, pd.NA, pd.NaT)] == [""] * 4
    assert as_text({"b": np.int64(1), "a": ["中", None], 3: True}) == '{"3": true, "a": ["中", null], "b": 1}'
    assert input_text(CHAT) == "system: Be kind.\n\nuser: 你好"
    assert input_text([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == "user: Hi"
