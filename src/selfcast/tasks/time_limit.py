"""A limit on calls that must run in this process, on this thread, and may use SIGALRM themselves.

Two clocks send SIGVTALRM, since neither is enough. A thread wakes a call that is waiting, but cannot run while a regex
or a huge power holds the GIL. The kernel's CPU timer fires then, but stands still during a wait.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Limited = Callable[[Callable[[], Any]], Any]


class TimedOut(BaseException):
    """Not an Exception, which the call might catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[Limited]:
    """Gives a function that makes a call within `seconds`. There is no limit at 0, or off the main thread."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield lambda call: call()
        return
    clock, done = _Clock(seconds), threading.Event()
    signal.signal(signal.SIGVTALRM, clock.strike)  # it stays: by default, a signal still on its way would end us
    try:
        threading.Thread(target=clock.watch, args=(threading.get_ident(), done), daemon=True).start()
        yield clock.limited
    finally:
        done.set()


class _Clock:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._grace = seconds, min(seconds, 1.0)
        self._deadline = math.inf
        self._struck: TimedOut | None = None

    def limited(self, call: Callable[[], Any]) -> Any:
        try:
            self._deadline = time.monotonic() + self._seconds
            signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, self._grace)
            result = call()
        except Exception:
            if not self._struck:
                raise
        finally:
            self._deadline = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            struck, self._struck = self._struck, None
        if struck:  # the call caught it all the same, and what it made of that is no result
            raise struck
        return result

    def strike(self, *_: object) -> None:
        if time.monotonic() >= self._deadline:  # with several threads at work, CPU time runs ahead
            self._deadline = time.monotonic() + self._grace  # for cleaning up, which may hang too
            self._struck = TimedOut(f"did not return within {self._seconds:g} s (reward.timeout_seconds)")
            raise self._struck

    def watch(self, thread: int, done: threading.Event) -> None:
        while not done.wait(self._grace / 4):
            if time.monotonic() >= self._deadline:
                signal.pthread_kill(thread, signal.SIGVTALRM)
