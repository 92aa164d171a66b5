"""The keyless sender: requests wait a moment, and then the local models answer them in batches."""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from promptlab.errors import PromptlabError, import_extra, listing
from promptlab.inputs.settings import Model
from promptlab.local import chat, hub, nli
from promptlab.models.loop import Monitor
from promptlab.models.request import CallError, Reply, Request

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"max_tokens", "temperature", "top_p", "seed"}

# A large batch takes little longer than a small one, but the first cases should be done in seconds.
_BATCHES = (4, 16, 48)
_GRADED_AT_ONCE = 16


@dataclass(frozen=True)
class _Job:
    request: Request
    source: hub.Source
    reply: asyncio.Future[Reply]
    monitor: Monitor

    @property
    def grades(self) -> bool:
        """Whether it takes one pass through a model, and no writing."""
        return bool(self.request.pairs) or "logprobs" in self.request.settings

    @property
    def kind(self) -> str:
        """Requests of one kind can share the work of reading their opening."""
        request = self.request
        opening = str([m for m in request.messages[:1] if m["role"] == "system"])[:80]
        case = None
        if "logprobs" in request.settings:
            case = sorted(request.quoted) or request.key
        return str([self.source, request.settings, request.repeat, request.judging, opening, case])


_waiting: dict[str, list[_Job]] = {}
_workers: set[asyncio.Task[None]] = set()


class LocalSender:
    # There is no server to overload, and full batches are the quickest.
    remote, capacity = False, 16_384

    def __init__(self, folder: Path = Path(), monitor: Monitor | None = None) -> None:
        """A model's folder is relative to ``folder``."""
        self._folder = folder
        self._monitor = monitor or Monitor()

    def _source(self, model: Model) -> hub.Source:
        name = model.name.partition("/")[2]
        if model.name == "local":
            return NAME
        if name and (path := self._folder / Path(name).expanduser()).is_dir():
            return path.resolve()
        if not name or name.startswith((".", "/", "~")):
            raise PromptlabError(
                f"{model.name}: there is no such folder, from {self._folder}. Write local/FOLDER, or "
                "local/ORG/MODEL for a model on Hugging Face."
            )
        return name

    def prepare(self, model: Model) -> None:
        if unknown := [*(model.settings.keys() - SETTINGS), *(["api_base"] if model.api_base else [])]:
            raise PromptlabError(
                f"The local model cannot use {listing(unknown)}. It takes {listing(sorted(SETTINGS))}."
            )
        self._monitor.doing = "loading the model"
        # Left to spin while they wait, torch's threads take twice as long on a machine that has other work.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        import_extra("torch", "local")
        import_extra("transformers", "local")
        if model.name != "local":
            hub.version(self._source(model))
        self._monitor.doing = ""

    def outdated(self, model: Model, reply: Reply) -> bool:
        """Whether the model's folder has held other weights since this reply."""
        source = self._source(model)
        return isinstance(source, Path) and reply.model != hub.version(source)

    async def send(self, request: Request) -> Reply:
        reply = asyncio.get_running_loop().create_future()
        job = _Job(request, self._source(request.model), reply, self._monitor)
        _waiting.setdefault(job.kind, []).append(job)
        if all(worker.done() for worker in _workers):
            _workers.clear()
            _workers.add(asyncio.create_task(_work()))
        return await job.reply

    def close(self) -> None:
        """The models stay loaded for the next run."""


async def _work() -> None:
    turns: Counter[str] = Counter()
    while _waiting:
        if not any(jobs[0].grades for jobs in _waiting.values()):
            # The answers just given are on their way back, to be graded.
            await asyncio.sleep(0.05)
        # Grading goes first, since it finishes a case. Then the sides take turns.
        kind = min(_waiting, key=lambda kind: (not _waiting[kind][0].grades, turns[kind]))
        jobs = [job for job in _waiting.pop(kind) if not job.reply.done()]
        if not jobs:
            continue
        size = _GRADED_AT_ONCE if jobs[0].grades else _BATCHES[min(turns[kind], len(_BATCHES) - 1)]
        turns[kind] += not jobs[0].grades
        if jobs[size:]:
            _waiting[kind] = jobs[size:]
        await _answer(jobs[:size])


async def _answer(jobs: list[_Job]) -> None:
    results: Sequence[Reply | Exception]
    try:
        # Not a daemon thread: torch aborts the process if Python exits in the middle of an operation.
        results = await asyncio.to_thread(_run, jobs)
    except Exception as error:
        results = [error] * len(jobs)
    jobs[0].monitor.doing = ""
    for job, result in zip(jobs, results, strict=True):
        if job.reply.done():
            continue
        if isinstance(result, Exception):
            job.reply.set_exception(result)
        else:
            job.reply.set_result(result)


def _run(jobs: list[_Job]) -> Sequence[Reply | CallError]:
    requests, source = [job.request for job in jobs], jobs[0].source
    monitor = jobs[0].monitor
    if requests[0].pairs:
        monitor.doing = "grading"
        found = iter(nli.classify([pair for request in requests for pair in request.pairs]))
        return [Reply(json.dumps([next(found) for _ in r.pairs]), nli.version()) for r in requests]
    monitor.doing = "loading the model"
    model = chat.loaded(source, hub.version(source))
    monitor.doing = "grading" if jobs[0].grades else f"writing {len(jobs)} replies together"
    started = time.monotonic()
    results = model.answer(requests, lambda: all(job.reply.done() for job in jobs))
    each = (time.monotonic() - started) / len(jobs)
    return [replace(result, latency=each) if isinstance(result, Reply) else result for result in results]
