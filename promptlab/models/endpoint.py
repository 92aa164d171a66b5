"""What a run has learnt about one model at one address."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from promptlab.inputs.settings import Model
from promptlab.models.limiter import Limiter, Slot
from promptlab.models.request import ON_OWN_MACHINE, CallError, Reply, Request, Sender, endpoint, provider
from promptlab.models.responses import LONGEST_WAIT

_STRIKES = 32
_RATE_WINDOW = 65.0


class Endpoint:
    """Its limiter, the defaults that it refuses, and whether it is down."""

    def __init__(self, roles: Sequence[Model], sender: Sender) -> None:
        """``roles`` are the settings under which it is used; the tightest of their caps apply."""

        def tightest(setting: str) -> int | None:
            return min((cap for model in roles if (cap := getattr(model, setting))), default=None)

        model = roles[0]
        self.limiter = Limiter(
            cap=tightest("concurrency") or sender.capacity,
            rpm=tightest("rpm"),
            tpm=tightest("tpm"),
            may_queue=bool(endpoint(model)) or provider(model) in ON_OWN_MACHINE,
            adaptive=sender.remote,
        )
        self._refused: set[str] = set()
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
        elif error.kind == "rate_limit" or error.wait:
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
