"""Work of the caller's that needs the sampler's thread for a moment now and then, however long a poll lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_work: ContextVar[Callable[[], None]] = ContextVar("interlude", default=lambda: None)


@contextmanager
def between_steps(work: Callable[[], None]) -> Iterator[None]:
    """Within this block, samplers call `work` between their decoding steps. What they sample stays the same."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def interlude() -> None:
    _work.get()()
