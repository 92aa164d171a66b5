"""Whole runs against servers that misbehave, through both client libraries."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import zlib
from collections import Counter

import pytest
from aiohttp import web
from calling import CALLS_PER_CASE, assert_clean, fair, identity, judging
from scripted import Server, completion, failure

import promptlab as pl
from promptlab.inputs.settings import Model
from promptlab.models import limits, loop, session
from promptlab.models.budget import Budget
from promptlab.models.request import Request

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


def once_in_ten(fault, among=lambda call: True):
    """A tenth of the requests meet the fault on their first attempt."""
    seen = set()

    def script(call):
        unlucky = among(call) and zlib.crc32(identity(call).encode()) % 10 == 0
        if unlucky and identity(call) not in seen and session.STRICTER not in call.user:
            seen.add(identity(call))
            return fault(call)
        return fair(call)

    return script, seen


def test_a_clean_run_sends_each_request_once_and_a_rerun_none(job):
    first = job.run()
    assert_clean(first)
    assert len({identity(call) for call in job.server.calls}) == len(job.server.calls) == 10 * CALLS_PER_CASE
    again = job.run()
    assert len(job.server.calls) == 10 * CALLS_PER_CASE
    assert again.to_dict()["by_dimension"] == first.to_dict()["by_dimension"]
    assert (again.about.spend["calls"], again.about.spend["cached"]) == (0, 10 * CALLS_PER_CASE)


def hang_up(call):
    call.request.transport.abort()
    return web.Response()


@pytest.mark.parametrize(
    "fault",
    [
        lambda call: failure(500),
        lambda call: web.Response(status=502, text="<html>Bad gateway</html>"),
        lambda call: web.Response(text="<html>Sign in</html>", content_type="text/html"),
        lambda call: web.json_response({"id": "1", "model": "m", "choices": []}),
        lambda call: completion("Half an ans", "m", finish_reason="error"),
        hang_up,
    ],
    ids=["500", "502", "not JSON", "no choices", "broken off", "hung up"],
)
def test_passing_faults_lose_no_case(job, fault):
    job.server.script, hit = once_in_ten(fault)
    assert_clean(job.run())
    assert hit
    assert len(job.server.calls) == 10 * CALLS_PER_CASE + len(hit)


def test_a_malformed_verdict_is_logged_and_asked_again_more_strictly(job, tmp_path):
    job.server.script, hit = once_in_ten(lambda call: "The first one, I think.", judging)
    assert_clean(job.run())
    assert sum(session.STRICTER in call.user for call in job.server.calls) == len(hit) > 0
    logged = (tmp_path / ".promptlab/invalid-replies.jsonl").read_text().splitlines()
    assert [json.loads(line)["reply"] for line in logged] == ["The first one, I think."] * len(hit)
    assert job.run().about.spend["calls"] == 0


def test_a_trickling_reply_is_cut_off_and_asked_again(job):
    trickled = []

    async def script(call):
        if trickled or "Question 3" not in call.user:
            return fair(call)
        trickled.append(call)
        reply = web.StreamResponse(headers={"Content-Type": "application/json"})
        await reply.prepare(call.request)
        while not call.request.transport.is_closing():
            await reply.write(b" ")
            await asyncio.sleep(0.05)
        return reply

    job.server.script = script
    assert_clean(job.run(model=job.model(timeout=1.5)))
    assert Counter(map(identity, job.server.calls))[identity(trickled[0])] >= 2


def test_a_call_that_used_up_its_retries_gets_a_last_pass(job):
    failures = []

    def script(call):
        if (call.system, call.user) == ("New", "Question 3") and len(failures) <= limits.RETRIES:
            failures.append(call)
            return failure(503)
        return fair(call)

    job.server.script = script
    assert_clean(job.run())
    assert len(job.server.calls) == 10 * CALLS_PER_CASE + limits.RETRIES + 1


def test_a_call_after_the_last_pass_has_its_retries(sdk_job, tmp_path):
    sdk_job.server.script = lambda call: failure(500) if len(sdk_job.server.calls) == 1 else "Fine."

    async def work():
        async with session.Session(tmp_path, [], loop.Monitor(), Budget(None, None)) as calls:
            await calls.each([0], asyncio.sleep)
            return await calls.ask(Request(Model(**sdk_job.model()), [{"role": "user", "content": "Hi"}]))

    assert loop.run(work()).text == "Fine."


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_ends_the_run_soon_with_exit_1(job, status):
    job.server.script = lambda call: failure(status, "Down for maintenance.")
    result = job.run(300)
    assert result.exit_code() == 1
    assert "Down for maintenance" in result.outage
    assert len(job.server.calls) < 600 * 2, "far fewer than the four attempts of each answer"


def test_an_outage_does_not_wait_out_the_pace_for_calls_that_it_never_sends(sdk_job):
    sdk_job.server.script = lambda call: failure(429, Retry_After=0.05)
    assert sdk_job.run(1000, model=sdk_job.model(rpm=3000)).exit_code() == 1
    assert len(sdk_job.server.calls) < 100


def test_an_outage_halfway_is_resumed(job):
    job.server.script = lambda call: fair(call) if len(job.server.calls) <= 30 else failure(503)
    assert job.run().exit_code() == 1
    job.server.script = fair
    result = job.run()
    assert_clean(result)
    assert result.about.spend["calls"] == 10 * CALLS_PER_CASE - 30


def test_a_server_that_has_stopped_is_named(job):
    with Server() as gone:
        address = gone.url
    result = job.run(model=job.model(api_base=address))
    assert result.exit_code() == 1
    assert f"{address} could not be reached" in result.outage


def test_an_error_that_no_retry_can_mend_stops_the_run(job):
    job.server.script = lambda call: failure(429, "You have no credits remaining.")
    with pytest.raises(pl.PromptlabError, match="Add credit"):
        job.run(100)
    assert len(job.server.calls) <= limits.FIRST_LEVEL


def test_a_fault_of_one_case_costs_only_that_case(job):
    job.server.script = lambda call: (
        failure(403, "Request blocked") if call.user == "Question 0" else fair(call)
    )
    result = job.run(12)
    assert result.summary.set_index("dimension")["n_missing"].to_dict() == {"x": 1, "y": 1, "answered": 0}
    assert sum(call.user == "Question 0" for call in job.server.calls) == 2


def test_a_judge_that_never_gives_a_verdict_does_not_run_up_the_bill(sdk_job, monkeypatch):
    monkeypatch.setattr(session, "_HOPELESS", 5)
    sdk_job.server.script = lambda call: "No idea." if judging(call) else fair(call)
    with pytest.raises(pl.PromptlabError, match="no usable verdict"):
        sdk_job.run(100, model=sdk_job.model(concurrency=4))
    assert sum(map(judging, sdk_job.server.calls)) < 50


def test_two_versions_of_a_model_give_no_verdict(job):
    job.server.script = lambda call: completion(fair(call), f"m-{call.system}")
    with pytest.raises(pl.PromptlabError, match=r"m-Old.*m-New.*--refresh"):
        job.run()


def test_whole_processes_are_quiet_and_a_rerun_imports_no_client(job, command):
    path = job.write()
    job.server.script, _ = once_in_ten(lambda call: failure(500))
    first = command(
        "compare", path, "--json", env=os.environ | {"PYTHONWARNINGS": "default::ResourceWarning"}
    )
    assert_clean(json.loads(first.stdout))
    assert [line for line in first.stderr.splitlines() if line.strip() and "case" not in line] == []
    sent = len(job.server.calls)
    again = command("compare", path, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert_clean(json.loads(again.stdout))
    assert len(job.server.calls) == sent
    assert imported(again) & {"pandas", "litellm", "openai", "aiohttp", "seaborn"} == {"pandas"}


def test_help_imports_nothing_heavy(command):
    shown = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert imported(shown) & {"click", "pandas", "numpy", "litellm", "pydantic"} == {"click"}


def test_a_command_that_loaded_triton_reports_no_leak_at_its_exit():
    if not importlib.util.find_spec("triton"):
        pytest.skip("This build of torch has no triton")
    code = "import triton; from promptlab.cli import main; main(['--version'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


def imported(process):
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
