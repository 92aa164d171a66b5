"""Concurrency, rate limits and budgets.

Times here are lower bounds or simulated, so a loaded machine cannot break them.
"""

import asyncio
import heapq
import resource
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from calling import CALLS_PER_CASE, Holding, assert_clean, fair, identity, judging, slowly
from scripted import failure

import promptlab as pl
from promptlab.errors import Stopped
from promptlab.inputs.settings import Model
from promptlab.models import limits, loop
from promptlab.models.request import Reply, Request
from promptlab.models.senders import Direct

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
ALL = 10 * CALLS_PER_CASE
# The scripted server bills 100 input tokens, so a call costs ten cents.
PRICED = {"input_cost_per_token": 0.001, "output_cost_per_token": 0}


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_allows_eight_at_once_serves_each_call_once(job, status):
    served = []
    serve = slowly(0.03, lambda call: served.append(identity(call)) or fair(call))
    job.server.script = lambda call: failure(status) if job.server.active > 8 else serve(call)
    assert_clean(job.run(20), 20)
    assert len(served) == len(set(served)) == 20 * CALLS_PER_CASE
    assert len(job.server.calls) < 2 * len(served)


def test_rate_limits_use_up_no_retries_while_other_calls_succeed(job):
    refusals = []

    def script(call):
        if (call.system, call.user) == ("New", "Question 3") and len(refusals) < 12:
            refusals.append(call)
            return failure(429, Retry_After=0)
        return fair(call)

    job.server.script = script
    assert_clean(job.run())
    assert len(job.server.calls) == ALL + 12


def test_one_call_that_is_always_turned_away_does_not_hold_up_the_rest(sdk_job):
    answered = set()

    def script(call):
        # It is let through only when nothing else is left to do.
        if (call.system, call.user) == ("New", "Question 1") and len(answered) < 9 * CALLS_PER_CASE + 1:
            return failure(429, Retry_After=0)
        answered.add(identity(call))
        return fair(call)

    sdk_job.server.script = script
    assert_clean(sdk_job.run(model=sdk_job.model(concurrency=1)))
    assert len(sdk_job.server.calls) < 2 * ALL


def arrivals(job, script=fair):
    times = []
    job.server.script = lambda call: times.append(time.monotonic()) or script(call)
    return times


def test_retry_after_pauses_every_call(job):
    times = arrivals(job, lambda call: failure(429, Retry_After=0.4) if len(times) == 1 else fair(call))
    assert_clean(job.run(model=job.model(concurrency=1)))
    assert times[1] - times[0] >= 0.4


def test_concurrency_is_capped_across_both_roles(job):
    job.server.script = slowly(0.005)
    assert_clean(job.run(model=job.model(concurrency=3), judge=job.model()))
    assert job.server.peak <= 3


@pytest.mark.parametrize("cap", [{"rpm": 6000}, {"tpm": 120 * 6000}])
def test_calls_are_paced(job, cap):
    job.run(1)
    begun, times = time.monotonic(), arrivals(job)
    assert_clean(job.run(model=job.model("paced", concurrency=1, **cap)))
    assert times[-1] - begun >= (ALL - 2) * 0.01


def test_a_queue_that_is_being_served_is_no_timeout(sdk_job):
    turn = asyncio.Lock()

    async def script(call):
        async with turn:
            return await slowly(0.04)(call)

    sdk_job.server.script = script
    rule = [{"id": "new", "rule": {"contains": "New"}}]
    result = sdk_job.run(16, model=sdk_job.model(timeout=0.8), dimensions=rule)
    assert result.outputs["latency"].max() > 0.8
    assert len(sdk_job.server.calls) == result.outputs["text"].count() == 32


def test_the_level_is_remembered(sdk_job):
    def first_round(prompt):
        times = []
        sdk_job.server.script = slowly(0.3, lambda call: times.append(len(sdk_job.server.calls)) or "New")
        before, sides = len(sdk_job.server.calls), {"candidate": {"text": prompt}}
        rule = {"id": "new", "rule": {"contains": "New"}}
        sdk_job.run(80, baseline={"column": "input"}, dimensions=[rule], **sides)
        return times[0] - before

    assert first_round("First") <= limits.FIRST_LEVEL < first_round("Second")


def test_calls_whose_latency_is_compared_start_with_no_queue(sdk_job):
    seen = []
    sdk_job.server.script = slowly(0.02, lambda call: seen.append(len(sdk_job.server.calls)) or "Yes.")
    sdk_job.run(4, dimensions=[{"id": "speed", "measure": "latency"}])
    assert seen[0] == 1


def test_judging_starts_before_the_answers_are_finished(sdk_job):
    holding = Holding(0)

    def script(call):
        holding.open |= judging(call)
        return holding(call) if (call.system, call.user) == ("New", "Question 9") else fair(call)

    sdk_job.server.script = script
    assert_clean(sdk_job.run())
    assert len(sdk_job.server.calls) == ALL


def simulate(monkeypatch, *, slots, latency, timeout, level=None, calls=800):
    """An endpoint against a server that queues what it has no slot for, on a simulated clock."""
    now = 0.0
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: now, process_time=lambda: 0))
    request = Request(Model(name="openai/m", api_base="http://127.0.0.1/v1", timeout=timeout), [])
    free_at, running, waits = [0.0] * slots, [], []

    class Queueing(Direct):
        async def send(self, request):
            sent, served = now, asyncio.Event()
            ends = max(now, heapq.heappop(free_at)) + latency(request.repeat)
            heapq.heappush(free_at, ends)
            heapq.heappush(running, (ends, request.repeat, served))
            await served.wait()
            waits.append(now - sent)
            return Reply("")

    endpoint = limits.Endpoint([request.model], Queueing(), level)

    async def call(number):
        await endpoint.send(replace(request, repeat=number), await endpoint.acquire(request, number))

    async def play():
        nonlocal now
        tasks = [asyncio.ensure_future(call(number)) for number in range(calls)]
        for _ in tasks:
            admitted = None
            while admitted != (admitted := len(running)):
                for _ in range(4):
                    await asyncio.sleep(0)
            now, _, served = heapq.heappop(running)
            served.set()
        await asyncio.gather(*tasks)

    asyncio.run(play())
    return now, max(waits[-50:]), endpoint.level.next_start


LATENCIES = {
    "even": lambda n: 1.0,
    "uneven": lambda n: 0.3 + n * 7 % 11 / 7,
    "slowing": lambda n: 1 + (n > 99) / 2,
}


@pytest.mark.parametrize("pattern", LATENCIES)
@pytest.mark.parametrize("slots", [1, 4, 16])
@pytest.mark.parametrize("scale", [0.2, 5])
def test_a_server_that_queues_is_kept_busy_and_its_queue_is_short_in_the_end(
    monkeypatch, pattern, slots, scale
):
    def latency(number):
        return scale * LATENCIES[pattern](number)

    total, longest, _ = simulate(monkeypatch, slots=slots, latency=latency, timeout=30)
    assert longest < 60
    assert total < 1.5 * sum(map(latency, range(800))) / slots


@pytest.mark.parametrize("pattern", LATENCIES)
def test_concurrency_grows_while_the_server_keeps_up(monkeypatch, pattern):
    roomy = {"slots": 999, "latency": LATENCIES[pattern], "timeout": 120}
    total, _, level = simulate(monkeypatch, **roomy)
    again, *_ = simulate(monkeypatch, **roomy, level=level)
    rounds = max(map(LATENCIES[pattern], range(800)))
    assert total <= 2 * rounds and again <= rounds


def test_there_is_room_for_a_socket_for_every_call():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        loop._allow_open_files()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * Direct.capacity
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("budget", [{"max_calls": 25}, {"max_cost": 2.55}])
def test_a_budget_is_kept_and_the_run_resumes(job, budget):
    job.server.script = slowly(0.005)
    for runs in (1, 2):
        with pytest.raises(Stopped, match=next(iter(budget))):
            job.run(model=job.model(**PRICED), **budget)
        assert 23 * runs <= len(job.server.calls) <= 25 * runs
    assert_clean(job.run(model=job.model(**PRICED), **budget))
    assert len(job.server.calls) == ALL


def test_a_budget_that_just_covers_the_run_does_not_stop_it(sdk_job):
    assert_clean(sdk_job.run(max_calls=ALL))
    assert_clean(sdk_job.run(max_calls=0))


def test_a_cost_cap_with_no_price_is_an_error_before_any_call(job):
    with pytest.raises(pl.PromptlabError, match=r"price of .*/judge is unknown"):
        job.run(model=job.model(**PRICED), judge=job.model("judge"), max_cost=5)
    assert job.server.calls == []


def test_the_plan_counts_the_calls_and_makes_none(sdk_job):
    path = sdk_job.write(model=sdk_job.model(**PRICED))
    assert (pl.plan(path).steps["calls"].sum(), sdk_job.server.calls) == (ALL, [])
    pl.compare(path, progress=False)
    assert pl.plan(path).steps[["calls", "cached_calls"]].sum().tolist() == [0, ALL]
