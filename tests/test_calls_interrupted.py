"""However a run ends, what it paid for is kept."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from calling import (
    CALLS_PER_CASE,
    PATIENCE,
    Holding,
    assert_clean,
    fair,
    identity,
    judging,
    slowly,
    started,
    until,
)
from scripted import failure

import promptlab as pl
from promptlab.errors import Stopped
from promptlab.models import session
from promptlab.models.loop import Monitor

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
ALL = 10 * CALLS_PER_CASE


@pytest.fixture
def held(job):
    """The job's file. The server holds every call after the twentieth."""
    job.server.script = Holding(20)
    yield job.write(model=job.model(concurrency=4))
    job.server.script.drain(job.server)


def test_stop_keeps_the_replies_in_flight(job, held, monkeypatch):
    monkeypatch.setattr(session, "_GRACE", PATIENCE)
    script = job.server.script

    def show(monitor):
        script.open = bool(monitor.stops)
        if script.held and not monitor.stops:
            monitor.stop()

    with pytest.raises(Stopped, match="run again"):
        pl.compare(held, progress=Monitor(show))
    assert 20 < len(job.server.calls) < ALL
    assert_clean(pl.compare(held, progress=False))
    assert len(job.server.calls) == ALL


@pytest.mark.parametrize(("grace", "presses"), [(10 * PATIENCE, 2), (0.01, 1)], ids=["second stop", "hung"])
def test_stop_does_not_wait_for_ever(job, held, monkeypatch, grace, presses):
    monkeypatch.setattr(session, "_GRACE", grace)

    def show(monitor):
        if job.server.script.held and monitor.spend.calls == 20 and monitor.stops < presses:
            monitor.stop()

    with pytest.raises(Stopped):
        pl.compare(held, progress=Monitor(show))
    job.server.script.open = True
    assert pl.compare(held, progress=False).about.spend["cached"] == 20


def test_a_kernel_interrupt_ends_the_work_before_it_is_raised(job, held, monkeypatch):
    monkeypatch.setattr(session, "_GRACE", PATIENCE)
    script = job.server.script

    def show(monitor):
        script.open = bool(monitor.stops)
        if script.held and not monitor.stops:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pl.compare(held, progress=(monitor := Monitor(show)))
    assert monitor.spend.calls == len(job.server.calls) < ALL
    assert_clean(pl.compare(held, progress=False))
    assert len(job.server.calls) == ALL


@pytest.mark.parametrize(("sender", "sign"), [("sdk", signal.SIGTERM), ("litellm", signal.SIGINT)])
def test_a_signal_exits_quietly_and_loses_nothing(job, held, sign):
    job.write(50, model=job.model(concurrency=4, rpm=1200))
    with started("compare", held) as process:
        until(lambda: job.server.script.held)
        process.send_signal(sign)
        job.server.script.open = True
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    said = [line for line in errors.splitlines() if line.strip() and "case" not in line]
    assert said == ["Interrupted. The replies so far are kept: run again to go on from here."]
    assert pl.plan(held).steps["cached_calls"].sum() == len(job.server.calls)


@pytest.mark.parametrize("sender", ["sdk"])
def test_after_kill_9_only_the_calls_in_flight_are_repeated(job, held):
    job.write(model=job.model(concurrency=1))
    with started("compare", held):
        until(lambda: job.server.script.held)
    job.server.script.open = True
    assert_clean(pl.compare(held, progress=False))
    assert len(job.server.calls) == ALL + 1


def test_a_fatal_error_keeps_the_replies_in_flight(sdk_job):
    holding = Holding(0)

    async def script(call):
        if not judging(call):
            return await holding(call) if call.user == "Question 9" else fair(call)
        await asyncio.to_thread(until, lambda: holding.held)
        asyncio.get_running_loop().call_later(0.1, setattr, holding, "open", True)
        return failure(402)

    sdk_job.server.script = script
    with pytest.raises(pl.PromptlabError, match="Add credit"):
        sdk_job.run(judge=sdk_job.model("judge"))
    answers = sum(not judging(call) for call in sdk_job.server.calls)
    assert pl.plan(sdk_job.write()).steps["cached_calls"].sum() == answers


def test_two_processes_share_a_new_cache_and_pay_once(sdk_job):
    sdk_job.server.script = slowly(0.3)
    path = sdk_job.write(30)
    with started("compare", path, "--json") as one, started("compare", path, "--json") as two:
        reports = [process.communicate(timeout=PATIENCE)[0] for process in (one, two)]
    for report in reports:
        assert_clean(json.loads(report), 30)
    assert (
        len({identity(call) for call in sdk_job.server.calls})
        == len(sdk_job.server.calls)
        == 30 * CALLS_PER_CASE
    )
    assert sdk_job.run(30).about.spend["calls"] == 0


def test_two_threads_share_the_loop(sdk_job):
    path = sdk_job.write()
    with ThreadPoolExecutor() as pool:
        for result in pool.map(lambda _: pl.compare(path, progress=False), range(2)):
            assert_clean(result)
    assert len(sdk_job.server.calls) == ALL
