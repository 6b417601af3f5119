"""Calls that overlap: coroutines, and functions in threads, on one event loop and under the time limit.

The loop runs in the caller's thread, so the time limit also ends a coroutine that blocks it. It lasts as long as the
process, because a client that a function has made once belongs to the loop that it first ran on.
"""

import asyncio
import contextvars
import inspect
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from traceback import FrameSummary, extract_stack, extract_tb
from typing import Any, NamedTuple

from selfcast.rewards.faults import Fault
from selfcast.rewards.time_limit import CallTimer, TimedOut, time_out

_TICKS = 25  # A time limit is counted in this many ticks.
_TURNS = 32  # In so many turns of the loop, a call gets from one wait to the next.
_LONGEST_PAUSE = 0.25  # Of a time in which the loop stood still, its clock counts at most so many seconds.
_loop_lock = threading.Lock()


class Call(NamedTuple):
    name: str
    run: Callable[[], Any]
    finish: Callable[[Any], list[Any]]  # turns what `run` returned into a value for each rollout
    in_thread: bool = False


Outcome = list[Any] | Fault
Started = asyncio.Task[Outcome]
_Waiting = Callable[[], Coroutine[Any, Any, object]]


class Overlap:
    def __init__(self, clock: CallTimer, concurrency: int) -> None:
        self.clock, self._slots = clock, asyncio.Semaphore(concurrency)
        self.unfinished: dict[Started, None] = {}
        self._paused_at = math.inf  # It is when the loop last stopped, if calls were unfinished then.

    def start(self, call: Call) -> Started:
        """The call begins once its turn has come, during `attend` or while any `outcome` is waited for."""
        with _loop_lock:
            started = _loop().create_task(self._supervised(call))
            self.unfinished[started] = None
            started.add_done_callback(self.unfinished.pop)
        return started

    def attend(self) -> None:
        """Lets the calls do what they can without waiting, between two pieces of this thread's other work."""
        if self.unfinished:
            self._run(_turns)
            self.clock.rest()

    def outcome(self, started: Started) -> Outcome:
        if not started.done():
            self._run(partial(asyncio.wait, [started]))
        return started.result()

    def cancel(self, calls: Iterable[Started]) -> None:
        """Gives them a moment to clean up."""
        if unfinished := [started for started in calls if not started.done()]:
            for started in unfinished:
                _loop().call_soon_threadsafe(started.cancel)
            self._run(partial(asyncio.wait, unfinished, timeout=self.clock.grace), 2 * self.clock.grace)

    def _run(self, wait: _Waiting, timeout: float | None = None) -> None:
        _loop().missed += max(0, time.monotonic() - self._paused_at - _LONGEST_PAUSE)
        self.clock.renew()
        try:
            _run_until(wait, timeout)
        finally:
            self._paused_at = time.monotonic() if self.unfinished else math.inf

    async def _supervised(self, call: Call) -> Outcome:
        """Time is counted in ticks, so a call that blocks the loop costs each of the others only one."""
        seconds, stack = self.clock.seconds, list[FrameSummary]()
        async with self._slots:
            await asyncio.sleep(0)  # A client thus learns of connections that were closed while the loop stood still.
            running = asyncio.create_task(self._guarded(call, stack))
            try:
                for _ in range(_TICKS):
                    self.clock.renew()
                    if (await asyncio.wait([running], timeout=seconds / _TICKS or None))[0]:
                        return running.result()
            finally:
                if running.cancel():
                    await asyncio.wait([running], timeout=self.clock.grace)
                elif not running.cancelled():
                    running.exception()  # Otherwise asyncio would log a Ctrl-C that has already been raised.
        return Fault.timeout(call.name, seconds, stack)

    async def _guarded(self, call: Call, stack: list[FrameSummary]) -> Outcome:
        """Puts into `stack` where the call was when it was cancelled."""
        try:
            with self.clock.limited():
                value = await _in_thread(call.run, stack) if call.in_thread else call.run()
                return call.finish(await value if inspect.isawaitable(value) else value)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            stack[:0] = extract_tb(error.__traceback__)
            return Fault.of(call.name, error)


@contextmanager
def overlapping(clock: CallTimer, concurrency: int) -> Iterator[Overlap]:
    overlap = Overlap(clock, concurrency)
    try:
        yield overlap
    finally:
        overlap.cancel(overlap.unfinished)


class _Loop(asyncio.SelectorEventLoop):
    """Its clock misses the time for which calls could not go on, so that a client's own timeout does not count it."""

    missed = 0.0

    def time(self) -> float:
        return super().time() - self.missed


_loop = cache(_Loop)


async def _turns() -> None:
    for _ in range(_TURNS):
        await asyncio.sleep(0)


def _run_until(wait: _Waiting, timeout: float | None) -> None:
    """A thread can run only one loop, so under a notebook's loop ours runs in another thread, which gets `timeout`."""

    def run() -> None:
        with _loop_lock:
            waiting = _loop().create_task(wait())
            waiting.add_done_callback(lambda _: _loop().stop())
            while not waiting.done():
                with suppress(SystemExit):  # asyncio lets it out of the loop, but also hands it to the task's waiter.
                    _loop().run_forever()

    if _is_under_a_loop():
        with suppress(TimeoutError):  # A coroutine blocks the loop, and nothing can end it there.
            _start_thread(run)[1].result(timeout)
    else:
        run()


def _is_under_a_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def _start_thread(run: Callable[[], Any]) -> tuple[threading.Thread, Future[Any]]:
    """It is a daemon, unlike an executor's threads, so one that never returns does not keep the process alive."""
    future = Future[Any]()

    def work() -> None:
        with suppress(TimedOut):  # It may arrive just as the call ends.
            try:
                future.set_result(run())
            except StopIteration as error:  # asyncio cannot pass this one on.
                future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
            except BaseException as error:
                if not future.done():
                    future.set_exception(error)

    future.set_running_or_notify_cancel()
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    return thread, future


async def _in_thread(run: Callable[[], Any], stack: list[FrameSummary]) -> Any:
    thread, future = _start_thread(run)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if not future.done() and (frame := sys._current_frames().get(thread.ident or 0)):
            stack += extract_stack(frame)
            time_out(thread)
        raise
