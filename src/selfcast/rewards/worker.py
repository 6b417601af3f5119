"""Running the user's code under a time limit, while the sampler goes on."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from selfcast.rewards.time_limit import TimedOut, time_limit, time_out

_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_loop_lock = threading.Lock()


class Worker:
    """One thread for all the calls of an environment, since a database connection or a browser belongs to its thread.

    A coroutine runs on a loop that all share. A thread that overruns its time is told to stop and is replaced.
    """

    def __init__(self, in_thread: bool) -> None:
        self._in_thread = in_thread
        self._running: tuple[threading.Thread, _Jobs] | None = None

    def call(self, work: Callable[[], Any], seconds: float | None, *given_up: Future[None]) -> Any:
        """What `work` returns or raises. It raises TimedOut after so many seconds, or as soon as it is `given_up`."""
        if self._in_thread:
            value = _result(self._start(work), seconds, given_up, self._abandon)
        else:
            with time_limit(seconds or 0) as clock, clock.limited():
                value = work()
        if not inspect.isawaitable(value):
            return value
        with _loop_lock:
            awaited = asyncio.run_coroutine_threadsafe(_awaited(value), _loop())
        value, error = _result(awaited, seconds, given_up, awaited.cancel)
        if error:
            raise error
        return value

    def stop(self) -> None:
        if self._running:
            self._running[1].put(None)
            self._running = None

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        if not self._running:
            jobs = _Jobs()
            # It is a daemon, so that one which never returns does not keep the process alive.
            self._running = (
                threading.Thread(target=contextvars.copy_context().run, args=(_serve, jobs), daemon=True),
                jobs,
            )
            self._running[0].start()
        self._running[1].put((work, future := Future[Any]()))
        return future

    def _abandon(self) -> None:
        assert self._running
        time_out(self._running[0])
        self.stop()


def _result(
    future: Future[Any], seconds: float | None, given_up: tuple[Future[None], ...], stop: Callable[[], object]
) -> Any:
    wait([future, *given_up], seconds, FIRST_COMPLETED)
    if not future.done():
        stop()
        raise TimedOut(seconds or 0)
    return future.result()


def _serve(jobs: _Jobs) -> None:
    with suppress(TimedOut):  # It may arrive just as a call ends.
        while job := jobs.get():
            work, future = job
            try:
                value = work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(value)


async def _awaited(value: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """SystemExit would end the loop."""
    try:
        return await value, None
    except (SystemExit, KeyboardInterrupt) as error:
        return None, error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, because a client that a tool has made belongs to the loop that it ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
