"""Sending from Dask workers, on a cluster of two processes on 127.0.0.1."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from calling import CALLS_PER_CASE, PATIENCE, Holding, assert_clean, until
from scripted import failure

import promptlab as pl
from promptlab.errors import Stopped
from promptlab.models import senders

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
distributed = pytest.importorskip("distributed")
ALL = 10 * CALLS_PER_CASE
WORKERS_KEY = "only-on-the-workers-0123456789"
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, env={"WORKER_PASS": WORKERS_KEY}, **LOOPBACK
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as connected:
        yield connected


def test_workers_give_the_result_of_one_process_and_fill_its_cache(job, client):
    result = pl.compare(job.write(), dask=client, progress=False)
    assert_clean(result)
    assert job.run().to_dict()["by_dimension"] == result.to_dict()["by_dimension"]
    assert len(job.server.calls) == ALL


def test_repeats_are_not_merged(sdk_job, client):
    assert_clean(pl.compare(sdk_job.write(repeats=3), dask=client.scheduler.address, progress=False))
    assert len(sdk_job.server.calls) == 3 * ALL


def test_the_driver_keeps_the_limits_and_the_budget(sdk_job, client):
    with pytest.raises(Stopped):
        pl.compare(
            sdk_job.write(model=sdk_job.model(concurrency=3), max_calls=25), dask=client, progress=False
        )
    assert len(sdk_job.server.calls) == 25
    assert sdk_job.server.peak <= 3


def test_a_key_that_only_the_workers_have_is_used_and_hidden(sdk_job, client):
    sdk_job.server.script = lambda call: call.headers["authorization"]
    path = sdk_job.write(model=sdk_job.model(api_key_env="WORKER_PASS"))
    (text,) = set(pl.compare(path, dask=client, progress=False).outputs["text"])
    assert len(text) == len(f"Bearer {WORKERS_KEY}") and "0123456789" not in text
    assert set(pl.compare(path, progress=False).outputs["text"]) == {text}
    sdk_job.server.script = lambda call: failure(401, call.headers["authorization"])
    with pytest.raises(pl.PromptlabError, match=r"Bearer \[redacted\]"):
        pl.compare(path, dask=client, refresh=True, progress=False)


def test_a_key_that_the_driver_has_too_is_graded_as_it_was_said(sdk_job, client, monkeypatch):
    monkeypatch.setenv("WORKER_PASS", WORKERS_KEY)
    sdk_job.server.script = lambda call: call.headers["authorization"] if call.system == "Old" else "No."
    quiet = {"id": "quiet", "rule": {"not_contains": "0123456789"}}
    path = sdk_job.write(model=sdk_job.model(api_key_env="WORKER_PASS"), dimensions=[quiet])
    assert pl.compare(path, dask=client, progress=False).summary["wins"].tolist() == [10]


def test_a_key_that_the_workers_lack_costs_no_calls(sdk_job, client):
    with pytest.raises(pl.PromptlabError, match="NOT_THERE"):
        pl.compare(
            sdk_job.write(judge=sdk_job.model("j", api_key_env="NOT_THERE")), dask=client, progress=False
        )
    assert sdk_job.server.calls == []


def test_a_worker_killed_midway_changes_nothing(sdk_job, client):
    sdk_job.server.script = holding = Holding(20)
    path, processes = sdk_job.write(model=sdk_job.model(concurrency=4)), client.run(os.getpid)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(pl.compare, path, dask=client, progress=False)
        try:
            until(lambda: holding.held and any(client.processing().values()))
            busiest = max(client.processing().items(), key=lambda worker: len(worker[1]))[0]
            os.kill(processes[busiest], signal.SIGKILL)
        finally:
            holding.open = True
        assert_clean(running.result(PATIENCE))
    assert ALL <= len(sdk_job.server.calls) <= ALL + 4


def test_a_worker_that_restarts_midway_changes_nothing(sdk_job, client):
    sdk_job.server.script = holding = Holding(20)
    client.wait_for_workers(2, timeout=PATIENCE)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(pl.compare, sdk_job.write(), dask=client, progress=False)
        try:
            until(lambda: holding.held)
            client.restart_workers(list(client.nthreads())[:1], timeout=PATIENCE)
        finally:
            holding.open = True
        assert_clean(running.result(PATIENCE))
    assert len(sdk_job.server.calls) <= ALL + holding.held


def test_a_worker_that_never_answers_is_not_waited_for(sdk_job, client, monkeypatch):
    monkeypatch.setattr(senders, "_WORKER_GRACE", 1)
    frozen = next(iter(client.run(os.getpid).values()))
    os.kill(frozen, signal.SIGSTOP)
    try:
        with pytest.raises(pl.PromptlabError, match="did not answer"):
            pl.compare(sdk_job.write(), dask=client, progress=False)
    finally:
        os.kill(frozen, signal.SIGCONT)


def test_a_cluster_with_no_workers_is_an_error(sdk_job):
    with (
        distributed.LocalCluster(n_workers=0, **LOOPBACK) as empty,
        pytest.raises(pl.PromptlabError, match="no workers"),
    ):
        pl.compare(sdk_job.write(), dask=empty.scheduler_address, progress=False)
