"""A limit on calls that must run in this process, on this thread, and may use SIGALRM themselves.

Two clocks send SIGVTALRM, since neither is enough. A thread wakes a call that is waiting, but cannot run while a regex
or a huge power holds the GIL. The kernel's CPU timer fires then, but stands still during a wait.
"""

import ctypes
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar


class TimedOut(BaseException):
    """It is no Exception, which the call might catch."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds


# A signal handler sees the context of the code that it interrupts, which tells it whose call has blocked an event loop.
_strikes: ContextVar[list[TimedOut] | None] = ContextVar("strikes", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator["CallTimer"]:
    """The clock never strikes at 0 seconds, or off the main thread. The block leaves the signal as it found it."""
    clock, done = CallTimer(seconds), threading.Event()
    with ExitStack() as stack:
        if clock.is_armed:
            handler = signal.signal(signal.SIGVTALRM, clock.strike)
            stack.callback(_restore, handler, signal.setitimer(signal.ITIMER_VIRTUAL, 0))
            watcher = threading.Thread(target=clock.watch, args=(threading.get_ident(), done), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
        yield clock


def time_out(thread: threading.Thread) -> None:
    """No signal reaches another thread. It gets TimedOut as soon as it runs Python again."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))


def _restore(handler: "signal._HANDLER", timer: tuple[float, float]) -> None:
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # This discards a signal on its way, which would end the process.
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL if handler is None else handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, *timer)


class CallTimer:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.grace = min(seconds, 1.0) or 1.0  # It is for cleaning up, which may hang too.
        self.is_armed = bool(seconds) and threading.current_thread() is threading.main_thread()
        self._deadline = math.inf

    @contextmanager
    def limited(self) -> Iterator[None]:
        """Raises TimedOut in a block that keeps this thread for too long, and again if the block has caught it."""
        token = _strikes.set(strikes := list[TimedOut]())
        try:
            self.renew()
            yield
        except Exception:
            if not strikes:
                raise
        finally:
            self.renew()
            _strikes.reset(token)
        if strikes:
            raise strikes[-1]

    def renew(self) -> None:
        """Starts the time anew. An event loop does so whenever it shows that nothing blocks it."""
        if self.is_armed:
            self._deadline = time.monotonic() + self.seconds
            signal.setitimer(signal.ITIMER_VIRTUAL, self.seconds, self.grace)

    def rest(self) -> None:
        """No signal comes until `renew`."""
        if self.is_armed:
            self._deadline = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def strike(self, *_: object) -> None:
        if time.monotonic() >= self._deadline:  # With several threads at work, CPU time runs ahead.
            self._deadline = time.monotonic() + self.grace
            if (strikes := _strikes.get()) is not None:
                strikes.append(TimedOut(self.seconds))
                raise strikes[-1]

    def watch(self, thread: int, done: threading.Event) -> None:
        while not done.wait(self.grace / 4):
            if time.monotonic() >= self._deadline:
                signal.pthread_kill(thread, signal.SIGVTALRM)
