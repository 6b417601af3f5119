"""A coding problem, recognised in a row of a data file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from selfcast.tasks.grading.verdict import Verdict


@dataclass(frozen=True)
class CodeTask:
    prompt: str
    reference: str | None

    def grade(self, response: str) -> Verdict:
        raise NotImplementedError


def code_task(row: Mapping[str, Any]) -> CodeTask | None:
    return None
