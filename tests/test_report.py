"""Results in every form that they are shown in."""

import csv
import io
import re
from html.parser import HTMLParser

import pytest
import shop
from conftest import ROOT
from markdown_it import MarkdownIt
from scripted import failure

import promptlab as pl
from promptlab.report import plain
from promptlab.report.page import Facts, Quote, Text


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def result(server, write_experiment):
    def script(call):
        broken = "Be curt." in call.system and call.user == "Question 7"
        return failure(400, "The context length is exceeded.") if broken else shop.script(call)

    server.script = script
    return pl.compare(write_experiment(**shop.keys(server, intent="Be <u>quick</u>.")), progress=False)


def test_the_report_has_its_parts_in_order(result):
    text = Parsed(result.to_html()).text
    parts = [
        "MIXED",
        "95% interval",
        "Be <u>quick</u>.",
        "Be curt.",
        "did worse",
        "lack an answer or a grade",
        "context length",
    ]
    parts += ["First answer won", "Method", "hash", "replied as writer", "new calls"]
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_a_case_that_only_the_candidate_failed_comes_first(result):
    assert result.failures["id"].iloc[0] == "<i>$7$"


@pytest.mark.parametrize("form", ["report", "notebook", "markdown"])
def test_markup_stays_text(result, form):
    html = {
        "report": result.to_html,
        "notebook": result._repr_html_,
        "markdown": lambda: MarkdownIt().enable("table").render(result.to_markdown()),
    }[form]()
    page = Parsed(html)
    assert shop.HOSTILE in page.text and shop.ODD_DIMENSION in page.text and "<i>$0$" in page.text
    assert not {"img", "u", "a"} & set(page.tags)
    assert page.tags.count("script") == (form == "report")


def test_frames_are_not_typeset(result):
    for frame in (result.cases, result.outputs, result.summary, result.failures[["id", "candidate"]].head()):
        assert "mathjax_ignore" in frame._repr_html_()


def test_a_spreadsheet_runs_no_formula():
    cases = [
        {"id": f"-{i}", "input": "=1+1", "baseline": " @SUM(A1)", "candidate": "你好, 5"} for i in range(3)
    ]
    rows = [{"id": c["id"], "model_a": "baseline", "model_b": "candidate", "score": 1} for c in cases]
    row = next(csv.DictReader(io.StringIO(pl.analyze(rows, cases=cases).to_csv().removeprefix("\ufeff"))))
    assert [row[key] for key in cases[0]] == ["'-0", "'=1+1", "' @SUM(A1)", "你好, 5"]


def test_an_answer_cannot_steer_a_terminal_or_ci():
    text = "ok\x1b[2J\n::error::forged"
    shown = plain.terminal([Text(text), Facts([("Answer", text)]), Quote("Prompt", text), Text("::error::x")])
    assert "\x1b" not in shown and not re.search(r"(?m)^\s*::", shown)


def test_a_regression_that_the_average_hides_is_in_the_report():
    cases = [{"id": i, "input": f"Q{i}", "language": "de" if i < 20 else "en"} for i in range(100)]
    rows = [
        {"id": i, "model_a": a, "model_b": b, "score": float((a == "baseline") == (i < 20))}
        for i in range(100)
        for a, b in (("baseline", "candidate"), ("candidate", "baseline"))
    ]
    result = pl.analyze(rows, cases=cases)
    assert result.decision == "BETTER"
    assert dict(result.slices("language").summary[["value", "verdict"]].values) == {
        "de": "WORSE",
        "en": "BETTER",
    }
    assert re.search(
        "Slices that look worse.*Exploratory.*de.*WORSE", Parsed(result.to_html()).text, re.DOTALL
    )


def test_a_result_with_no_verdicts_still_shows():
    rows = [{"id": i, "model_a": "baseline", "model_b": "candidate", "score": None} for i in range(3)]
    text = Parsed(pl.analyze(rows).to_html()).text
    assert "INSUFFICIENT_EVIDENCE" in text and "nan" not in text


def test_a_judge_that_mostly_flips_is_not_met_with_more_cases():
    example = ROOT / "data" / "judged"
    result = pl.analyze(example / "tiny-judge.jsonl", cases=example / "cases.csv")
    assert "Next: use a better judge" in repr(result)


def stored(**keys):
    cases = [{"input": f"Why {n}?", "old": "A", "new": "B"} for n in range(40)]
    sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
    short = {"dimensions": [{"id": "short", "rule": {"max_words": 5}}]}
    return pl.Experiment(cases=cases, **sides, **short | keys)


def test_the_last_words_fit_what_was_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repr(pl.compare(stored(), require="no-worse")).endswith("the requirement of being no worse.")
    assert repr(pl.score(stored())).startswith("SCORED")
    with pytest.raises(pl.PromptlabError, match=r"`columns: \{reference: \.\.\.\}`"):
        pl.plan(stored(dimensions=[{"id": "team", "rule": {"label": "{{reference}}"}}]))


def test_a_run_in_which_every_call_failed_says_so_once(server, write_experiment):
    server.script = lambda call: failure(400, "No such thing.")
    told = repr(pl.compare(write_experiment(**shop.keys(server)), progress=False))
    assert told.count("No such thing") == 1 and len(told.splitlines()) < 12
