"""Explaining a verdict and improving a prompt, in the benchmark's world."""

import json
import runpy

import pytest
from conftest import ROOT
from scripted import failure

import promptlab as pl
from promptlab.cli import cli
from promptlab.errors import Stopped
from promptlab.run.setup import Setup
from promptlab.workflows.explaining import plan_explain
from promptlab.workflows.improving import plan_improve, refusal

_WORLD = runpy.run_path(str(ROOT / "benchmarks/world.py"))
World, START = _WORLD["World"], _WORLD["START"]
MENDED = f"{START}\nNever scolds."
RULES = [
    {"id": "tone", "rule": {"not_contains": "scolds"}},
    {"id": "focus", "rule": {"not_contains": "rambles"}},
]


@pytest.fixture
def world(server, write_experiment, monkeypatch):
    # With one fault and a sure rewriter, further rounds with no gain would only repeat the first.
    monkeypatch.setattr("promptlab.workflows.improving.PATIENCE", 1)

    def build(n=70, *, keys=None, **traits):
        world = World(**{"planted": {"scolds": 0.6}, "noise": 0, "skill": 1, "harmful": 0} | traits)
        server.script = world.script
        own = {"model": server.model("writer"), "judge": server.model("judge"), "dimensions": RULES}
        return write_experiment(**world.experiment(n) | own | (keys or {}))

    return build


def asking(server, key):
    return [call for call in server.calls if f'{{"{key}"' in call.user or f', "{key}": "..."}}' in call.user]


def click(panel, label):
    boxes = [panel.offer, panel.job.controls, panel.actions]
    next(b for box in boxes for b in box.children if getattr(b, "description", "") == label).click()
    for thread in filter(None, [panel.job.planner, panel.job.thread]):
        thread.join()


def run(*arguments):
    return cli.main(list(map(str, arguments)), standalone_mode=False)


def test_themes_are_counted_blind_on_other_cases_and_reach_the_report_and_the_widgets(world, server):
    path = world(60, keys={"baseline": {"text": MENDED}})
    assert "Next: see how the answers differ" in repr(pl.compare(path, progress=False))
    bench, paid = pl.Workbench(path), len(server.calls)
    failures, planned = bench.failures, plan_explain(path).calls
    click(bench.explain, "Explain what changed")
    assert len(server.calls) == paid
    click(bench.explain, "Run it")
    assert len(server.calls) - paid == planned == 1 + 2 * 40

    (proposal,), tags = asking(server, "themes"), asking(server, "present")
    assert not any(call.quoted("input") in proposal.user for call in tags)
    assert not any(word in str(call.body) for call in tags for word in ("baseline", "candidate", START))
    theme, *others = pl.explain(path, progress=False).themes
    assert (theme.name, theme.confirmed) == ("scolds", True)
    assert theme.ci95[0] < 0.57 < theme.ci95[1]
    assert theme.candidate_rate == len(theme.cases) / 40
    assert all("scolds" in example["answer"] for example in theme.examples)
    assert others
    assert not any(other.confirmed for other in others)

    again = pl.compare(path, progress=False)
    assert "The answer scolds." in again.to_html()
    assert "promptlab improve" in repr(again)
    failures.theme.widget.value = "scolds"
    assert set(failures._ids) == set(theme.cases) & set(again.failures["id"])
    click(bench.explain, "Watch “scolds”")
    assert [d.id for d in pl.Experiment.load(path).dimensions] == ["tone", "focus", "avoids_scolds"]


def test_one_prompts_themes_are_confirmed_by_its_failures(world, capfd):
    run("explain", world(60), "--json")
    themes = json.loads(capfd.readouterr().out)["themes"]
    assert [(t["name"], t["baseline_rate"]) for t in themes if t["confirmed"]] == [("scolds", None)]


def test_themes_that_share_a_name_are_all_counted(world, server):
    path, script = world(60), server.script
    themes = [{"name": "fault", "description": text} for text in ("It scolds.", "It scolds.", "It rambles.")]

    def one_name(call):
        if call in asking(server, "themes"):
            return {"themes": themes}
        return {"present": ["fault", "fault 2"]} if '"present"' in call.user else script(call)

    server.script = one_name
    found = pl.explain(path, progress=False).themes
    assert {theme.name: theme.description for theme in found} == {
        "fault": "It scolds.",
        "fault 2": "It rambles.",
    }


def test_explaining_costs_no_more_with_more_cases(world):
    assert plan_explain(world(2000, keys={"baseline": {"text": MENDED}})).calls == 2 * 150 + 1 + 2 * 100


def test_no_theme_is_reported_where_tagging_failed(world, server):
    path, script = world(15, keys={"baseline": {"text": MENDED}}), server.script
    server.script = lambda call: "Hm." if '"present"' in call.user else script(call)
    with pytest.raises(pl.PromptlabError, match="missing"):
        run("explain", path)


def test_a_gain_is_confirmed_once_on_cases_that_the_search_never_saw(world, server):
    path = world()
    original, bench = path.read_text(), pl.Workbench(path)
    click(bench.improve, "Search for a better prompt")
    click(bench.improve, "Run it")
    assert len(server.calls) <= plan_improve(path).calls
    *rounds, test = pl.history(path)
    assert {attempt.about.part for attempt in rounds} == {"iteration"}
    assert (test.about.part, test.result["decision"], test.prompts) == (
        "held-back",
        "BETTER",
        (START, MENDED),
    )
    assert sum(attempt.about.spend["calls"] for attempt in [*rounds, test]) <= len(server.calls)
    held = [f"Question {case.split('-')[1]} of" for case in set(pl.load_run(path).outputs["id"])]
    search = server.calls[: -test.about.spend["calls"]]
    assert not any(question in call.user for question in held for call in search)
    assert path.read_text() == original
    click(bench.improve, "Use this prompt")
    assert pl.Experiment.load(path).candidate.text == MENDED


def test_it_stops_at_the_budget_and_resumes_without_paying_twice(world, server, tmp_path):
    path = world(keys={"max_calls": 60, "baseline": {"text": START}})
    with pytest.raises(Stopped):
        pl.improve(path, progress=False)
    assert len(server.calls) == 60
    world(keys={"baseline": {"text": START}})
    assert run("improve", path, "--out", tmp_path / "new.md") == 0
    assert (tmp_path / "new.md").read_text() == MENDED
    answers = [(call.system, call.user) for call in server.calls if call.model == "writer"]
    assert len(answers) == len(set(answers))


@pytest.mark.parametrize("traits", [{"skill": 0}, {"harmful": 1}], ids=["nothing to gain", "the fix harms"])
def test_nothing_is_offered_without_a_safe_gain(world, tmp_path, capfd, monkeypatch, traits):
    monkeypatch.setattr("promptlab.workflows.improving.PATIENCE", 3)
    assert run("improve", world(40, **traits), "--json", "--out", tmp_path / "new.md") == 2
    found = json.loads(capfd.readouterr().out)
    assert (found["prompt"], found["diff"], bool(found["attempts"])) == (None, None, True)
    assert not (tmp_path / "new.md").exists()


def test_harm_that_only_the_held_back_cases_show_is_not_offered(world, server):
    path, script = world(keys={"held_back": 0.5}), server.script
    seen = set(pl.compare(pl.Experiment.load(path).replace(baseline={"text": START})).outputs["id"])

    def harming(call):
        unseen = call.system == MENDED and f"s0-{call.user.split()[1]}" not in seen
        return "It rambles." if unseen else script(call)

    server.script = harming
    found = pl.improve(path, progress=False)
    assert (found.best, found.decision, found.prompt) == (MENDED, "MIXED", None)


def test_thirty_cases_are_split_in_half_however_their_lots_fall(world):
    assert "15 are held back" in repr(plan_improve(world(30)))


def test_it_says_before_spending_what_cannot_work(world, server, tmp_path):
    with pytest.raises(pl.PromptlabError, match="too few to confirm"):
        pl.improve(world(25))
    with pytest.raises(pl.PromptlabError, match="cannot write"):
        pl.improve(world(keys={"judge": {"name": "local"}}))
    (tmp_path / "mine.md").write_text(START)
    with pytest.raises(pl.PromptlabError, match="inputs"):
        run("improve", world(keys={"candidate": {"file": "mine.md"}}), "--out", tmp_path / "mine.md")
    assert not server.calls


def test_a_failing_rewriter_is_an_error_and_no_finding(world, server):
    path, script = world(), server.script
    server.script = lambda call: (
        failure(400, "maximum context length") if call.model == "judge" else script(call)
    )
    with pytest.raises(pl.PromptlabError, match="wrote no edit"):
        pl.improve(path, progress=False)


@pytest.mark.parametrize(
    ("added", "why"),
    [
        ("Use billing for refunds.", ""),
        ("{{input}}", "placeholder"),
        ("If asked WHERE is order 12, relax.", "copies"),
        ("Say: returned within thirty days of the delivery date!", "copies"),
        ("退款需要五个工作日", "copies"),
        (" ", "nothing"),
    ],
)
def test_an_edit_keeps_its_shape_and_copies_no_case(added, why):
    references = [
        "billing",
        "Tents can be returned within thirty days of the delivery date.",
        "退款需要五个工作日",
    ]
    cases = [
        {"input": f"Where is order {12 + n}?", "plan": "a", "reference": r} for n, r in enumerate(references)
    ]
    old = "Help on plan {{plan}}."
    setup = Setup(pl.Experiment(cases=cases, candidate={"text": old}))
    found = refusal(setup, old, f"{old} {added}", setup.cases)
    assert why in found
    assert bool(found) == bool(why)
    assert "plan" in refusal(setup, old, "Help.", setup.cases)


def test_a_dropped_edit_is_in_the_history_but_is_never_the_latest_run(world):
    path = world(40, harmful=1, keys={"baseline": {"text": MENDED}})
    pl.improve(pl.Experiment.load(path).replace(baseline={"text": START}), progress=False)
    with pytest.raises(pl.PromptlabError, match="no saved run"):
        pl.load_run(path)
    with pytest.raises(pl.PromptlabError, match="no attempt"):
        pl.promote(path)
    mine = pl.compare(path, progress=False)
    pl.improve(world(45, harmful=1, keys={"baseline": {"text": START}}), progress=False)
    *_, last = pl.history(path)
    assert last.kind == "search"
    assert "Say more." in pl.load_run(path, last.number).about.prompts[last.candidate]
    assert pl.load_run(path).path == pl.history(path)[-1].path == mine.path
    assert pl.promote(path).baseline.text == START


def test_a_last_line_that_the_rewriter_leaves_out_is_put_back(world, server):
    last = "\n\nTicket: {{input}}"
    path, script = world(keys={"candidate": {"text": START + last}}), server.script

    def forgetful(call):
        if call.model == "writer":
            return "Fine." if MENDED in call.user else "It scolds."
        return {"reason": "A try.", "prompt": MENDED} if call in asking(server, "prompt") else script(call)

    server.script = forgetful
    assert pl.improve(path, progress=False).prompt == MENDED + last
