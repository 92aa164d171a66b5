"""When a failed call is tried again, and after how long."""

from collections.abc import Awaitable, Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random

from promptlab.models.endpoint import Endpoint
from promptlab.models.request import CallError, Reply

RETRIES, BACKOFF = 3, 0.5

_passing = retry_if_exception(lambda error: isinstance(error, CallError) and error.kind != "permanent")


async def retrying(attempt: Callable[[int], Awaitable[Reply]], known: Endpoint, retries: int) -> Reply:
    """Try until there is a reply. ``attempt`` is told how often a rate limit has turned this call away."""
    used = turned_away = 0

    async def once() -> Reply:
        nonlocal turned_away
        try:
            return await attempt(turned_away)
        except CallError as error:
            turned_away += error.kind == "rate_limit" and known.serving
            raise

    def free(state: RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        kind = error.kind if isinstance(error, CallError) else ""
        return kind == "refused_default" or (kind == "rate_limit" and known.serving)

    def give_up(state: RetryCallState) -> bool:
        nonlocal used
        used += not free(state)
        return used > retries or known.down

    def pause(state: RetryCallState) -> float:
        # After a 429 the limiter holds every call back, this one included.
        if free(state):
            return 0
        state.attempt_number = used
        return (wait_exponential(BACKOFF) + wait_random(0, BACKOFF))(state)

    try:
        return await AsyncRetrying(retry=_passing, stop=give_up, wait=pause, reraise=True)(once)
    except CallError as error:
        if error.kind != "permanent":
            known.gave_up(error)
        raise
