"""A Python process under bubblewrap, as the grader sees it."""

import pickle
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from subprocess import DEVNULL
from typing import IO, Any

from selfcast.errors import SelfcastError
from selfcast.tasks.code import bubblewrap
from selfcast.tasks.code.inside.channel import framed, read_message
from selfcast.tasks.code.seccomp import MACHINES, syscall_filter
from selfcast.tasks.grading.children import DiedError, cancellable, ending

WALL_FACTOR = 5  # wall time allowed per second of CPU time, so that a busy machine fails no program
OUTPUT_BYTES = 64 * 2**20
_MESSAGE_BYTES = 384 * 2**20  # one right result in MBPP+ takes about 250 MiB
_START_SECONDS = 12.0

Stream = IO[bytes] | int


class CannotGrade(Exception):
    """The fault is the tests', not the program's."""


class Ended(Exception):
    """The sandbox crashed, exited, or ran into a limit."""


class Sandbox:
    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self._process, self._channel = process, channel
        self._last_moment = time.monotonic() + WALL_FACTOR * bubblewrap.CPU_SECONDS

    def ask(self, message: bytes | None, seconds: float) -> bytes:
        """Send the message, if any, and wait for the next one, which may take `seconds` of CPU time."""
        with self._within(seconds) as channel:
            if message is not None:
                channel().sendall(framed(message), socket.MSG_NOSIGNAL)
            return read_message(lambda size: channel().recv(size), _MESSAGE_BYTES)

    def output(self, seconds: float) -> bytes:
        """All that the process writes from now on, if it then exits normally."""
        written = bytearray()
        with self._within(seconds) as channel:
            while len(written) <= OUTPUT_BYTES and (chunk := channel().recv(2**18)):
                written += chunk
            if len(written) > OUTPUT_BYTES or self._process.wait(channel().gettimeout()):
                raise Ended
        return bytes(written)

    @contextmanager
    def _within(self, seconds: float) -> Iterator[Callable[[], socket.socket]]:
        """Gives the channel anew for each use, with the time that is left: trickling bytes earns no more."""
        deadline = min(time.monotonic() + WALL_FACTOR * seconds, self._last_moment)

        def channel() -> socket.socket:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._channel.settimeout(left)
            return self._channel

        try:
            yield channel
        except (OSError, EOFError, subprocess.TimeoutExpired, Ended) as error:
            # No program can signal bubblewrap itself, so none escapes a wrong verdict this way.
            if (status := self._process.poll() or 0) < 0:
                raise DiedError(f"a sandbox {ending(status)}") from error
            raise Ended from error


@contextmanager
def sandbox(job: str, stdin: Stream = DEVNULL, stderr: Stream = DEVNULL, **arguments: Any) -> Iterator[Sandbox]:
    """Start `job`, which is a function of the `inside` package. On leaving, nothing of it is left running."""
    with ExitStack() as stack:
        try:
            channel, far_end = socket.socketpair()
            stack.enter_context(channel)
            with far_end, _read_only(syscall_filter(platform.machine())) as seccomp:
                descriptors = far_end.fileno(), seccomp.fileno()
                process = subprocess.Popen(
                    bubblewrap.command(*descriptors),
                    env=bubblewrap.environment(),
                    pass_fds=descriptors,
                    stdin=stdin,
                    stdout=DEVNULL,
                    stderr=stderr,
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            stack.enter_context(cancellable(process))
            started = Sandbox(process, channel)
            started.ask(None, _START_SECONDS)  # no untrusted code has run yet, so a failure is ours
            channel.sendall(framed(pickle.dumps((job, arguments))))
        except (OSError, Ended) as error:
            raise DiedError(f"the sandbox did not start: {error}") from error
        yield started


def run_script(sources: list[str], stdin: str, seconds: float, stderr: Stream = DEVNULL) -> str:
    """What the sources print when run one after the other as the main module."""
    with (
        _read_only(stdin.encode(errors="replace")) as given,
        sandbox("program.run_script", given, stderr, sources=sources, seconds=seconds) as script,
    ):
        return script.output(seconds).decode(errors="replace")


@cache
def require_sandbox() -> None:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SelfcastError("grading code needs bubblewrap on Linux (x86-64 or ARM64): use a Linux machine, or WSL 2")
    if not shutil.which("bwrap"):
        raise SelfcastError(
            "grading code needs the bubblewrap sandbox, and `bwrap` is not on the PATH: install it with "
            "`sudo apt install bubblewrap`, `sudo dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`"
        )
    with tempfile.TemporaryFile() as complaints:
        try:
            run_script(["import numpy"], "", _START_SECONDS, complaints)
        except (DiedError, Ended) as error:
            complaints.seek(0)
            reason = complaints.read().decode(errors="replace").strip().rpartition("\n")[2] or error
            raise SelfcastError(
                f"bubblewrap is installed but cannot run Python here ({reason}). It needs unprivileged user "
                "namespaces, which AppArmor or a container's seccomp profile may forbid, or CAP_SYS_ADMIN for root"
            ) from error


@contextmanager
def _read_only(content: bytes) -> Iterator[IO[bytes]]:
    """A real file, as contest programs ask for the size of their input, but not one that they could grow."""
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        with Path(f"/proc/self/fd/{file.fileno()}").open("rb") as reopened:
            yield reopened
