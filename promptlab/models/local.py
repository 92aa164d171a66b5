"""The keyless models: requests wait a moment, and then run together in batches."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from promptlab.errors import PromptlabError, import_extra, listing
from promptlab.inputs.settings import Model
from promptlab.models import nli, writer
from promptlab.models.request import CallError, Reply, Request

_BATCH = 32
_waiting: list[tuple[Request, "asyncio.Future[Reply]"]] = []
_workers: set["asyncio.Task[None]"] = set()


class LocalSender:
    # There is no server to overload, and full batches are the quickest.
    remote, capacity = False, 16_384

    def prepare(self, model: Model) -> None:
        if unknown := model.settings.keys() - writer.SETTINGS:
            raise PromptlabError(
                f"The local model cannot use {listing(unknown)}. It takes {listing(sorted(writer.SETTINGS))}."
            )
        import_extra("torch", "local")
        import_extra("transformers", "local")

    async def send(self, request: Request) -> Reply:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        _waiting.append((request, reply))
        if all(worker.done() for worker in _workers):
            _workers.clear()
            _workers.add(asyncio.create_task(_work()))
        return await reply

    def close(self) -> None:
        """The models stay loaded for the next run."""


async def _work() -> None:
    await asyncio.sleep(0.05)
    while waiting := [item for item in _waiting if not item[1].done()]:
        batch = [item for item in waiting if _kind(item[0]) == _kind(waiting[0][0])][:_BATCH]
        _waiting[:] = waiting
        requests, futures = [request for request, _ in batch], [future for _, future in batch]
        results: Sequence[Reply | Exception]
        try:
            # Not a daemon thread: torch aborts the process if Python exits in the middle of an operation.
            results = await asyncio.to_thread(_run, requests, lambda f=futures: all(x.done() for x in f))  # type: ignore[misc]
        except Exception as error:
            results = [error] * len(batch)
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
    _waiting.clear()


def _kind(request: Request) -> object:
    # Requests with the same opening can share the work of reading it.
    opening = [m for m in request.messages[:1] if m["role"] == "system" and not request.pairs]
    return bool(request.pairs), request.settings, request.repeat, str(opening)[:80]


def _run(requests: list[Request], abandoned: Callable[[], bool]) -> list[Reply | CallError]:
    started = time.monotonic()
    if requests[0].pairs:
        results: list[Reply | CallError] = [_classify(r) for r in requests if not abandoned()]
        results += [CallError("Stopped.")] * (len(requests) - len(results))
    else:
        results = writer.write(requests, abandoned)
    each = (time.monotonic() - started) / len(requests)
    return [replace(result, latency=each) if isinstance(result, Reply) else result for result in results]


def _classify(request: Request) -> Reply | CallError:
    return Reply(json.dumps(nli.classify(request.pairs)), nli.version())
