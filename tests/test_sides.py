"""Sides on different models, their cost and latency, and one prompt alone."""

import asyncio
import json
import os
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scripted import completion, prefer
from test_compare import GOOD, QUALITY, asked, compare, stored_answers
from test_pairwise import run_cli  # noqa: F401

import promptlab as pl
from promptlab.stats.ratio import ratio_interval

COST = {"id": "cost", "measure": "cost"}


def priced(server, name, rate, **more):
    return server.model(name, input_cost_per_token=rate, output_cost_per_token=rate, **more)


def by_model(call):
    """Every model but "tiny" answers well."""
    if call.model == "judge":
        return prefer(call, lambda answer: "good" in answer)
    return f"{'bad' if call.model == 'tiny' else 'good'} {call.user}"


def swap(server, models, **keys):
    server.script = server.script or by_model
    baseline = {"text": "Help.", "model": priced(server, "large", 1e-5)}
    return {
        "baseline": baseline,
        "candidate": {"text": "Help.", "model": models},
        "dimensions": [GOOD, COST],
    } | keys


def test_a_cheaper_model_is_no_worse_and_its_saving_is_a_gain(server, write_experiment):
    path = write_experiment(20, **swap(server, priced(server, "small", 1e-6)))
    result = compare(path)
    found = result.to_dict()
    cost = found["by_dimension"]["cost"]
    assert (result.decision, cost["verdict"], cost["safe"]) == ("BETTER", "BETTER", True)
    assert [cost["ratio"], *cost["ratio_ci95"], cost["baseline_value"]] == pytest.approx(
        [0.1, 0.1, 0.1, 0.0012]
    )
    assert found["sides"]["candidate"] | {"latency_p50": 0, "latency_p95": 0} == pytest.approx(
        {
            "model": "openai/small",
            "cost_per_case": 0.00012,
            "output_tokens": 20,
            "latency_p50": 0,
            "latency_p95": 0,
        }
    )
    assert "(90% cheaper)" in repr(result)
    assert "openai/large → openai/small" in repr(pl.diff_prompts(path))
    assert "Quality against cost" in result.to_html()
    assert pl.load_run(path).to_dict() == found
    assert pl.analyze(result.judgments).to_dict()["by_dimension"] == found["by_dimension"]


def test_a_dearer_candidate_does_not_ship(server, write_experiment):
    result = compare(write_experiment(20, **swap(server, priced(server, "huge", 14e-5))))
    assert (result.decision, result.exit_code("no-worse")) == ("WORSE", 2)
    assert "14.0 times as much" in repr(result)


def test_a_grid_shares_the_baseline_and_the_cheapest_safe_candidate_leads(server, write_experiment, tmp_path):
    rates = {"tiny": 1e-7, "small": 1e-6, "medium": 3e-6}
    for name in ("a.md", "b.md"):
        (tmp_path / name).write_text(name)
    grid = {"file": ["a.md", "b.md"], "model": [priced(server, *each) for each in rates.items()]}
    path = write_experiment(30, **swap(server, None, candidate=grid, dimensions=[GOOD]))
    result = compare(path, require="no-worse")
    assert list(result.by_candidate) == [f"{file} on {model}" for file in "ab" for model in rates]
    assert (result.candidate, result.exit_code(), len(asked(server, "large"))) == ("a on small", 0, 30)
    assert (result["a on tiny"].decision, result.exit_code("better")) == ("WORSE", 2)


@pytest.mark.parametrize(
    ("side", "names"),
    [
        ({"file": ["x/v.md", "y/v.md"]}, ["x/v.md", "y/v.md"]),
        ({"text": "", "model": ["a/m", "b/m"]}, ["a/m", "b/m"]),
        ({"text": "", "model": [{"name": "m", "seed": n} for n in (1, 2)]}, ["seed 1", "seed 2"]),
        ({"file": ["v.md"], "model": "m"}, ["candidate"]),
    ],
)
def test_candidates_are_named_by_what_sets_them_apart(side, names):
    assert list(pl.Experiment(cases="c.csv", candidate=side).contenders) == names


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"baseline": {"file": ["a", "b"]}}, "one baseline"),
        ({"candidate": {"text": "", "model": []}}, "is empty"),
        ({"candidate": {"text": "", "model": ["m", "m"]}}, "twice"),
        ({"candidate": {"column": "new", "model": "m"}}, "only a prompt"),
        ({"dimensions": [COST | {"required": True}]}, "takes no rule"),
        ({"dimensions": [COST]}, "come from a column"),
        ({"dimensions": [COST], "baseline": {"text": "", "model": "openai/unheard-of"}}, "price of"),
    ],
)
def test_what_cannot_be_compared_stops_before_any_call(write_experiment, keys, message):
    with pytest.raises(pl.PromptlabError, match=message):
        compare(write_experiment(**stored_answers(2) | keys))


def test_a_judge_that_competes_is_called_out(server, write_experiment):
    server.script = lambda call: prefer(call, len) if call.quoted("answer_A") else call.model
    result = compare(write_experiment(3, **swap(server, priced(server, "sm", 1e-6), dimensions=[QUALITY])))
    assert "competing models, that of baseline" in " ".join(result.audit.warnings)


def test_a_server_that_takes_one_call_at_a_time_favours_neither_side(server, write_experiment):
    slot = asyncio.Lock()

    async def script(call):
        async with slot:
            await asyncio.sleep(0.004)
        return "good"

    server.script = script
    sides = {"baseline": {"text": "Old"}, "candidate": {"text": "New"}}
    timed = [{"id": "latency", "measure": "latency"}]
    compare(write_experiment(40, **sides, model=server.model("m", concurrency=2), dimensions=timed))
    firsts = {}
    for call in server.calls:
        firsts.setdefault(call.user, call.system)
    assert 10 <= list(firsts.values()).count("Old") <= 30


def test_a_cached_answer_is_not_timed_against_a_fresh_one(server, write_experiment):
    server.script = lambda call: "good"
    keys = {
        "baseline": {"text": "Old"},
        "model": server.model("m"),
        "dimensions": [{"id": "t", "measure": "latency"}],
    }
    runs = [compare(write_experiment(5, candidate={"text": text}, **keys)) for text in ("A", "B", "B")]
    assert [run.about.spend["calls"] for run in runs] == [10, 10, 0]


def test_a_function_has_its_usage_counted_or_an_unknown_cost(tmp_path, monkeypatch):
    def whole(question):
        return json.loads(completion("good", "gpt-4o-mini").text)

    monkeypatch.chdir(tmp_path)
    keys = stored_answers(12) | {"baseline": whole, "candidate": lambda question: "good"}
    sides = compare(pl.Experiment(**keys, dimensions=[GOOD])).to_dict()["sides"]
    assert (sides["baseline"]["cost_per_case"] > 0, sides["candidate"]["cost_per_case"]) == (True, None)
    unknown = compare(pl.Experiment(**keys, dimensions=[GOOD, COST]))
    assert (unknown.exit_code("no-worse"), "cost is unknown" in unknown.outage) == (1, True)
    assert json.dumps(unknown.to_dict(), allow_nan=False) and "cost unknown" in unknown.to_html()


@pytest.mark.parametrize(("shared", "old", "new"), [(0, 1, 1), (1, 0.3, 0.3), (1, 0.3, 0.8), (0.5, 0.2, 0.6)])
def test_the_ratios_interval_covers_on_skewed_amounts(shared, old, new):
    """Amounts are log-normal: a part that a case has on both sides, and a part of each side's own."""
    rng, truth, hits = np.random.default_rng(0), np.exp((new**2 - old**2) / 2), []
    for _ in range(2000):
        case, one, other = rng.lognormal(0, [[shared], [old], [new]], (3, 30))
        low, high = ratio_interval(case * one, case * other)(0.025)
        hits.append(low <= truth <= high)
    assert 0.93 <= np.mean(hits) <= 0.99


def mostly_right(n=40, wrong=8, **keys):
    cases = [
        {"id": i, "input": f"Q{i}", "old": "bad", "new": "bad" if i < wrong else "good"} for i in range(n)
    ]
    return {"cases": cases, "candidate": {"column": "new"}} | keys


@pytest.mark.parametrize(
    ("limit", "code"),
    [({}, 0), ({"min_pass_rate": 0.8}, 0), ({"min_pass_rate": 0.81}, 2), ({"required": True}, 2)],
)
def test_one_prompt_is_scored_against_its_floor(write_experiment, run_cli, limit, code):  # noqa: F811
    words = {"id": "words", "measure": "words"}
    path = write_experiment(**mostly_right(dimensions=[GOOD | limit, words, QUALITY]))
    found, out, _ = run_cli("score", path, "--json", "--html", path.with_suffix(".html"))
    printed = json.loads(out)
    good = printed["by_dimension"]["good"]
    assert (found, good["pass_rate"], printed["by_dimension"]["words"]["value"]) == (code, 0.8, 1)
    assert good["ci95"] == pytest.approx([0.66, 0.90], abs=0.01)
    assert [failure["id"] for failure in printed["failures"]] == list("01234567")
    assert "Not applied" in printed["notes"][0]
    assert pl.load_run(path).to_dict() == pl.score(path, progress=False).to_dict() == printed
    assert (len(pl.history(path)), "good 80%" in repr(pl.history(path))) == (1, True)


def test_a_judge_scores_one_answer_against_its_reference(server, write_experiment):
    server.script = lambda call: {"reason": "So.", "pass": call.quoted("reference") != "Fact 3"}
    correct = {"id": "correct", "description": "Agrees with the reference."}
    path = write_experiment(10, candidate={"column": "input"}, judge=server.model("j"), dimensions=[correct])
    assert pl.plan_score(path).calls == 10
    assert pl.score(path, progress=False).failures["id"].tolist() == ["c3"]


def test_blanks_meet_no_floor_when_one_prompt_is_scored(write_experiment):
    keys = mostly_right(dimensions=[{"id": "short", "rule": {"max_words": 3}, "min_pass_rate": 0.9}])
    keys["cases"] = [case | {"new": ""} if case["id"] < 5 else case for case in keys["cases"]]
    with pytest.raises(AssertionError, match=r"87\.5% of the answers pass"):
        pl.score(write_experiment(**keys), progress=False).check()


def test_a_case_that_both_sides_fail_is_listed(write_experiment):
    result = compare(write_experiment(**mostly_right(baseline={"column": "old"}, dimensions=[GOOD])))
    assert (len(result.failures), result.still_failing["id"].tolist()) == (0, list("01234567"))
    assert "Both sides fail a dimension on 8 cases" in result.to_html()


def test_check_and_junit_follow_the_requirement(write_experiment, run_cli, tmp_path):  # noqa: F811
    path = write_experiment(**stored_answers(20, old="good {}"), dimensions=[GOOD])
    compare(path).check("no-worse")
    with pytest.raises(AssertionError, match=r'not meet "better"\.\nTIED'):
        compare(path).check()
    for require, failures in (("better", "1"), ("no-worse", "0")):
        run_cli("compare", path, "--require", require, "--junit", tmp_path / "r.xml")
        assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == failures


def test_a_dotenv_gives_keys_and_the_real_environment_wins(write_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"REAL_KEY": "real"})
    path = write_experiment(**stored_answers(2))
    for value in ("mistyped", "corrected"):
        (tmp_path / ".env").write_text(f"REAL_KEY=file\nexport OWN_KEY='{value}'\n", encoding="utf-8-sig")
        pl.Experiment.load(path)
        assert os.environ == {"REAL_KEY": "real", "OWN_KEY": value}


def test_ci_commands_and_links_in_answers_stay_text(write_experiment, run_cli, tmp_path):  # noqa: F811
    hostile = "##[error]x ##vso[task.complete]\n::error::y www.example.com https://example.com a@example.com"
    keys = stored_answers(12, old="good {}", new=hostile)
    path = write_experiment(**keys, dimensions=[GOOD], intent=hostile)
    shown = run_cli("compare", path, "--markdown", tmp_path / "r.md")[1]
    keys["dimensions"] = [{"id": hostile, "rule": {"contains": "good"}}]
    printed = run_cli("compare", write_experiment(**keys), "--json")[1]
    assert "task.complete" in shown and list(json.loads(printed)["by_dimension"]) == [hostile]
    assert not [sign for sign in ("##[", "##vso[", "\n::") if sign in shown + printed]
    page = MarkdownIt().render((tmp_path / "r.md").read_text())
    assert not [link for link in ("www.example", "https://", "a@example") if link in page]
