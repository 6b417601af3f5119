"""Printing. Nothing is read as markup, since messages quote users' and models' text."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        messages.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar, on terminals only, with the package's log messages above it."""
    logger, handler = logging.getLogger("selfcast"), _MessageHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    try:
        with Progress(
            *columns, console=messages, transient=True, refresh_per_second=1, disable=not messages.is_terminal
        ) as bar:
            yield bar
    finally:
        logger.removeHandler(handler)
