"""The widgets, driven from Python. test_browser.py drives them through JupyterLab."""

import json
from datetime import datetime

import nbformat
import pytest
import shop
from conftest import ROOT

import promptlab as pl
from promptlab.inputs.dimensions import Rule
from promptlab.inputs.editing import set_prompt
from promptlab.report.html import fragment
from promptlab.report.page import Plots
from promptlab.widgets import Explorer, GateReview, Labeller, NewExperiment
from promptlab.workflows.labelling import LabelBook
from promptlab.workflows.labels import labelling_order
from promptlab.workflows.starter import init


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """Each takes half a second to draw, and test_browser.py looks at them."""

    def without_plots(blocks):
        return fragment([block for block in blocks if not isinstance(block, Plots)])

    monkeypatch.setattr("promptlab.widgets.parts.fragment", without_plots)


@pytest.fixture
def path(server, write_experiment):
    server.script = shop.script
    return write_experiment(**shop.keys(server, 12))


@pytest.fixture
def thirty(server, write_experiment):
    server.script = shop.script
    return write_experiment(**shop.keys(server, 30))


@pytest.fixture
def example(tmp_path):
    init(tmp_path)
    return tmp_path / "data/support/experiment.yaml"


def shown(panel):
    return panel._repr_mimebundle_()["text/html"]


def run(bench):
    panel = bench.run
    panel.run_button.click()
    panel.job.thread.join()
    return panel


def planned(panel):
    panel.job.planner.join()
    return panel.job.plan.value


def upload(panel, text):
    file = {"name": "cases.csv", "content": memoryview(text.encode()), "type": "", "size": 1}
    panel.upload.value = (file | {"last_modified": datetime.now()},)


def set_model(bench, place, **boxes):
    keys = (place,) if place in ("model", "judge") else (place, "model")
    for key, text in boxes.items():
        bench.models.rows[keys].fields[key].widget.value = text


def test_opening_the_workbench_changes_no_file(example):
    assert "Shorter answers" in shown(pl.Workbench(example))
    assert example.read_text() == (ROOT / "data/support/experiment.yaml").read_text()


def test_a_prompt_is_saved_in_its_own_file_and_the_diff_follows(example):
    panel = pl.Workbench(example).prompts
    panel.candidate.widget.value = "Answer in rhyme."
    assert (example.parent / "prompts/v2.md").read_text() == "Answer in rhyme."
    assert "rhyme" in shown(panel)


def test_a_prompt_edited_elsewhere_is_not_overwritten(example):
    panel = pl.Workbench(example).prompts
    (example.parent / "prompts/v2.md").write_text("From my editor.")
    panel.candidate.widget.value += "x"
    assert (example.parent / "prompts/v2.md").read_text() == panel.candidate.widget.value == "From my editor."
    assert "changed elsewhere" in panel.message.value


def test_an_upload_never_replaces_a_file_and_can_resolve_its_columns(example):
    panel, original = pl.Workbench(example).prompts, (example.parent / "cases.csv").read_bytes()
    upload(panel, "Frage;context\nWie?;So.\n")
    panel.roles["input"].widget.value = "Frage"
    assert (example.parent / "cases.csv").read_bytes() == original
    assert "1 case: input from “Frage”" in shown(panel)
    upload(panel, "Frage;context\nWie?;So.\nWo?;Da.\n")
    assert "2 cases: input from “Frage”" in shown(panel), "a corrected sheet keeps the choice"
    upload(panel, "input;context\nHow?;So.\n")
    assert pl.Experiment.load(example).columns == {}


def test_an_error_names_the_control_and_not_the_key(path):
    panel = pl.Workbench(path).prompts
    upload(panel, "Frage;Art\nWie?;So.\n")
    assert "“Input column”" in shown(panel) and "`columns:" not in shown(panel)


def test_dimensions_can_be_unticked_added_and_removed_but_not_all(path):
    panel = pl.Workbench(path).dimensions

    def ids():
        return [dimension.id for dimension in pl.Experiment.load(path).dimensions]

    panel.rows[shop.ODD_DIMENSION].ticked.widget.value = False
    assert ids() == ["tone"]
    panel.rows["tone"].ticked.widget.value = False
    assert ids() == ["tone"] and panel.rows["tone"].ticked.widget.value
    assert "at least one" in panel.message.value
    panel.new_name.value, panel.new_description.value = "honest", "Makes no false promise."
    panel.add_button.click()
    panel.rows[shop.ODD_DIMENSION].ticked.widget.value = True
    panel.remove("tone")
    assert ids() == ["honest", shop.ODD_DIMENSION]


def test_the_rule_form_saves_good_values_and_explains_bad_ones(path):
    panel = pl.Workbench(path).graders
    line = panel.rows["tone"]
    line.buttons["rule"].click()
    line.setting.widget.value = "many"
    assert "Value; empty removes it: this should be" in panel.message.value
    line.setting.widget.value = "25"
    line.condition.widget.value = "not_contains"
    line.setting.widget.value = '["sorry", "alas"]'
    rule = pl.Experiment.load(path).dimensions[0].rule
    assert rule.written() == {"max_words": 25, "not_contains": ["sorry", "alas"]}


def test_a_description_that_restates_the_limit_follows_it(example):
    pl.Workbench(example).graders.rows["conciseness"].setting.widget.value = "35"
    assert pl.Experiment.load(example).dimensions[0].description == "At most 35 words."


def test_a_hosted_model_enables_what_the_local_one_cannot_grade(example):
    bench = pl.Workbench(example)
    dimensions, graders = bench.dimensions, bench.graders
    assert dimensions.rows["tone"].ticked.widget.disabled
    assert graders.rows["completeness"].buttons["pairwise"].disabled
    set_model(bench, "model", name="openai/gpt-4o-2024-08-06")
    assert dimensions.rows["tone"].ticked.widget.value
    assert pl.Experiment.load(example).model.settings == {}, "the local model's max_tokens is not kept"


def test_the_run_button_gives_the_result_that_python_does(path, server):
    bench = pl.Workbench(path)
    assert "MIXED" in shown(run(bench))
    calls = len(server.calls)
    assert pl.compare(path, progress=False).summary.equals(pl.load_run(path).summary)
    assert len(server.calls) == calls


def test_a_result_is_stale_only_while_the_settings_differ(path):
    bench = pl.Workbench(path)
    run(bench)
    table, description = bench.table, bench.dimensions.rows["tone"].description.widget
    description.value = "Is warm."
    assert "Stale" in shown(table)
    description.value = "Is kind."
    assert "Stale" not in shown(table)


def test_a_budget_stop_appears_in_the_widget(path, server):
    bench = pl.Workbench(path)
    bench.run.budget["max_calls"].widget.value = "7"
    panel = run(bench)
    assert "“Stop after this many calls”" in panel.message.value and len(server.calls) == 7
    assert not panel.run_button.disabled
    panel.budget["max_calls"].widget.value = ""
    assert panel.message.value == "", "it is no longer true"


def test_the_failure_browser_filters(thirty):
    panel = Explorer(pl.compare(thirty, progress=False)).failures
    panel.column.widget.value = "topic"
    panel.value.widget.value = "returns"
    assert "1 of 15" in shown(panel)
    panel.search.widget.value = "question 28"
    assert "1 of 1<" in shown(panel) and "kind reply to Question 28" in shown(panel)
    panel.dimension.widget.value = shop.ODD_DIMENSION
    assert "No case matches" in shown(panel)


def test_a_label_from_the_failure_list_never_corrects_the_verdict(path):
    bench = pl.Workbench(path)
    run(bench)
    bench.failures.pager.choices["candidate"].click()
    result = pl.load_run(path)
    assert list(result.audit.disagreements["label"]) == ["win"]
    assert "calibration" not in result.to_dict()["by_dimension"]["tone"]


def test_promoting_an_attempt_makes_it_the_baseline(path):
    bench = pl.Workbench(path)
    run(bench)
    bench.history.promote.click()
    assert "Be curt." in pl.Experiment.load(path).baseline.text
    assert "Be curt." in bench.prompts.baseline.widget.value


def test_gate_sliders_decide_again_with_no_call_and_accept_records_the_note(blocked, server):
    path, _ = blocked
    review = GateReview(*blocked)
    assert review.run.decision == "BLOCK"
    review.sliders["min_mean"].widget.value = 0.8
    assert (review.run.decision, len(server.calls)) == ("PASS", 30)
    review.note.value = "Terse but right."
    review.accept.click()
    again = pl.gate(path, progress=False)
    assert (again.decision, again.baseline.accepted["note"]) == ("PASS", "Terse but right.")


def test_run_refuses_while_the_budget_on_show_is_not_saved(path, server):
    bench = pl.Workbench(path)
    bench.run.budget["max_calls"].widget.value = "a few"
    assert "Stop after this many calls" in run(bench).message.value and server.calls == []


def test_a_prompt_typed_while_the_file_was_broken_is_the_one_that_runs(path):
    bench, sound = pl.Workbench(path), path.read_text()
    box = bench.prompts.candidate.widget
    path.write_text("{")
    box.value = "Typed meanwhile."
    path.write_text(sound)
    run(bench)
    assert pl.load_run(path).about.prompts["candidate"] == "Typed meanwhile."


def test_typing_creates_a_missing_prompt_file(example):
    (file := example.parent / "prompts/v2.md").unlink()
    pl.Workbench(example).prompts.candidate.widget.value = "New."
    assert file.read_text() == "New."


def test_settings_that_are_not_in_the_file_are_refused(path):
    assert pl.Workbench(pl.Experiment.load(path)).prompts.candidate.widget.value.startswith("Help")
    with pytest.raises(pl.PromptlabError, match="differs"):
        pl.Workbench(pl.Experiment.load(path).replace(max_calls=5))


def saved(path):
    return {dimension.id: dimension for dimension in pl.Experiment.load(path).dimensions}


def test_the_first_run_fixes_the_suggested_dimensions(server, write_experiment):
    server.script = shop.script
    path = write_experiment(**shop.keys(server, 12, dimensions=[], candidate={"text": "Help. Be brief."}))
    bench = pl.Workbench(path)
    run(bench)
    first = list(pl.load_run(path).findings)
    assert "Stale" not in shown(bench.table)
    bench.prompts.candidate.widget.value = "Help the customer. Reply in JSON."
    assert [dimension.id for dimension in pl.suggest_dimensions(path)] != first
    run(bench)
    assert list(pl.load_run(path).findings) == list(saved(path)) == first


def test_a_new_rule_has_only_the_conditions_that_were_typed(path):
    panel = pl.Workbench(path).graders
    line = panel.rows["tone"]
    line.buttons["rule"].click()
    assert saved(path)["tone"].grader == "pairwise" and "Give the rule a condition" in shown(panel)
    line.condition.widget.value = "contains"
    line.setting.widget.value = "reply"
    assert saved(path)["tone"].rule.written() == {"contains": ["reply"]}
    assert "Give the rule a condition" not in shown(panel)


def test_switching_grader_and_back_keeps_the_rule(server, write_experiment):
    rule = {
        "id": "tone",
        "description": "Is kind.",
        "rule": {"regex": "kind", "max_chars": 9},
        "required": True,
    }
    path = write_experiment(**shop.keys(server, dimensions=[rule]))
    line = pl.Workbench(path).graders.rows["tone"]
    line.buttons["pairwise"].click()
    assert saved(path)["tone"].rule is None
    line.buttons["rule"].click()
    assert (saved(path)["tone"].rule.written(), saved(path)["tone"].required) == (rule["rule"], True)


def test_tailoring_keeps_the_users_own_dimensions(path, server):
    tailored = [{"id": name, "description": "Tailored.", "why": "Fits."} for name in ("tone", "a", "b")]
    server.script = lambda call: {"dimensions": tailored}
    before = saved(path)
    panel = pl.Workbench(path).dimensions
    panel.tailor.click()
    panel.job.thread.join()
    assert list(saved(path)) == [*before, "a", "b"]
    assert saved(path)["tone"] == before["tone"]


def test_a_download_does_not_outlast_its_result(path):
    bench = pl.Workbench(path)
    run(bench)
    failures = bench.failures
    failures.exports.buttons["markdown"].click()
    assert "Download" in shown(bench.failures)
    bench.prompts.candidate.widget.value = "Help."
    run(bench)
    assert "Download" not in shown(failures)


def test_the_panels_follow_labels_that_overrule_the_judge(thirty):
    bench = pl.Workbench(thirty)
    panels = [run(bench), bench.failures]
    book = LabelBook(pl.load_run(thirty), thirty.with_name("labels.jsonl"))
    for case in book.result.answer_hashes:
        book.add(shop.ODD_DIMENSION, case, "baseline", random=True)
    assert "(corrected)" in shown(bench.table)
    assert all("WORSE" in shown(panel) and "MIXED" not in shown(panel) for panel in panels)
    offers = [button.description for button in bench.table.blame.offer.children]
    assert offers == ["Which edit harmed tone?"], "the judge sees no loss on the other"


def labelled(path):
    return [dimension for dimension, _ in pl.load_run(path).matched_labels.given]


def test_a_double_click_labels_one_case(path):
    pl.compare(path, progress=False)
    labeller = Labeller(path)
    choices = labeller.choices
    choices["left"].click()
    choices["left"].click()
    assert labelled(path) == ["tone"]
    labeller.pager.rest.join()
    choices["left"].click()
    assert labelled(path) == ["tone", "tone"]


def test_undo_keeps_to_the_dimension_on_show(path):
    pl.compare(path, progress=False)
    labeller = Labeller(path)
    labeller.choices["tie"].click()
    labeller.pager.rest.join()
    labeller.dimension.widget.value = shop.ODD_DIMENSION
    assert labeller.undo.disabled
    labeller.choices["tie"].click()
    labeller.dimension.widget.value = "tone"
    labeller.undo.click()
    labeller.undo.click()
    assert labelled(path) == [shop.ODD_DIMENSION]


def test_the_labelling_notebook_names_the_side_of_no_unlabelled_answer(path):
    pl.compare(path, progress=False)
    names, pages = {}, []
    for cell in nbformat.read(ROOT / "notebooks/05_check_the_judge.ipynb", 4).cells:
        if "parameters" in cell.metadata.get("tags", []):
            names["EXPERIMENT"] = path
        elif cell.cell_type == "code" and "Labeller(" not in cell.source:
            setup, _, last = cell.source.rpartition("\n")
            exec(setup, names)
            value = eval(last, names)
            pages.append(value._repr_html_() if hasattr(value, "_repr_html_") else shown(value))
    assert "Win / tie / loss" in pages[-1]
    assert not any("reply to Question" in page for page in pages)


@pytest.fixture
def blocked(server, write_experiment):
    server.script = lambda call: {"similarity_score": 0.82, "justification": "Near.", "drift_flag": False}
    path = write_experiment(candidate={"function": "builtins:repr"}, judge=server.model("judge"))
    return path, pl.gate(path, progress=False)


def test_accepting_a_blocked_run_takes_a_note_and_a_second_step(blocked):
    path, _ = blocked
    review = GateReview(*blocked)
    review.accept.click()
    assert "note" in review.message.value and "As the baseline" not in shown(review)
    review.note.value = "Terse but right."
    review.accept.click()
    review.accept.click()
    assert "As the baseline" in shown(review) and not path.with_name("baseline.jsonl").exists()
    review.confirm.click()
    review.confirm.click()
    assert [entry["note"] for entry in pl.load_run(path).acceptances] == ["Terse but right."]


def test_every_acceptance_shows_after_a_restart(blocked):
    path, gated = blocked
    for note in ("First look.", "Second look."):
        pl.accept(path, gated, note)
    for review in (
        GateReview(path),
        GateReview(path, gated),
        GateReview(path, pl.gate(path, progress=False)),
    ):
        assert "First look." in shown(review) and "Second look." in shown(review)


def test_a_gate_download_does_not_outlast_its_thresholds(blocked):
    review = GateReview(*blocked)
    review.exports.buttons["markdown"].click()
    assert "Download" in shown(review)
    review.sliders["min_mean"].widget.value = 0.8
    assert "Download" not in shown(review)


def test_a_new_experiment_goes_from_nothing_to_a_score_and_a_comparison(server, tmp_path, monkeypatch):
    server.script = shop.script
    monkeypatch.chdir(tmp_path)
    NewExperiment().start.click()
    path = tmp_path / "my-experiment/experiment.yaml"
    for copy in path.parent.glob("*.ipynb"):
        code = "\n".join(cell.source for cell in nbformat.read(copy, 4).cells)
        assert 'EXPERIMENT = "experiment.yaml"' in code and "NewExperiment" not in code
    bench = pl.Workbench(path)
    assert "Upload cases" in shown(bench.run)
    upload(bench.prompts, "input\n" + "".join(f"Question {n}\n" for n in range(12)))
    bench.prompts.candidate.widget.value = "Help. Be curt."
    set_model(bench, "model", name="writer", api_base=server.url)
    set_model(bench, "judge", name="judge")
    assert pl.Experiment.load(path).judge.written() == server.model("judge")
    bench.dimensions.new_name.value, bench.dimensions.new_description.value = "kind", "Is kind."
    bench.dimensions.add_button.click()
    assert run(bench).message.value == ""
    assert "kind" in list(bench.result().summary["dimension"])
    assert "Pass rate" in shown(bench.table) and "Stale" not in shown(bench.table)
    bench.prompts.baseline.widget.value = "Help."
    assert "Pass rate" not in shown(bench.table)
    run(bench)
    assert "Win / tie / loss" in shown(bench.table)

    before = path.read_text()
    NewExperiment().start.click()
    assert path.read_text() == before


@pytest.mark.parametrize("name", ["", "../up", ".hidden", "taken"])
def test_a_new_experiment_needs_a_plain_free_name(name, tmp_path, monkeypatch):
    (tmp_path / "taken").mkdir()
    monkeypatch.chdir(tmp_path)
    panel = NewExperiment()
    panel.name.value = name
    panel.start.click()
    assert "name" in panel.message.value and not list(tmp_path.rglob("*.yaml"))


def test_a_swap_keeps_the_settings_and_no_edit_flattens_the_grid(server, write_experiment, tmp_path):
    server.script = shop.script
    (tmp_path / "p.md").write_text("Help.")
    (tmp_path / "q.md").write_text("Assist.")
    model = server.model("writer", temperature=0.5, input_cost_per_token=1, output_cost_per_token=1)
    sides = {"baseline": {"file": "p.md"}, "candidate": {"file": ["p.md", "q.md"]}}
    path = write_experiment(**shop.keys(server, model=model, **sides))
    bench = pl.Workbench(path)
    set_model(bench, "candidate", name="small, Org/tiny")
    names = ["p on small", "p on tiny", "q on small", "q on tiny"]
    for rival in ("p on tiny", "q on small"):
        bench.prompts.rival.widget.value = rival
        for letter in "12":
            bench.prompts.candidate.widget.value += letter
    set_model(bench, "baseline", name="large")
    set_prompt(path, "baseline", "Help!")
    experiment = pl.Experiment.load(path)
    assert list(experiment.contenders) == names
    assert list(map(experiment.draft, names)) == ["Help.12"] * 2 + ["Assist.12"] * 2
    assert experiment.model_of("q on tiny").written() == server.model("Org/tiny", temperature=0.5)
    assert experiment.model_of("baseline").name == "openai/large"


@pytest.mark.parametrize("name", ["anthropic/hosted", "openai/hosted"])
def test_an_address_and_key_do_not_follow_a_model_to_a_provider(server, write_experiment, name):
    path = write_experiment(**shop.keys(server, model=server.model("writer", api_key_env="MY_KEY")))
    set_model(pl.Workbench(path), "candidate", name=name)
    assert pl.Experiment.load(path).model_of("candidate").written() == {"name": name}


def test_history_names_the_models_and_promoting_takes_the_candidates(server, write_experiment):
    server.script = lambda call: "Fine."
    sides = {side: {"text": "Help.", "model": server.model(side)} for side in ("baseline", "candidate")}
    path = write_experiment(**shop.keys(server, 10, dimensions=[{"id": "w", "measure": "words"}], **sides))
    bench = pl.Workbench(path)
    assert "the same answers" not in shown(bench.prompts)
    bench.prompts.candidate.widget.value = "Help now."
    run(bench)
    assert "openai/baseline → openai/candidate" in shown(bench.history)
    bench.history.promote.click()
    assert pl.Experiment.load(path).baseline.written() == {
        "text": "Help now.",
        "model": server.model("candidate"),
    }


def test_a_dollar_budget_on_ones_own_server_asks_for_the_price(path):
    bench = pl.Workbench(path)
    panel = bench.run
    panel.budget["max_cost"].widget.value = "$2"
    assert "needs each model" in planned(panel)
    assert "$ per million in" in run(bench).message.value
    for place in ("model", "judge"):
        set_model(bench, place, input_cost_per_token="0.15", output_cost_per_token="0.6")
    assert "needs each model" not in planned(panel) and panel.message.value == ""
    assert pl.Experiment.load(path).judge.input_cost_per_token == 1.5e-7


def test_confirming_spends_what_its_plan_says(server, write_experiment):
    server.script = shop.script
    bench = pl.Workbench(write_experiment(**shop.keys(server, 50, held_back=True)))
    panel = run(bench)
    before = len(server.calls)
    panel.confirm.widget.value = True
    plan = planned(panel)
    run(bench)
    assert f"Up to {len(server.calls) - before} new calls" in plan
    planned(panel)
    assert "Unconfirmed" not in shown(panel) and not panel.confirm.widget.value


def test_fetching_again_shows_its_cost_and_happens_once(server, write_experiment):
    server.script = shop.script
    bench = pl.Workbench(write_experiment(**shop.keys(server, 10)))
    panel = run(bench)
    panel.again.widget.value = True
    assert "Up to 60 new calls" in planned(panel)
    run(bench), run(bench)
    assert len(server.calls) == 120


def test_run_stops_early_from_200_cases_and_offers_the_rest(write_experiment):
    cases = [{"input": f"Q{n}", "old": "a b c", "new": "a"} for n in range(200)]
    rule = {"id": "short", "rule": {"max_words": 2}}
    path = write_experiment(cases, baseline={"column": "old"}, candidate={"column": "new"}, dimensions=[rule])
    bench = pl.Workbench(path)
    panel = run(bench)
    assert bench.result().summary["n"][0] < 200 and panel.finish.layout.display is None
    panel.finish.click()
    panel.job.thread.join()
    assert bench.result().summary["n"][0] == 200 and panel.finish.layout.display == "none"


def test_a_judge_that_mostly_flips_is_offered_odds(server, write_experiment):
    server.script = lambda call: (
        shop.script(call) if call.model == "writer" else {"reason": ".", "winner": "A"}
    )
    path = write_experiment(**shop.keys(server, 10))
    panel = run(pl.Workbench(path))
    assert panel.by_odds.layout.display is None
    panel.by_odds.click()
    assert pl.Experiment.load(path).judge.written() == server.model("judge", verdict="probability")


def test_an_unrun_draft_is_listed_and_comes_back(path):
    bench = pl.Workbench(path)
    run(bench)
    bench.prompts.candidate.widget.value = "My unrun draft."
    history = bench.history
    history.back.click()
    assert "My unrun draft." in shown(history) and "is now the candidate" in shown(history)
    history.attempt.widget.index = 1
    history.back.click()
    assert pl.Experiment.load(path).candidate.text == "My unrun draft."
    bench.prompts.candidate.widget.value = "Another."
    assert "is now the candidate" not in shown(bench.history)


def test_the_history_never_preselects_a_round_of_a_search(path):
    def as_round(file):
        file.write_text(file.read_text().replace("promptlab-comparison", "promptlab-search", 1))

    first = pl.compare(path, progress=False).path
    set_prompt(path, "candidate", "An edit that was only tried.")
    as_round(pl.compare(path, progress=False).path)
    bench = pl.Workbench(path)
    assert bench.history.attempt.widget.value == 1
    first.unlink()
    assert bench.history.attempt.widget.value is None and bench.history.back.layout.display == "none"


def test_a_steps_plan_goes_when_the_experiment_changes(path):
    bench = pl.Workbench(path)
    run(bench)
    panel = bench.table.blame
    with panel.bench.lock:
        panel.offer.children[0].click()
        assert "Counting" in shown(panel) and panel.job.controls.layout.display == "none"
    panel.job.planner.join()
    assert "new calls" in shown(panel) and panel.job.controls.layout.display is None
    set_model(bench, "judge", input_cost_per_token="900")
    assert "new calls" not in shown(panel), "its price is no longer what Run it would pay"


def test_one_cases_answers_go_when_the_prompt_changes(path):
    bench = pl.Workbench(path)
    panel = bench.one_case
    panel.job.controls.children[0].click()
    panel.job.thread.join()
    assert "curt reply" in shown(bench.one_case)
    bench.prompts.candidate.widget.value = "Help."
    assert "curt reply" not in shown(bench.one_case)


def test_a_renamed_dimension_appears_once(example):
    panel = pl.Workbench(example).dimensions
    before = len(panel.rows)
    panel.rows["completeness"].name.widget.value = "full"
    assert "full" in panel.rows and len(panel.rows) == before


def test_measures_floors_and_every_condition_are_offered(path):
    bench = pl.Workbench(path)
    bench.dimensions.measure.value = "latency"
    line = bench.graders.rows["tone"]
    assert list(line.condition.widget.options) == Rule.key_names()
    line.buttons["judge"].click()
    line.floor.widget.value = "0.9"
    assert saved(path)["tone"].min_pass_rate is None, "0.9% would be no floor at all"
    line.floor.widget.value = "90%"
    for grader in ("pairwise", "judge"):
        line.buttons[grader].click()
    assert (saved(path)["tone"].min_pass_rate, saved(path)["latency"].measure) == (0.9, "latency")


def test_one_gold_condition_replaces_another(path):
    line = pl.Workbench(path).graders.rows["tone"]
    line.buttons["rule"].click()
    for key, text in (("label", "{{reference}}"), ("number", "{{reference}}"), ("tolerance", "0.01")):
        line.condition.widget.value, line.setting.widget.value = key, text
    assert saved(path)["tone"].rule.written() == {"number": "{{reference}}", "tolerance": 0.01}


def test_still_failing_lists_what_both_sides_fail(server, write_experiment):
    server.script = shop.script
    path = write_experiment(**shop.keys(server, 10, dimensions=[{"id": "r", "rule": {"contains": "absent"}}]))
    panel = Explorer(pl.compare(path, progress=False)).failures
    panel.outcome.widget.label = "Still failing"
    assert "1 of 10" in shown(panel)


def test_a_label_can_be_changed_later_but_not_from_a_tab_that_has_not_seen_it(path):
    pl.compare(path, progress=False)
    first, second = Labeller(path), Labeller(path)
    first.choices["tie"].click()
    second.choices["left"].click()
    assert "labelled elsewhere" in second.message.value and "1 label saved" in shown(second)
    assert list(pl.load_run(path).matched_labels.sample.values()) == ["tie"]
    later = Labeller(path)
    later.pager.controls.children[0].click()
    assert "Its label is “Tie”" in shown(later)
    later.choices["left"].click()
    assert list(pl.load_run(path).matched_labels.sample.values()) in (["win"], ["loss"])


def test_labelling_names_sides_needs_no_labels_file_and_stops_at_an_id_with_no_case(tmp_path):
    rows = [
        {"id": case, "model_a": a, "model_b": b, "score": 0.5}
        for case in "123"
        for a, b in (("new", "old"), ("old", "new"))
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, _, last = labelling_order("overall", "123")
    cases = [{"id": case, "input": case, "old": "A", "new": "B"} for case in "123" if case != last]
    names = {"EXPERIMENT": None, "CANDIDATE": "new", "BASELINE": "old", "CASES": cases}
    names |= {"COMPARISONS": tmp_path / "rows.jsonl", "LABELS": tmp_path / "new/labels.jsonl"}
    cells = nbformat.read(ROOT / "notebooks/05_check_the_judge.ipynb", 4).cells
    exec(next(cell.source for cell in cells if "def current" in cell.source), names)
    labeller = Labeller(names["current"](), names["LABELS"])
    for _ in range(2):
        labeller.choices["tie"].click()
        labeller.pager.rest.join()
    assert "two answers" in labeller.message.value and "<article" not in shown(labeller)
    assert labeller.choices["tie"].layout.display == "none"


def test_the_gate_waits_for_its_button_and_makes_a_first_baseline(server, write_experiment):
    server.script = lambda call: {"similarity_score": 0.9, "justification": "Near.", "drift_flag": False}
    keys = {"candidate": {"function": "builtins:repr"}, "baseline_run": "base.jsonl"}
    path = write_experiment(10, judge=server.model("judge"), **keys)
    review = GateReview(path)
    assert "10 new calls" in planned(review) and "does not exist" in shown(review) and server.calls == []
    review.job.buttons[0].click()
    review.job.thread.join()
    review.accept.click()
    assert "does not exist" not in planned(review) and "CI tests the same" in shown(review)
    assert "now the baseline" in shown(review) and review.accept.disabled
    other = pl.gate(pl.Experiment.load(path).replace(candidate={"function": "builtins:str"}), progress=False)
    assert "CI tests the same" not in shown(GateReview(path, other))


def test_each_pair_in_the_queue_takes_a_decision_that_lasts(blocked):
    path, gated = blocked
    review = GateReview(path)
    review.pager.choices["wrong"].click()
    review = GateReview(path)
    assert "This pair: wrong" in shown(review) and "29 undecided" in shown(review)
    review.sliders["min_mean"].widget.value = 0.8
    review.accept.click()
    assert not path.with_name("baseline.jsonl").exists(), "even a PASS takes a note, once an answer is wrong"
    review.note.value = "Known."
    review.accept.click()
    review.confirm.click()
    assert f'wrong: "{gated.queue["id"].iloc[0]}"' in pl.load_run(path).accepted["note"]


def gated_at(server, write_experiment, score, **options):
    server.script = lambda call: {"similarity_score": score, "justification": "Near.", "drift_flag": False}
    cases = [{"input": f"Q{n}", "reference": "R", "answer": f"A{score}"} for n in range(12)]
    path = write_experiment(cases, candidate={"column": "answer"}, judge=server.model("judge"))
    return pl.gate(path, progress=False, **options)


def test_a_gate_that_blocks_on_small_drops_shows_them_under_a_plain_headline(server, write_experiment):
    blocked = gated_at(server, write_experiment, 0.93, baseline=gated_at(server, write_experiment, 0.98))
    assert list(blocked.queue["status"]) == ["dropped"] * 12
    banner, table, *_ = blocked.verdict()
    assert banner.sentence == "The same questions score lower than in the baseline."
    assert list(map(str, table.rows[0][:2])) == ["Drop on the same questions", "BLOCK"]


def test_a_score_never_rounds_to_the_other_side_of_its_limit(server, write_experiment):
    run = gated_at(server, write_experiment, 0.7996)
    assert run.cards(0, 1)[0].tags[0][1] == "0.7996"
    assert "is 0.7996, and needs at least 0.8" in run.with_thresholds(min_mean=0.8).verdict()[0].sentence


def test_a_long_chinese_name_takes_no_more_of_a_plot_than_an_english_one():
    rows = [
        {"id": n, "model_a": a, "model_b": b, "score": 0.5, "dimension": "回答是否礼貌" * 5}
        for n in range(10)
        for a, b in (("baseline", "candidate"), ("candidate", "baseline"))
    ]
    assert f">{'回答是否礼貌' * 2}…<" in pl.analyze(rows).to_html()


def test_logs_with_their_own_system_message_are_settled_by_a_control(server, write_experiment):
    chat = [{"role": "system", "content": "Old."}, {"role": "user", "content": "Hi"}]
    bench = pl.Workbench(write_experiment(**shop.keys(server, cases=[{"messages": chat}])))
    assert "own system messages” to “drop”" in planned(bench.run)
    bench.prompts.system.widget.value = "drop"
    assert "new calls" in planned(bench.run)


def test_the_first_notebook_cannot_change_the_fourths_baseline(example):
    pl.Workbench(example).prompts.baseline.widget.value = "Mine."
    assert pl.Experiment.load(example.with_name("iterate.yaml")).draft("baseline") != "Mine."


def test_an_attempt_with_no_prompt_offers_no_way_back(write_experiment):
    cases = [{"input": f"Why {n}?", "old": "A", "new": "B"} for n in range(10)]
    sides = {"baseline": {"column": "old"}, "candidate": {"column": "new"}}
    path = write_experiment(cases, dimensions=[{"id": "short", "rule": {"max_words": 5}}], **sides)
    pl.compare(path, progress=False)
    panel = pl.Workbench(path).history
    assert panel.attempt.value == 1
    assert panel.back.layout.display == panel.promote.layout.display == "none"
