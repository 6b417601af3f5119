"""Errors that the user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager


class SelfcastError(Exception):
    """Its message names the cause and the remedy; the command line shows it without a traceback."""


@contextmanager
def explained(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about the user's input into a SelfcastError."""
    try:
        yield
    except SelfcastError:
        raise
    except kinds as error:
        reason = getattr(error, "strerror", None) or str(error).strip().split("\n")[0] or type(error).__name__
        raise SelfcastError(f"{context}: {reason}") from error
