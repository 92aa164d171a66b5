"""One event loop on a daemon thread, for scripts and notebooks alike, and the view of a run from outside."""

import asyncio
import concurrent.futures
import gc
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from promptlab.errors import Stopped
from promptlab.models.budget import Spend

_OPEN_FILES = 4096
_SELDOM = (50_000, 20, 100)
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}
_unheard_from: set[asyncio.AbstractEventLoop] = set()
_starting = threading.Lock()


@dataclass
class Monitor:
    """A run's progress. ``show`` is called several times a second, on the thread that waits for the run."""

    show: Callable[[Monitor], None] = lambda monitor: None
    done: int = 0
    total: int = 0
    spend: Spend = field(default_factory=Spend)
    stops: int = 0
    doing: str = ""
    """What a local model is busy with, since no case ends while it loads or works through a batch."""

    @property
    def status(self) -> str:
        if self.stops:
            return "Stopping, and keeping the replies in flight"
        return "; ".join(filter(None, [self.doing, str(self.spend)]))

    def stop(self) -> None:
        """Start no more calls, and keep those in flight. A second stop gives those up too."""
        self.stops += 1


@contextmanager
def watching(progress: bool | Monitor) -> Iterator[Monitor]:
    """The caller's own monitor, or one that draws a progress bar on stderr."""
    if isinstance(progress, Monitor) or not progress:
        yield progress or Monitor()
        return
    from tqdm.auto import tqdm

    # A log file gets a line now and then, not ten a second.
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(unit="case", leave=False, delay=0.5, miniters=0, mininterval=0.1 if live else 10) as bar:

        def show(monitor: Monitor) -> None:
            bar.total = monitor.total
            bar.set_postfix_str(monitor.status, refresh=False)
            bar.update(monitor.done - bar.n)

        yield Monitor(show)


def event_loop(name: str = "promptlab") -> asyncio.AbstractEventLoop:
    # Keyed by process, because a forked child inherits the loop without its thread.
    key = (os.getpid(), name)
    with _starting:
        if key not in _loops:
            _allow_open_files()
            _loops[key] = asyncio.new_event_loop()
            threading.Thread(target=_loops[key].run_forever, name=name, daemon=True).start()
        return _loops[key]


def _allow_open_files() -> None:
    # Each call in flight holds a socket, and macOS starts a process with room for 256 files in all.
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run[T](work: Coroutine[Any, Any, T], monitor: Monitor | None = None) -> T:
    """Wait for ``work``. An interrupt cancels it, waits for its clean-up, and is raised again."""
    loop, monitor = event_loop(), monitor or Monitor()
    ended = threading.Event()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(lambda _: ended.set())

    cancels, escaping, usual = 0, None, gc.get_threshold()
    gc.set_threshold(*_SELDOM)  # With hundreds of calls in flight, collecting takes a third of the time.
    # Nothing waits outside the guarded loop below, where an interrupt would leave the work running.
    loop.call_soon_threadsafe(start)
    while not ended.is_set():
        try:
            if cancels < monitor.stops:
                cancels += 1
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            monitor.show(monitor)
            ended.wait(0.1)
        except BaseException as error:  # Whatever ends the wait, the work must not go on paying.
            escaping = escaping or error
            monitor.stop()
            monitor.show = monitor.show if isinstance(error, KeyboardInterrupt) else lambda monitor: None
    if usual != _SELDOM:
        gc.set_threshold(*usual)
    if escaping:
        raise escaping
    if tasks[0].cancelled():
        raise Stopped(f"Stopped after {monitor.spend}. The replies are kept: run again to go on from here.")
    monitor.show(monitor)
    return tasks[0].result()


def run_at_exit(close: Callable[[], Coroutine[Any, Any, Any]]) -> None:
    """Close a client on the loop that it belongs to."""
    if (os.getpid(), "promptlab") in _loops:
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(close(), event_loop()).result(2)


async def in_thread[T](function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(on_thread(function, *args))


def on_thread[T](function: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
    """The thread is a daemon, so that a stuck function cannot block the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args))
            except BaseException as error:
                # SystemExit would end the loop, and a future cannot carry StopIteration.
                safe = isinstance(error, Exception) and not isinstance(error, StopIteration)
                result.set_exception(error if safe else RuntimeError(repr(error)))

    threading.Thread(target=work, daemon=True).start()
    return result


async def call_user(function: Callable[..., Any], *args: Any) -> Any:
    """Call the user's function, sync or async. Async ones share a second loop, which they may block."""
    result = await in_thread(function, *args)
    if not inspect.isawaitable(result):
        return result

    async def guarded() -> Any:
        try:
            return await result
        except SystemExit as error:
            raise RuntimeError(repr(error)) from None

    if (theirs := event_loop("user")) in _unheard_from:
        await asyncio.sleep(1)
        if theirs in _unheard_from and theirs is event_loop("user"):
            del _loops[os.getpid(), "user"]  # A function that never returns must not hold up all later ones.
        theirs = event_loop("user")
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guarded(), theirs))
    except asyncio.CancelledError:
        _unheard_from.add(theirs)
        theirs.call_soon_threadsafe(_unheard_from.discard, theirs)
        raise


async def shielded[T](work: asyncio.Future[T]) -> T:
    """Wait for work that goes on if the caller is cancelled. ``asyncio.shield`` would then log its error."""
    if not work.done():
        await asyncio.wait([work])
    return work.result()


async def together[T](*work: Awaitable[T]) -> list[T]:
    """Like ``asyncio.gather``, but the first failure cancels the rest and waits for them."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
