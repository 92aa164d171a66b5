"""Stopping early, held-back cases, several candidates, the history and saved dimensions."""

import asyncio
import random
import shutil

import pytest
from test_compare import GOOD, QUALITY, asked, compare, fair, served, stored_answers

import promptlab as pl
from promptlab.inputs.editing import edit
from promptlab.inputs.library import library_path, save_dimensions, saved_dimensions
from promptlab.workflows.comparing import try_case
from promptlab.workflows.runs import go_back, promote


def mostly_better(call):
    """The candidate wins 60% of the cases and loses 10%."""
    if call.model == "judge":
        return fair(call)
    luck, new = random.Random(call.user).random(), "good" in call.system
    return f"{'good' if (luck < 0.6 if new else luck > 0.9) else 'bad'} {call.user}, {new}"


def test_stopping_early_is_cheaper_and_does_not_depend_on_the_order_of_replies(server, write_experiment):
    def jittered(seed):
        async def script(call):
            await asyncio.sleep(random.Random(f"{seed} {call.body}").random() / 20)
            return mostly_better(call)

        return script

    server.script = jittered(1)
    path = write_experiment(1000, **served(server))
    first = compare(path, stop_early=True)
    calls, n = len(server.calls), first.summary["n"][0]
    assert (first.decision, calls) == ("BETTER", 4 * n)
    assert calls <= 4000 / 10
    assert first.outcomes["id"].tolist() != [f"c{i}" for i in range(n)]
    assert compare(path, stop_early=True).summary.equals(first.summary)
    assert pl.load_run(path).summary.equals(first.summary)
    assert len(server.calls) == calls
    shutil.rmtree(path.parent / ".promptlab")
    server.script = jittered(2)
    assert compare(path, stop_early=True).judgments.equals(first.judgments)
    assert len(server.calls) == 2 * calls


def test_a_free_dimension_goes_on_while_answers_are_fetched(write_experiment):
    keys = stored_answers(120)
    for number, case in enumerate(keys["cases"]):
        case["old" if number % 2 else "new"] += "!"
    path = write_experiment(**keys, dimensions=[GOOD, {"id": "even", "rule": {"contains": "!"}}])
    early, whole = compare(path, stop_early=True).summary, compare(path).summary
    assert early[["n", "verdict"]].to_numpy().tolist() == [[120, "BETTER"], [120, "INCONCLUSIVE"]]
    assert early["ci_low"][0] <= whole["ci_low"][0]
    assert early["ci_low"][1] <= whole["ci_low"][1]


@pytest.mark.parametrize("dimension", [QUALITY, QUALITY | {"grader": "judge"}])
def test_a_second_attempt_pays_only_for_its_own_answers_and_their_judging(
    server, write_experiment, dimension
):
    path = write_experiment(5, **served(server, dimensions=[dimension]))
    compare(path)
    server.calls.clear()
    edit(path, candidate={"text": "Help.\nSay goodness."})
    try_case(path, "c3")
    assert len(server.calls) == 1
    compare(path)
    assert [call.system for call in asked(server, "writer")] == ["Help.\nSay goodness."] * 5
    assert all("goodness" in call.user for call in asked(server, "judge"))
    assert len(asked(server, "judge")) == (5 if dimension["grader"] == "judge" else 10)


def test_held_back_cases_are_apart_and_their_uses_are_counted(write_experiment):
    path = write_experiment(**stored_answers(60), dimensions=[GOOD], held_back=True)
    tried, confirmed = compare(path), compare(path, confirm=True)
    seen, held = set(tried.outcomes["id"]), set(confirmed.outcomes["id"])
    assert (seen & held, len(seen | held)) == (set(), 60)
    assert "Unconfirmed" in repr(tried)
    assert (tried.to_dict()["held_back_uses"], confirmed.to_dict()["held_back_uses"]) == (0, 1)
    assert "used 2 times" in " ".join(repr(compare(path, confirm=True)).split())
    assert pl.plan(path, confirm=True).n_cases == len(held)
    with pytest.raises(pl.PromptlabError, match="No case to iterate on"):
        try_case(path, min(held))
    more = stored_answers(90)
    more["cases"].reverse()
    grown = compare(write_experiment(**more, dimensions=[GOOD], held_back=True))
    assert (set(grown.outcomes["id"]) & (seen | held), grown.about.held_back_uses) == (seen, 2)


def test_a_run_on_all_the_cases_is_a_use_of_the_held_back_ones(write_experiment):
    path = write_experiment(**stored_answers(60), dimensions=[GOOD])
    compare(path)
    with pytest.raises(pl.PromptlabError, match="held_back: true"):
        compare(path, confirm=True)
    assert compare(edit(path, held_back=True), confirm=True).about.held_back_uses == 2


def test_with_too_few_cases_the_result_is_unconfirmed(write_experiment):
    result = compare(write_experiment(**stored_answers(20), dimensions=[GOOD], held_back=True), confirm=True)
    assert (result.summary["n"][0], result.about.notes[0][:12]) == (20, "Unconfirmed:")


def test_several_candidates_share_the_baseline_and_the_correction(server, write_experiment):
    candidates = {"poor": {"text": "Say poor"}, "fine": {"text": "Say good"}}
    path = write_experiment(12, **served(server, candidate=None, candidates=candidates))
    result = compare(path)
    assert (len(asked(server, "writer")), len(asked(server, "judge"))) == (12 * 3, 12 * 4)
    assert (result.candidate, result.decision, result["poor"].summary["ties"][0]) == ("fine", "BETTER", 12)
    assert result.methods["quality"].family == 2
    assert pl.load_run(path).to_dict() == result.to_dict()
    edit(path, candidates=candidates | {"fine": {"text": "Oops"}})
    assert go_back(path, 1).written()["candidates"] == candidates


def test_history_going_back_and_promoting(server, write_experiment, tmp_path):
    prompt = tmp_path / "v2.md"
    path = write_experiment(12, **served(server, candidate={"file": "v2.md"}, dimensions=[GOOD]))
    assert "no run yet" in repr(pl.history(path))
    for text in ("Help.\nSay good.", "Help.\nSay good.", "Help.\nSay poor."):
        prompt.write_text(text)
        compare(path)
    history = pl.history(path)
    assert history.summary[["change", "calls"]].to_numpy().tolist() == [
        ["Say bad. → Say good.", 24],
        ["Say bad. → Say poor.", 12],
    ]
    assert "good better (100%)" in repr(history)
    assert (pl.load_run(path, 1).decision, pl.load_run(path).path) == ("BETTER", history[2].path)

    prompt.write_text("A draft that never ran.")
    go_back(path, 1)
    assert prompt.read_text() == "Help.\nSay good."
    assert [draft.read_text() for draft in tmp_path.glob(".promptlab/drafts/*")] == [
        "A draft that never ran."
    ]

    assert promote(path, 1).baseline.text == "Help.\nSay good."
    result = compare(path)
    assert (result.summary["ties"][0], result.about.spend["calls"]) == (12, 0)
    with pytest.raises(pl.PromptlabError, match="no attempt 9"):
        go_back(path, 9)


def test_an_attempt_without_a_prompt_cannot_be_promoted(write_experiment):
    compare(path := write_experiment(**stored_answers(2), dimensions=[GOOD]))
    with pytest.raises(pl.PromptlabError, match="has no prompt"):
        promote(path)


def test_saved_dimensions_serve_another_experiment(write_experiment):
    assert saved_dimensions() == []
    save_dimensions([pl.Dimension(id="good", description="Is good.", why="Suggested.")])
    library_path().write_text(f"# The team's.\n{library_path().read_text()}")
    save_dimensions([pl.Dimension(**GOOD), pl.Dimension(id="json", rule={"json": True})])
    assert library_path().read_text().startswith("# The team's.\n")
    path = write_experiment(**stored_answers(12))
    edit(path, dimensions=saved_dimensions())
    assert compare(path).summary.set_index("dimension")["wins"].to_dict() == {"good": 12, "json": 0}
    with pytest.raises(pl.PromptlabError, match="module:name"):
        save_dimensions([pl.Dimension(id="own", rule={"function": len})])
