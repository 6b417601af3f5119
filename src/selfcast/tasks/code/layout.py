"""What every layout of coding problems is read into, and checked access to a row's columns."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from selfcast.errors import SelfcastError
from selfcast.tasks.code.extraction import extract_program, fenced
from selfcast.tasks.code.sandbox import CannotGrade, require_sandbox
from selfcast.tasks.grading.children import Deaths, DiedError
from selfcast.tasks.grading.verdict import Verdict

Row = Mapping[str, Any]

ANSWER_FORMAT = "Give your final program in one ```python code block."

_deaths = Deaths()


@dataclass(frozen=True)
class CodeTask:
    prompt: str
    reference_program: str | None
    marker: str  # a pattern that tells the program from other code blocks, such as examples of its use
    passes: Callable[[str], bool]

    @property
    def reference(self) -> str | None:
        """A response that holds the reference program."""
        return fenced(self.reference_program) if self.reference_program else None

    def grade(self, response: str) -> Verdict:
        require_sandbox()
        program = extract_program(response, self.marker)
        if program is None:
            return Verdict(False)
        try:
            with _deaths.counted():
                return Verdict(self.passes(program), program)
        except DiedError as death:
            return Verdict(False, program, graded=False, fault=str(death))
        except CannotGrade:
            return Verdict(False, program, graded=False)


def definition_of(*names: str) -> str:
    return rf"\b(?:def|class) +(?:{'|'.join(map(re.escape, names))})\b"


def text(row: Row, column: str, optional: bool = False) -> str:
    value = row.get(column)
    if optional and value is None:
        return ""
    if not isinstance(value, str) or not (optional or value.strip()):
        raise SelfcastError(f"a coding problem's `{column}` must be text{'' if optional else ' that is not empty'}")
    return value.replace("\r\n", "\n")


def items(row: Row, column: str, kind: type) -> list[Any]:
    values = row.get(column) or []  # one MBPP+ row has {} for no inputs
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise SelfcastError(f"a coding problem's `{column}` must be a list of {'lists' if kind is list else 'strings'}")
    return values


def function_name(row: Row, column: str) -> str:
    name = text(row, column)
    if not name.isidentifier():
        raise SelfcastError(f"a coding problem's `{column}` must be a function's name, not {name[:40]!r}")
    return name
