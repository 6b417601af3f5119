"""Worker processes for symbolic comparison. Killing a process is the only timeout that ends the work."""

import atexit
import json
import selectors
import subprocess
import sys
from collections import deque
from contextlib import suppress

from selfcast.errors import SelfcastError

TIME_LIMIT = 5.0
_START_LIMIT = 120.0


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "selfcast.tasks.grading.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        if not self._reply(_START_LIMIT):
            self.kill()
            raise SelfcastError("the grader's worker did not start: check that `import math_verify` works")

    def ask(self, answer: str, gold: str) -> bytes:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([answer, gold]).encode() + b"\n")
            self._process.stdin.flush()
        return self._reply(TIME_LIMIT)

    def kill(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _reply(self, seconds: float) -> bytes:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            return self._process.stdout.readline() if selector.select(seconds) else b""


_idle: deque[_Worker] = deque()


def symbolically_equal(answer: str, gold: str) -> bool | None:
    """None if the comparison did not finish."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    reply = b""
    try:
        reply = worker.ask(answer, gold)
    finally:
        if reply:
            _idle.append(worker)
        else:
            worker.kill()
    return json.loads(reply) if reply else None


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().kill()
