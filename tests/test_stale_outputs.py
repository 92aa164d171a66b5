"""A run that fails leaves no file of an earlier run that passed."""

from xml.etree import ElementTree

import click
import pytest

from promptlab.cli import cli
from promptlab.errors import PromptlabError
from promptlab.report.plain import junit_text
from promptlab.workflows import gating

KINDS = ("html", "markdown", "csv", "junit")


def gate(path, *arguments):
    return cli.main(["gate", str(path), *map(str, arguments)], standalone_mode=False)


@pytest.fixture
def experiment(server, write_experiment):
    server.script = lambda call: {"similarity_score": 1, "justification": "Same.", "drift_flag": False}
    cases = [{"input": f"Q{i}", "reference": "R", "new": "R"} for i in range(10)]
    return write_experiment(cases, candidate={"column": "new"}, judge=server.model("j"))


@pytest.fixture
def outputs(experiment, tmp_path):
    arguments = [part for kind in KINDS for part in (f"--{kind}", tmp_path / f"out.{kind}")]
    assert gate(experiment, *arguments) == 0
    return arguments


@pytest.mark.parametrize("broken", ["experiment.yaml", "cases.jsonl", "interrupted"])
def test_a_failed_run_leaves_only_its_error(experiment, outputs, tmp_path, monkeypatch, broken):
    def interrupt(*arguments, **keys):
        raise KeyboardInterrupt

    if broken == "interrupted":
        monkeypatch.setattr(gating, "gate", interrupt)
    (tmp_path / broken).write_text("{")
    with pytest.raises((PromptlabError, click.Abort)):
        gate(experiment, *outputs)
    assert [path.name for path in tmp_path.glob("out.*")] == ["out.junit"]
    (case,) = ElementTree.parse(tmp_path / "out.junit").iter("testcase")
    assert broken.replace("interrupted", "Interrupt") in case.find("error").get("message")


@pytest.mark.parametrize("ending", ["", "}"])
@pytest.mark.parametrize("kind", ["csv", "junit"])
def test_an_input_is_never_removed(experiment, tmp_path, ending, kind):
    before = (tmp_path / "cases.jsonl").read_text()
    experiment.write_text(experiment.read_text() + ending)
    with pytest.raises(PromptlabError):
        gate(experiment, f"--{kind}", tmp_path / "cases.jsonl")
    assert (tmp_path / "cases.jsonl").read_text() == before


def test_junit_is_well_formed_whatever_an_id_holds():
    text = junit_text("gate", [("0\ufffe\uffff\x00\ud83d", "failure", "\ufffe\x0b")])
    assert ElementTree.fromstring(text.encode()).find(".//testcase").get("name").startswith("0\\ufffe")


def test_a_dry_run_shows_the_plan_and_leaves_results_alone(experiment, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gating, "plan_gate", lambda experiment: f"Plan of {experiment.name}", raising=False)
    (tmp_path / "out.junit").write_text("earlier")
    assert gate(experiment, "--dry-run", "--junit", tmp_path / "out.junit") == 0
    assert "Plan of experiment.yaml" in capsys.readouterr().out
    assert (tmp_path / "out.junit").read_text() == "earlier"
