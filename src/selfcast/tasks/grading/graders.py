"""The graders, by name."""

import re
from collections.abc import Iterable
from decimal import Decimal

from selfcast.config.schema import Grader
from selfcast.errors import SelfcastError
from selfcast.tasks.grading.extraction import final_answer, last_number
from selfcast.tasks.grading.pool import symbolically_equal
from selfcast.tasks.grading.verdict import Rubric, Verdict

_EXTRACTORS = dict.fromkeys(["number", "choice", "python-value"], final_answer)
_EXTRACTORS |= {"math": final_answer, "last-number": last_number}
_PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")


ANSWER_FORMAT: dict[Grader, str] = {
    "math": "Reason step by step, and put the final answer in \\boxed{}.",
    "number": "Reason step by step, and put the final number in \\boxed{}.",
    "choice": "Reason step by step, and put the label of the one correct option in \\boxed{}.",
    "python-value": "Reason step by step, and put the final value, as a Python literal, in [ANSWER] and [/ANSWER].",
    "code": "",
    "last-number": "",
}


def grade_all(items: Iterable[tuple[str, str, Rubric]]) -> list[Verdict]:
    return [grade(*item) for item in items]


def same_answer(answer: str, other: str, rubric: Rubric) -> bool | None:
    verdict = grade(as_response(answer, rubric), other, rubric)
    return verdict.correct if verdict.graded else None


def as_response(gold: str, rubric: Rubric) -> str:
    return f"\\boxed{{{gold}}}"


def grade(response: str, gold: str | float, grader: str | Rubric = "math") -> Verdict:
    """Whether the response's final answer equals `gold`. Safe to call from any thread."""
    grader = grader.grader if isinstance(grader, Rubric) else grader
    if grader not in _EXTRACTORS:
        raise SelfcastError(f"unknown grader {grader!r}: use one of {', '.join(_EXTRACTORS)}")
    answer, gold = _EXTRACTORS[grader](response), str(gold).rpartition("####")[2].strip()
    if not answer or answer == gold:
        return Verdict(bool(answer), answer)
    if _PLAIN_NUMBER.fullmatch(answer) and _PLAIN_NUMBER.fullmatch(gold):
        return Verdict(Decimal(answer.replace(",", "")) == Decimal(gold.replace(",", "")), answer)
    equal = symbolically_equal(answer, gold)
    return Verdict(bool(equal), answer, graded=equal is not None)
