"""What a run learns of each endpoint: how many calls it takes at once, and when to try one again."""

import asyncio
import heapq
import itertools
import random
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf
from statistics import median

from promptlab.inputs.settings import Model
from promptlab.models.failures import LONGEST_WAIT
from promptlab.models.request import CallError, Reply, Request, Sender, own_server

FIRST_LEVEL, HOSTED_CAP = 32, 256
_FIRST_GROWTH, _GROWTH, _CAREFUL_GROWTH = 32.0, 4.0, 1.25
# Calls are let go a few at a time, so that the first are on their way while the rest are prepared.
_BURST = 8
_DEFAULT_PAUSE, _LONGEST_PAUSE = 0.25, 20.0


@dataclass(frozen=True, slots=True)
class Slot:
    """Leave to send one call, and how things stood when it was given."""

    epoch: int
    limit: int
    load: int
    started: float
    cpu: float


@dataclass(frozen=True, order=True, slots=True)
class _Sample:
    latency: float
    waited: float
    """The latency less our own CPU time, since a busy event loop looks like a slow server."""
    load: int


class Limiter:
    """Grows while latency holds, and backs off on 429s and when requests start to queue.

    It starts at ``level``, if one is known. A server that turns out to queue gets no more calls than it
    could work through in half the timeout.
    """

    def __init__(
        self, *, cap: int, rpm: int | None, tpm: int | None, level: int | None = None, adaptive: bool = True
    ) -> None:
        self.limit = self._held = min(cap, level or FIRST_LEVEL) if adaptive else cap
        self.slowest = 0.0
        self._cap, self._adaptive = cap, adaptive
        self._growth = _GROWTH if self.limit < FIRST_LEVEL else _FIRST_GROWTH
        self._per_call, self._per_token = 60 / (rpm or inf), 60 / (tpm or inf)
        self._in_flight = self._epoch = self._refusals = self._burst = 0
        self._waiting: list[tuple[float, int, int, asyncio.Future[Slot]]] = []
        self._arrivals = itertools.count()
        self._samples: list[_Sample] = []
        self._baseline, self._backed_off_at, self._proven = inf, inf, 1
        self._paused_until = self._paced_until = self._hold_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def level(self) -> int:
        """Where the next run can start: a little above the most calls at once that were served promptly."""
        return min(self.limit, self._held)

    async def acquire(self, rank: float, tokens: int) -> Slot:
        """Wait for a turn. The lowest rank goes first."""
        turn: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), tokens, turn))
        self._admit()
        return await turn

    def release(self) -> None:
        self._in_flight -= 1
        self._admit()

    def turn_away(self, error: Callable[[], Exception]) -> None:
        """Fail every call that is waiting."""
        for *_, turn in self._waiting:
            if not turn.cancelled():
                turn.set_exception(error())
        self._waiting.clear()

    def succeeded(self, slot: Slot, timeout: float, extra_tokens: int) -> None:
        latency = max(time.monotonic() - slot.started, 1e-6)  # A coarse clock can show none.
        self.slowest, self._refusals = max(self.slowest, latency), 0
        self._paced_until += extra_tokens * self._per_token
        sample = _Sample(latency, latency - (time.process_time() - slot.cpu), slot.load)
        if sample.waited <= 2 * self._baseline:
            self._held = max(self._held, ceil(slot.load * _CAREFUL_GROWTH))
        if slot.epoch == self._epoch and self._adaptive:
            self._samples.append(sample)
            # Half a round is enough to go by, and one stuck call then holds nothing up.
            if len(self._samples) >= max(self.limit // 2, min(4, self.limit) if self._baseline == inf else 4):
                self._adjust(timeout)

    def rate_limited(self, slot: Slot, wait: float | None) -> None:
        """One pause for everybody, and no more at once than the server is still working on."""
        now = time.monotonic()
        self._refusals += now >= self._paused_until
        pause = (
            min(_DEFAULT_PAUSE * 2 ** min(self._refusals - 1, 10), _LONGEST_PAUSE)
            if wait is None
            else max(wait, 0.02)
        )
        self._paused_until = max(self._paused_until, now + pause)
        self._hold_until = now + min(10 * pause, 60)
        self._growth = _CAREFUL_GROWTH
        self._set(min(self.limit, max(self._in_flight - 1, min(self._proven, slot.limit // 2))))

    def timed_out(self, slot: Slot) -> None:
        if slot.epoch == self._epoch:
            self._set(self.limit // 2 if self.slowest else 1)

    def _adjust(self, timeout: float) -> None:
        typical = sorted(self._samples)[len(self._samples) * 3 // 4]
        by_load = sorted(self._samples, key=lambda sample: sample.load)
        if self._baseline == inf:
            # The first calls to leave found no queue.
            self._baseline = median(sample.latency for sample in by_load[:5])
        self._baseline = min(self._baseline, typical.latency)
        if typical.waited > 2 * self._baseline + 0.02:
            if self.limit > 1 and typical.latency < 0.8 * self._backed_off_at:
                self._backed_off_at, self._growth = typical.latency, _CAREFUL_GROWTH
                self._set(min(typical.load, self.limit) // 2)
                return
            # Backing off did not help, so the work itself has become slower.
            self._baseline = typical.latency
            self._growth = _CAREFUL_GROWTH if self._hold_until else _GROWTH
        self._backed_off_at, self._proven = inf, self.limit
        growing = self._waiting and time.monotonic() >= self._hold_until
        wanted = ceil(self.limit * self._growth) if growing else 0
        safe = round(by_load[-1].load * timeout / typical.latency / 2)
        self._set(max(self.limit, min(wanted, safe)))

    def _set(self, limit: int) -> None:
        self.limit = max(1, min(limit, self._cap))
        self._epoch += 1
        self._samples.clear()

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self.limit:
            now = time.monotonic()
            wait = max(self._paused_until, self._paced_until) - now
            if (wait > 0 or self._burst >= _BURST) and not self._waiting[0][3].cancelled():
                self._timer = self._timer or asyncio.get_running_loop().call_later(wait, self._wake)
                return
            _, _, tokens, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._in_flight += 1
                self._burst += 1
                self._paced_until = now + max(self._per_call, tokens * self._per_token)
                turn.set_result(Slot(self._epoch, self.limit, self._in_flight, now, time.process_time()))

    def _wake(self) -> None:
        self._timer, self._burst = None, 0
        self._admit()


_STRIKES = 32
_RATE_WINDOW = 65.0
# Their makers warn that these loop, or reason worse, at temperature 0.
_NEEDS_SAMPLING = re.compile(r"gemini-([3-9]|[a-z-]+-latest)|deepseek-r1|qwq|qwen3.*thinking", re.I)


class Endpoint:
    """Its limiter, the defaults that it refuses, and whether it is down."""

    def __init__(self, roles: Sequence[Model], sender: Sender, level: int | None) -> None:
        """``roles`` are the settings under which it is used; the tightest of their caps apply."""

        def tightest(setting: str) -> int | None:
            return min((cap for model in roles if (cap := getattr(model, setting))), default=None)

        model = roles[0]
        cap = sender.capacity
        if sender.remote and not own_server(model):
            cap = min(cap, HOSTED_CAP)
        self.limiter = Limiter(
            cap=tightest("concurrency") or cap,
            rpm=tightest("rpm"),
            tpm=tightest("tpm"),
            level=level,
            adaptive=sender.remote,
        )
        self._refused = {"temperature"} if _NEEDS_SAMPLING.search(model.name) else set()
        self._last_success = -inf
        self._strikes = 0
        self._outage: CallError | None = None
        self._next_probe = 0.0

    def acceptable(self, request: Request) -> Request:
        """The request without those of our defaults that this model has refused."""
        if not self._refused & request.defaults.keys():
            return request
        return replace(
            request, defaults={k: v for k, v in request.defaults.items() if k not in self._refused}
        )

    @property
    def serving(self) -> bool:
        """Whether other calls succeed. A limit per minute can turn all of them away for that long."""
        return time.monotonic() - self._last_success < _RATE_WINDOW

    @property
    def healthy(self) -> bool:
        """Whether a last pass over its failed calls has a chance."""
        return self._last_success > -inf or not self._strikes

    def succeeded(self, slot: Slot, request: Request, reply: Reply) -> None:
        used = (reply.input_tokens or request.input_tokens) + (reply.output_tokens or 0)
        self.limiter.succeeded(slot, request.timeout, used - request.input_tokens - request.output_tokens)
        self._last_success = time.monotonic()
        self.reopen()

    def failed(self, slot: Slot, error: CallError) -> None:
        if error.kind == "refused_default":
            self._refused.add(error.setting)
        elif error.kind == "timeout":
            self.limiter.timed_out(slot)
        elif error.kind == "rate_limit" or error.wait is not None:
            self.limiter.rate_limited(slot, error.wait and min(error.wait, LONGEST_WAIT))
        self._strikes += {"timeout": 4, "transient": 1, "rate_limit": 0 if self.serving else 8}.get(
            error.kind, 0
        )
        self._next_probe = time.monotonic() + 1

    def gave_up(self, error: CallError) -> None:
        """A call used up its retries. If nothing else has worked either, the endpoint is down."""
        if self._strikes >= _STRIKES and not self._outage:
            self._outage = error
            # Left in the queue, each would sit out the limiter's pauses only to fail.
            self.limiter.turn_away(lambda: CallError(error.message, "transient"))

    def reopen(self) -> None:
        self._strikes, self._outage = 0, None

    async def admit(self, request: Request, rank: int) -> Slot:
        """Wait for a turn. While it is down, calls fail unsent, but for one probe at a time."""
        if self._outage:
            if time.monotonic() < self._next_probe:
                raise CallError(self._outage.message, "transient")
            self._next_probe = inf
        return await self.limiter.acquire(rank, request.input_tokens + request.output_tokens)

    @property
    def down(self) -> bool:
        return self._outage is not None


RETRIES, BACKOFF = 3, 0.5


async def retrying(attempt: Callable[[int], Awaitable[Reply]], known: Endpoint, retries: int) -> Reply:
    """Try until there is a reply. ``attempt`` is told how often a rate limit has turned this call away."""
    used = turned_away = 0
    while True:
        try:
            return await attempt(turned_away)
        except CallError as error:
            if error.kind == "permanent":
                raise
            # After a 429 the limiter holds every call back, this one included.
            held_back = error.kind == "rate_limit" and known.serving
            free = held_back or error.kind == "refused_default"
            turned_away += held_back
            used += not free
            if used > retries or known.down:
                known.gave_up(error)
                raise
        if not free:
            await asyncio.sleep(BACKOFF * (2 ** (used - 1) + random.random()))
