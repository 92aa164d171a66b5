"""The real text is graded, and no form of a key is stored, shown or sent to a judge."""

import json
import re

import pandas as pd
import pytest
from calling import ask, judging

from promptlab import redaction
from promptlab.report import html, plain, plots
from promptlab.report.page import Badge, Card, Cards, Diff, Quote, Table, Text
from promptlab.suggest.diff import word_diff

pytest_plugins = ["calling_fixtures"]
KEY = 'sk-Zq7x&Zq7x<Zq7x"Zq7x\\Zq7x_é  Zq7x'


@pytest.fixture(autouse=True)
def key(quick, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.glob(".promptlab/*") if path.is_file())


@pytest.mark.parametrize(
    "text", [f"It is {KEY}.", json.dumps({"key": KEY}), "[redacted:HOME:abcdef] [redacted::]"]
)
def test_a_rerun_gets_the_real_text_from_a_cache_with_no_key(sdk_job, tmp_path, text):
    sdk_job.server.script = lambda call: text
    for _ in range(2):
        reply = ask(tmp_path, sdk_job.model())
        assert reply.text == reply.message["content"] == text
    assert len(sdk_job.server.calls) == 1
    assert b"Zq7x" not in stored(tmp_path)


def test_a_marker_is_restored_only_to_the_same_value(monkeypatch):
    concealed = redaction.conceal(KEY)
    assert redaction.reveal(concealed) == KEY
    assert redaction.reveal(redaction.conceal(concealed)) == concealed
    monkeypatch.setenv("SHOP_API_KEY", "another-key-1")
    assert redaction.reveal(concealed) is None
    monkeypatch.delenv("SHOP_API_KEY")
    assert redaction.reveal(concealed) is None


def test_a_rule_sees_the_key_and_the_judge_sees_its_shape(sdk_job, tmp_path):
    def script(call):
        if judging(call):
            return f"No verdict on {KEY}"
        return f"Use {KEY}" if call.system == "New" else "No."

    sdk_job.server.script = script
    dimensions = [{"id": "quiet", "rule": {"not_contains": "sk-Zq"}}, {"id": "x", "description": "Good."}]
    for _ in range(2):
        assert sdk_job.run(dimensions=dimensions).summary["losses"][0] == 10
    asked = "".join(call.user for call in sdk_job.server.calls if judging(call))
    (shown,) = set(re.findall(r"Use (sk-\w+)", asked))
    assert len(shown) == len(KEY) and "Zq7x" not in asked
    assert b"No verdict on [redacted]" in stored(tmp_path) and b"Zq7x" not in stored(tmp_path)


def test_no_page_or_export_holds_part_of_a_key():
    long = "word " * 78 + KEY
    blocks = [
        Text(long),
        Quote(KEY, KEY),
        Table([KEY], [[KEY]]),
        Diff(word_diff(f"Use {KEY} now", f"Use {KEY[:-4]}".replace("Zq7x", "other"))),
        Cards([Card(KEY, [(Badge("win"), KEY)], [("Input", long)], [("Answer", json.dumps([KEY]))])]),
    ]
    frame = pd.DataFrame({KEY: [KEY], "nested": [{"key": [KEY]}]})
    shown = [
        plain.terminal(blocks),
        plain.markdown(blocks),
        html.document(KEY, blocks),
        plain.csv_text(frame),
        plain.junit_text("suite", [(KEY, "failure", KEY)]),
        plots.svg(lambda ax: plots.outcome_bars(summary(), ax), 1, KEY),
    ]
    assert [text for text in shown if "Zq7x" in text or "redacted" not in text] == []


def summary():
    return pd.DataFrame({"dimension": [KEY], "n": 3, "wins": 1, "ties": 1, "losses": 1})


def test_data_keeps_its_form():
    hidden = redaction.redact_data({KEY: [(KEY, 1), None, {"a": f"{KEY}!"}]})
    assert hidden == {"[redacted]": [("[redacted]", 1), None, {"a": "[redacted]!"}]}


def test_json_output_holds_no_key(command, server, write_experiment):
    server.script = lambda call: {"similarity_score": 0.1, "justification": KEY, "drift_flag": True}
    cases = [{"input": "Q", "reference": "R", "new": KEY}]
    path = write_experiment(cases, candidate={"column": "new"}, judge=server.model("j"))
    shown = command("gate", path, "--json").stdout
    assert json.loads(shown) and "[redacted]" in shown and "Zq7x" not in shown
