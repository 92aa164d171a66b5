"""The one call path. A session is one run's use of the cache, the limits, the budget and the retries."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self
from weakref import WeakValueDictionary

from pydantic import BaseModel

from promptlab.errors import PromptlabError
from promptlab.files import digest, state_folder
from promptlab.inputs.settings import Model
from promptlab.models.budget import Budget, Usage, price
from promptlab.models.cache import Cache
from promptlab.models.limits import RETRIES, Endpoint, Slot, back_off
from promptlab.models.loop import Monitor, in_thread, shielded, together
from promptlab.models.replies import parse
from promptlab.models.request import TIMEOUT, CallError, InvalidReply, Reply, Request, Sender, endpoint
from promptlab.models.senders import Cluster, Direct, loaded
from promptlab.models.waiting import claim
from promptlab.redaction import redact, treat_as_secret

Schema = type[BaseModel] | None

STRICTER = (
    "\n\nYour reply must be exactly one JSON object with the keys and the allowed values given above: "
    "no other text, no code fence, double quotes only."
)
_CASES_AT_ONCE, _GRACE, _HOPELESS = 512, 8.0, 100


@dataclass
class _Turn:
    rank: int
    retries: int = RETRIES
    worth_another_try: bool = False


_turn: ContextVar[_Turn] = ContextVar("turn")


class Local(Sender, Protocol):
    def outdated(self, model: Model, reply: Reply) -> bool:
        """Whether the model has changed on disk since this reply."""


class Session:
    """Use it as an async context manager: leaving it waits for the calls in flight and stores them."""

    def __init__(
        self,
        folder: Path,
        models: Sequence[Model],
        monitor: Monitor,
        budget: Budget,
        dask: Any = None,
        *,
        refresh: bool = False,
        local: Local | None = None,
    ) -> None:
        """``refresh`` makes every call again, once, and resumes. ``local`` runs the keyless models."""
        self.monitor, self._models, self._budget, self._dask = monitor, models, budget, dask
        self.cache = Cache(state_folder(folder))
        self._claims = self.cache.path.resolve().with_name("claims.lock")
        for model in models:
            treat_as_secret(model.api_key_env or "")
        self.reused: Counter[tuple[bool, str]] = Counter()
        """How many calls the cache has saved, by whether they are judging and by the model's name."""
        self.salt = ""
        """Sets a gate run's answers apart from those of every other run."""
        self.only_current_versions = False
        """Whether to pass over cached verdicts of a version other than those that reply now."""
        self.timed = False
        """Whether latencies are compared, so that calls must not wait in a server's queue."""
        self._began = time.time()
        self._refreshed = f"refresh {digest([model.name for model in models])}"
        self._resumable: set[str] = set()
        """The parts of this run whose progress is noted: a refresh, and each function's answers."""
        self._owed, self._halted = 0, False
        self.usage = Usage(self.cache)
        self._versions: set[str | None] = set()
        self._refresh = refresh
        self._local = local
        self._remote: Sender = Direct()
        self._ready: asyncio.Future[None] | None = None
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_flight: dict[asyncio.Task[Reply], Request] = {}
        self._fetched: set[str] = set()
        self._read: set[str] = set()
        self._failed: dict[str, CallError] = {}
        self._unusable, self._usable = 0, 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stopped = kind is asyncio.CancelledError
        try:
            if paid := [task for task, request in self._in_flight.items() if not request.model.local]:
                # Someone who pressed Stop is waiting, so a hung call does not get its whole deadline.
                slowest = max(known.slowest for known in self._endpoints.values())
                await asyncio.wait(paid, timeout=max(_GRACE, 3 * slowest) if stopped else None)
        finally:
            for task in self._in_flight:
                task.cancel()
            if self._ready:
                self._ready.cancel()
            self._remote.close()
            # A full disk has its own error, and a note is not worth a second one.
            with closing(self.cache), suppress(PromptlabError):
                self._leave_notes(cut_short=stopped or self._halted)

    def _leave_notes(self, *, cut_short: bool) -> None:
        # A run with few enough cases missing gives a verdict, and the next one must not live on its answers.
        if not cut_short and self._owed <= self.monitor.total / 10:
            for topic in self._resumable:
                self.cache.finish(topic)
        for address, known in self._endpoints.items():
            if known.slowest and not self.timed:
                self.cache.note("level", digest(address), known.level.next_start)
        self.usage.save()

    async def each[T, R](self, items: Sequence[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
        """Do the work for every item, and once more at the end for those whose calls failed in passing."""
        results: dict[int, R] = {}
        if self._models:
            self._resumable.add(self._refreshed)
        turns = [_Turn(rank) for rank in range(len(items))]

        async def run_all(queue: Sequence[_Turn], retries: int) -> None:
            remaining = iter(queue)

            async def worker() -> None:
                for turn in remaining:
                    turn.retries, turn.worth_another_try = retries, False
                    _turn.set(turn)
                    result = await work(items[turn.rank])
                    self.monitor.done += turn.rank not in results
                    results[turn.rank] = result

            for known in self._endpoints.values():
                known.reopen()
            # As a task, even a lone worker keeps its turn from the caller's later calls.
            await together(*(asyncio.create_task(worker()) for _ in queue[:_CASES_AT_ONCE]))

        await run_all(turns, RETRIES)
        if all(known.healthy for known in self._endpoints.values()):
            await run_all([turn for turn in turns if turn.worth_another_try], retries=0)
        self._owed += sum(turn.worth_another_try for turn in turns)
        return [results[turn.rank] for turn in turns]

    async def ask(self, request: Request, reply: Schema = None, *, refresh: bool = False) -> Reply:
        """The reply, from the cache or the model. Given a pydantic model, ``parsed`` is an instance of it.

        ``refresh`` accepts only a reply that this session fetched.
        """
        key = request.key
        # Equal requests take turns, so that the later ones find the reply of the first.
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key in self._failed:
                raise self._failed[key].with_traceback(None)
            if self._refresh and request.is_call and not self.cache.progress(self._refreshed, key):
                refresh = True
            if (not refresh or key in self._fetched) and (stored := self._stored(request, reply)):
                return stored
            try:
                return await self.fetch(request, reply)
            except CallError as error:
                if error.kind == "permanent":
                    self._failed[key] = error
                else:
                    _turn.get(_Turn(0)).worth_another_try = True
                raise
            except PromptlabError:
                self._halted = True
                raise

    def _stored(self, request: Request, schema: Schema, since: float = 0) -> Reply | None:
        reply = self.cache.get(request)
        if reply is None or reply.time < since:
            return None
        if request.model.local and self._local and self._local.outdated(request.model, reply):
            return None
        superseded = request.judging and self._versions and reply.model not in self._versions
        if superseded and self.only_current_versions:
            return None
        try:
            parsed = parse(reply.text, schema, request.quoted) if schema else None
        except InvalidReply:
            return None  # Another version of promptlab may have stored what this one does not accept.
        self._usable += schema is not None
        cached = request.key not in self._fetched
        if cached and request.is_call and request.key not in self._read:
            self._read.add(request.key)
            self.monitor.spend.cached += 1
            self.reused[request.judging, request.model.name] += 1
        return replace(reply, cached=cached, parsed=parsed)

    async def outside(self, call: Callable[[], Awaitable[Reply]], topic: str = "", key: Any = None) -> Reply:
        """Get an answer from the user's own code, which may cost money of its own.

        Given the side as ``topic``, and as ``key`` all that the answer depends on, it is kept until the run
        finishes. So is a crash: trying only those again would flatter the function.
        """
        await self._prepared()
        await loaded()
        if not topic or _turn.get(None) is None:
            return await call()
        self._resumable.add(topic)
        key = digest([key, self.salt, self._refresh], 64)
        kept = None if key in self._fetched else self.cache.progress(topic, key)
        self._fetched.add(key)
        if isinstance(kept, str):
            raise CallError(kept)
        if kept:
            return replace(Reply(**kept), cached=True)
        try:
            reply = await call()
        except CallError as error:
            self.cache.note(topic, key, error.message)
            raise
        self.cache.note(topic, key, reply)
        return reply

    async def _prepared(self) -> None:
        """Check every model before the first call, so that a missing key for the judge costs no answers."""
        self._ready = self._ready or asyncio.ensure_future(in_thread(self._prepare))
        await shielded(self._ready)

    def _prepare(self) -> None:
        if self._dask:
            self._remote = Cluster(self._dask)
        for model in self._models:
            self._budget.check_price(model)
            self._sender(model).prepare(model)
        self.cache.reserve_space()

    async def fetch(self, request: Request, schema: Schema) -> Reply:
        """Pay for a reply that the cache could not give. A dry run overrides this, to count instead."""
        await self._prepared()
        if request.model.local:
            return await self._fetch(request, schema)
        async with claim(self._claims, request.key, max(request.timeout, TIMEOUT)):
            # Another run may have paid for it in the meantime.
            return self._stored(request, schema, self._began) or await self._fetch(request, schema)

    async def _fetch(self, request: Request, schema: Schema) -> Reply:
        with suppress(InvalidReply):
            return await self._retrying(request, schema)
        *earlier, last = request.messages
        messages = [*earlier, {**last, "content": last["content"] + STRICTER}]
        # It keeps the first request's key, so that a rerun finds its reply.
        stricter = replace(request, messages=messages, keyed_by=request.keyed_by or request.messages)
        try:
            return await self._retrying(stricter, schema)
        except InvalidReply as error:
            raise self._no_verdict(f"The judge's reply was invalid twice: {error}") from None

    async def _retrying(self, request: Request, schema: Schema) -> Reply:
        known, turn = self._endpoint(request.model), _turn.get(_Turn(0))
        rank, failures = turn.rank, 0
        while True:
            try:
                return await self._attempt(known, request, schema, rank)
            except CallError as error:
                if error.kind == "permanent":
                    raise
                if error.kind == "rate_limit" and known.serving:
                    # It goes to the back: one call that is always over the limit must not hold up the rest.
                    rank += _CASES_AT_ONCE
                elif error.kind != "refused_default":
                    failures += 1
                    if failures > turn.retries or known.outage:
                        known.gave_up(error)
                        raise
                    await back_off(failures)

    async def _attempt(self, known: Endpoint, request: Request, schema: Schema, rank: int) -> Reply:
        slot = await known.acquire(request, rank)
        try:
            reserved = await self._budget.reserve(request)
        except BaseException:
            known.release()
            raise
        # From here on money is spent, so the call outlives a cancelled caller and stores its reply.
        task = asyncio.ensure_future(self._paid(known, request, schema, slot, reserved))
        self._in_flight[task] = request
        task.add_done_callback(self._landed)
        return await shielded(task)

    def _landed(self, task: asyncio.Task[Reply]) -> None:
        del self._in_flight[task]
        if not task.cancelled():
            task.exception()  # Its caller may be gone, and asyncio would log the error as lost.

    async def _paid(
        self, known: Endpoint, request: Request, schema: Schema, slot: Slot, reserved: float
    ) -> Reply:
        billed, counts = None, request.is_call
        try:
            reply = billed = _stamped(await known.send(request, slot), request.model)
        except CallError as error:
            billed = error.billed and _stamped(error.billed, request.model)
            counts = error.kind != "rate_limit"
            raise
        finally:
            self._budget.settle(request, reserved, billed.paid if billed else 0, counts=counts)
            if billed and request.is_call:
                self.monitor.spend.add(billed)
                self.usage.add(request, billed)
        parsed = self._parse(reply, request, schema) if schema else None
        if reply.unanswered:
            raise CallError(
                f"{request.model.name} ended its reply before any answer. Reasoning may have used up the "
                "limit: raise the model's max_tokens, or else run again."
            )
        self.cache.put(request, reply)
        self._fetched.add(request.key)
        if self._refresh:
            self.cache.note(self._refreshed, request.key, True)
        if request.judging:
            self._versions.add(reply.model)
        return replace(reply, parsed=parsed)

    def _parse(self, reply: Reply, request: Request, schema: type[BaseModel]) -> BaseModel:
        if reply.truncated:
            self.cache.log_invalid(request, reply.text, "truncated")
            raise self._no_verdict("The judge's reply was truncated. Raise max_tokens on the judge.")
        try:
            parsed = parse(reply.text, schema, request.quoted)
        except InvalidReply as error:
            self.cache.log_invalid(request, reply.text, str(error))
            raise
        self._usable += 1
        return parsed

    def _no_verdict(self, problem: str) -> Exception:
        self._unusable += 1
        if self._unusable >= _HOPELESS and not self._usable:
            return PromptlabError(
                f"The judge gave no usable verdict in {_HOPELESS} calls, so the run stopped. {problem} "
                "Its replies are in .promptlab/invalid-replies.jsonl."
            )
        return CallError(problem)

    def _sender(self, model: Model) -> Sender:
        return self._local if model.local and self._local else self._remote

    def _endpoint(self, model: Model) -> Endpoint:
        address = (model.name, endpoint(model))
        if address not in self._endpoints:
            roles = [m for m in self._models if (m.name, endpoint(m)) == address]
            level = 1 if self.timed else self.cache.noted("level", digest(address))
            self._endpoints[address] = Endpoint(roles or [model], self._sender(model), level)
        return self._endpoints[address]


def _stamped(reply: Reply, model: Model) -> Reply:
    """The reply with its time, and with the list's price if its sender gave none."""
    cost = reply.cost
    if cost is None and (reply.input_tokens is not None or model.local):
        cost = price(model, reply.input_tokens or 0, reply.output_tokens or 0, reply.cached_tokens)
    return replace(reply, time=time.time(), model=reply.model and redact(str(reply.model)), cost=cost)
