"""Waiting with a bound: for a call that stands in a queue, and for one that another run is paying for."""

import asyncio
import os
import sys
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from promptlab.files import writing
from promptlab.inputs.functions import describe_crash
from promptlab.models.request import CallError

# Calls that leave within a second of each other can arrive in any order.
_SAME_BURST = 1.0
_POLL = 0.2
_served: defaultdict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=2048))
_claims: dict[Path, tuple[int, set[int]]] = {}


@asynccontextmanager
async def deadline(queue: str, seconds: float) -> AsyncIterator[None]:
    """A timeout that starts again whenever a call ahead of this one in the queue is served.

    Not every queue is fair, so a later call counts too if it was slow enough to have stood in one.
    """
    clock, served = asyncio.get_running_loop(), _served[queue]
    started = clock.time()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        queued = (
            end for began, end in served if began <= started + _SAME_BURST or end - began > seconds / 10
        )
        moved = max(queued, default=started)
        if moved + seconds > clock.time():
            timer = clock.call_at(moved + seconds, check)
        else:
            limit.reschedule(clock.time())

    async with asyncio.timeout(None) as limit:
        timer = clock.call_later(seconds, check)
        try:
            yield
        finally:
            timer.cancel()
    served.append((started, clock.time()))


@asynccontextmanager
async def claim(path: Path, key: str, patience: float) -> AsyncIterator[None]:
    """Be the only run that works on this key, unless the one that has it has stopped making progress.

    A claim is a lock on one byte of a file, so it ends with its process, however that ends.
    """
    byte = int(key[:15], 16)
    if not (ours := _take(path, byte)):
        with suppress(TimeoutError):
            async with deadline(str(path), patience):
                while not (ours := _take(path, byte)):  # noqa: ASYNC110, since another process holds it
                    await asyncio.sleep(_POLL)
    try:
        yield
    finally:
        if ours:
            _lock(_claims[path][0], byte, take=False)
            _claims[path][1].remove(byte)
        # Closing the file would end all of this process's locks on it.
        if path in _claims and not _claims[path][1]:
            os.close(_claims.pop(path)[0])


def _take(path: Path, byte: int) -> bool:
    if path not in _claims:
        with writing(path):
            _claims[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), set()
    file, held = _claims[path]
    if byte in held or not _lock(file, byte, take=True):
        return False
    held.add(byte)
    return True


def _lock(file: int, byte: int, *, take: bool) -> bool:
    """False if another process has it. Where there are no such locks, nobody has."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB if take else fcntl.LOCK_UN, 1, byte)
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
    return True


@asynccontextmanager
async def users_code(subject: str, seconds: float) -> AsyncIterator[None]:
    """Turn a crash of the user's function, or its running out of time, into a failed call."""
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except Exception as error:
        if limit.expired():
            raise CallError(
                f"{subject} did not return within {seconds:g} s. Raise the model's `timeout`."
            ) from None
        raise CallError(f"{subject} raised {describe_crash(error)}") from None
