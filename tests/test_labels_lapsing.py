"""Labels belong to the answers and the cases that they were given for."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from test_labels import label, upcoming

import promptlab as pl
from promptlab.cases.comparisons import load_labels
from promptlab.run import store
from promptlab.workflows.labelling import LabelBook


@pytest.fixture
def run(write_experiment):
    """A comparison whose grader likes any answer that holds "new"."""

    def compare(new="new", n=30, edited=(), **keys):
        cases = [
            {"id": f"c{i}", "input": f"Q{i}", "old": "old", "new": "new!" if i in edited else new}
            for i in range(n)
        ]
        rule = {"id": "tone", "description": "Is new.", "rule": {"contains": "new"}}
        sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
        return pl.compare(write_experiment(cases, dimensions=[rule], **sides | keys), progress=False)

    return compare


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.jsonl"


def write(path, winner, n=30, **more):
    rows = pd.DataFrame([{"id": f"c{i}", "winner": winner, **more} for i in range(n)])
    if path.suffix == ".jsonl":
        rows.to_json(path, orient="records", lines=True)
    else:
        {".csv": rows.to_csv, ".xlsx": rows.to_excel}[path.suffix](path, index=False)


def counted(result):
    return len(result.matched_labels.sample)


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv", "labels.xlsx"])
def test_imported_labels_lapse_in_a_fresh_clone_and_their_file_is_untouched(run, tmp_path, name):
    write(tmp_path / name, "candidate")
    original = (tmp_path / name).read_bytes()
    assert counted(run(labels=name)) == 30
    shutil.rmtree(tmp_path / ".promptlab")
    ruined = run("ruined", labels=name)
    assert ruined.decision != "BETTER"
    reopened = [pl.load_run(ruined.path), pl.load_run(tmp_path / "experiment.yaml")]
    assert [counted(result) for result in (ruined, *reopened)] == [0, 0, 0]
    assert counted(run(labels=name)) == 30
    assert (tmp_path / name).read_bytes() == original


def test_the_earliest_run_that_held_unhashed_labels_is_what_they_first_met(run, path):
    _, first, second = run("new, before any label"), run(), run("ruined")
    write(path, "candidate")
    for result in (first, second):
        store.write(replace(result, labels=load_labels(path)).to_saved(""), result.path)
    assert counted(run("ruined")) == 0
    assert counted(run()) == 30


def test_a_lost_lock_file_is_rebuilt_from_the_saved_runs(run, path):
    write(path, "candidate")
    run()
    path.with_name("labels.jsonl.lock").unlink()
    assert counted(run("ruined")) == 0


def test_looking_at_an_old_attempt_does_not_claim_new_labels(run, path):
    run("new, at first")
    run()
    write(path, "candidate")
    experiment = path.with_name("experiment.yaml")
    assert [counted(pl.load_run(experiment, attempt)) for attempt in (1, 2)] == [0, 30]


def test_imported_labels_lapse_when_the_answers_change_sides(run, path):
    write(path, "candidate")
    run()
    assert counted(run(baseline={"column": "new"}, candidate={"column": "old"})) == 0


def test_imported_labels_that_an_edit_spares_are_no_sample_until_a_new_round(run, path):
    write(path, "candidate", 50)
    run(n=50)
    edited = run(n=50, edited=range(10))
    assert (counted(edited), len(edited.matched_labels.given)) == (0, 40)
    assert '"round" column' in repr(edited)
    write(path, "candidate", 50, comment="Tidied.", dimension="tone")
    assert counted(run(n=50, edited=range(10))) == 0
    write(path, "candidate", 50, Round=2)
    assert counted(run(n=50, edited=range(10))) == 50


def test_exported_rows_do_not_revive_imported_labels(run, path):
    write(path, "candidate")
    run()
    run("ruined").to_comparisons(rows := path.with_name("rows.jsonl"))
    assert counted(pl.analyze(rows, labels=path)) == 0


@pytest.mark.parametrize("kind", ["drawn", "imported"])
def test_labels_outlast_a_few_new_cases_but_not_mostly_new_ones(run, path, kind):
    if kind == "drawn":
        label(LabelBook(run(), path), 30)
    else:
        write(path, "baseline")
    assert run().decision == "WORSE"
    grown = run(n=34)
    assert (counted(grown), grown.decision, grown.matched_labels.objections) == (30, "WORSE", {})
    outgrown = run(n=70)
    assert counted(outgrown) < 30
    assert "30 to 0" in outgrown.matched_labels.objections["tone"]


def test_a_loss_stands_against_new_answers_until_they_are_labelled(run, path):
    label(LabelBook(run(), path), 30)
    assert list(run(edited=[7]).matched_labels.objections) == ["tone"]
    book = LabelBook(run("newer"), path)
    for _ in range(30):
        assert list(book.result.matched_labels.objections) == ["tone"]
        book.add("tone", upcoming(book).id, "candidate", random=True)
    assert (book.result.decision, book.result.matched_labels.objections) == ("BETTER", {})


def test_a_second_candidate_does_not_silence_imported_labels(run, path):
    write(path, "baseline")
    run()
    result = run(candidate=None, candidates={"same": {"column": "new"}, "other": {"column": "input"}})
    assert (counted(result["same"]), result["same"].decision) == (30, "WORSE")
    assert (counted(result["other"]), list(result["other"].matched_labels.objections)) == (0, ["tone"])


def test_lapsed_labels_that_showed_no_loss_raise_no_objection(run, path):
    write(path, "tie")
    run()
    assert run("newer").matched_labels.objections == {}


def test_a_newer_or_damaged_lock_file_stops_the_plan(run, path):
    write(path, "candidate")
    run()
    lock = path.with_name("labels.jsonl.lock")
    newer = json.dumps(json.loads(lock.read_text()) | {"version": 2})
    for text, remedy in [(newer, "Upgrade"), ("<<<<<<< HEAD", "Restore")]:
        lock.write_text(text)
        with pytest.raises(pl.PromptlabError, match=f"labels.jsonl.lock.*{remedy}"):
            pl.plan(path.with_name("experiment.yaml"))
