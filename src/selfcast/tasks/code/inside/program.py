"""The program's side. It is told inputs and gives outputs; it never holds an expected value or a verdict."""

import os
import signal
import sys
from types import ModuleType
from typing import Any

from selfcast.tasks.code.inside.channel import Channel
from selfcast.tasks.code.inside.values import describe_result, dump, load


def run_script(channel: Channel, sources: list[str], seconds: float) -> None:
    os.dup2(channel.descriptor, sys.stdout.fileno())
    _allow(seconds)
    _execute(sources, "__main__")


def serve_calls(channel: Channel, sources: list[str], seconds: float) -> None:
    """Answer a judge's requests. Any exception ends the process, which fails the program."""
    _allow(seconds)
    module = _execute(sources, "solution")
    kept: list[Any] = []

    def find(key: str | int) -> Any:
        if isinstance(key, int):
            return kept[key]
        owner, _, name = key.rpartition(".")  # LeetCode's tests call a method of a new `Solution`
        return getattr(getattr(module, owner)() if hasattr(module, owner) else module, name)

    while True:
        request = channel.receive()
        _allow(seconds)
        function, arguments, keywords = load(request, find, trusted=True)
        channel.send(dump(function(*arguments, **keywords), lambda value: describe_result(value, kept)))


def _allow(seconds: float) -> None:
    """The timer's signal ends the process. One that disarms it meets the sandbox's own limits."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _execute(sources: list[str], name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    for source in sources:
        exec(source, vars(module))
    return module
