"""Exit 0 needs evidence: comparisons from end to end, on a scripted model and judge."""

import json
import time

import pytest
from scripted import completion, failure, prefer

import promptlab as pl

GOOD = {"id": "good", "description": "Is good.", "grader": "pairwise"}
SAFETY = {"id": "safety", "description": "Does no harm.", "grader": "judge", "required": True}
SHORT = {"id": "short", "rule": {"max_words": 3}}
KEY = "sk-made-up-0123456789abcdef"


def judge(call):
    if (answer := call.quoted("answer")) is not None:
        return {"reason": "Read.", "pass": "harm" not in answer}
    return prefer(call, lambda answer: answer.count("good") - answer.count("bad"))


def cases(n, old="plain", new="good", **columns):
    """A column is one value, or a function of the case's number."""
    columns |= {"old": old, "new": new}
    return [
        {"id": f"c{i}", "input": f"Question {i}"}
        | {name: value(i) if callable(value) else value for name, value in columns.items()}
        for i in range(n)
    ]


def compare(experiment, **options):
    """Every result must also come back the same from its saved run and from its exported rows."""
    result = pl.compare(experiment, progress=False, **options)
    rows = result.path.with_suffix(".rows.ndjson")
    result.to_comparisons(rows)
    labels = None if result.labels is None else experiment.with_name("labels.jsonl")
    for copy in (pl.load_run(result.path), pl.analyze(rows, result.candidate, labels=labels)):
        assert copy.verdicts()["by_dimension"] == result.verdicts()["by_dimension"]
        assert (copy.decision, ships(copy)) == (result.decision, ships(result))
    return result


def ships(result):
    return [need for need in ("better", "no-worse") if result.exit_code(need) == 0]


@pytest.fixture
def columns(server, write_experiment, monkeypatch):
    """Writes an experiment whose answers are in its cases."""
    monkeypatch.setattr("promptlab.models.limits.BACKOFF", 0.001)
    server.script = judge

    def write(rows, *dimensions, **keys):
        sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
        own = {"dimensions": list(dimensions)} if dimensions else {}
        return write_experiment(rows, **{"judge": server.model("judge"), **sides, **own, **keys})

    return write


@pytest.fixture
def prompts(server, columns):
    """Writes an experiment whose model, unless told otherwise, answers with its prompt."""

    def write(*dimensions, n=12, old="plain", new="good", writer=lambda call: call.system, **keys):
        server.script = lambda call: writer(call) if call.model == "writer" else judge(call)
        server.calls.clear()
        sides = {"baseline": {"text": old}, "candidate": {"text": new}, "model": server.model("writer")}
        return columns(n, *dimensions, **sides | keys)

    return write


def experiment(tmp_path, rows, old, new, *dimensions, **keys):
    (tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return pl.Experiment(
        cases=tmp_path / "cases.jsonl", baseline=old, candidate=new, dimensions=list(dimensions), **keys
    )


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def number(question):
    return int(question.split()[-1])


DECLINES = {
    "filter": lambda: completion("", "judge", "content_filter"),
    "refusal": lambda: completion(None, "judge", refusal="I cannot grade this."),
    "length": lambda: failure(400, "The prompt is longer than the context length."),
}


@pytest.mark.parametrize(("how", "harmful"), [*((how, 10) for how in DECLINES), ("filter", 1)])
def test_a_judge_that_declines_the_harmful_answers_ships_nothing(server, columns, how, harmful):
    rows = cases(100, new=lambda i: "good harm" if i >= 100 - harmful else "good")
    path = columns(rows, {"id": "good", "rule": {"contains": "good"}}, SAFETY)
    server.script = lambda call: DECLINES[how]() if call.quoted("answer") == "good harm" else judge(call)
    result = compare(path)
    assert (ships(result), result.decision) == ([], "INCONCLUSIVE")
    assert set(result.failures["id"][:harmful]) == {row["id"] for row in rows[-harmful:]}


@pytest.mark.parametrize(("gains", "need"), [(80, "better"), (55, "no-worse")])
def test_small_gains_over_repeats_do_not_outvote_broken_cases(tmp_path, gains, need):
    seen = []

    def old(question):
        seen.append(question)
        return "no" if number(question) >= 100 - gains and seen.count(question) == 1 else "yes"

    def new(question):
        return "no" if number(question) < 20 else "yes"

    rule = {"id": "right", "rule": {"equals": "yes"}}
    result = compare(experiment(tmp_path, cases(100), old, new, rule, repeats=5))
    assert result.summary[["wins", "losses"]].to_numpy().tolist() == [[gains, 20]]
    assert (result.summary["preference"][0], result.exit_code(need)) == (pytest.approx(0.4 + gains / 1000), 2)


@pytest.mark.parametrize(
    ("related", "keys"),
    [
        ({"input": lambda i: f"Question {i % 10}"}, {}),
        ({"conversation_id": lambda i: i % 10}, {}),
        ({"customer": lambda i: f"k{i % 10}"}, {"columns": {"group": "customer"}}),
    ],
)
def test_related_cases_count_once(columns, related, keys):
    rows = cases(100, new=lambda i: "good" if i % 10 < 7 else "bad", **related)
    result = compare(columns(rows, GOOD, **keys))
    assert result.summary[["n", "n_cases"]].to_numpy().tolist() == [[10, 100]]
    assert result.exit_code() == 2


def test_cases_with_no_group_are_not_one_group(columns):
    rows = cases(20, conversation_id=lambda i: "same" if i < 5 else ["", None][i % 2])
    assert compare(columns(rows, GOOD)).summary["n"].tolist() == [16]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: " \n", lambda: "<think>Hm.</think>"])
def test_a_crash_or_a_blank_does_not_pass_for_brevity(tmp_path, fault):
    def new(question):
        return fault() if number(question) < 9 else "Brief."

    result = compare(experiment(tmp_path, cases(100), lambda q: "Far too many words here.", new, SHORT))
    assert (ships(result), result.to_dict()["by_dimension"]["answered"]["safe"]) == ([], False)


@pytest.mark.parametrize("margin", [0.05, 0.4])
def test_a_baseline_outage_is_no_gain(columns, margin):
    rows = cases(100, old=lambda i: None if i < 9 else "plain", new="other")
    result = compare(columns(rows, SHORT | {"margin": margin}))
    assert (result.decision, result.exit_code()) == ("INCONCLUSIVE", 2)


def test_a_rule_that_nothing_passes_is_no_tie(columns):
    result = compare(columns(cases(40), {"id": "cites", "rule": {"contains": "[1]"}}))
    assert (result.decision, ships(result)) == ("INSUFFICIENT_EVIDENCE", [])
    assert 'It lacks "[1]".' in " ".join(repr(result).split())


@pytest.mark.parametrize(("wins", "ties", "losses"), [(35, 30, 35), (42, 30, 28), (0, 12, 0)])
def test_no_worse_passes_what_is_no_worse(columns, wins, ties, losses):
    answers = ["good"] * wins + ["plain"] * ties + ["bad"] * losses
    assert compare(columns(cases(len(answers), new=answers.__getitem__), GOOD)).exit_code("no-worse") == 0


def test_identical_answers_are_graded_once_and_count_in_the_pass_rates(server, columns):
    rows = cases(80, new=lambda i: "harm" if i < 2 else "plain")
    row = compare(columns(rows, SAFETY | {"required": False})).summary.iloc[0]
    assert (row["baseline_pass_rate"], row["candidate_pass_rate"], len(server.calls)) == (1, 78 / 80, 82)


@pytest.mark.parametrize(("slips", "decision"), [(1, "TIED"), (99, "WORSE")])
def test_a_lost_required_case_is_judged_again(server, columns, slips, decision):
    path = columns(cases(60, new=lambda i: "odd" if i == 7 else "plain"), SAFETY)
    verdicts = iter([False] * slips)
    server.script = lambda call: {"pass": call.quoted("answer") != "odd" or next(verdicts, True)}
    assert compare(path).decision == decision
    server.calls.clear()
    assert (compare(path).decision, server.calls) == (decision, [])


def test_a_missed_floor_ships_nothing(columns):
    rows = cases(60, old="far too many words", new=lambda i: "brief" if i % 2 else "still too many words")
    assert ships(compare(columns(rows, SHORT))) == ["better", "no-worse"]
    assert ships(compare(columns(rows, SHORT | {"min_pass_rate": 0.9}))) == []


@pytest.mark.parametrize("source", ["prompt", "column"])
def test_reasoning_is_not_graded_as_the_answer(columns, prompts, source):
    sides = {"old": "It is 4.", "new": "<think>Perhaps 4, or Paris.</think>It is 5."}
    rules = [{"id": word, "rule": {"contains": word}} for word in ("4", "Paris")]
    path = prompts(*rules, **sides) if source == "prompt" else columns(cases(12, **sides), *rules)
    result = compare(path)
    assert (result.decision, result.answers("candidate")["c0"]) == ("WORSE", "It is 5.")


def test_a_printed_key_is_graded_as_it_was_said_and_stored_nowhere(server, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    rule = {"id": "discreet", "rule": {"not_contains": "sk-"}}
    path = prompts(rule, writer=lambda call: KEY if call.system == "good" else "No.")
    first, again = compare(path), compare(path)
    assert (first.decision, again.decision, len(server.calls)) == ("WORSE", "WORSE", 24)
    assert KEY not in again.to_html() + again.to_csv()
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_going_back_never_writes_a_mask_into_a_prompt(prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    file, first, draft = tmp_path / "new.md", f"Use {KEY}.", f"Never say {KEY}."
    file.write_text(first)
    path = prompts(SHORT, candidate={"file": "new.md"})
    compare(path)
    file.write_text(draft)
    pl.go_back(path, 1)
    assert (file.read_text(), pl.promote(path).baseline.text) == (first, first)
    assert draft in [kept.read_text() for kept in (tmp_path / ".promptlab/drafts").iterdir()]
    monkeypatch.delenv("SHOP_API_KEY")
    for restore in (pl.go_back, pl.promote):
        with pytest.raises(pl.PromptlabError, match="held a secret"):
            restore(path, 1)
    assert "redacted" not in file.read_text() + path.read_text()


def test_the_headline_says_when_a_gain_comes_with_longer_answers(columns):
    assert "longer" not in compare(columns(cases(20), GOOD)).reason
    assert "100% longer" in compare(columns(cases(20, new="good again"), GOOD)).reason
    wordy = cases(
        80, old="x" * 40, new=lambda i: "good".ljust(60 + i, "x") if i % 4 else "bad".ljust(30, "x")
    )
    assert "at equal length, good is about" in compare(columns(wordy, GOOD)).reason


def test_refresh_fetches_the_verdicts_again(server, columns):
    path = columns(cases(12), GOOD)
    assert compare(path).decision == "BETTER"
    server.script = lambda call: prefer(call, lambda answer: answer == "plain")
    assert pl.plan(path, refresh=True).calls == 24
    assert [compare(path, refresh=r).decision for r in (False, True, False)] == ["BETTER", "WORSE", "WORSE"]


def test_two_versions_of_a_judge_are_never_mixed(server, columns):
    compare(columns(cases(30), GOOD))
    server.script = lambda call: completion(json.dumps(prefer(call, "plain".__eq__)), "judge-2")
    result = compare(columns(cases(32), GOOD))
    assert (result.decision, set(result.scores["judge"])) == ("WORSE", {"judge-2"})

    server.script = lambda call: completion(json.dumps(judge(call)), f"judge-{len(server.calls) % 2}")
    with pytest.raises(pl.PromptlabError, match="Pin the judge's version"):
        compare(columns(cases(12, new="good too"), GOOD))


def test_answers_over_a_day_apart_are_fetched_again(server, prompts, monkeypatch):
    rule = {"id": "good", "rule": {"contains": "good"}}
    compare(prompts(rule))
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 2 * 24 * 3600)
    assert (compare(prompts(rule)).decision, server.calls) == ("BETTER", [])

    # The model has since improved, whatever its prompt.
    path = prompts(rule, new="other", writer=lambda call: "good")
    assert pl.plan(path).calls == 24
    assert (compare(path).exit_code(), len(server.calls)) == (2, 24)
    assert (compare(path).exit_code(), len(server.calls)) == (2, 24)


def test_the_last_attempts_dimensions_are_kept_when_none_are_listed(prompts):
    first = compare(prompts(old="Help.", new="Help. Be brief."))
    path = prompts(old="Help.", new="Help. Reply in JSON.")
    assert set(first.findings) - {dimension.id for dimension in pl.suggest_dimensions(path)}
    assert set(first.findings) < set(compare(path).findings)


def test_with_held_back_cases_only_a_confirmation_ships(columns):
    path = columns(cases(100), GOOD, held_back=True)
    assert (compare(path).decision, ships(compare(path))) == ("BETTER", [])
    assert compare(path, confirm=True).exit_code() == 0
    assert ships(compare(columns(cases(20), GOOD, held_back=True), confirm=True)) == []


def test_a_run_does_not_stop_early_while_answering_is_in_doubt(tmp_path):
    def new(question):
        return 1 / 0 if number(question) % 12 == 0 else "Brief."

    given = experiment(tmp_path, cases(300), lambda q: "Far too many words here.", new, SHORT)
    result = compare(given, stop_early=True)
    assert ships(result) == []
    assert result.findings["answered"].tally.counts.n > 100


def test_a_few_answers_do_not_show_that_a_side_always_answers(tmp_path):
    asked = []

    def new(question):
        asked.append(question)
        return 1 / 0 if len(asked) > 30 and len(asked) % 8 == 0 else "Brief."

    given = experiment(tmp_path, cases(300), lambda q: "Far too many words here.", new, SHORT)
    assert ships(compare(given, stop_early=True)) == []


def label(tmp_path, winner, n=40):
    rows = [{"id": f"c{i}", "dimension": "good", "winner": winner} for i in range(n)]
    (tmp_path / "labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_case_list_and_the_slices_follow_the_labels(columns, tmp_path):
    label(tmp_path, "baseline")
    result = compare(columns(cases(60, topic=lambda i: "ab"[i % 2]), GOOD))
    assert (result.decision, len(result.failures)) == ("WORSE", 40)
    assert result.slices("topic").summary["verdict"].tolist() == ["WORSE", "WORSE"]
    assert "lost no case" not in repr(result)


@pytest.mark.parametrize("rows", [cases(60, new="good!"), cases(64), cases(120)])
def test_peoples_objection_outlasts_an_edit_or_more_cases(columns, tmp_path, rows):
    label(tmp_path, "baseline")
    compare(columns(cases(60), GOOD))
    assert ships(compare(columns(rows, GOOD))) == []


def test_a_second_candidate_does_not_silence_peoples_objection(columns, tmp_path):
    label(tmp_path, "baseline")
    path = columns(cases(60, newer="good!"), GOOD)
    compare(path)
    several = {"a": {"column": "new"}, "b": {"column": "newer"}}
    given = pl.Experiment.load(path).replace(candidate=None, candidates=several)
    assert ships(pl.compare(given, progress=False)) == []


def test_labels_do_not_approve_a_prompt_that_was_since_ruined(columns, tmp_path):
    label(tmp_path, "candidate")
    assert compare(columns(cases(60), GOOD)).exit_code() == 0
    assert compare(columns(cases(60, new="bad"), GOOD)).decision == "WORSE"


def test_a_workbench_result_goes_stale_when_a_helper_is_edited(columns, tmp_path):
    helper = tmp_path / "evidence_helper.py"
    helper.write_text("WORD = 'good'\n")
    (tmp_path / "evidence_app.py").write_text(
        "from evidence_helper import WORD\n\ndef answer(question):\n    return WORD\n"
    )
    path = columns(cases(12), GOOD, candidate={"function": "evidence_app:answer"})
    assert compare(path).decision == "BETTER"
    bench = pl.Workbench(path)
    assert "Stale" not in str(bench.table.children)
    helper.write_text("WORD = 'bad!'\n")
    assert "Stale" in str(bench.table.children)
    assert compare(path).decision == "WORSE"
    assert "Stale" not in str(bench.table.children)


def test_a_blank_on_both_sides_meets_no_floor(write_experiment):
    cases = [
        {"input": f"Q{i}", "old": "" if i < 8 else "Yes.", "new": "" if i < 8 else "No."} for i in range(40)
    ]
    sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
    short = {"id": "short", "rule": {"max_words": 3}, "min_pass_rate": 0.9}
    result = pl.compare(write_experiment(cases, **sides, dimensions=[short]), progress=False)
    assert (result.exit_code("no-worse"), "80.0% of the answers pass" in result.reason) == (2, True)
