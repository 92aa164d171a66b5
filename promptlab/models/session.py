"""The one call path. A session is one run's use of the cache, the limits, the budget and the retries."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from promptlab.errors import PromptlabError
from promptlab.files import state_folder
from promptlab.inputs.settings import Model
from promptlab.models.budget import Budget, price, record
from promptlab.models.cache import Cache
from promptlab.models.endpoint import Endpoint
from promptlab.models.limiter import Slot
from promptlab.models.loop import Monitor, in_thread, together
from promptlab.models.request import CallError, Check, InvalidReply, Reply, Request, endpoint
from promptlab.models.retries import RETRIES, retrying
from promptlab.models.transport import Cluster, Transport
from promptlab.redaction import redact, secrets, treat_as_secret

T = TypeVar("T")
R = TypeVar("R")

STRICTER = (
    "\n\nYour reply must be exactly one JSON object with the keys and the allowed values given above: "
    "no other text, no code fence, double quotes only."
)
_CASES_AT_ONCE, _GRACE, _HOPELESS = 512, 8.0, 100


@dataclass
class _Turn:
    rank: int
    worth_another_try: bool = False


_turn: ContextVar[_Turn] = ContextVar("turn")


class Session:
    """Use it as an async context manager: leaving it waits for the calls in flight and stores them."""

    def __init__(
        self, folder: Path, models: Sequence[Model], monitor: Monitor, budget: Budget, dask: Any = None
    ) -> None:
        self.monitor, self._models, self._budget, self._dask = monitor, models, budget, dask
        self.cache = Cache(state_folder(folder))
        for model in models:
            treat_as_secret(model.api_key_env or "")
        self.secrets = secrets()
        self._transport = Transport()
        self._ready: asyncio.Future[None] | None = None
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._asking: dict[str, asyncio.Event] = {}
        self._in_flight: dict[asyncio.Task[Reply], Request] = {}
        self._was_cached: dict[str, bool] = {}
        self._failed: dict[str, CallError] = {}
        self._unusable, self._usable = 0, 0
        self._retries = RETRIES

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if paid := [task for task, request in self._in_flight.items() if not request.model.local]:
                # Someone who pressed Stop is waiting, so a hung call does not get its whole deadline.
                slowest = max(known.limiter.slowest for known in self._endpoints.values())
                await asyncio.wait(
                    paid, timeout=max(_GRACE, 3 * slowest) if kind is asyncio.CancelledError else None
                )
        finally:
            for task in self._in_flight:
                task.cancel()
            if self._ready:
                self._ready.cancel()
            self.cache.close()
            self._transport.close()

    async def each(self, items: Sequence[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
        """Do the work for every item, and once more at the end for those whose calls failed in passing."""
        results: dict[int, R] = {}
        turns = [_Turn(rank) for rank in range(len(items))]

        async def run_all(queue: Sequence[_Turn]) -> None:
            remaining = iter(queue)

            async def worker() -> None:
                for turn in remaining:
                    _turn.set(turn)
                    result = await work(items[turn.rank])
                    self.monitor.done += turn.rank not in results
                    results[turn.rank] = result

            for known in self._endpoints.values():
                known.reopen()
            await together(*(worker() for _ in queue[:_CASES_AT_ONCE]))

        self._retries = RETRIES
        await run_all(turns)
        if all(known.healthy for known in self._endpoints.values()):
            self._retries = 0
            await run_all([turn for turn in turns if turn.worth_another_try])
        return [results[turn.rank] for turn in turns]

    async def ask(self, request: Request, check: Check | None = None, *, refresh: bool = False) -> Reply:
        """The reply, from the cache or the model. ``check`` raises InvalidReply for one that is no use."""
        key = request.key
        while key in self._asking:
            await self._asking[key].wait()
        if key in self._failed:
            raise self._failed[key].with_traceback(None)
        if (not refresh or key in self._was_cached) and (reply := self.cache.get(request, check)):
            self.monitor.spend.cached += request.is_call and key not in self._was_cached
            self._usable += check is not None
            return reply if self._was_cached.setdefault(key, True) else replace(reply, cached=False)
        self._asking[key] = asyncio.Event()
        try:
            return await self._fetch(request, check)
        except CallError as error:
            if error.kind == "permanent":
                self._failed[key] = error
            else:
                _turn.get(_Turn(0)).worth_another_try = True
            raise
        finally:
            self._asking.pop(key).set()

    async def outside(self, call: Callable[[], Awaitable[Reply]]) -> Reply:
        """Get an answer from the user's own code. It is never cached, and may cost money of its own."""
        await self._prepared()
        return await call()

    async def _prepared(self) -> None:
        """Check every model before the first call, so that a missing key for the judge costs no answers."""
        self._ready = self._ready or asyncio.ensure_future(in_thread(self._prepare))
        await asyncio.shield(self._ready)

    def _prepare(self) -> None:
        self._transport = Cluster(self._dask) if self._dask else self._transport
        for model in self._models:
            self._budget.check_price(model)
            self._transport.prepare(model)
        self.cache.reserve_space()

    async def _fetch(self, request: Request, check: Check | None) -> Reply:
        await self._prepared()
        try:
            try:
                return await self._retrying(request, request, check)
            except InvalidReply:
                *earlier, last = request.messages
                stricter = replace(
                    request, messages=[*earlier, {**last, "content": last["content"] + STRICTER}]
                )
                return await self._retrying(stricter, request, check)
        except InvalidReply as error:
            raise self._no_verdict(f"The judge's reply was invalid twice: {error}") from None

    async def _retrying(self, request: Request, original: Request, check: Check | None) -> Reply:
        known, rank = self._endpoint(request.model), _turn.get(_Turn(0)).rank

        def attempt(turned_away: int) -> Awaitable[Reply]:
            # It goes to the back: one call that is always over the limit must not hold up the rest.
            return self._attempt(request, original, check, rank + turned_away * _CASES_AT_ONCE)

        return await retrying(attempt, known, self._retries)

    async def _attempt(self, request: Request, original: Request, check: Check | None, rank: int) -> Reply:
        known = self._endpoint(request.model)
        slot = await known.admit(request, rank)
        try:
            reserved = await self._budget.reserve(original)
        except BaseException:
            known.limiter.release()
            raise
        # From here on money is spent, so the call outlives a cancelled caller and stores its reply.
        task = asyncio.ensure_future(self._paid(known.acceptable(request), original, check, slot, reserved))
        self._in_flight[task] = request
        task.add_done_callback(self._landed)
        return await asyncio.shield(task)

    def _landed(self, task: "asyncio.Task[Reply]") -> None:
        del self._in_flight[task]
        if not task.cancelled():
            task.exception()  # Its caller may be gone, and asyncio would log the error as lost.

    async def _paid(
        self, request: Request, original: Request, check: Check | None, slot: Slot, reserved: float
    ) -> Reply:
        known = self._endpoint(request.model)
        cost: float | None = None
        counts = request.is_call
        try:
            reply = self._complete(await self._transport.send(request), request, original)
            cost = reply.cost
            known.succeeded(slot, request, reply)
        except CallError as error:
            known.failed(slot, error)
            cost, counts = (None if error.kind == "timeout" else 0), error.kind != "rate_limit"
            raise
        finally:
            self._budget.settle(original, reserved, cost, counts=counts)
            known.limiter.release()
        if request.is_call:
            record(self.monitor.spend, reply)
        if check:
            self._validate(reply, request, check)
        self.cache.put(original, reply)
        self._was_cached[original.key] = False
        return reply

    def _complete(self, reply: Reply, request: Request, original: Request) -> Reply:
        billed = reply.input_tokens is not None or request.model.local
        cost = price(request.model, reply.input_tokens or 0, reply.output_tokens or 0, reply.cached_tokens)
        return replace(
            reply,
            text=redact(reply.text, self.secrets),
            model=reply.model and redact(str(reply.model), self.secrets),
            cost=cost if billed else None,
            dropped=", ".join(sorted(original.defaults.keys() - request.defaults.keys())),
        )

    def _validate(self, reply: Reply, request: Request, check: Check) -> None:
        if reply.truncated:
            self.cache.log_invalid(request, reply.text, "truncated")
            raise self._no_verdict("The judge's reply was truncated. Raise max_tokens on the judge.")
        try:
            check(reply.text)
        except InvalidReply as error:
            self.cache.log_invalid(request, reply.text, str(error))
            raise
        self._usable += 1

    def _no_verdict(self, problem: str) -> Exception:
        self._unusable += 1
        if self._unusable >= _HOPELESS and not self._usable:
            return PromptlabError(
                f"The judge gave no usable verdict in {_HOPELESS} calls, so the run stopped. {problem} "
                "Its replies are in .promptlab/invalid-replies.jsonl."
            )
        return CallError(problem)

    def _endpoint(self, model: Model) -> Endpoint:
        address = (model.name, endpoint(model))
        if address not in self._endpoints:
            roles = [m for m in self._models if (m.name, endpoint(m)) == address]
            self._endpoints[address] = Endpoint(roles or [model], self._transport.processes)
        return self._endpoints[address]
