"""The widgets, driven from Python. test_browser.py drives them through JupyterLab."""

from datetime import datetime

import nbformat
import pytest
import shop
from conftest import ROOT

import promptlab as pl
from promptlab.widgets import Explorer, GateReview, Labeller
from promptlab.workflows.labelling import LabelBook
from promptlab.workflows.starter import init


@pytest.fixture
def path(server, write_experiment):
    server.script = shop.script
    return write_experiment(**shop.keys(server))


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
    content = memoryview(b"Frage;context\nWie?;So.\n")
    panel.upload.value = (
        {"name": "cases.csv", "content": content, "type": "", "size": 1, "last_modified": datetime.now()},
    )
    panel.roles["input"].widget.value = "Frage"
    assert (example.parent / "cases.csv").read_bytes() == original
    assert "1 case: input from “Frage”" in shown(panel)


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
    assert "max_words" in panel.message.value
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
    graders.models["model"]["name"].widget.value = "openai/gpt-4o-2024-08-06"
    assert dimensions.rows["tone"].ticked.widget.value and dimensions.rows["relevance"].ticked.widget.value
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
    assert "budget" in panel.message.value and len(server.calls) == 7
    assert not panel.run_button.disabled


def test_the_failure_browser_filters(path):
    panel = Explorer(pl.compare(path, progress=False)).failures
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
    bench.failures.calls["candidate"].click()
    result = pl.load_run(path)
    assert list(result.audit.disagreements["label"]) == ["win"]
    assert "calibration" not in result.to_dict()["by_dimension"]["tone"]


def test_promoting_an_attempt_makes_it_the_baseline(path):
    bench = pl.Workbench(path)
    run(bench)
    bench.history.promote.click()
    assert "Be curt." in pl.Experiment.load(path).baseline.text
    assert "Be curt." in bench.prompts.baseline.widget.value


def test_gate_sliders_decide_again_with_no_call_and_accept_records_the_note(server, write_experiment):
    server.script = lambda call: {"similarity_score": 0.82, "justification": "Near.", "drift_flag": False}
    path = write_experiment(candidate={"function": "builtins:repr"}, judge=server.model("judge"))
    review = GateReview(path, pl.gate(path, progress=False))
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
    assert "max_calls" in run(bench).message.value and server.calls == []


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


def test_the_panels_follow_labels_that_overrule_the_judge(path):
    bench = pl.Workbench(path)
    panels = [run(bench), bench.failures]
    book = LabelBook(pl.load_run(path), path.with_name("labels.jsonl"))
    for case in book.result.answer_hashes:
        book.add(shop.ODD_DIMENSION, case, "baseline", random=True)
    assert "(corrected)" in shown(bench.table)
    assert all("WORSE" in shown(panel) and "MIXED" not in shown(panel) for panel in panels)
    offers = [button.description for button in bench.table.blame.offers.children]
    assert offers == ["Which edit harmed tone?"], "the judge sees no loss on the other"


def labelled(path):
    return [dimension for dimension, _ in pl.load_run(path).matched_labels.given]


def test_a_double_click_labels_one_case(path):
    pl.compare(path, progress=False)
    choices = Labeller(path).choices
    choices["left"].click()
    choices["left"].click()
    assert labelled(path) == ["tone"]
    choices.rest.join()
    choices["left"].click()
    assert labelled(path) == ["tone", "tone"]


def test_undo_keeps_to_the_dimension_on_show(path):
    pl.compare(path, progress=False)
    labeller = Labeller(path)
    labeller.choices["tie"].click()
    labeller.choices.rest.join()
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
