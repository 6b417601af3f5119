"""Whether a plain function can run in threads unasked.

That is decided from its code and never from how long it takes, so a run does the same on every machine. A function
qualifies if it waits, and if all that it reaches is known to give the same results in any order and in any thread.
"""

import re
from collections import Counter

from selfcast.rewards.listing import RewardFunction
from selfcast.user_code.objects import CONTAINERS
from selfcast.user_code.reach import Reach
from selfcast.user_code.uses import changes


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CLIENTS = _words("anthropic groq httpx litellm mistralai ollama openai requests together urllib urllib3")
_ASYNC_CLIENTS = _words("aiohttp aiolimiter anyio asyncio")
_CONNECTIONS = _words("http socket")  # One connection is not safe to share, but a call may open its own.
_SHAREABLE = _CLIENTS | _words("datetime logging os pathlib tenacity thread threading typing")
_HARMLESS = _words(
    "backoff base64 builtins collections contextlib copy dataclasses decimal difflib enum fractions functools hashlib "
    "html itertools json math numpy operator posix posixpath py_warnings pydantic re selfcast ssl statistics string "
    "sys textwrap time traceback unicodedata warnings"
)
# These act on the whole process or on a fixed file, or run a model's text, which only the main thread can interrupt.
_UNSAFE_NAMES = _words(
    "chdir delattr eval exec fork globals main_thread popen putenv random setattr system vars write_bytes write_text"
)
_WRITING_MODE = re.compile(r"[wx][bt+]{0,2}|r[bt]?\+[bt]?")
_REPEATED_GROUP = re.compile(r"\([^\n]*[*+}|][^\n]*\)[*+{]")  # Such a pattern can hold the GIL for ever.


def is_safe_in_threads(function: RewardFunction, is_async: bool = False) -> bool:
    """A coroutine that passes gets no thread, but may be called in any order."""
    clients = _ASYNC_CLIENTS if is_async else frozenset()
    reach = Reach([function], as_written=False)
    packages = {package.lstrip("_") for package in reach.packages}
    held = {kind.__module__.partition(".")[0].lstrip("_") for kind in reach.held if not issubclass(kind, CONTAINERS)}
    waits = is_async or packages & (_CLIENTS | _CONNECTIONS) or "sleep" in reach.names
    writes_files = "open" in reach.names and any(map(_WRITING_MODE.fullmatch, reach.texts))
    return bool(
        waits
        and reach.is_complete
        and packages <= _SHAREABLE | _CONNECTIONS | _HARMLESS | clients
        and held <= _SHAREABLE | clients
        and not (reach.names & _UNSAFE_NAMES or writes_files or any(map(_REPEATED_GROUP.search, reach.texts)))
        and (_has_lock(reach) or not _keeps_state(reach))
    )


def _has_lock(reach: Reach) -> bool:
    """Its author has written the function for threads."""
    return any(kind.__module__ == "_thread" and kind.__name__.lower().endswith("lock") for kind in reach.held)


def _keeps_state(reach: Reach) -> bool:
    """A list that the function only appends to is a log, which no reward depends on."""
    reads = Counter(use.target for use in reach.uses if use.change != "append")
    changing = [use for use in reach.uses if use.change != "append" or reads[use.target] or use.scope == "parameter"]
    return bool(changes(changing))
