"""What is reused, what is asked afresh, and a cache that cannot be used."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from calling import CALLS_PER_CASE, DIMENSIONS, ask, assert_clean, fair, judging
from scripted import failure

import promptlab as pl
from promptlab import files
from promptlab.graders.questions import Winner
from promptlab.inputs.settings import Model
from promptlab.models import cache, loop
from promptlab.models.budget import Budget
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
ALL = 10 * CALLS_PER_CASE


@pytest.fixture
def cache_file(tmp_path):
    return tmp_path / ".promptlab" / "cache.sqlite"


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_three_repeats_are_three_calls_and_then_none(job):
    for _ in range(2):
        assert_clean(job.run(repeats=3))
        assert len(job.server.calls) == 3 * ALL


def test_an_edited_description_is_judged_afresh_and_nothing_else(job):
    job.run()
    job.run(dimensions=[DIMENSIONS[0], DIMENSIONS[1] | {"description": "Another sentence."}])
    assert [call.dimension for call in job.server.calls[ALL:]] == ["y"] * 20


def test_a_redefined_function_runs_again(job):
    experiment = pl.Experiment.load(job.write())
    for opening, preference in [("New", 1), ("Other", 0.5)]:

        def answer(question, opening=opening):
            return f"{opening} reply to {question}"

        result = pl.compare(experiment.replace(candidate={"function": answer}), progress=False)
        assert result.summary["preference"].iloc[0] == preference
    assert sum(not judging(call) for call in job.server.calls) == 10


def test_a_cached_baseline_keeps_its_figures_and_costs_nothing(job):
    model = job.model(input_cost_per_token=0.001, output_cost_per_token=0)
    first, second = job.run(model=model), job.run(model=model, candidate={"text": "Newer"})
    old, new = (result.outputs.query("variant == 'baseline'") for result in (first, second))
    figures = ["latency", "input_tokens", "output_tokens", "cost"]
    assert new[figures].equals(old[figures])
    assert new["cached"].all() and not old["cached"].any()
    assert second.about.spend["cost"] == pytest.approx(0.1 * (ALL - 10))


def test_equal_requests_are_sent_once(sdk_job):
    result = sdk_job.run([{"id": str(i), "input": "The same"} for i in range(10)])
    assert result.summary[["n", "n_cases", "preference"]].to_numpy().tolist() == [[1, 10, 1], [1, 10, 0]]
    assert len(sdk_job.server.calls) == CALLS_PER_CASE


def test_refresh_fetches_the_answers_and_the_verdicts_again(sdk_job):
    sdk_job.run()
    pl.compare(sdk_job.write(), refresh=True, progress=False)
    assert sorted(judging(call) for call in sdk_job.server.calls[ALL:]) == [False] * 20 + [True] * 40


@pytest.mark.parametrize(
    ("whole_session", "refreshes", "texts"),
    [(True, [False, False, True], "222"), (False, [False, True, True, False], "1222")],
)
def test_a_refresh_fetches_once_in_a_session(sdk_job, tmp_path, whole_session, refreshes, texts):
    sdk_job.server.script = lambda call: {"reason": str(len(sdk_job.server.calls)), "winner": "A"}
    ask(tmp_path, sdk_job.model(), Winner)
    request = Request(Model(**sdk_job.model()), [{"role": "user", "content": "Hi"}], judging=True)

    async def work():
        async with Session(tmp_path, [], loop.Monitor(), Budget(None, None), refresh=whole_session) as calls:
            return [await calls.ask(request, reply=Winner, refresh=refresh) for refresh in refreshes]

    assert "".join(reply.parsed.reason for reply in loop.run(work())) == texts


def test_a_reply_keeps_the_time_of_its_fetch(sdk_job, tmp_path):
    before = time.time()
    first, second = ask(tmp_path, sdk_job.model()), ask(tmp_path, sdk_job.model())
    assert before <= first.time == second.time and second.cached


@pytest.mark.parametrize(
    ("stored", "truncated", "text"),
    [
        ("Plain.", False, "Plain."),
        ("", False, ""),
        ("Cut of", True, "Cut of"),
        ("<think>Billing?</think>\n\nshipping", False, "shipping"),
        ('[{"thinking": "Billing?", "type": "thinking"}]', False, ""),
        (
            '{"content": "<think>Hm.</think>", "tool_calls": [{"name": "f"}]}',
            False,
            '{"tool_calls": [{"name": "f"}]}',
        ),
        ("", True, None),
        ("<think>Billing? Or", False, None),
        ("The key is [redacted].", False, None),
    ],
)
def test_a_version_1_reply_is_cleaned_or_asked_again(sdk_job, tmp_path, cache_file, stored, truncated, text):
    key = Request(Model(**sdk_job.model()), [{"role": "user", "content": "Hi"}]).key
    cache_file.parent.mkdir()
    row = json.dumps({"text": stored, "truncated": truncated})
    for statement in [*cache.MIGRATIONS[0], "PRAGMA user_version = 1"]:
        execute(cache_file, statement)
    execute(cache_file, f"INSERT INTO replies VALUES ('{key}', NULL, '{row}')")
    sdk_job.server.script = lambda call: "Now [redacted]."
    for _ in range(2):
        reply = ask(tmp_path, sdk_job.model())
    if text is None:
        assert (reply.text, len(sdk_job.server.calls)) == ("Now [redacted].", 1)
    else:
        assert (reply.text, reply.message, reply.time, sdk_job.server.calls) == (text, None, 0, [])
    assert execute(cache_file, "PRAGMA user_version") == [(len(cache.MIGRATIONS),)]


def test_a_gate_run_that_version_1_left_unfinished_keeps_its_answers(cache_file):
    cache_file.parent.mkdir()
    for statement in [*cache.MIGRATIONS[0], "PRAGMA user_version = 1"]:
        execute(cache_file, statement)
    execute(cache_file, "INSERT INTO unfinished VALUES ('run', 'abc', strftime('%s'))")
    execute(cache_file, "INSERT INTO replies VALUES ('key', 'abc', '{}')")
    with closing(cache.Cache(cache_file.parent)) as upgraded:
        assert upgraded.begin("run") == "abc"
    assert execute(cache_file, "SELECT key FROM replies") == [("key",)]


def key(repeat=0, **settings):
    return Request(Model(**{"name": "openai/m"} | settings), [{"role": "user", "content": "Hi"}], repeat).key


def test_the_key_holds_what_shapes_a_reply_and_not_its_delivery(monkeypatch):
    keys = [key(), key(1), key(name="openai/n"), key(temperature=0), key(api_base="http://127.0.0.1:1/v1")]
    assert key(timeout=5, concurrency=2, rpm=9, tpm=9, api_key_env="K", input_cost_per_token=1) == key()
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:2/v1")
    assert len({*keys, key()}) == 6


def test_the_key_is_the_same_in_every_release():
    assert key(temperature=0) == "96124f5bb86b16c129757c888a9191a2db2274db58aa0af09b05e8727e582795"


@pytest.mark.parametrize("reply", [lambda call: failure(400), lambda call: "No verdict."])
def test_errors_and_invalid_replies_are_not_stored(job, tmp_path, cache_file, reply):
    job.server.script = reply
    with pytest.raises(CallError):
        ask(tmp_path, job.model(), Winner)
    assert execute(cache_file, "SELECT * FROM replies") == []


def test_a_stored_reply_that_no_longer_reads_is_asked_again(sdk_job, cache_file):
    sdk_job.run()
    execute(cache_file, "UPDATE replies SET reply = replace(reply, 'winner', 'victor')")
    assert_clean(sdk_job.run())
    assert len(sdk_job.server.calls) == ALL + 40


def test_a_full_disk_stops_the_run_and_the_replies_in_hand_are_stored_later(job, monkeypatch):
    upgrade = cache.Cache._upgrade

    def fill(self):
        upgrade(self)
        self._db.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size.

    with monkeypatch.context() as patch:
        patch.setattr(cache.Cache, "_upgrade", fill)
        with pytest.raises(pl.PromptlabError, match=r"disk is full. Free some disk space"):
            job.run(model=job.model(concurrency=4))
    assert len(job.server.calls) < ALL
    assert_clean(job.run())
    assert len(job.server.calls) == ALL


def test_a_full_disk_gives_the_reserve_to_the_replies_in_flight(sdk_job, monkeypatch, cache_file):
    flush = cache.Cache._flush

    def full_until_the_reserve_goes(self):
        if self._spare:
            self._db.execute(f"PRAGMA max_page_count = {10**6 if self._spare.closed else 1}")
        flush(self)

    monkeypatch.setattr(cache.Cache, "_flush", full_until_the_reserve_goes)
    with pytest.raises(pl.PromptlabError, match="Free some disk space"):
        sdk_job.run()
    assert execute(cache_file, "SELECT count(*) FROM replies") == [(len(sdk_job.server.calls),)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:6000]),
        lambda path: execute(path, "UPDATE replies SET reply = '{'"),
        lambda path: execute(path, "DROP TABLE replies"),
    ],
    ids=["overwritten", "cut short", "bad row", "no table"],
)
def test_a_damaged_cache_is_reported_with_a_remedy_that_works(sdk_job, cache_file, damage):
    sdk_job.run()
    damage(cache_file)
    with pytest.raises(pl.PromptlabError, match=r"cache.sqlite is damaged.*Move it away"):
        sdk_job.run()
    assert len(sdk_job.server.calls) == ALL
    cache_file.rename(cache_file.with_name("moved"))
    assert_clean(sdk_job.run())


def test_a_newer_cache_is_refused_and_left_alone(sdk_job, cache_file):
    sdk_job.run()
    execute(cache_file, "PRAGMA user_version = 99")
    before = cache_file.read_bytes()
    with pytest.raises(pl.PromptlabError, match="newer promptlab"):
        sdk_job.run()
    assert cache_file.read_bytes() == before


def test_an_older_cache_is_upgraded_with_its_replies(sdk_job, cache_file, monkeypatch):
    sdk_job.run()
    monkeypatch.setattr(cache, "MIGRATIONS", [*cache.MIGRATIONS, ["CREATE TABLE later (x)"]])
    assert sdk_job.run().about.spend["calls"] == 0
    assert execute(cache_file, "PRAGMA user_version") == [(len(cache.MIGRATIONS),)]


def test_the_gate_reuses_only_the_answers_of_an_interrupted_run(server, write_experiment):
    verdict = {"similarity_score": 1, "justification": "Same.", "drift_flag": False, "drift_reason": None}
    server.script = lambda call: verdict if call.quoted("new_answer") else fair(call)

    def answers_paid_for(**keys):
        path = write_experiment(10, candidate={"text": "New"}, model=server.model("m"), **keys)
        assert pl.gate(path, progress=False).decision == "PASS"
        return sum(call.system == "New" for call in server.calls)

    with pytest.raises(pl.PromptlabError, match="budget"):
        answers_paid_for(max_calls=7)
    assert [answers_paid_for(), answers_paid_for()] == [10, 20]
    assert len(server.calls) == 30


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    target = files.write_atomically(tmp_path / "out" / "report.html", "old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(pl.PromptlabError, match=r"report.html: No space left"):
        files.write_atomically(target, "new")
    assert [(path.name, path.read_text()) for path in target.parent.iterdir()] == [("report.html", "old")]
