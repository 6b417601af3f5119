"""The graders, by name."""

import re
from dataclasses import dataclass
from decimal import Decimal

from selfcast.errors import SelfcastError
from selfcast.tasks.grading.extraction import final_answer, last_number
from selfcast.tasks.grading.pool import symbolically_equal

_EXTRACTORS = {"math": final_answer, "last-number": last_number}
_PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")


@dataclass(frozen=True)
class Verdict:
    correct: bool
    answer: str | None = None  # what was taken as the final answer
    graded: bool = True  # False if the comparison ran out of time or memory


def grade(response: str, gold: str | float, grader: str = "math") -> Verdict:
    """Whether the response's final answer equals `gold`. Safe to call from any thread."""
    if grader not in _EXTRACTORS:
        raise SelfcastError(f"unknown grader {grader!r}: use one of {', '.join(_EXTRACTORS)}")
    answer, gold = _EXTRACTORS[grader](response), str(gold).rpartition("####")[2].strip()
    if not answer or answer == gold:
        return Verdict(bool(answer), answer)
    if _PLAIN_NUMBER.fullmatch(answer) and _PLAIN_NUMBER.fullmatch(gold):
        return Verdict(Decimal(answer.replace(",", "")) == Decimal(gold.replace(",", "")), answer)
    equal = symbolically_equal(answer, gold)
    return Verdict(bool(equal), answer, graded=equal is not None)
