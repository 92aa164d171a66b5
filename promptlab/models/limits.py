"""What a run learns of each endpoint: how many calls it takes at once, and when to try one again."""

import asyncio
import heapq
import itertools
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil, inf
from statistics import median
from typing import NamedTuple

from promptlab.errors import PromptlabError
from promptlab.inputs.settings import Model
from promptlab.models.request import CallError, Reply, Request, Sender, own_server
from promptlab.models.responses import LONGEST_WAIT

FIRST_LEVEL, HOSTED_CAP = 32, 256
RETRIES, BACKOFF = 3, 0.5

_FIRST_GROWTH, _GROWTH, _CAREFUL_GROWTH = 32.0, 4.0, 1.25
# Calls are let go a few at a time, so that the first are on their way while the rest are prepared.
_BURST = 8
_DEFAULT_PAUSE, _LONGEST_PAUSE = 0.25, 20.0
_STRIKES = 32
_RATE_WINDOW = 65.0
# Their makers warn that these loop, or reason worse, at temperature 0.
_NEEDS_SAMPLING = re.compile(r"gemini-([3-9]|[a-z-]+-latest)|deepseek-r1|qwq|qwen3.*thinking", re.I)


class Slot(NamedTuple):
    """Leave to send one call, and how things stood when it was given."""

    epoch: int
    limit: int
    load: int
    started: float
    cpu: float


class _Sample(NamedTuple):
    latency: float
    waited: float
    """The latency less our own CPU time, since a busy event loop looks like a slow server."""
    load: int


class Level:
    """How many calls go at once. It grows while latency holds, and falls on 429s and when calls queue.

    A server that turns out to queue gets no more calls than it could work through in half the timeout.
    """

    def __init__(self, cap: int, start: int) -> None:
        self.limit = self._held = min(cap, start)
        self.epoch = 0
        """Counts the changes of limit. A call that left before the last one says nothing of it."""
        self._cap = cap
        self._growth = _GROWTH if self.limit < FIRST_LEVEL else _FIRST_GROWTH
        self._samples: list[_Sample] = []
        self._baseline, self._backed_off_at, self._proven = inf, inf, 1
        self._hold_until = 0.0

    @property
    def next_start(self) -> int:
        """For the next run: a little above the most calls at once that were served promptly."""
        return min(self.limit, self._held)

    def served(self, slot: Slot, latency: float, timeout: float, *, more_waiting: bool) -> None:
        sample = _Sample(latency, latency - (time.process_time() - slot.cpu), slot.load)
        if sample.waited <= 2 * self._baseline:
            self._held = max(self._held, ceil(slot.load * _CAREFUL_GROWTH))
        if slot.epoch == self.epoch:
            self._samples.append(sample)
            fewest = min(4, self.limit) if self._baseline == inf else 4
            # Half a round is enough to go by, and one stuck call then holds nothing up.
            if len(self._samples) >= max(self.limit // 2, fewest):
                self._adjust(timeout, growing=more_waiting and time.monotonic() >= self._hold_until)

    def rate_limited(self, slot: Slot, in_flight: int, pause: float) -> None:
        """No more at once than the server is still working on, and no growth for ten such pauses."""
        self._hold_until = time.monotonic() + min(10 * pause, 60)
        self._growth = _CAREFUL_GROWTH
        least = min(self._proven, slot.limit // 2)
        self.set(min(self.limit, max(in_flight - 1, least)))

    def set(self, limit: int) -> None:
        self.limit = max(1, min(limit, self._cap))
        self.epoch += 1
        self._samples.clear()

    def _adjust(self, timeout: float, *, growing: bool) -> None:
        typical = sorted(self._samples)[len(self._samples) * 3 // 4]
        by_load = sorted(self._samples, key=lambda sample: sample.load)
        if self._baseline == inf:
            # The first calls to leave found no queue.
            self._baseline = median(sample.latency for sample in by_load[:5])
        self._baseline = min(self._baseline, typical.latency)
        if typical.waited > 2 * self._baseline + 0.02:
            if self.limit > 1 and typical.latency < 0.8 * self._backed_off_at:
                self._backed_off_at, self._growth = typical.latency, _CAREFUL_GROWTH
                self.set(min(typical.load, self.limit) // 2)
                return
            # Backing off did not help, so the work itself has become slower.
            self._baseline = typical.latency
            self._growth = _CAREFUL_GROWTH if self._hold_until else _GROWTH
        self._backed_off_at, self._proven = inf, self.limit
        wanted = ceil(self.limit * self._growth) if growing else 0
        safe = round(by_load[-1].load * timeout / typical.latency / 2)
        self.set(max(self.limit, min(wanted, safe)))


class Endpoint:
    """One model at one address: the calls that wait for it, the defaults that it refuses, and its outages."""

    def __init__(self, roles: Sequence[Model], sender: Sender, start: int | None) -> None:
        """``roles`` are the settings under which it is used; the tightest of their caps apply."""

        def tightest(setting: str) -> int | None:
            return min((cap for model in roles if (cap := getattr(model, setting))), default=None)

        hosted = sender.remote and not own_server(roles[0])
        cap = tightest("concurrency") or (min(sender.capacity, HOSTED_CAP) if hosted else sender.capacity)
        self.level = Level(cap, (start or FIRST_LEVEL) if sender.remote else cap)
        self.slowest = 0.0
        self.outage: CallError | None = None
        self._sender = sender
        self._per_call, self._per_token = 60 / (tightest("rpm") or inf), 60 / (tightest("tpm") or inf)
        self._refused = {"temperature"} if _NEEDS_SAMPLING.search(roles[0].name) else set()
        self._in_flight = self._burst = self._pauses = self._strikes = 0
        self._waiting: list[tuple[int, int, int, asyncio.Future[Slot]]] = []
        self._arrivals = itertools.count()
        self._paused_until = self._paced_until = 0.0
        self._last_success = -inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def serving(self) -> bool:
        """Whether other calls succeed. A limit per minute can turn all of them away for that long."""
        return time.monotonic() - self._last_success < _RATE_WINDOW

    @property
    def healthy(self) -> bool:
        """Whether a last pass over its failed calls has a chance."""
        return self._last_success > -inf or not self._strikes

    async def acquire(self, request: Request, rank: int) -> Slot:
        """Wait for a turn. The lowest rank goes first. During an outage, calls fail unsent."""
        if self.outage:
            raise CallError(self.outage.message, "transient")
        turn: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        tokens = request.input_tokens + request.output_tokens
        heapq.heappush(self._waiting, (rank, next(self._arrivals), tokens, turn))
        self._admit()
        return await turn

    def release(self) -> None:
        self._in_flight -= 1
        self._admit()

    async def send(self, request: Request, slot: Slot) -> Reply:
        """Use the slot for one attempt, without those of our defaults that this model has refused."""
        dropped = (self._refused & request.defaults.keys()) - request.model.settings.keys()
        if dropped:
            kept = {name: value for name, value in request.defaults.items() if name not in dropped}
            request = replace(request, defaults=kept)
        try:
            reply = await self._sender.send(request)
            self._succeeded(slot, request, reply)
        except CallError as error:
            self._failed(slot, error)
            raise
        except PromptlabError as error:
            remedy = str(error)
            self._turn_away(lambda: PromptlabError(remedy))
            raise
        finally:
            self.release()
        return replace(reply, dropped=", ".join(sorted(dropped)))

    def gave_up(self, error: CallError) -> None:
        """A call used up its retries. If nothing else has worked either, the endpoint is down."""
        if self._strikes >= _STRIKES and not self.outage:
            self.outage = error
            # Left in the queue, each would sit out the pauses only to fail.
            self._turn_away(lambda: CallError(error.message, "transient"))

    def reopen(self) -> None:
        self._strikes, self.outage = 0, None

    def _succeeded(self, slot: Slot, request: Request, reply: Reply) -> None:
        self._last_success = time.monotonic()
        latency = max(self._last_success - slot.started, 1e-6)  # A coarse clock can show none.
        self.slowest, self._pauses = max(self.slowest, latency), 0
        used = (reply.input_tokens or request.input_tokens) + (reply.output_tokens or 0)
        self._paced_until += (used - request.input_tokens - request.output_tokens) * self._per_token
        if self._sender.remote:
            self.level.served(slot, latency, request.timeout, more_waiting=bool(self._waiting))
        self.reopen()

    def _failed(self, slot: Slot, error: CallError) -> None:
        strikes = {"timeout": 4, "transient": 1, "rate_limit": 0 if self.serving else 8}
        self._strikes += strikes.get(error.kind, 0)
        if error.kind == "refused_default":
            self._refused.add(error.setting)
        elif error.kind == "timeout" and slot.epoch == self.level.epoch:
            self.level.set(self.level.limit // 2 if self.slowest else 1)
        elif error.kind == "rate_limit" or error.wait is not None:
            self._pause(slot, error.wait)

    def _pause(self, slot: Slot, asked: float | None) -> None:
        """One pause for every call: what the server asked for, or else twice the last."""
        now = time.monotonic()
        self._pauses += now >= self._paused_until
        if asked is None:
            pause = min(_DEFAULT_PAUSE * 2 ** min(self._pauses - 1, 10), _LONGEST_PAUSE)
        else:
            pause = min(max(asked, 0.02), LONGEST_WAIT)
        self._paused_until = max(self._paused_until, now + pause)
        self.level.rate_limited(slot, self._in_flight, pause)

    def _turn_away(self, error: Callable[[], Exception]) -> None:
        for *_, turn in self._waiting:
            if not turn.cancelled():
                turn.set_exception(error())
        self._waiting.clear()

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self.level.limit:
            now = time.monotonic()
            wait = max(self._paused_until, self._paced_until) - now
            if wait > 0 or self._burst >= _BURST:
                self._timer = self._timer or asyncio.get_running_loop().call_later(wait, self._wake)
                return
            _, _, tokens, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._in_flight += 1
                self._burst += 1
                self._paced_until = now + max(self._per_call, tokens * self._per_token)
                slot = Slot(self.level.epoch, self.level.limit, self._in_flight, now, time.process_time())
                turn.set_result(slot)

    def _wake(self) -> None:
        self._timer, self._burst = None, 0
        self._admit()


async def back_off(failures: int) -> None:
    await asyncio.sleep(BACKOFF * (2 ** (failures - 1) + random.random()))
