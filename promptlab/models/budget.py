"""Prices, what a run has paid, and the caps on what it may."""

import functools
import importlib.util
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from math import floor, log10
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from promptlab.errors import PromptlabError, Stopped

if TYPE_CHECKING:  # Results show their spend, and `pairwise` should not wait for the call path to load.
    from promptlab.inputs.settings import Model
    from promptlab.models.cache import Cache
    from promptlab.models.request import Reply, Request

_MAKERS = ("gemini", "mistral", "xai", "deepseek", "groq", "dashscope", "moonshot", "zai")
_NOTICE = timedelta(days=90)


@dataclass
class Spend:
    """What this run paid for, apart from what it found in the cache. ``cost`` covers the priced calls."""

    calls: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced: int = 0

    def add(self, reply: Reply) -> None:
        self.calls += 1
        self.input_tokens += reply.input_tokens or 0
        self.output_tokens += reply.output_tokens or 0
        self.cost += reply.paid or 0
        self.unpriced += reply.cost is None

    def __str__(self) -> str:
        price = dollars(self.cost)
        if 0 < self.unpriced < self.calls:
            price += f" and {self.unpriced:,} calls of unknown cost"
        elif self.unpriced:
            price = "cost unknown"
        return f"{self.calls:,} new calls, {self.cached:,} cached, {price}"


def dollars(amount: float) -> str:
    if 0 < amount < 0.001:
        return f"${amount:.{1 - floor(log10(amount))}f}"
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


@functools.cache
def _price_list() -> dict[str, Any]:
    # litellm's own list, read without the seconds that importing it takes.
    spec = importlib.util.find_spec("litellm")
    assert spec and spec.origin
    return dict(
        orjson.loads(Path(spec.origin).with_name("model_prices_and_context_window_backup.json").read_bytes())
    )


def listed(model: Model) -> dict[str, Any]:
    """litellm's entry for the model, or an empty one. A bare name, as a completion reports it, will do."""
    name, entries = model.settings.get("base_model", model.name).removeprefix("models/"), _price_list()
    host, slash, bare = name.partition("/")
    names = [name] if slash else [name, *(f"{maker}/{name}" for maker in _MAKERS)]
    # Another host's price for a model of the same name says nothing about this one.
    if entries.get(bare, {}).get("litellm_provider", "").startswith(host):
        names.append(bare)
    return next((entries[name] for name in names if name in entries), {})


def price(model: Model, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float | None:
    """The base price in dollars, or None if it is unknown."""
    if model.local:
        return 0.0
    rate_in, rate_out = model.input_cost_per_token, model.output_cost_per_token
    entry = listed(model) if rate_in is None or rate_out is None else {}
    rate_in = entry.get("input_cost_per_token") if rate_in is None else rate_in
    rate_out = entry.get("output_cost_per_token") if rate_out is None else rate_out
    if rate_in is None or rate_out is None:
        return None
    rate_cached = entry.get("cache_read_input_token_cost") or rate_in
    return float(
        (input_tokens - cached_tokens) * rate_in + cached_tokens * rate_cached + output_tokens * rate_out
    )


def retiring(models: Iterable[Model], today: date) -> list[str]:
    """A note for each model that litellm's list ends within three months, or has ended."""
    ends = {model.name: listed(model).get("deprecation_date") for model in models}
    return [
        f"{name} {'is retired on' if end > str(today) else 'was retired on'} {end}, by litellm's list. "
        "Move to a current model."
        for name, end in ends.items()
        if end and end <= str(today + _NOTICE)
    ]


class Usage:
    """How long each kind of call's replies were in the last run, and their bill against the list."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._last_seen = functools.cache(functools.partial(cache.noted, "usage"))

    def add(self, request: Request, reply: Reply) -> None:
        if (written := reply.output_tokens) is not None:
            base = price(request.model, request.input_tokens, written) or 0
            self._seen[request.kind].update(
                {"calls": 1, "written": written, "base": base, "paid": reply.cost or 0}
            )

    def save(self) -> None:
        for kind, seen in self._seen.items():
            self._cache.note("usage", kind, seen)

    def expected(self, request: Request, input_tokens: int) -> tuple[int, float | None]:
        """The likely output tokens and cost."""
        seen = self._last_seen(request.kind)
        written = round(seen["written"] / seen["calls"]) if seen else request.output_tokens
        cost = price(request.model, input_tokens, written)
        if cost and seen and seen["base"] and seen["paid"]:
            cost *= seen["paid"] / seen["base"]
        return written, cost


class Budget:
    """Sets aside each call's likely cost before it is sent, so that calls in flight cannot overshoot."""

    def __init__(self, max_calls: int | None, max_cost: float | None) -> None:
        import asyncio

        self._max_calls, self._max_cost = max_calls, max_cost
        self._calls, self._cost = 0, 0.0
        self._in_flight = 0
        self._dearest: dict[str, float] = {}
        self._settled = asyncio.Event()

    def check_price(self, model: Model) -> None:
        if self._max_cost is not None and price(model, 0, 0) is None:
            raise PromptlabError(
                f"max_cost cannot be kept, because the price of {model.name} is unknown. Set the model's "
                "input_cost_per_token and output_cost_per_token, or use max_calls."
            )

    async def reserve(self, request: Request) -> float:
        while True:
            estimate = self._estimate(request)
            over_calls = request.is_call and self._max_calls is not None and self._calls >= self._max_calls
            over_cost = self._max_cost is not None and self._cost + estimate > self._max_cost
            # Until one such call has been billed, its cost is a guess: send one at a time.
            blind = estimate > 0 and self._in_flight > 0 and request.kind not in self._dearest
            if not (over_calls or over_cost or blind):
                break
            if not self._in_flight:
                cap = f"max_calls, {self._max_calls}" if over_calls else f"max_cost, ${self._max_cost:g}"
                raise Stopped(
                    f"The run stopped at its budget ({cap}), with no verdict. The replies are kept: "
                    "run again to go on from here, or raise the budget."
                )
            self._settled.clear()
            await self._settled.wait()
        self._calls, self._cost, self._in_flight = self._calls + 1, self._cost + estimate, self._in_flight + 1
        return estimate

    def settle(self, request: Request, reserved: float, cost: float | None, *, counts: bool = True) -> None:
        """Replace the estimate by the real cost. With none known, the estimate stands."""
        self._calls -= not counts
        self._in_flight -= 1
        self._cost += 0 if cost is None else cost - reserved
        if cost != 0 or not reserved:
            self._dearest[request.kind] = max(cost or 0, self._dearest.get(request.kind, 0))
        self._settled.set()

    def _estimate(self, request: Request) -> float:
        if self._max_cost is None:
            return 0.0
        listed = price(request.model, request.input_tokens, request.output_tokens) or 0
        return max(listed, self._dearest.get(request.kind, 0))
