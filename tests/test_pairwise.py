"""`analyze` and `promptlab pairwise`: verdicts from any judge's rows."""

import json
from collections import Counter, defaultdict

import pytest
from test_statistics import FLIP, LOSS, MISSING, TIE, WIN, own_rows, rows_of

from benchmarks import accuracy
from promptlab import analyze, cli, compare
from promptlab.workflows import analysis

KEYS = {
    *("n", "n_missing", "candidate_win_rate", "baseline_win_rate", "tie_rate"),
    *("preference", "candidate_ci95", "verdict", "flip_rate"),
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """The command line inside this process, which spares a second of imports for each call."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["promptlab", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_llmbar_matches_the_published_counts(public_data, run_cli):
    folder = public_data / "llmbar"
    expected = json.loads((folder / "expected.json").read_text())
    right = {
        row["id"]: "win" if row["winner"] == "candidate" else "loss"
        for row in read_rows(folder / "labels.jsonl")
    }
    judges = accuracy.llmbar_judges(public_data)
    assert len(judges) == 6
    for judge in judges:
        path = folder / "comparisons" / f"{judge}.jsonl"
        printed = json.loads(run_cli("pairwise", "--comparisons", path, "--json")[1])["by_dimension"]
        result = analyze(path)
        nulls = Counter((row["dimension"], row["id"]) for row in read_rows(path) if row["score"] is None)
        assert printed.keys() == expected[judge].keys()
        for subset, want in expected[judge].items():
            got, outcomes = printed[subset], result.by_dimension[subset]
            unread = [count for (dimension, _), count in nulls.items() if dimension == subset]
            assert (got["n"] + got["n_missing"], got["n_missing"]) == (want["n"], len(unread))
            # The paper counts two unreadable replies as agreeing.
            assert got["wins"] + got["losses"] + unread.count(2) == want["same_in_both_orders"]
            assert got["flip_rate"] == got["tie_rate"]
            assert (outcomes["outcome"] == outcomes["id"].map(right)).sum() == want["correct_both"]
        first_won = sum(want["first_shown_wins"] for want in expected[judge].values())
        assert result.audit.position.first_rate == first_won / result.audit.position.n


def test_real_ties_are_told_from_flips(public_data):
    path, votes = public_data / "ja-vicuna" / "comparisons.jsonl", defaultdict(list)
    for row in read_rows(path):
        votes[row["id"]].append(row["score"] if row["model_a"] == "candidate" else 1 - row["score"])
    outcomes = analyze(path).outcomes.set_index("id")
    ties = outcomes[outcomes["outcome"] == "tie"]
    assert (
        set(ties.index[~ties["flipped"]]) == {c for c, both in votes.items() if both == [0.5, 0.5]} != set()
    )
    assert set(ties.index[ties["flipped"]]) == {c for c, both in votes.items() if both[0] != both[1]}


def test_a_whole_process_takes_openjudges_flags(command, tmp_path):
    names = {"baseline": "v1", "candidate": "v2"}
    rows = [
        {"id": r["id"], "model_a": names[r["model_a"]], "model_b": names[r["model_b"]], "score": r["score"]}
        for r in rows_of([WIN] * 24 + [TIE, FLIP] * 2 + [LOSS] * 2 + [MISSING])
    ]
    flags = ["--candidate", "v2", "--baseline", "v1", "--n-iter", 1000, "--json"]
    done = command("pairwise", "--comparisons", write_rows(tmp_path / "rows.jsonl", rows), *flags)
    printed = json.loads(done.stdout)
    overall = printed["by_dimension"]["overall"]
    assert (done.returncode, done.stderr) == (0, "")
    assert [printed[key] for key in ("decision", "candidate", "baseline")] == ["BETTER", "v2", "v1"]
    assert overall.keys() >= KEYS
    assert [overall[key] for key in ("n", "n_missing", "candidate_win_rate")] == [30, 1, 0.8]
    assert [overall[key] for key in ("preference", "flip_rate")] == pytest.approx([26 / 30, 2 / 30])


def test_the_self_test_passes_and_can_fail(run_cli, monkeypatch):
    assert run_cli("pairwise", "--self-test")[:2] == (0, "self-test OK\n")
    monkeypatch.setattr("promptlab.stats.verdicts.MIN_CASES", 5)
    assert analysis.self_test() == ["expected INSUFFICIENT_EVIDENCE, got BETTER"]
    assert run_cli("pairwise", "--self-test")[0] == 1


@pytest.mark.parametrize(
    ("rows", "decision", "codes"),
    [
        (rows_of([WIN] * 30), "BETTER", [0, 0]),
        (rows_of([TIE] * 30), "TIED", [2, 0]),
        (rows_of([LOSS] * 30), "WORSE", [2, 2]),
        (rows_of([FLIP] * 30), "INCONCLUSIVE", [2, 2]),
        (rows_of([WIN] * 30, "tone") + rows_of([LOSS] * 30, "facts"), "MIXED", [2, 2]),
        (rows_of([WIN] * 9), "INSUFFICIENT_EVIDENCE", [2, 2]),
        (rows_of([MISSING] * 30), "INSUFFICIENT_EVIDENCE", [2, 2]),
        (rows_of([WIN] * 30)[::2], "INSUFFICIENT_EVIDENCE", [2, 2]),
    ],
)
def test_exit_codes(run_cli, tmp_path, rows, decision, codes):
    line = ["pairwise", "--comparisons", write_rows(tmp_path / "rows.jsonl", rows)]
    text, printed = run_cli(*line), run_cli(*line, "--require", "no-worse", "--json")
    assert [text[0], printed[0]] == codes
    assert decision in text[1]
    assert json.loads(printed[1])["decision"] == decision


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([], [], "no comparisons"),
        (rows_of([WIN, (85, 0)]), [], 'line 3: "score" is "85"'),
        (rows_of([(True, 0)]), [], 'line 1: "score" is "true"'),
        ([{"id": 1, "score": 1}], [], 'no "model_a", "model_b"'),
        (rows_of([WIN]), ["--candidate", "v2"], 'It has "baseline", "candidate"'),
        (rows_of([WIN]), ["--candidate", "baseline"], 'both "baseline"'),
        (rows_of([WIN], model_b="other"), [], "no row compares"),
        (rows_of([WIN]), ["--n-iter", 0], "number of draws"),
        (rows_of([WIN]), ["--n-iter", "many"], "not a valid integer"),
        (rows_of([WIN]), ["--labels", "absent.jsonl"], "no such file"),
        (rows_of([WIN], format="promptlab-comparisons/3"), [], "Upgrade"),
        (own_rows([WIN], margin=5), [], 'line 1: "margin" is "5"'),
        (own_rows([WIN], required="maybe"), [], '"required" is'),
        (own_rows([WIN], sampling=["fixed"]), [], '"sampling" is'),
    ],
)
def test_bad_input_gets_one_message_and_exit_1(run_cli, tmp_path, rows, flags, message):
    code, out, error = run_cli("pairwise", "--comparisons", write_rows(tmp_path / "r.jsonl", rows), *flags)
    assert (code, out) == (1, "")
    assert message in error


def test_rows_about_other_pairs_and_other_tools_columns_are_ignored():
    rows = rows_of([WIN] * 21 + [LOSS] * 9)
    control = rows_of([FLIP] * 30, "control", model_a="baseline", model_b="baseline")
    third = rows_of([LOSS] * 30, model_b="third")
    noisy = [row | {"margin": 3, "required": True} for row in rows] + control + third
    assert analyze(noisy).to_dict() == analyze(rows).to_dict()


def test_exported_rows_read_back_to_the_same_verdicts(write_experiment, tmp_path):
    """The first gain would be confirmed alone, but not among three candidates."""
    cases = [
        {"id": i, "input": f"Q{i}", "old": "no" if i < 22 else "yes", "a": "yes" if i < 22 else "no"}
        | {"b": None if i == 0 else "yes", "c": "no" if i < 23 else "yes"}
        for i in range(32)
    ]
    sides = {"baseline": {"column": "old"}, "candidates": {name: {"column": name} for name in "abc"}}
    rule = {"id": "yes", "description": "Says yes.", "rule": {"contains": "yes"}}
    for required in (False, True):
        path = write_experiment(cases, **sides, dimensions=[rule | {"required": required}])
        result = compare(path, progress=False)
        result.to_comparisons(tmp_path / "rows.jsonl")
        for name in "abc":
            again = analyze(tmp_path / "rows.jsonl", name)
            assert again.to_dict()["by_dimension"] == result[name].to_dict()["by_dimension"]
            assert (again.decision, again.reason) == (result[name].decision, result[name].reason)
        assert result["a"].findings["yes"].raw.verdict == ("WORSE" if required else "BETTER")
        assert result["a"].decision == ("WORSE" if required else "INCONCLUSIVE")
