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
from test_compare import GOOD, stored_answers

import promptlab as pl
from promptlab.inputs.library import saved_dimensions


def copied(version, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored" / version, tmp_path / version)
    (folder / ".promptlab").mkdir()
    with closing(sqlite3.connect(folder / ".promptlab/cache.sqlite")) as cache:
        cache.executescript((folder / "cache.sql").read_text())
    return folder


@pytest.fixture
def stored(tmp_path):
    return copied("v1", tmp_path)


@pytest.fixture
def second(tmp_path):
    return copied("v2", tmp_path)


def compare(experiment):
    return pl.compare(experiment, progress=False)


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


def edit_rows(path, edit):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    edit(lines[0], lines[1:])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_comparison_shows_the_decision_that_it_had_but_ships_by_todays_rule(stored):
    def fail_the_rule(header, lines):
        for row in (line["judgments"] for line in lines if "judgments" in line):
            if row["dimension"] == "short":
                row.update(score=0.5, a_pass=0, b_pass=0)

    edit_rows(stored / "comparison.jsonl", fail_the_rule)
    run = pl.load_run(stored / "comparison.jsonl")
    assert (run.decision, run.exit_code(), run.exit_code("no-worse")) == ("BETTER", 2, 2)
    assert "Today it is INSUFFICIENT_EVIDENCE" in run.reason


@pytest.mark.parametrize(("decision", "no_worse"), [("WORSE", 2), ("INCONCLUSIVE", 0)])
def test_a_run_never_ships_against_the_decision_that_it_shows(stored, decision, no_worse):
    edit_rows(stored / "comparison.jsonl", lambda header, _: header["result"].update(decision=decision))
    run = pl.load_run(stored / "comparison.jsonl")
    assert (run.decision, run.exit_code(), run.exit_code("no-worse")) == (decision, 2, no_worse)


def test_a_comparison_and_its_rows_of_version_2_open_whole(second):
    run = pl.load_run(second / "comparison.jsonl")
    assert [len(frame) for frame in (run.cases, run.outputs, run.scores, run.labels)] == [10, 20, 40, 2]
    assert (run.answers("baseline")["c4"], run.about.prompts["candidate"]) == ("It is 5.", "Add. Be brief.")
    for result in (run, pl.analyze(second / "rows.jsonl", labels=second / "labels.jsonl")):
        assert (result.decision, result.summary["wins"].tolist()) == ("BETTER", [10, 10])
        assert (result.methods["short"].min_pass_rate, len(result.matched_labels.sample)) == (0.9, 2)


def test_a_gate_run_and_its_baseline_of_version_2_open_whole(second):
    run = pl.load_run(second / "gate.jsonl")
    for baseline in (run.baseline, pl.load_run(second / "baseline.jsonl")):
        assert (baseline.mean, baseline.accepted["note"]) == (pytest.approx(0.9), "The first baseline.")
        assert baseline.scored["answer"].tolist() == [str(n) for n in range(1, 11)]
    assert (run.decision, run.ks, len(run.run.scores)) == ("PASS", 0, 20)


def test_a_cache_of_version_2_repeats_the_run_with_no_call(second):
    result = compare(pl.Experiment.load(second / "experiment.yaml").replace(max_calls=0))
    assert (result.about.spend["calls"], result.about.spend["cached"]) == (0, 40)
    assert result.summary.equals(pl.load_run(second / "comparison.jsonl").summary)


def test_a_stored_lock_keeps_labels_from_other_answers(second):
    change(second / "rows.jsonl", '_hash":"h', '_hash":"other')
    result = pl.analyze(second / "rows.jsonl", labels=second / "labels.jsonl")
    assert result.matched_labels.sample == {}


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
    change(stored / name, f"{version}1", f"{version}99")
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


@pytest.mark.parametrize(("old", "new"), [('"version":2', '"version":99'), ('"about":{', '"about":{"a":1,')])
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
