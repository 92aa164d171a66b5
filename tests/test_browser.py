"""The notebooks in real JupyterLab, and the report in real Chromium."""

import asyncio
import json
import threading
import time

import nbformat
import pytest
import shop
from conftest import ROOT
from lab import Notebook, chromium, jupyterlab, press
from playwright.sync_api import expect

import promptlab as pl

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def open_notebook(browser, lab, tmp_path):
    """Opens a template with its EXPERIMENT pointed at the test's own, and runs it."""
    opened = []

    def open_and_run(name):
        notebook = nbformat.read(ROOT / "notebooks" / name, 4)
        (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
        cell.source += '\nEXPERIMENT = "experiment.yaml"'
        nbformat.write(notebook, tmp_path / name)
        opened.append(Notebook(browser, lab, f"{tmp_path.name}/{name}"))
        opened[-1].run_all()
        return opened[-1]

    yield open_and_run
    for notebook in opened:
        notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        notebook.page.close()


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_workbench_from_edit_to_export_and_restart(open_notebook, server, write_experiment, tmp_path):
    server.script = shop.script
    path = write_experiment(**shop.keys(server))
    notebook = open_notebook("01_compare_prompts.ipynb")
    dimensions, graders, run, table, failures = (
        notebook.output(f"bench.{name}") for name in ("dimensions", "graders", "run", "table", "failures")
    )
    expect(run).to_contain_text("Up to 180 new calls")
    assert server.calls == [], "Run All spends nothing"
    press(run, "Run")
    expect(run).to_contain_text("MIXED")

    notebook.page.set_viewport_size({"width": 320, "height": 1400})
    label = run.locator("label", has_text="Stop early")
    eventually(lambda: run.bounding_box()["width"] < 320)
    assert label.evaluate("label => label.scrollWidth <= label.clientWidth")
    notebook.page.set_viewport_size({"width": 1280, "height": 1400})

    description = dimensions.locator(".pl-item").first.locator("input[type=text]").last
    description.fill("Is warm.")
    description.press("Enter")
    expect(table).to_contain_text("Stale")
    press(graders.locator(".pl-item").last, "judge")
    expect(run).to_contain_text("Up to 120 new calls")

    opened, before = threading.Event(), len(server.calls)

    async def held_after_a_few(call):
        if len(server.calls) > before + 5:
            await asyncio.to_thread(opened.wait, 120)
        return shop.script(call)

    server.script = held_after_a_few
    press(run, "Run")
    eventually(lambda: len(server.calls) > before + 5)
    press(run, "Stop")
    expect(run).to_contain_text("Stopping")
    opened.set()
    expect(run).to_contain_text("Stopped after")
    assert len(server.calls) - before < 120
    press(run, "Run")
    expect(run).to_contain_text("MIXED")
    assert len(server.calls) - before == 120, "what was paid for before Stop is not paid for again"

    expect(failures).to_contain_text("1 of 30")
    press(failures, "Next")
    card = failures.locator(".pl-card")
    expect(card).to_contain_text(f"curt reply to Question 1: {shop.HOSTILE}")
    expect(card).to_contain_text("<i>$1$")
    expect(card).to_contain_text("tone, A = candidate")
    table.locator("select:visible").select_option("topic")
    expect(table.locator(".pl svg").last).to_contain_text("$x$ 账单")
    expect(table.locator(".pl svg").first).to_contain_text(shop.ODD_DIMENSION)
    assert notebook.page.locator(".jp-OutputArea mjx-container, .jp-OutputArea img").count() == 0
    with notebook.page.expect_download() as download:
        press(failures, "Export report")
        failures.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == (tmp_path / "experiment-report.html").read_bytes()

    notebook.restart()
    notebook.run_all()
    expect(description).to_have_value("Is warm.")
    expect(graders.locator(".pl-item").last.locator(".mod-primary")).to_have_text("judge")
    assert [(d.description, d.grader) for d in pl.Experiment.load(path).dimensions] == [
        ("Is warm.", "pairwise"),
        ("Gets to the point.", "judge"),
    ]
    expect(run).to_contain_text("MIXED")
    assert len(server.calls) - before == 120

    starter = notebook.output("NewExperiment()")
    press(starter, "Start my own experiment")
    with notebook.page.expect_popup() as popup:
        starter.get_by_role("link").click()
    expect(popup.value.locator(".jp-Notebook")).to_contain_text('EXPERIMENT = "experiment.yaml"')
    assert f"{tmp_path.name}/my-experiment/01" in popup.value.url
    popup.value.close()


def test_iteration_edit_run_history_and_blame(open_notebook, server, write_experiment):
    server.script = shop.script
    path = write_experiment(**shop.keys(server, candidate={"text": "Help the customer.\nSign off.\n"}))
    notebook = open_notebook("04_iterate.ipynb")
    prompts, one_case, run, table, history = (
        notebook.output(f"bench.{name}") for name in ("prompts", "one_case", "run", "table", "history")
    )
    assert server.calls == [], "Run All spends nothing"
    press(run, "Run")
    expect(run).to_contain_text("This run:")
    candidate = prompts.locator("textarea").last
    candidate.press("Control+End")
    candidate.press_sequentially("Be curt.")
    expect(prompts.locator("ins").last).to_contain_text("Be curt.")
    press(one_case, "Try it on this case")
    expect(one_case).to_contain_text("curt reply to Question 0")
    press(run, "Run")
    expect(history.locator("tbody tr")).to_have_count(2)
    expect(history.locator("tbody tr").first).to_contain_text("MIXED")

    calls = len(server.calls)
    press(table, "Which edit harmed tone?")
    expect(table).to_contain_text("new calls")
    assert len(server.calls) == calls, "the cost is shown before anything is paid"
    press(table, "Run it")
    expect(table.locator(".pl-banner")).to_contain_text("Be curt.")
    press(table, "Use the candidate without it")
    expect(candidate).not_to_have_value("Help the customer.\nSign off.\nBe curt.")
    assert "curt" not in pl.Experiment.load(path).candidate.text

    press(history, "Go back to this prompt")
    expect(candidate).to_have_value("Help the customer.\nSign off.\nBe curt.")


def test_labels_survive_a_restart(open_notebook, server, write_experiment, tmp_path):
    server.script = shop.script
    pl.compare(write_experiment(**shop.keys(server)), progress=False)
    notebook = open_notebook("05_check_the_judge.ipynb")
    labeller = notebook.output("Labeller(EXPERIMENT)")
    for done in range(1, 5):
        kind_is_left = "kind reply" in labeller.locator(".pl-quote").first.inner_text()
        choice = "◀ Left is better" if kind_is_left else "Right is better ▶"
        labeller.get_by_role("button", name=choice).dblclick(delay=60)
        expect(labeller).to_contain_text(f"{done} label")
        last = json.loads((tmp_path / "labels.jsonl").read_text().splitlines()[-1])
        expect(labeller.locator(".pl-card header")).not_to_have_text(last["id"])
    assert "candidate" not in labeller.inner_text()
    press(labeller, "Undo")
    expect(labeller).to_contain_text("3 labels saved")

    notebook.restart()
    notebook.run_all()
    expect(labeller).to_contain_text("3 labels saved")
    expect(notebook.output("current().audit")).to_contain_text("3 labels: agreement 100%")
    press(labeller, "Previous")
    expect(labeller).to_contain_text("Choose again")
    press(labeller, "Tie")
    eventually(lambda: "tie" in pl.load_run(tmp_path / "experiment.yaml").matched_labels.sample.values())


def test_a_blocked_run_is_accepted_in_two_steps_and_says_so_after_a_restart(
    open_notebook, server, write_experiment, tmp_path
):
    server.script = lambda call: {"similarity_score": 0.7, "justification": "Thin.", "drift_flag": True}
    (tmp_path / "app.py").write_text("def answer_briefly(case):\n    return 'Yes.'\n")
    write_experiment(candidate={"function": "app:answer_briefly"}, judge=server.model("judge"))
    notebook = open_notebook("03_qa_release_gate.ipynb")
    review = notebook.output("GateReview(EXPERIMENT")
    expect(review).to_contain_text("30 new calls")
    assert server.calls == [], "Run All spends nothing"
    press(review, "Run the gate")
    press(review, "This answer is acceptable")
    expect(review).to_contain_text("1 acceptable, 29 undecided")
    press(review, "Accept as the baseline")
    expect(review).to_contain_text("Say in the note")
    review.get_by_placeholder("Why this run is acceptable").fill("Terse but right.")
    press(review, "Accept as the baseline")
    expect(review.get_by_text("As the baseline, it is")).to_be_visible()
    assert not (tmp_path / "baseline.jsonl").exists()
    press(review, "Yes, replace the baseline")
    expect(review).to_contain_text("This run was decided BLOCK and accepted")

    notebook.restart()
    notebook.run_all()
    expect(review).to_contain_text("Terse but right.")
    expect(review).to_contain_text("This pair: acceptable")

    page = notebook.page.context.browser.new_page(viewport={"width": 375, "height": 700})
    page.set_content(pl.load_run(tmp_path / "experiment.yaml").to_html())
    assert page.locator(".pl-banner").bounding_box()["height"] < 140
    assert page.locator(".pl-table").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_report_is_self_contained_literal_and_searchable(browser, server, write_experiment, tmp_path):
    server.script = shop.script
    pl.compare(write_experiment(**shop.keys(server)), progress=False).to_html(tmp_path / "report.html")
    page, requests, errors = browser.new_page(viewport={"width": 375, "height": 700}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((tmp_path / "report.html").as_uri())

    expect(page.locator(".pl > :first-child")).to_contain_text("MIXED")
    expect(page.locator("table").first).to_contain_text(shop.ODD_DIMENSION)
    expect(page.locator(".pl-card")).to_have_count(20)
    page.get_by_role("searchbox").fill("question 27")
    expect(page.locator(".pl-card")).to_have_count(1)
    expect(page.locator(".pl-card")).to_contain_text(shop.HOSTILE)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (requests, errors) == ([(tmp_path / "report.html").as_uri()], [])


def test_every_figure_keeps_its_heading_on_a_phone(browser):
    example = ROOT / "data" / "judged"
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.set_content(pl.analyze(example / "tiny-judge.jsonl", cases=example / "cases.csv").audit.to_html())
    second = page.locator("td").nth(1)
    assert "First answer won" in second.evaluate("cell => getComputedStyle(cell, '::before').content")
