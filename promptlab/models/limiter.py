"""Concurrency that finds its own level for one endpoint."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf

_GROWTH, _CAREFUL_GROWTH = 8.0, 1.25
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

    ``may_queue`` is for servers that may take one request at a time. They start with one, and never get
    more than they could serve in turn within half the timeout.
    """

    def __init__(
        self, *, cap: int, rpm: int | None, tpm: int | None, may_queue: bool, adaptive: bool = True
    ) -> None:
        self.limit = min(cap, 1 if may_queue else 8) if adaptive else cap
        self.slowest = 0.0
        self._cap, self._may_queue, self._adaptive = cap, may_queue, adaptive
        self._per_call, self._per_token = 60 / (rpm or inf), 60 / (tpm or inf)
        self._in_flight = self._epoch = self._refusals = 0
        self._waiting: list[tuple[float, int, int, asyncio.Future[Slot]]] = []
        self._arrivals = itertools.count()
        self._samples: list[_Sample] = []
        self._baseline, self._backed_off_at, self._growth, self._proven = inf, inf, _GROWTH, 1
        self._paused_until = self._paced_until = self._hold_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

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
        if slot.epoch != self._epoch or not self._adaptive:
            return
        self._samples.append(_Sample(latency, latency - (time.process_time() - slot.cpu), slot.load))
        # Half a round is enough to go by, and one stuck call then holds nothing up.
        if len(self._samples) >= max(self.limit // 2, min(4, self.limit) if self._baseline == inf else 4):
            self._adjust(sorted(self._samples)[len(self._samples) * 3 // 4], timeout)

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
            self._set(self.limit // 2)

    def _adjust(self, typical: _Sample, timeout: float) -> None:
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
        wanted = (
            ceil(self.limit * self._growth) if self._waiting and time.monotonic() >= self._hold_until else 0
        )
        self._set(max(self.limit, min(wanted, self._safe(typical, timeout)) if self._may_queue else wanted))

    def _safe(self, typical: _Sample, timeout: float) -> int:
        """How many calls the server could work through in about half the timeout."""
        in_turn = typical.load * timeout / typical.latency
        if len(self._samples) > 1:
            return round(in_turn / 2)
        # The first reply may have been an unusually short one.
        return max(int(in_turn / 6), 2 if in_turn >= 3 else 1)

    def _set(self, limit: int) -> None:
        self.limit = max(1, min(limit, self._cap))
        self._epoch += 1
        self._samples.clear()

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self.limit:
            now = time.monotonic()
            if (
                not self._waiting[0][3].cancelled()
                and (wait := max(self._paused_until, self._paced_until) - now) > 0
            ):
                self._timer = self._timer or asyncio.get_running_loop().call_later(wait, self._wake)
                return
            _, _, tokens, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._in_flight += 1
                self._paced_until = now + max(self._per_call, tokens * self._per_token)
                turn.set_result(Slot(self._epoch, self.limit, self._in_flight, now, time.process_time()))

    def _wake(self) -> None:
        self._timer = None
        self._admit()
