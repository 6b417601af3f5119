"""The judge's side: it holds the tests, calls the program through the grader, and gives the verdict."""

import builtins
import importlib
import sys
import zlib
from typing import Any

from selfcast.tasks.code.inside.channel import CRASHED, FAILED, PASSED, Channel
from selfcast.tasks.code.inside.comparisons import COMPARISONS
from selfcast.tasks.code.inside.remote import Remote, result


def run_cases(channel: Channel, function: str, cases: list[tuple[Any, bytes]], comparison: str, atol: float) -> None:
    call, agree = Remote(channel, function), COMPARISONS[comparison]
    right = all(
        agree(call(*arguments), result(zlib.decompress(expected), channel), arguments, atol)
        for arguments, expected in cases
    )
    channel.send(PASSED if right else FAILED)


def run_asserts(channel: Channel, helpers: str, tests: str, program_names: list[str]) -> None:
    class Names(dict[str, Any]):
        """Tests are written to share the program's globals, but it must not get to redefine `set` or `math`."""

        def __missing__(self, name: str) -> Any:
            if hasattr(builtins, name):
                return getattr(builtins, name)
            return importlib.import_module(name) if name in sys.stdlib_module_names else Remote(channel, name)

    names = Names(__name__="tests")
    try:
        exec(helpers, names)
        names.update({name: Remote(channel, name) for name in program_names})
        exec(tests, names)
    except Exception as error:
        channel.send(FAILED if isinstance(error, AssertionError) else CRASHED)
    else:
        channel.send(PASSED)
