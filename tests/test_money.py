"""Every billed call is counted, and none is paid for twice."""

import os
import sqlite3
import threading
from contextlib import closing

import pytest
from aiohttp import web
from calling import CALLS_PER_CASE, Holding, ask, assert_clean, fair, judging
from scripted import completion, failure

import promptlab as pl
from promptlab.errors import Stopped
from promptlab.inputs.functions import stamp
from promptlab.run import store

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
ALL = 10 * CALLS_PER_CASE
USAGE = {"prompt_tokens": 100, "completion_tokens": 10_000}
# Ten cents a call, which is many times what its typical length would cost.
PRICED = {"input_cost_per_token": 0, "output_cost_per_token": 1e-5}
BILLED = {
    "filtered": lambda call: completion(None, "m", "content_filter", usage=USAGE),
    "broken off": lambda call: completion("Half", "m", "error", usage=USAGE),
    "no answer": lambda call: completion("", "m", "length", usage=USAGE),
    "no choices": lambda call: web.json_response({"choices": [], "usage": USAGE}),
    "an error": lambda call: web.json_response({"error": "It failed.", "usage": USAGE}, status=500),
}


@pytest.mark.parametrize("fault", BILLED)
def test_max_cost_holds_under_every_billed_failure(job, fault):
    job.server.script = BILLED[fault]
    with pytest.raises(Stopped, match="max_cost"):
        job.run(20, model=job.model(**PRICED), max_cost=0.55)
    assert len(job.server.calls) == 5


def test_a_call_that_timed_out_is_of_unknown_cost_and_keeps_its_share_of_the_budget(sdk_job):
    sdk_job.server.script = late = Holding(0)
    model = sdk_job.model(timeout=0.02, **PRICED)
    spend = sdk_job.run(1, model=model).about.spend
    assert spend["unpriced"] == spend["calls"] > 0
    with pytest.raises(Stopped):
        sdk_job.run(model=model, max_cost=0.01)
    late.drain(sdk_job.server)


def test_litellm_prices_its_own_calls_unless_the_user_does(sdk_job, tmp_path):
    model = {"name": "gpt-5.4", "api_base": sdk_job.server.url}
    plain, priority = ask(tmp_path, model), ask(tmp_path, model | {"service_tier": "priority"})
    assert priority.cost == pytest.approx(2 * plain.cost)
    assert ask(tmp_path, model | PRICED, repeat=1).cost == pytest.approx(20e-5)


def test_the_plan_goes_by_the_replies_already_seen(sdk_job):
    def lengthy(call):
        return completion(str(fair(call)).replace("'", '"'), "m", usage=USAGE)

    sdk_job.server.script = lengthy
    model = sdk_job.model(**PRICED)
    sdk_job.run(1, model=model)
    expected = pl.plan(sdk_job.write(model=model)).cost
    assert expected == pytest.approx(sdk_job.run(model=model).about.spend["cost"])


VARYING = """
import uuid
from pathlib import Path

def answer(question):
    if question == "Question 0" and Path(__file__).with_name("crash.log").exists():
        raise ValueError("Not now.")
    return f"{Path(__file__).with_name('prompt.txt').read_text()} {uuid.uuid4()}"
"""


@pytest.fixture
def varying(sdk_job, tmp_path):
    """Runs a function whose answers vary, and gives None if the budget stopped it."""
    (tmp_path / "app.py").write_text(VARYING)
    (tmp_path / "prompt.txt").write_text("New")
    path = sdk_job.write(candidate={"function": "app:answer"})

    def run(max_calls=None):
        try:
            return pl.compare(pl.Experiment.load(path).replace(max_calls=max_calls), progress=False)
        except Stopped:
            return None

    return run


def test_a_function_whose_answers_vary_resumes_and_then_answers_afresh(sdk_job, varying):
    assert [varying(20), varying(20)] == [None, None]
    assert_clean(varying(20))
    assert len(sdk_job.server.calls) == 50
    assert varying().about.spend["calls"] == 40


@pytest.mark.parametrize(("file", "text"), [("prompt.txt", "Bad"), ("app.py", "answer = lambda text: 'Bad'")])
def test_an_edit_is_never_judged_by_the_answers_from_before_it(varying, tmp_path, file, text):
    assert varying(20) is None
    (tmp_path / file).write_text(text)
    assert varying().outputs.query("variant == 'candidate'")["text"].str.startswith("Bad").all()


def test_a_functions_answers_do_not_outlive_six_hours(varying, tmp_path):
    """A service behind the function can change with no trace in its code."""
    assert varying(20) is None
    with closing(sqlite3.connect(tmp_path / ".promptlab/cache.sqlite")) as database, database:
        database.execute("UPDATE notes SET time = time - 6 * 3600")
    assert not varying().outputs.query("variant == 'candidate'")["cached"].any()


def test_a_run_that_gave_a_verdict_is_finished_though_a_call_failed(sdk_job, varying):
    sdk_job.server.script = lambda call: failure(500) if "Question 3" in call.user else fair(call)
    varying()
    assert not varying().outputs.query("variant == 'candidate'")["cached"].any()


def test_resuming_gives_a_crash_no_second_chance(varying, tmp_path):
    (tmp_path / "crash.log").touch()
    assert varying(20) is None
    (tmp_path / "crash.log").unlink()
    assert varying().outputs["error"].count() == 1


def test_a_cells_function_changes_with_what_it_names(tmp_path, monkeypatch):
    cell = {"os": os, "SETTINGS": {"prompt": "Be kind."}}
    exec(
        "def helper(): return [SETTINGS for _ in 'a'], os.environ['TONE']\nanswer = lambda q: helper()", cell
    )
    stamps = [stamp(cell["answer"], tmp_path, "") for _ in range(2)]
    cell["SETTINGS"]["prompt"] = "Be rude."
    stamps.append(stamp(cell["answer"], tmp_path, ""))
    monkeypatch.setenv("TONE", "curt")
    stamps.append(stamp(cell["answer"], tmp_path, ""))
    assert stamps[0] == stamps[1] and len(set(stamps)) == 3


def test_a_refresh_resumes_until_it_finishes(sdk_job):
    sdk_job.run()
    with pytest.raises(Stopped):
        pl.compare(sdk_job.write(max_calls=35), refresh=True, progress=False)
    pl.plan(sdk_job.write(), refresh=True)
    for paid in (ALL - 35, ALL):
        assert pl.compare(sdk_job.write(), refresh=True, progress=False).about.spend["calls"] == paid


def test_a_refresh_resumes_after_an_outage(sdk_job):
    sdk_job.server.script = lambda call: failure(500) if judging(call) else fair(call)
    pl.compare(sdk_job.write(2), refresh=True, progress=False)
    sdk_job.server.script = fair
    assert pl.compare(sdk_job.write(2), refresh=True, progress=False).about.spend["calls"] == 8


def test_an_async_function_that_blocks_keeps_to_its_timeout_and_spoils_no_later_run(sdk_job):
    released = threading.Event()

    async def stuck(question):
        released.wait()

    async def sound(question):
        yield "New"

    def errors(function, timeout):
        experiment = pl.Experiment.load(sdk_job.write(1, model=sdk_job.model(timeout=timeout)))
        result = pl.compare(
            experiment.replace(baseline={"column": "input"}, candidate={"function": function}), progress=False
        )
        return " ".join(result.outputs["error"].dropna())

    try:
        assert "did not return within" in errors(stuck, 0.3)
        assert errors(sound, 60) == ""
    finally:
        released.set()


def test_a_saved_run_opens_whatever_its_size(sdk_job, monkeypatch):
    path = sdk_job.run().path
    monkeypatch.setattr("promptlab.cases.text.MAX_FILE_BYTES", 1000)
    assert len(store.read(path).run.outputs) == 20


def test_a_rerun_replaces_a_damaged_run(sdk_job):
    path = sdk_job.run().path
    path.write_bytes(path.read_bytes()[:-500])
    assert len(store.read(sdk_job.run().path).run.outputs) == 20
    assert len(pl.history(sdk_job.write())) == 1
