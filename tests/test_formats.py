"""Files that earlier releases wrote must open whole. tests/stored holds a sample of each version."""

import datetime
import decimal
import json
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from conftest import ROOT
from test_compare import GOOD, compare, stored_answers

import promptlab as pl
from promptlab.inputs.library import saved_dimensions


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")
    (folder / ".promptlab").mkdir()
    with closing(sqlite3.connect(folder / ".promptlab/cache.sqlite")) as cache:
        cache.executescript((folder / "cache.sql").read_text())
    return folder


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_comparison_opens_whole(stored):
    run = pl.load_run(stored / "comparison.jsonl")
    assert (run.decision, run.summary["wins"].tolist()) == ("BETTER", [10, 10])
    assert [len(frame) for frame in (run.cases, run.outputs, run.judgments, run.labels)] == [10, 20, 40, 2]
    assert (run.answers("baseline")["c4"], run.about.prompts["candidate"]) == ("It is 5.", "Add. Be brief.")
    assert run.to_dict()["by_dimension"]["concise"]["calibration"]["n_labels"] == 2
    assert "What is 4 + 1?" in run.to_csv()


def test_a_gate_baseline_opens_whole(stored):
    run = pl.load_run(stored / "baseline.jsonl")
    assert (run.decision, run.mean, run.accepted["note"]) == (
        "PASS",
        pytest.approx(0.9),
        "The first baseline.",
    )
    assert run.scored["answer"].tolist() == [str(n) for n in range(1, 11)]


def test_the_experiment_its_cache_and_its_labels_repeat_the_run_with_no_call(stored):
    experiment = pl.Experiment.load(stored / "experiment.yaml").replace(max_calls=0)
    result = compare(experiment)
    assert (result.about.spend["calls"], result.about.spend["cached"]) == (0, 40)
    assert result.summary.equals(pl.load_run(stored / "comparison.jsonl").summary)
    assert list(result.matched_labels.sample.values()) == ["win", "win"]


def test_saved_dimensions_open_whole(stored):
    library = saved_dimensions(stored / "dimensions.yaml")
    assert library == pl.Experiment.load(stored / "experiment.yaml").dimensions


@pytest.mark.parametrize(
    ("name", "version", "read"),
    [
        ("comparison.jsonl", '"version":', pl.load_run),
        ("baseline.jsonl", '"version":', pl.load_run),
        ("experiment.yaml", "version: ", pl.Experiment.load),
        ("dimensions.yaml", "version: ", saved_dimensions),
        ("labels.jsonl", '"version": ', lambda path: pl.plan(path.with_name("experiment.yaml"))),
    ],
)
def test_a_newer_file_asks_for_an_upgrade(stored, name, version, read):
    change(stored / name, f"{version}1", f"{version}2")
    with pytest.raises(pl.PromptlabError, match=f"{name}.*Upgrade promptlab"):
        read(stored / name)


def test_a_newer_or_damaged_cache_gets_a_message(stored):
    with closing(sqlite3.connect(stored / ".promptlab/cache.sqlite")) as cache:
        cache.execute("PRAGMA user_version = 99")
    with pytest.raises(pl.PromptlabError, match="Upgrade promptlab"):
        pl.plan(stored / "experiment.yaml")
    (stored / ".promptlab/cache.sqlite").write_text("Not a database. " * 100)
    with pytest.raises(pl.PromptlabError, match=r"damaged.*Move it away"):
        pl.plan(stored / "experiment.yaml")


@pytest.mark.parametrize("name", ["comparison.jsonl", "baseline.jsonl"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-30],
        lambda text: text[: text.rindex("\n", 0, -1)],
        lambda text: text.partition("\n")[2],
        lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1),
        lambda text: text.replace('"model_a"', '"a"').replace('"failed"', '"f"'),
        lambda text: "[1]\n",
    ],
)
def test_a_damaged_run_gets_a_message(stored, name, damage):
    (stored / name).write_text(damage((stored / name).read_text()))
    with pytest.raises(pl.PromptlabError, match=f"{name}.*[Rr]estore it"):
        pl.load_run(stored / name)


def test_a_run_that_git_checked_out_on_windows_opens(stored):
    path = stored / "baseline.jsonl"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert len(pl.load_run(path).scored) == 10


@pytest.mark.parametrize(("old", "new"), [('"version":1', '"version":2'), ('"about":{', '"about":{"a":1,')])
def test_an_unreadable_run_neither_blocks_new_ones_nor_hides(write_experiment, old, new):
    path = write_experiment(**stored_answers(2), dimensions=[GOOD])
    compare(path)
    change(compare(write_experiment(**stored_answers(3), dimensions=[GOOD])).path, old, new)
    with pytest.raises(pl.PromptlabError, match=r"Upgrade|restore"):
        pl.load_run(path)
    assert compare(path).path == pl.load_run(path).path
    assert (len(pl.history(path)), "Left out" in repr(pl.history(path))) == (2, True)


ODD = "a\x00\x1b\x7f\x85\u2028\ufeff\uffff\r\n 👨‍🔧 \u202eא"


@pytest.mark.parametrize(
    ("value", "saved"),
    [
        (datetime.date(2024, 3, 5), "2024-03-05"),
        (pd.Timestamp("2024-03-05 10:00", tz="UTC"), "2024-03-05 10:00:00+00:00"),
        (datetime.time(10, tzinfo=datetime.UTC), "10:00:00+00:00"),
        (decimal.Decimal("1.10"), "1.10"),
        (10**30 + 1, 10**30 + 1),
        ({"a": [-(2**70), None, {1: float("nan")}]}, {"a": [-(2**70), None, {"1": None}]}),
        (b"\xff", "\\xff"),
        (ODD, ODD),
    ],
)
def test_a_run_saves_whatever_cases_can_hold(tmp_path, monkeypatch, value, saved):
    monkeypatch.chdir(tmp_path)
    keys = stored_answers(2, new=ODD)
    keys["cases"][0]["extra"] = value
    result = compare(pl.Experiment(**keys, intent="Half an emoji: \ud83d", dimensions=[GOOD]))
    loaded = pl.load_run(result.path)
    assert loaded.cases["extra"].tolist() == [saved, None]
    assert (loaded.answers("candidate")["c1"], loaded.to_dict()) == (ODD, result.to_dict())
    assert all(json.loads(line, parse_constant=pytest.fail) for line in result.path.read_bytes().splitlines())
