"""`selfcast grade`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from selfcast.errors import SelfcastError
from selfcast.tasks.data.columns import ANSWER_NAMES, as_answer, as_text, cell, find_columns, is_among
from selfcast.tasks.data.files import read_rows
from selfcast.tasks.grading.graders import grade_all
from selfcast.tasks.grading.verdict import Rubric, Verdict

_GOLD_NAMES = (("gold",), *ANSWER_NAMES[:1])
_RESPONSE_NAMES = (("response",), ("completion", "output", "prediction"))


def grade_file(
    path: Path, rubric: Rubric, gold: str | None = None, response: str | None = None, decimal_comma: bool | None = None
) -> Iterator[tuple[str, Verdict]]:
    """Each row's place and verdict. `gold` and `response` name columns. A row without a gold is not graded."""
    rows = read_rows(path, lambda name: name in (gold, response) or is_among(name, _GOLD_NAMES, _RESPONSE_NAMES))
    if not (batch := list(islice(rows, 512))):
        raise SelfcastError(f"{path} has no rows")
    golds, responses = (
        find_columns(batch, gold, _GOLD_NAMES, "gold"),
        find_columns(batch, response, _RESPONSE_NAMES, "response"),
    )
    while batch:
        items = []
        for row in batch:
            if isinstance(text := cell(row, responses, "response"), list | dict):
                raise SelfcastError(f"{row.source}: the response must be one text")
            items.append((as_text(text), as_answer(cell(row, golds, "gold"), row, decimal_comma), rubric))
        for row, (_, answer, _), verdict in zip(batch, items, grade_all(items), strict=True):
            yield row.source, verdict if answer else Verdict(False, verdict.answer, graded=False)
        batch = list(islice(rows, 512))
