"""A Python process under bubblewrap, as the grader sees it."""

import pickle
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO, Any

from selfcast.errors import SelfcastError
from selfcast.tasks.code import bubblewrap
from selfcast.tasks.code.inside.channel import framed, read_message
from selfcast.tasks.code.seccomp import MACHINES, syscall_filter

WALL_FACTOR = 5  # wall time allowed per second of CPU time, so that a busy machine fails no program
_START_SECONDS = 60


class CannotGrade(Exception):
    """The fault is ours or the tests', not the program's."""


class Ended(Exception):
    """The sandbox crashed, exited, or ran into a limit."""


class Sandbox:
    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self._process, self._channel = process, channel
        self._last_moment = time.monotonic() + WALL_FACTOR * bubblewrap.CPU_SECONDS

    def ask(self, message: bytes | None, seconds: float) -> bytes:
        """Send the message, if any, and wait for the next one, which may take `seconds` of CPU time."""
        deadline = min(time.monotonic() + WALL_FACTOR * seconds, self._last_moment)

        def in_time() -> socket.socket:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._channel.settimeout(left)
            return self._channel

        try:
            if message is not None:
                in_time().sendall(framed(message), socket.MSG_NOSIGNAL)
            return read_message(lambda size: in_time().recv(size))
        except (OSError, EOFError) as error:
            raise Ended from error

    def wait(self, seconds: float) -> None:
        """Returns only if the process exits normally, and in time."""
        try:
            if self._process.wait(WALL_FACTOR * seconds):
                raise Ended
        except subprocess.TimeoutExpired as error:
            raise Ended from error


@contextmanager
def sandbox(job: str, streams: dict[str, IO[bytes]] | None = None, **arguments: Any) -> Iterator[Sandbox]:
    """Start `job`, which is a function of the `inside` package. On leaving, nothing of it is left running."""
    with ExitStack() as stack:
        try:
            channel, far_end = socket.socketpair()
            stack.enter_context(channel)
            with far_end, _file(syscall_filter(platform.machine())) as seccomp:
                descriptors = far_end.fileno(), seccomp.fileno()
                stdio: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
                process = subprocess.Popen(
                    bubblewrap.command(*descriptors),
                    env=bubblewrap.environment(),
                    pass_fds=descriptors,
                    **stdio | (streams or {}),
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started = Sandbox(process, channel)
            started.ask(None, _START_SECONDS / WALL_FACTOR)  # no untrusted code has run yet, so a failure is ours
            channel.sendall(framed(pickle.dumps((job, arguments))))
        except (OSError, Ended) as error:
            raise CannotGrade(f"the sandbox did not start: {error}") from error
        yield started


def run_script(sources: list[str], stdin: str, seconds: float, stderr: IO[bytes] | None = None) -> str:
    """What the sources print when run one after the other as the main module."""
    with _file(stdin.encode(errors="replace")) as given, _file(b"") as printed:
        streams = {"stdin": given, "stdout": printed} | ({"stderr": stderr} if stderr else {})
        with sandbox("program.run_script", streams, sources=sources, seconds=seconds) as script:
            script.wait(seconds)
        printed.seek(0)
        return printed.read().decode(errors="replace")


@cache
def require_sandbox() -> None:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SelfcastError("grading code needs bubblewrap on Linux (x86-64 or ARM64): use a Linux machine, or WSL 2")
    if not shutil.which("bwrap"):
        raise SelfcastError(
            "grading code needs the bubblewrap sandbox, and `bwrap` is not on the PATH: install it with "
            "`sudo apt install bubblewrap`, `sudo dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`"
        )
    with _file(b"") as complaints:
        try:
            run_script(["import numpy"], "", _START_SECONDS, complaints)
        except (CannotGrade, Ended) as error:
            complaints.seek(0)
            reason = complaints.read().decode(errors="replace").strip().rpartition("\n")[2] or error
            raise SelfcastError(
                f"bubblewrap is installed but cannot run Python here ({reason}). It needs unprivileged user "
                "namespaces, which AppArmor or a container's seccomp profile may forbid, or CAP_SYS_ADMIN for root"
            ) from error


@contextmanager
def _file(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file
