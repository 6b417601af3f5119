"""Row layouts: which columns make a problem, and how."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase

from selfcast.errors import SelfcastError
from selfcast.tasks.data.choices import lettered, listed_choices, with_choices
from selfcast.tasks.data.columns import (
    as_text,
    at_path,
    plain_name,
)
from selfcast.tasks.data.files import Row
from selfcast.tasks.grading.extraction import final_answer
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

_CONTEXT_NAMES, _OPTION_NAMES = ("context", "body", "passage", "table"), ("options", "choices")
_OPTION_COLUMNS = [
    [f"{stem}{mark}" for mark in marks]
    for stem in ("option", "choice", "op", "")
    for marks in ("abcdefghij", "123456789")
    if stem or marks.isalpha()
]
_AFTER_HASHES = re.compile(r"(?:^|\s)####([^\n#]*)(?:\n[^\n]*)?\Z")
_WORD = re.compile(r"(?<![\\\w{])[a-zA-Z]{2,}\b")


def usual(problem: Problem) -> Problem:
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


def worked_solution(problem: Problem) -> Problem:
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
    row, problem = problem.columns, usual(problem)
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
    finish: Callable[[Problem], Problem] = usual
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
RECOGNISED = (_VERL, GPQA, SCIBENCH, OLYMPIAD, CRUXEVAL, _NESTED_ARC)
