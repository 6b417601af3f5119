"""Row layouts: which columns make a problem, and how."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from selfcast.config.schema import DatasetConfig
from selfcast.errors import SelfcastError
from selfcast.tasks.code.task import code_task
from selfcast.tasks.data.choices import find_reading, labelled, lettered, listed_choices, with_choices
from selfcast.tasks.data.columns import (
    ANSWER_NAMES,
    PROBLEM_NAMES,
    as_answer,
    as_problem,
    as_text,
    at_path,
    cell,
    find_columns,
    plain_name,
)
from selfcast.tasks.data.files import Row
from selfcast.tasks.grading.extraction import final_answer
from selfcast.tasks.grading.verdict import Rubric, Verdict
from selfcast.tasks.problem import Problem

_Answers = Literal["needed", "optional", "raw", "ignored"]  # raw ones are for a reward function
_HEAD_ROWS = 32  # that decide a file's layout
_MATH = Rubric()
_CONTEXT_NAMES, _OPTION_NAMES = ("context", "body", "passage", "table"), ("options", "choices")
_OPTION_COLUMNS = [
    [f"{stem}{mark}" for mark in marks]
    for stem in ("option", "choice", "op", "")
    for marks in ("abcdefghij", "123456789")
    if stem or marks.isalpha()
]
_AFTER_HASHES = re.compile(r"(?:^|\s)####([^\n#]*)(?:\n[^\n]*)?\Z")
_WORD = re.compile(r"(?<![\\\w{])[a-zA-Z]{2,}\b")


def _usual(problem: Problem) -> Problem:
    """Adds the row's context, input and options, and takes the answer from after GSM8K's `####`."""
    cells = {plain_name(name): value for name, value in problem.columns.items() if value not in (None, "", [])}
    if marked := _AFTER_HASHES.search(problem.answer):
        problem = replace(problem, answer=marked[1].strip())
    if cells.keys() & {"image", "images"}:
        raise SelfcastError(f"{problem.source} has an image, and selfcast reads only text")
    if problem.history is not None or not problem.text:  # chat messages are the whole prompt
        return problem

    def further(*names: str) -> list[str]:
        values = (cells[name] for name in names if name in cells)
        texts = (
            as_text(part).replace("\xa0", " ") for one in values for part in (one if isinstance(one, list) else [one])
        )
        return [text for text in texts if text not in problem.text and problem.text not in text]

    if cells.keys() & {*_CONTEXT_NAMES, "input"}:
        problem = replace(problem, text="\n".join([*further(*_CONTEXT_NAMES), problem.text, *further("input")]))
    if options := next((cells[name] for name in _OPTION_NAMES if name in cells), None):
        return with_choices(problem, listed_choices(options, problem.source))
    for names in _OPTION_COLUMNS:
        if names[0] in cells and names[1] in cells:
            choices = {
                label: as_text(cells[name])
                for label, name in zip(ascii_uppercase, names, strict=False)
                if name in cells
            }
            # Columns a and b may as well be a sum's operands.
            is_option = problem.answer[:1].upper() in choices or (
                len(choices) > 2 and problem.answer in choices.values()
            )
            if not problem.answer:  # then only the text tells: it states its operands
                is_option = len(choices) > 2 and not all(option in problem.text for option in choices.values())
            if names[0] != "a" or is_option:
                return with_choices(problem, choices)
    return problem


def _worked_solution(problem: Problem) -> Problem:
    """With no other column for it, the answer is the one that the solution ends on. Prose without one has none."""
    text = problem.answer
    if (
        "\\boxed" in text
        or "\n" in text
        or len(_WORD.findall(text)) > 2
        or (text.count("=") > 1 and _WORD.search(text))
    ):
        return replace(problem, answer=final_answer(text) or "")
    return problem


def _nested_arc(problem: Problem) -> Problem:
    return with_choices(problem, listed_choices(problem.columns["question"]["choices"], problem.source))


def _gpqa(problem: Problem) -> Problem:
    options = [problem.answer, *(as_text(problem.columns[f"Incorrect Answer {number}"]) for number in (1, 2, 3))]
    order = random.Random(problem.text).sample(range(len(options)), len(options))  # its own for each question
    return with_choices(
        replace(problem, answer=problem.answer and ascii_uppercase[order.index(0)]),
        lettered([options[at] for at in order]),
    )


def _scibench(problem: Problem) -> Problem:
    return _in_unit(problem, Rubric("number", tolerance=0.05))


def _olympiad(problem: Problem) -> Problem:
    row, problem = problem.columns, _usual(problem)
    if as_text(row["is_multiple_answer"]).lower() == "true":
        problem = replace(problem, text=f"{problem.text}\n\nThere are several answers: separate them with commas.")
    margins = [float(margin) for margin in as_text(row.get("error")).split(",") if margin.strip()]
    return _in_unit(problem, Rubric(margin=min(margins, default=0.0)))


def _in_unit(problem: Problem, rubric: Rubric) -> Problem:
    unit = as_text(problem.columns.get("unit"))
    text = f"{problem.text}\n\nGive the answer in units of {unit}." if unit else problem.text
    return replace(problem, text=text, rubric=replace(rubric, unit=unit))


def _cruxeval(problem: Problem) -> Problem:
    text = f"```python\n{problem.text}\n```\n\nWhat does `f({problem.columns['input']})` return?"
    return replace(problem, text=text, rubric=Rubric("python-value"))


@dataclass(frozen=True)
class Layout:
    problem: str
    answer: str
    finish: Callable[[Problem], Problem] = _usual
    also: tuple[str, ...] = ()  # further columns that tell it from other layouts

    def fits(self, rows: Sequence[Row]) -> bool:
        paths = (self.problem, self.answer, *self.also)
        return all(any(at_path(row.values, path) is not None for row in rows) for path in paths)


GPQA = Layout("Question", "Correct Answer", _gpqa, tuple(f"Incorrect Answer {number}" for number in (1, 2, 3)))
SCIBENCH = Layout("problem_text", "answer_number", _scibench)
OLYMPIAD = Layout("question", "final_answer", _olympiad, ("is_multiple_answer",))
CRUXEVAL = Layout("code", "output", _cruxeval, ("input",))
_VERL = Layout("prompt", "reward_model.ground_truth")
_NESTED_ARC = Layout("question.stem", "answerKey", _nested_arc, ("question.choices",))
_RECOGNISED = (_VERL, GPQA, SCIBENCH, OLYMPIAD, CRUXEVAL, _NESTED_ARC)


def to_problems(
    rows: Iterable[Row], config: DatasetConfig, need_answers: bool, expected: Layout | None = None
) -> Iterator[Problem]:
    """The problems of one file. Its layout is the expected one if that fits, or else is found from its columns."""
    rows = iter(rows)
    if not (head := list(islice(rows, _HEAD_ROWS))):
        return
    read_row = _row_reader(head, config, expected, "needed" if need_answers else "raw")
    first = list(map(read_row, head))
    reading = config.answer_is or find_reading(first)
    yield from (labelled(problem, reading) for problem in chain(first, map(read_row, rows)))


class Entry(NamedTuple):
    """A row, usable or not."""

    row: Row
    problem: Problem | None
    fault: str | None = None  # why it has no problem, or why its problem has no answer


def to_entries(rows: Iterable[Row], config: DatasetConfig, expected: Layout | None = None) -> Iterator[Entry]:
    """As `to_problems`, but answers are optional, and a faulty row stops nothing."""
    rows = iter(rows)
    if not (head := list(islice(rows, _HEAD_ROWS))):
        return
    readers = _row_reader(head, config, expected, "optional"), _row_reader(head, config, expected, "ignored")

    def entry(row: Row) -> Entry:
        fault = None
        for read in readers:
            try:
                return Entry(row, read(row), fault)
            except SelfcastError as error:
                fault = str(error).removeprefix(row.source).lstrip(": ")
        return Entry(row, None, fault)

    first = list(map(entry, head))
    reading = config.answer_is or find_reading([one.problem for one in first if one.problem])
    for one in chain(first, map(entry, rows)):
        yield one._replace(problem=labelled(one.problem, reading)) if one.problem else one


def _row_reader(
    head: Sequence[Row], config: DatasetConfig, expected: Layout | None, answers: _Answers
) -> Callable[[Row], Problem]:
    is_code = not config.problem_column and code_task(head[0].values)
    read = _code_problem if is_code else _reader(head, config, answers, expected)

    def read_row(row: Row) -> Problem:
        try:
            return read(row)
        except (KeyError, TypeError, ValueError) as error:
            raise SelfcastError(f"{row.source} is not laid out like the rows before it ({error!r})") from None

    return read_row


@dataclass
class _RowTests:
    """Plain data until it first grades, so that it can be stored."""

    row: Mapping[str, Any]

    def grade(self, response: str) -> Verdict:
        return self._task.grade(response)

    @cached_property
    def _task(self) -> Any:
        return code_task(self.row)


def _code_problem(row: Row) -> Problem:
    try:
        task = code_task(row.values)
    except SelfcastError as error:
        raise SelfcastError(f"{row.source}: {error}") from None
    if not task:
        raise SelfcastError(f"{row.source} lacks the tests that the rows before it have")
    return Problem(task.prompt, "", row.source, None, row.values, Rubric("code", tests=_RowTests(row.values)))


def _reader(
    head: Sequence[Row], config: DatasetConfig, answers: _Answers, expected: Layout | None
) -> Callable[[Row], Problem]:
    layout = next((layout for layout in (expected, *_RECOGNISED) if layout and layout.fits(head)), None)
    in_chat = "prompt" if isinstance(head[0].values.get("prompt"), list) else None  # TRL's, beside any raw columns
    problem_name = config.problem_column or (layout.problem if layout else in_chat)
    answer_name = config.answer_column or (layout.answer if layout else None)
    problem_columns = find_columns(head, problem_name, PROBLEM_NAMES, "problem")
    answer_columns = find_columns(head, answer_name, ANSWER_NAMES, "answer", answers == "needed")
    answer_columns = [] if answers == "ignored" else answer_columns
    for_grader = bool(answer_columns) and answers != "raw"
    is_worked = for_grader and plain_name(answer_columns[0]) in ANSWER_NAMES[-1] and layout is not CRUXEVAL

    def read(row: Row) -> Problem:
        text, history = as_problem(cell(row, problem_columns, "problem"), row.source)
        answer = as_answer(cell(row, answer_columns, "answer"), row, config.decimal_comma, for_grader)
        problem = (layout.finish if layout else _usual)(Problem(text, answer, row.source, history, row.values, _MATH))
        return _worked_solution(problem) if is_worked else problem

    return read
