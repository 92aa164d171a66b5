"""People's labels: collecting them blind, and which of them may correct a verdict."""

import json

import pytest
from test_statistics import LOSS, MISSING, WIN, rows_of

from promptlab import PromptlabError, analyze, compare, load_run
from promptlab.workflows.labelling import LabelBook
from promptlab.workflows.labels import labelling_order

N = 60
ORDER = labelling_order("tone", [f"c{i}" for i in range(N)])


def judged(edited=(), without=(), scores=(WIN,) * N, **options):
    """A judge that always prefers the candidate."""
    cases = [
        {
            "id": case,
            "input": "Q",
            "baseline": f"old {case}",
            "candidate": f"new {case}" + "!" * (case in edited),
        }
        for case in ORDER
        if case not in without
    ]
    return analyze(rows_of(scores, "tone"), cases=cases, **options)


def upcoming(book, dimension="tone"):
    """The first case in the random order that has no label for its present answers."""
    waiting = [case for case in book.order(dimension) if not book.has_label(dimension, case)]
    return book.pair(dimension, waiting[0]) if waiting else None


def label(book, count, dimension="tone"):
    """Someone who always prefers the baseline. Returns the pairs that they saw."""
    seen = []
    for _ in range(count):
        seen.append(pair := upcoming(book, dimension))
        book.choose(dimension, pair, "left" if pair.left.startswith("old") else "right")
    return seen


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.jsonl"


def test_blind_labels_are_saved_at_once_and_correct_the_decision(path):
    book = LabelBook(judged(), path)
    seen = label(book, 30)
    assert [pair.id for pair in seen] == ORDER[:30]
    assert 8 <= sum(pair.left.startswith("old") for pair in seen) <= 22
    saved = [json.loads(line) for line in path.read_text().splitlines()]
    assert {(row["dimension"], row["winner"], row["random"]) for row in saved} == {("tone", "baseline", True)}
    assert (judged().decision, book.result.decision) == ("BETTER", "WORSE")
    assert upcoming(LabelBook(judged(), path)).id == ORDER[30]
    assert judged(labels=path).decision == "WORSE"


def test_undo_takes_back_only_this_books_labels(path):
    book, other = LabelBook(judged(), path), LabelBook(judged(), path)
    (first,) = label(book, 1)
    book.undo("tone")
    assert (path.read_text(), upcoming(book), book.added("tone")) == ("", first, [])
    label(book, 1)
    other.add("tone", "c0", "tie")
    book.undo("tone")
    book.undo("tone")
    assert book.result.matched_labels.picked == {("tone", "c0"): "tie"}
    assert book.result.matched_labels.drawn == {}


def test_a_label_lapses_when_an_answer_changes(path):
    label(LabelBook(judged(), path), 5)
    book = LabelBook(judged(edited=[ORDER[2]]), path)
    # The labels that an edit spares are no random sample, so those past the gap wait.
    assert {case for _, case in book.result.matched_labels.sample} == set(ORDER[:2])
    assert "Lapsed, because the answers have changed: 1 label." in book.result.matched_labels.notes
    assert label(book, 1)[0].id == ORDER[2]
    assert (len(book.result.matched_labels.sample), book.result.matched_labels.notes) == (5, [])
    assert len(judged(labels=path).matched_labels.sample) == 5


def test_picked_labels_never_enter_the_correction(path):
    book = LabelBook(judged(), path)
    book.add("tone", ORDER[0], "baseline")
    assert book.result.findings["tone"].calibration is None
    assert book.result.audit.disagreements["id"].tolist() == [ORDER[0]]
    assert upcoming(book).id == ORDER[0]
    picked = judged(labels=[{"id": case, "winner": "baseline", "random": False} for case in ORDER])
    assert picked.decision == "BETTER"
    assert "not drawn at random: 60 labels" in repr(picked)


def test_imported_labels_are_taken_as_random_and_the_output_says_so():
    result = judged(labels=[{"id": case, "winner": "Baseline"} for case in ORDER[-30:]])
    assert result.decision == "WORSE"
    assert "taken to be a random sample" in repr(result)
    assert "taken to be a random sample" in result.to_dict()["notes"][0]


def test_several_imported_labels_for_a_case_are_one_vote():
    votes = {"c0": ["candidate", "candidate", "baseline"], "c1": ["candidate", "baseline"]}
    result = judged(labels=[{"id": case, "winner": w} for case, winners in votes.items() for w in winners])
    assert result.matched_labels.sample == {("tone", "c0"): "win", ("tone", "c1"): "tie"}


def test_imported_labels_follow_the_names_when_the_sides_are_swapped():
    labels = [{"id": "c0", "winner": "candidate"}]
    swapped = analyze(rows_of([WIN, LOSS]), "baseline", "candidate", labels=labels)
    assert swapped.matched_labels.sample == {("overall", "c0"): "loss"}


def test_a_case_without_a_verdict_is_not_offered_and_the_cases_run_out(path):
    book = LabelBook(judged(scores=[WIN, MISSING, WIN]), path)
    assert {pair.id for pair in label(book, 2)} == {"c0", "c2"}
    assert upcoming(book) is None


def test_a_case_without_its_answers_is_not_skipped(path):
    with pytest.raises(PromptlabError, match=f'"{ORDER[0]}" does not have two answers'):
        upcoming(LabelBook(judged(without=[ORDER[0]]), path))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"id": "c0", "winner": "left"}], 'item 1: the winner is "left"'),
        ([{"id": "other", "winner": "tie"}], "Use the same ids"),
        ([{"id": "c0", "winner": "tie", "version": 2}], "Upgrade"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(PromptlabError, match=message):
        judged(labels=labels)


def test_a_mistake_never_reaches_the_file(path):
    book = LabelBook(judged(), path)
    for mistake in [("tone", "c0", "left"), ("tome", "c0", "tie"), ("tone", "c999", "tie")]:
        with pytest.raises(PromptlabError):
            book.add(*mistake)
    with pytest.raises(PromptlabError, match='No choice is called "A"'):
        book.choose("tone", upcoming(book), "A")
    assert not path.exists()
    with pytest.raises(PromptlabError, match="JSON Lines"):
        LabelBook(judged(), path.with_suffix(".csv"))
    with pytest.raises(PromptlabError, match="needs the answers"):
        LabelBook(analyze(rows_of([WIN])), path)


def test_labels_follow_an_experiment_its_saved_run_and_its_exported_rows(write_experiment, path):
    def run(new):
        cases = [{"id": case, "input": case, "old": "old", "new": new} for case in ORDER]
        rule = {"id": "tone", "description": "Is new.", "rule": {"contains": "new"}}
        sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
        return compare(write_experiment(cases, **sides, dimensions=[rule]), progress=False)

    def counted(result):
        result.to_comparisons(rows := path.with_name("rows.jsonl"))
        found = [result, load_run(result.path), analyze(rows, labels=path)]
        return [len(each.matched_labels.sample) for each in found]

    label(LabelBook(run("new"), path), 3)
    assert counted(run("new")) == [3, 3, 3]
    assert counted(run("newer")) == [0, 0, 0]
