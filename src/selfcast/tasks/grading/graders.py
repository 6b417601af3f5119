"""The graders, by name. Training and evaluation both grade through here."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from selfcast.config.reward import Grader
from selfcast.errors import SelfcastError
from selfcast.tasks.grading.children import Children, DiedError
from selfcast.tasks.grading.choice import chosen, is_choice, same_choice
from selfcast.tasks.grading.extraction import final_answer, last_number
from selfcast.tasks.grading.matchable import is_maths, is_one_number
from selfcast.tasks.grading.pool import Ask, Asker, Question, usable_cores
from selfcast.tasks.grading.python_value import is_literal, same_value, stated_value
from selfcast.tasks.grading.tolerance import same_maths, same_number
from selfcast.tasks.grading.verdict import IncomparableError, Rubric, Verdict, died

Items = Iterable[tuple[str, str, Rubric]]
Pending = Verdict | Future[Verdict]

ANSWER_FORMAT: dict[Grader, str] = {
    "math": "Reason step by step, and put the final answer in \\boxed{}.",
    "number": "Reason step by step, and put the final number in \\boxed{}.",
    "choice": "Reason step by step, and put the label of the one correct option in \\boxed{}.",
    "python-value": "Reason step by step, and put the final value, as a Python literal, in [ANSWER] and [/ANSWER].",
    "code": "",
    "last-number": "",
}


@dataclass(frozen=True)
class _Rules:
    extract: Callable[[str], str | None]
    compare: Callable[[str, str, Rubric, Ask], bool]
    is_matchable: Callable[[str, Rubric], bool]


_RULES = {
    "math": _Rules(final_answer, same_maths, lambda gold, _: is_maths(gold)),
    "number": _Rules(final_answer, same_number, lambda gold, _: is_maths(gold)),
    "choice": _Rules(chosen, same_choice, is_choice),
    "python-value": _Rules(stated_value, same_value, lambda gold, _: is_literal(gold)),
    "last-number": _Rules(last_number, same_maths, lambda gold, _: is_one_number(gold)),
    # A coding problem's tests find the program and judge it.
    "code": _Rules(str, lambda *_: False, lambda _, rubric: rubric.tests is not None),
}
_TAGGED = re.compile(r"[<\[](answer|final_answer|solution)[>\]](.*)[<\[]/\1[>\]]\Z", re.DOTALL | re.IGNORECASE)
_ANNOUNCED = re.compile(r"(?:the )?(?:final )?answer(?: is\b:?|:)\s*", re.IGNORECASE)


class _NeedsWorkerError(Exception):
    pass


def grade(response: str, gold: str | float, grader: str | Rubric = "math") -> Verdict:
    """Whether the response's final answer equals `gold`. Safe to call from any thread."""
    rubric = grader if isinstance(grader, Rubric) else Rubric(grader)  # type: ignore[arg-type]
    return _judge(_rules(rubric).extract(response), _gold(gold, rubric), rubric)


def grade_all(items: Items) -> list[Verdict]:
    """A verdict for each (response, gold, rubric). What needs a worker or a sandbox runs in parallel."""
    with grading() as start:
        return [verdict_of(pending) for pending in start(items)]


@contextmanager
def grading() -> Iterator[Callable[[Items], list[Pending]]]:
    """Gives a function that starts to grade, and waits for no process. Leaving the block ends what is unfinished."""
    children = Children()
    with ThreadPoolExecutor(usable_cores(), initializer=children.adopt_thread) as threads:
        try:
            yield partial(_start, threads)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            children.kill()


def verdict_of(pending: Pending) -> Verdict:
    return pending if isinstance(pending, Verdict) else pending.result()


def _start(threads: ThreadPoolExecutor, items: Items) -> list[Pending]:
    keys = []
    verdicts: dict[object, Pending] = {}
    for response, raw_gold, rubric in list(items):  # Holding them all keeps the `id` of their tests unique.
        answer, gold = _rules(rubric).extract(response), _gold(raw_gold, rubric)
        keys.append(key := (answer, gold, _identity(rubric)))
        if key not in verdicts:
            try:
                verdicts[key] = _judge(answer, gold, rubric, quick=True)
            except _NeedsWorkerError:
                verdicts[key] = threads.submit(_judge, answer, gold, rubric)
    return [verdicts[key] for key in keys]


def same_answer(answer: str, other: str, rubric: Rubric) -> bool | None:
    """Whether two extracted answers are equal; None if that could not be decided."""
    if rubric.grader == "code":
        return answer == other
    verdict = _judge(answer, other, rubric)
    if verdict.graded and not verdict.correct and rubric.unit:  # Either may leave out the unit's power of ten.
        verdict = _judge(other, answer, rubric)
    return verdict.correct if verdict.graded else None


def is_matchable(gold: str, rubric: Rubric) -> bool:
    """Whether a naturally written right response could match `gold`. This starts no process."""
    return _rules(rubric).is_matchable(_gold(gold, rubric), rubric)


def _rules(rubric: Rubric) -> _Rules:
    if rubric.grader not in _RULES:
        raise SelfcastError(f"unknown grader {rubric.grader!r}: use one of {', '.join(_RULES)}")
    return _RULES[rubric.grader]


def _gold(gold: str | float, rubric: Rubric) -> str:
    """The gold without its packaging."""
    text = str(gold).strip()
    if text.isalnum() or rubric.grader == "code":
        return text
    if text.endswith((">", "]")) and (tagged := _TAGGED.search(text)):
        text = tagged[2].strip()
    if rubric.grader == "python-value":
        return text
    text = text.rpartition("####")[2].strip()
    if "\\boxed" in text:
        text = final_answer(text) or text
    elif announced := _ANNOUNCED.match(text):
        text = text[announced.end() :]
    unclosed = text.count("{") - text.count("\\{") - text.count("}") + text.count("\\}")
    return text + "}" * unclosed  # Data sets that cut golds out of boxes sometimes lose a last brace.


def _identity(rubric: Rubric) -> tuple[object, ...]:
    return rubric.grader, rubric.tolerance, rubric.margin, rubric.unit, *rubric.choices.items(), id(rubric.tests)


def _judge(answer: str | None, gold: str, rubric: Rubric, quick: bool = False) -> Verdict:
    """If `quick`, this raises rather than wait for another process."""
    if rubric.grader == "code":
        if rubric.tests is None:
            raise SelfcastError("the code grader needs the problem's tests, and this problem has none")
        if quick:
            raise _NeedsWorkerError
        return rubric.tests.grade(answer or "")
    if not gold:
        return Verdict(False, answer, graded=False, reason="The gold is empty.")
    if not answer or answer == gold:
        return Verdict(bool(answer), answer)
    asker = Asker()
    try:
        same = _rules(rubric).compare(answer, gold, rubric, _refuse if quick else asker)
        reason = asker.reason
    except IncomparableError as error:
        same, reason = False, str(error)
    except DiedError as death:
        return died(answer, death)
    if same or not reason:
        return Verdict(same, answer)
    # An answer that cannot be compared is wrong. Were it ungraded, a model could escape every penalty with one.
    if asker.gold_is_sound and _rules(rubric).is_matchable(gold, rubric):
        return Verdict(False, answer, reason=reason)
    return Verdict(False, answer, graded=False, reason="The gold cannot be read or evaluated.")


def _refuse(_: Question) -> bool:
    raise _NeedsWorkerError
