"""Worker processes for symbolic comparison. Killing a process is the only timeout that ends the work."""

import atexit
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

from selfcast.errors import SelfcastError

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


def interrupt_workers() -> None:
    """Ends the comparisons that other threads are waiting for."""
    for worker in _pool.busy.copy():
        worker.process.kill()


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "selfcast.tasks.grading.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a run that catches Ctrl-C to finish its step still needs its workers
        )
        self._ready = False

    def wait_until_ready(self) -> None:
        self._ready = self._ready or bool(self._reply(_START_LIMIT))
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
        with suppress(BrokenPipeError), self.process:
            self.process.kill()

    def _reply(self, seconds: float) -> bytes:
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            return self.process.stdout.readline() if selector.select(seconds) else b""


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: list[_Worker] = []
        self.busy: set[_Worker] = set()
        self._slots = threading.Semaphore(usable_cores())

    @contextmanager
    def worker(self) -> Iterator[_Worker]:
        """Any exception, Ctrl-C included, ends the worker, since it may still be busy."""
        with self._slots:
            worker = self._living_worker()
            self.busy.add(worker)
            try:
                worker.wait_until_ready()
                yield worker
            except BaseException:
                worker.kill()
                raise
            finally:
                self.busy.discard(worker)
            self.idle.append(worker)

    def close(self) -> None:
        interrupt_workers()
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
