"""Worker processes for symbolic comparison. Killing a process is the only timeout that ends the work."""

import atexit
import fcntl
import json
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from selfcast.errors import SelfcastError, explained
from selfcast.tasks.grading.children import Deaths, DiedError, cancellable, ending

TIME_LIMIT = 5.0  # for all the questions about one answer
_START_LIMIT = 120.0


class Question(NamedTuple):
    """Whether two LaTeX expressions are equal, or, set against zero, make the same equation or inequality."""

    answer: str
    gold: str
    kind: str  # "value", "equation" or "inequality"
    tolerance: float = 0.0
    margin: float = 0.0


Ask = Callable[[Question], bool]


class UndecidedError(Exception):
    """The comparison ran out of time or memory, or is beyond the worker."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def asker() -> Ask:
    """Puts questions to the workers, until they have taken `TIME_LIMIT` in all."""
    seconds_left = TIME_LIMIT

    def ask(question: Question) -> bool:
        nonlocal seconds_left
        with _pool.worker() as worker:
            start = time.monotonic()
            same = worker.ask(question, seconds_left)
        seconds_left -= time.monotonic() - start
        if same is None:
            raise UndecidedError
        return same

    return ask


class _Worker:
    def __init__(self) -> None:
        far_end, near_end = os.pipe()
        self._lifeline = os.fdopen(near_end, "wb")
        with os.fdopen(far_end, "rb"), explained("the grader's worker did not start", OSError):
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "selfcast.tasks.grading.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end],
                start_new_session=True,  # Ctrl-C is the trainer's to handle, and must not look like a worker's death
            )
            # When our end closes, however we die, Linux ends the worker with SIGIO, whatever it is doing.
            # A parent-death signal would not do: it comes when the thread that started the worker ends.
            fcntl.fcntl(far_end, fcntl.F_SETOWN, self.process.pid)
            fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)
        self._ready = False

    def wait_until_ready(self) -> None:
        try:
            self._ready = self._ready or bool(self._reply(_START_LIMIT))
        except DiedError:
            if self.process.returncode < 0:  # it was killed, which says nothing of the installation
                raise
        if not self._ready:
            raise SelfcastError("the grader's worker did not start: check that `import latex2sympy2_extended` works")

    def ask(self, question: Question, seconds: float) -> bool | None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(question).encode() + b"\n")
            self.process.stdin.flush()
        if not (reply := self._reply(seconds)):
            raise UndecidedError
        return json.loads(reply)

    def kill(self) -> None:
        with suppress(BrokenPipeError), self._lifeline, self.process:
            self.process.kill()

    def _reply(self, seconds: float) -> bytes:
        """Empty if none comes in time."""
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                return b""
        if not (reply := self.process.stdout.readline()):
            raise DiedError(f"a grader worker {ending(self.process.wait())}")
        return reply


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: list[_Worker] = []
        self.busy: set[_Worker] = set()
        self._slots = threading.Semaphore(usable_cores())
        self._deaths = Deaths()

    @contextmanager
    def worker(self) -> Iterator[_Worker]:
        """Any exception, Ctrl-C included, ends the worker, since it may still be busy."""
        with self._slots, self._deaths.counted():
            worker = self._living_worker()
            self.busy.add(worker)
            try:
                with cancellable(worker.process):
                    worker.wait_until_ready()
                    yield worker
            except BaseException:
                worker.kill()
                raise
            finally:
                self.busy.discard(worker)
            self.idle.append(worker)

    def close(self) -> None:
        for worker in self.busy.copy():
            worker.process.kill()
        while self.idle:
            self.idle.pop().kill()

    def _living_worker(self) -> _Worker:
        with suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                worker.kill()
            return worker
        return _Worker()


_pool = _Pool()
atexit.register(_pool.close)
os.register_at_fork(after_in_child=_pool.reset)  # two processes cannot share a worker's pipes
