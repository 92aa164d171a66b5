"""Where a request is carried out: in this process, or on Dask workers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from promptlab.errors import PromptlabError, import_extra
from promptlab.inputs.settings import Model
from promptlab.models import loop, senders
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.waiting import deadline
from promptlab.redaction import conceal, disguise, reveal

_WORKER_GRACE = 60
_CALLS_PER_WORKER = 256


class Direct:
    """Sends from this process."""

    remote, capacity = True, 1024

    def prepare(self, model: Model) -> None:
        senders.prepare(model)

    async def send(self, request: Request) -> Reply:
        return await senders.send(request)

    def close(self) -> None:
        """There is nothing to close: clients live as long as the process."""


class Cluster(Direct):
    """Hands each send to a Dask worker. The cache, the limits and the budget stay with the driver."""

    def __init__(self, dask: Any) -> None:
        distributed = import_extra("distributed", "dask")
        self._owned = isinstance(dask, str)
        try:
            self._client = distributed.Client(dask, timeout=10, set_as_default=False) if self._owned else dask
            self.capacity = _CALLS_PER_WORKER * len(_answered(self._client.nthreads))
        except (OSError, ValueError, AttributeError) as error:
            raise PromptlabError(
                f"Cannot use the Dask scheduler {dask}: {error}. Give a Client or its address."
            ) from None
        if not self.capacity:
            self.close()
            raise PromptlabError(f"The Dask scheduler {dask} has no workers. Start some, then run again.")

    def prepare(self, model: Model) -> None:
        # Keys come from each worker's own environment, and so never cross the network.
        # A worker that is restarting cannot be asked, and that is no reason to stop.
        outcomes = _answered(lambda: self._client.run(_prepare_worker, model, on_error="return"))
        for outcome in outcomes.values():
            if isinstance(outcome, PromptlabError | ImportError):
                raise PromptlabError(f"On a Dask worker: {outcome}")

    async def send(self, request: Request) -> Reply:
        here = asyncio.get_running_loop()
        ended, patience, future = asyncio.Event(), request.timeout + _WORKER_GRACE, None
        try:
            # By default Dask would merge calls with equal arguments.
            future = self._client.submit(_send_on_worker, request, pure=False)
            future.add_done_callback(lambda _: here.call_soon_threadsafe(ended.set))
            async with deadline("dask", patience):
                await ended.wait()
                outcome = await loop.in_thread(future.result, patience)
        except Exception as error:
            raise CallError(f"The Dask cluster lost this call: {error!r}", "timeout") from None
        finally:
            if future is not None:
                future.release()
        if isinstance(outcome, Exception):
            raise outcome
        concealed, disguised = outcome
        return Reply.from_json(reveal(concealed) or disguised)

    def close(self) -> None:
        if self._owned:
            with suppress(TimeoutError):
                loop.on_thread(self._client.close).result(5)


def _answered(question: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Dask would wait for ever for a scheduler or a worker that has stopped answering."""
    try:
        return loop.on_thread(question).result(_WORKER_GRACE)
    except OSError as error:
        raise PromptlabError(
            f"The Dask cluster did not answer ({error!r}). Check its scheduler and workers, then run again."
        ) from None


async def _prepare_worker(model: Model) -> None:
    await loop.in_thread(senders.prepare, model)
    await senders.loaded()


def _send_on_worker(request: Request) -> tuple[str, str] | Exception:
    # The call only waits, so it gives up its place among the worker's few threads.
    import_extra("distributed", "dask").secede()
    try:
        reply = asyncio.run_coroutine_threadsafe(senders.send(request), loop.event_loop()).result()
    except (CallError, PromptlabError) as error:
        return error  # Raised, it would be logged by the worker as a fault of its own.
    # The driver restores a key that it has too. It could not hide any other, so it gets a stand-in for that.
    text = reply.to_json()
    return conceal(text), disguise(text)
