"""The command line: exit codes, clean JSON, and one clear message for bad input."""

import json
import os
import signal
from collections import Counter
from types import SimpleNamespace

import click
import pytest
from conftest import ROOT
from scripted import completion, failure
from test_compare import GOOD, QUALITY, fair, served, stored_answers

import promptlab as pl
from promptlab import cli
from promptlab.inputs.dimensions import Rule
from promptlab.inputs.editing import edit
from promptlab.inputs.settings import Model, Thresholds
from promptlab.inputs.sources import Source

REFERENCE = ROOT / "docs/reference.md"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def main(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return main


@pytest.mark.parametrize(
    ("n", "old", "new", "decision", "codes"),
    [
        (12, "bad", "good", "BETTER", [0, 0]),
        (12, "good", "bad", "WORSE", [2, 2]),
        (40, "good", "good too", "TIED", [2, 0]),
        (9, "bad", "good", "INSUFFICIENT_EVIDENCE", [2, 2]),
    ],
)
def test_exit_codes(run, write_experiment, n, old, new, decision, codes):
    path = write_experiment(**stored_answers(n, old, new), dimensions=[GOOD])
    better, no_worse = run("compare", path), run("compare", path, "--require", "no-worse", "--json")
    assert [better.code, no_worse.code] == codes
    assert json.loads(no_worse.out)["decision"] == decision
    assert decision in better.out


def test_a_whole_process_prints_only_json_whatever_a_function_prints(command, write_experiment, tmp_path):
    (tmp_path / "app.py").write_text("print('Loading')\ndef answer(q):\n    print(q)\n    return 'good 好'")
    path = write_experiment(
        **stored_answers(12) | {"candidate": {"function": "app:answer"}}, dimensions=[GOOD]
    )
    done = command("compare", path, "--json", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, json.loads(done.stdout)["by_dimension"]["good"]["n"]) == (0, 12)


def test_help_imports_nothing_that_a_run_needs(command):
    done = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert {name for name in imported if name.startswith("promptlab.")} == {
        "promptlab.cli",
        "promptlab.errors",
    }


def test_exports_are_written_and_the_rows_give_the_same_verdicts(run, server, write_experiment, tmp_path):
    path = write_experiment(12, **served(server))
    exports = ["--markdown", "out/r.md", "--csv", "r.csv", "--comparisons", "r.jsonl"]
    first = json.loads(run("compare", path, "--json", *exports).out)
    again = json.loads(run("pairwise", "--comparisons", "r.jsonl", "--json").out)
    assert again["by_dimension"] == first["by_dimension"]
    assert "BETTER" in (tmp_path / "out/r.md").read_text()
    assert "good. Question 11" in (tmp_path / "r.csv").read_text()


def test_a_dry_run_makes_no_call(run, server, write_experiment):
    path = write_experiment(3, **served(server, max_calls=5))
    plan = json.loads(run("compare", path, "--dry-run", "--json").out)
    assert (plan["calls"], "over the budget" in plan["notes"][0]) == (12, True)
    assert run("blame", path, "--dimension", "quality", "--dry-run").out.startswith("Up to 12 new calls")
    assert not server.calls


def test_blame_shows_its_cost_first(run, server, write_experiment):
    done = run("blame", write_experiment(12, **served(server)), "--dimension", "quality", "--json")
    assert (done.code, done.err[:18]) == (0, "Up to 48 new calls")
    assert [(e["text"], e["verdict"]) for e in json.loads(done.out)["edits"]] == [
        ("Say bad. → Say good.", "BETTER")
    ]


def test_when_every_call_fails_it_exits_1(run, server, write_experiment):
    server.script = lambda call: failure(400, "This exceeds the context length.")
    done = run("compare", write_experiment(12, **served(server)), "--json", "--require", "no-worse")
    assert (done.code, json.loads(done.out)["decision"]) == (1, "INSUFFICIENT_EVIDENCE")
    assert "context length" in done.err


def test_two_versions_of_the_model_give_no_verdict_until_refreshed(run, server, write_experiment):
    version = "writer-june"
    server.script = lambda call: completion(fair(call), version)
    path = write_experiment(12, **served(server, dimensions=[GOOD]))
    assert run("compare", path).code == 0
    version = "writer-july"
    edit(path, candidate={"text": "Be good"})
    mixed = run("compare", path, "--json")
    assert (mixed.code, mixed.out) == (1, "")
    assert all(word in mixed.err for word in ("writer-june", "writer-july", "--refresh"))
    assert [run("compare", path, "--refresh").code, run("compare", path).code] == [0, 0]


def test_a_key_in_a_case_is_not_printed_or_saved(run, write_experiment, monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_API_KEY", "open-sesame-42")
    keys = stored_answers(1, "good", "bad open-sesame-42")
    keys["cases"][0]["input"] = "Is it open-sesame-42?"
    shown = run("compare", write_experiment(**keys, dimensions=[GOOD])).out
    assert "Is it [redacted]?" in shown
    assert "sesame" not in shown + next(tmp_path.glob(".promptlab/runs/*/*")).read_text()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cases": "absent.csv"}, "absent.csv: no such file"),
        ({"cases": "broken.jsonl"}, "broken.jsonl line 2"),
        ({"cases": "twice.csv"}, 'twice.csv line 3: the id "1"'),
        ({"cases": 5}, "cases: name the file"),
        ({"cases": {"file": "a.csv"}}, "cases: name the file"),
        ({"cases": ["a.csv", "b.csv"]}, "cases: name the file"),
        ({"columns": {"input": "qestion"}}, '"qestion"'),
        ({"columns": {"inptu": "input"}}, '"inptu"'),
        ({"baseline": None}, "needs a `baseline`"),
        ({"candidate": {"file": "v9.md"}}, "v9.md: no such file"),
        ({"candidate": {"file": "empty.md"}}, "empty.md: the candidate prompt is empty"),
        ({"candidate": {"text": "{{plan}}"}}, 'no "plan" column, which the candidate prompt needs'),
        ({"candidate": {"column": "answr"}}, 'no "answr" column'),
        ({"candidate": {"function": "absent:answer"}}, 'candidate: cannot import "absent"'),
        ({"candidate": {"function": "faulty:answer"}}, "SyntaxError"),
        ({"instructions": "{{plan}}"}, "which `instructions` needs"),
        ({"dimensions": [QUALITY, {"id": "r", "rule": {"regex": "("}}]}, 'dimension "r": the regex'),
        ({"cases": "bare.csv", "dimensions": [QUALITY | {"grader": "reference"}]}, "have no reference"),
        ({"cases": "gap.csv", "dimensions": [QUALITY | {"grader": "reference"}]}, "gap.csv line 3: no ref"),
        ({"judge": "local"}, 'dimension "quality": the local judge'),
        ({"labels": "labels.csv"}, 'labels.csv line 2: the winner is "left"'),
        ({"max_cost": 1}, "price of openai/writer is unknown"),
    ],
)
def test_bad_input_gets_one_message_and_costs_no_call(run, server, write_experiment, tmp_path, keys, words):
    files = {
        "broken.jsonl": '{"input": "a"}\n{"input": \n{"input": "b"}\n',
        "twice.csv": "id,input\n1,a\n1,b\n",
        "bare.csv": "id,input\n1,a\n",
        "gap.csv": "input,reference\na,b\nc,\n",
        "labels.csv": "id,winner\nc1,left\n",
        "empty.md": "\n",
        "faulty.py": "def answer(",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    path = write_experiment(2, **served(server))
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    done = run("compare", path, "--json")
    assert (done.code, done.out, server.calls) == (1, "", [])
    assert (done.err[:7], done.err.count("\n"), words in done.err) == ("Error: ", 1, True), done.err


def test_a_missing_key_for_the_judge_costs_no_answers(run, server, write_experiment):
    judge = server.model("judge", api_key_env="PROMPTLAB_UNSET")
    done = run("compare", write_experiment(2, **served(server, judge=judge)))
    assert (done.code, "PROMPTLAB_UNSET" in done.err, server.calls) == (1, True, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compare experiment.yaml --html cases.jsonl/report.html", "Cannot write cases.jsonl/report.html"),
        ("gate experiment.yaml --save cases.jsonl/a/run.jsonl", "Cannot write"),
        ("compare experiment.yaml --html .", "is a directory"),
        ("compare experiment.yaml --require best", "'best' is not one of"),
        ("compare experiment.yaml --stop", "--stop-early"),
        ("compare absent.yaml", "no such file"),
        ("compare cases.jsonl", "cases.jsonl"),
        ("compare", "Missing argument"),
        ("pairwise", "Give --comparisons"),
        ("blame experiment.yaml", "--dimension"),
        ("accept experiment.yaml cases.jsonl", "not part of a run"),
        ("init cases.jsonl/new", "Cannot write"),
    ],
)
def test_a_wrong_command_exits_1_and_costs_no_call(run, server, write_experiment, arguments, words):
    write_experiment(2, **served(server))
    done = run(*arguments.split())
    assert (done.code, words in done.err, server.calls) == (1, True, []), done.err


def test_init_copies_a_working_example_and_overwrites_nothing(run, tmp_path):
    assert run("init", "new").code == 0
    prompt = tmp_path / "new/data/support/prompts/v2.md"
    prompt.write_text("Be brief. {{context}}")
    assert run("init", "new").out.startswith("Copied 0 files")
    assert prompt.read_text() == "Be brief. {{context}}"
    assert not list(tmp_path.rglob(".promptlab"))
    assert (
        json.loads(run("compare", "new/data/support/experiment.yaml", "--dry-run", "--json").out)["calls"]
        == 60
    )


def command_reference():
    """Each command with its options. Those that several commands share are described once."""
    commands, uses = [], Counter()
    for name, command in cli.cli.commands.items():
        usage = [name, *(p.human_readable_name for p in command.params if isinstance(p, click.Argument))]
        options = [p for p in command.params if isinstance(p, click.Option)]
        names = ", ".join(f"`{p.opts[0]}`" for p in options)
        commands.append(f"| `{' '.join(usage)}` | {command.get_short_help_str(200)} | {names} |")
        uses.update((p.opts[0], p.help) for p in options)
    lines = [
        "<!-- Generated: UPDATE_DOCS=1 pytest tests/test_cli.py -->\n",
        "| Command | Does | Options |\n| --- | --- | --- |",
        *commands,
        "\n`promptlab COMMAND --help` describes each option. Several commands share these:\n",
        "| Option | Meaning |\n| --- | --- |",
        *(f"| `{name}` | {text} |" for (name, text), n in uses.items() if n > 1),
    ]
    return "\n".join(lines) + "\n"


def test_the_reference_has_the_current_commands():
    expected = command_reference()
    written = REFERENCE.read_text().partition(expected.splitlines()[0])[0]
    if os.environ.get("UPDATE_DOCS"):
        REFERENCE.write_text(written + expected)
    assert REFERENCE.read_text() == written + expected


def test_the_reference_names_every_key_and_every_public_name(run, write_experiment):
    classes = (pl.Experiment, Source, Model, pl.Dimension, Rule, Thresholds)
    path = write_experiment(**stored_answers(1), dimensions=[GOOD])
    printed = [json.loads(run("compare", path, "--json", *more).out) for more in ([], ["--dry-run"])]
    result = pl.load_run(path)
    frames = (result.outputs, result.judgments, result.outcomes, result.summary)
    names = {*pl.__all__, *(key for settings in classes for key in settings.key_names())}
    names |= {key for keys in (*printed, printed[0]["by_dimension"]["good"], *frames) for key in keys}
    text = REFERENCE.read_text()
    assert [name for name in sorted(names) if f"`{name}`" not in text and f"`{name}(" not in text] == []


@pytest.mark.parametrize("target", ["cases.jsonl", "experiment.yaml"])
def test_an_export_never_replaces_an_input(run, write_experiment, tmp_path, target):
    path = write_experiment(**stored_answers(12, "bad", "good"), dimensions=[GOOD])
    before = (tmp_path / target).read_bytes()
    for arguments in (["compare", path, "--csv", target], ["gate", path, "--save", target]):
        ended = run(*arguments)
        assert ended.code == 1 and "inputs" in ended.err
    assert (tmp_path / target).read_bytes() == before
