"""What the tests of the call path share: one job with a known result, and ways to watch it."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

from scripted import prefer

import promptlab as pl
from promptlab.inputs.settings import Model
from promptlab.models import loop, session
from promptlab.models.budget import Budget
from promptlab.models.request import Request

DIMENSIONS = [{"id": name, "description": f"The {name} is good.", "grader": "pairwise"} for name in "xy"]
CALLS_PER_CASE = 2 + 2 * len(DIMENSIONS)
PATIENCE = 120


def judging(call):
    return call.quoted("answer_A") is not None


def fair(call):
    """The candidate wins on x and loses on y."""
    if not judging(call):
        return f"{call.system} answer to {call.user}"
    return prefer(call, lambda answer: answer.startswith("New") == (call.dimension == "x"))


def slowly(seconds, script=fair):
    async def reply(call):
        await asyncio.sleep(seconds)
        return script(call)

    return reply


def identity(call):
    return json.dumps(call.body["messages"])


class Job:
    """Two prompts on the scripted server, judged on two dimensions."""

    def __init__(self, server, write, sender="sdk"):
        self.server, self._write, self._sender = server, write, sender
        server.script = fair

    def model(self, name="m", **settings):
        return self.server.model(name, self._sender, **settings)

    def write(self, cases=10, **keys):
        sides = {"baseline": {"text": "Old"}, "candidate": {"text": "New"}}
        return self._write(cases, **sides | {"model": self.model(), "dimensions": DIMENSIONS} | keys)

    def run(self, cases=10, **keys):
        return pl.compare(self.write(cases, **keys), progress=False)


def assert_clean(report, cases=10):
    """The result is that of a run in which nothing went wrong."""
    rows = (report if isinstance(report, dict) else report.to_dict())["by_dimension"]
    found = {
        name: (row["verdict"], row["preference"], row["n"], row["n_missing"]) for name, row in rows.items()
    }
    assert found == {"x": ("BETTER", 1, cases, 0), "y": ("WORSE", 0, cases, 0)}, found


def ask(folder, settings, reply=None, messages=({"role": "user", "content": "Hi"},), **request):
    """One call, outside any workflow."""
    model = Model(**settings)

    async def work():
        async with session.Session(folder, [model], loop.Monitor(), Budget(None, None)) as calls:
            return await calls.ask(Request(model, list(messages), **request), reply)

    return loop.run(work())


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Holding:
    """A script that answers ``first`` calls, and holds the later ones until it is opened."""

    def __init__(self, first):
        self.first, self.seen, self.held, self.open = first, 0, 0, False

    async def __call__(self, call):
        self.seen += 1
        if self.seen > self.first:
            self.held += 1
            while not self.open:  # noqa: ASYNC110, since another thread opens it
                await asyncio.sleep(0.005)
        return fair(call)

    def drain(self, server):
        """Let the held calls end, even those whose client has gone."""
        self.open = True
        until(lambda: not server.active)


@contextmanager
def started(*arguments):
    """The command line in a process of its own, which does not outlive the test."""
    line = [sys.executable, "-m", "promptlab", *map(str, arguments)]
    # A shell's background job ignores SIGINT, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
