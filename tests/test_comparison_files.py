"""Comparison rows and labels."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptlab.cases.comparisons import load_comparisons, load_labels
from promptlab.errors import PromptlabError

LLMBAR = Path(__file__).resolve().parents[2] / "shared" / "data" / "llmbar"
ROW = {"id": "q1", "model_a": "old", "model_b": "new", "score": 1}


def save(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_defaults_and_other_columns(tmp_path):
    second = {**ROW, "id": 7.0, "score": None, "dimension": " tone", "why": ["a"]}
    rows = load_comparisons(save(tmp_path / "rows.jsonl", ROW, second))
    assert list(rows.columns) == ["id", "model_a", "model_b", "dimension", "score", "why"]
    assert rows[["id", "dimension", "why"]].to_numpy().tolist() == [
        ["q1", "overall", None],
        ["7", "tone", ["a"]],
    ]
    np.testing.assert_array_equal(rows["score"], [1.0, np.nan])


def test_a_european_spreadsheet(tmp_path):
    content = "Ergebnisse\n\nID;Model A;Model B;Score\n007;a;b;0,5\nNA;a;b;\n3;a;b;NA\n4;a;b;25%\n"
    (path := tmp_path / "rows.csv").write_text(content, encoding="utf-16")
    rows = load_comparisons(path)
    assert rows["id"].tolist() == ["007", "NA", "3", "4"]
    np.testing.assert_array_equal(rows["score"], [0.5, np.nan, np.nan, 0.25])


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1) | st.just(np.nan), min_size=1, max_size=6))
def test_scores_are_exact_in_every_form(tmp_path_factory, scores):
    folder = tmp_path_factory.mktemp("rows")
    rows = [{**ROW, "score": score} for score in scores]
    pd.DataFrame(rows).to_csv(folder / "rows.csv", sep=";", decimal=",")
    for source in (rows, pd.DataFrame(rows), folder / "rows.csv", save(folder / "rows.jsonl", *rows)):
        np.testing.assert_array_equal(load_comparisons(source)["score"], scores)


@pytest.mark.parametrize("score", [1.01, -0.1, 85, True, "A", "tie", [1], float("inf"), 10**400], ids=type)
def test_bad_scores_name_their_line(tmp_path, score):
    with pytest.raises(PromptlabError, match=r'rows.jsonl line 2: "score" is .* from 0'):
        load_comparisons(save(tmp_path / "rows.jsonl", ROW, {**ROW, "score": score}))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no comparisons"),
        ([{"id": 1, "score": 1}], 'no "model_a", "model_b" among the columns "id", "score"'),
        ([ROW, {**ROW, "id": None}], 'line 2: no "id"'),
        ([ROW, {**ROW, "model_b": " "}], 'line 2: no "model_b"'),
        ([ROW, {**ROW, "model_a": "New", "model_b": "old"}], "Use one spelling"),
        ([{**ROW, "dimension": "tone"}, {**ROW, "dimension": "Tone"}], 'line 2: "Tone" is written "tone"'),
    ],
)
def test_faults(tmp_path, rows, message):
    with pytest.raises(PromptlabError, match=message):
        load_comparisons(save(tmp_path / "rows.jsonl", *rows))


def test_labels(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "ID,Winner,Random,baseline_hash\n1,GPT-4,FALSE,007\n2,tie,,\n"
    )
    absent = {"dimension": "overall", "candidate_hash": None, "version": None}
    assert load_labels(path).to_dict("records") == [
        {"id": "1", "winner": "GPT-4", "random": False, "baseline_hash": "007", **absent},
        {"id": "2", "winner": "tie", "random": None, "baseline_hash": None, **absent},
    ]
    with pytest.raises(PromptlabError, match='item 2: no "winner"'):
        load_labels([{"id": 1, "winner": "tie"}, {"id": 2}])


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv", "labels.json", "labels.yaml"])
def test_no_labels_yet(tmp_path, name):
    (tmp_path / name).touch()
    labels = load_labels(tmp_path / name)
    assert labels.empty
    assert {"id", "dimension", "winner", "random"} <= set(labels.columns)


@pytest.mark.skipif(not LLMBAR.is_dir(), reason="../shared/data/llmbar is absent")
def test_real_judge_runs_read_as_pandas_reads_them():
    for path in (LLMBAR / "comparisons").iterdir():
        expected = pd.read_json(path, lines=True, dtype={"score": float})
        rows = load_comparisons(path).reset_index(drop=True)
        pd.testing.assert_frame_equal(rows, expected, check_like=True)
    assert set(rows["id"]) == set(load_labels(LLMBAR / "labels.jsonl")["id"])


def test_analysing_json_lines_imports_no_other_reader(tmp_path):
    code = (
        "import sys, promptlab; promptlab.analyze(sys.argv[1], 'new', 'old'); "
        "print(*{'jinja2', 'openpyxl', 'ruamel.yaml', 'dotenv', 'pydantic'} & set(sys.modules))"
    )
    path = save(tmp_path / "rows.jsonl", ROW, {**ROW, "model_a": "new", "model_b": "old"})
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == ""


def test_accents_match_however_they_are_stored():
    rows = load_comparisons([{**ROW, "dimension": "clart\u00e9"}, {**ROW, "dimension": "clarte\u0301"}])
    assert set(rows["dimension"]) == {"clarté"}
