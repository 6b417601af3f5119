"""The checks that `data check`, training and evaluation all run. Whatever fails one is left out and reported."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from selfcast.errors import SelfcastError
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.overlap import Overlap
from selfcast.tasks.grading.graders import as_response, grade
from selfcast.tasks.problem import Problem

log = logging.getLogger(__name__)

_FAULTS = {
    "empty_problem": "empty problem",
    "empty_answer": "empty answer",
    "damaged_answer": "the answer is a spreadsheet's error, date or rounded number, or a JSON object",
    "unmatchable_answer": "the answer does not match itself under its grader",
    "overlap": "also in the evaluation data",
}
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAMAGED = re.compile(
    rf'#[A-Z/0]+[!?]?|N/A|nan|NaN|\d\d?-{_MONTH}|{_MONTH}-\d\d|\d\.\d{{5}}E\+[1-9]\d|\{{"\w+":.*', re.DOTALL
)
_CODES = {kind: code for code, kind in enumerate([None, *_FAULTS])}


def checked(problems: Iterable[Problem], evaluated: Iterable[Problem] = ()) -> Dataset:
    """Runs the checks that look at one problem at a time, in a single pass."""
    overlap, faults = Overlap(evaluated), bytearray()

    def noted() -> Iterator[Problem]:
        for problem in problems:
            faults.append(_CODES[_fault(problem) or ("overlap" if problem in overlap else None)])
            yield problem

    dataset = Dataset.of(noted())
    codes = np.frombuffer(faults, np.uint8)
    for kind, reason in _FAULTS.items():
        dataset, codes = dataset.without(codes == _CODES[kind], kind, reason), codes[codes != _CODES[kind]]
    return dataset


def why_ungradable(problem: Problem) -> str | None:
    return _FAULTS.get(_fault(problem) or "")


def _fault(problem: Problem) -> str | None:
    answer, rubric = problem.answer, problem.rubric
    if not problem.text:
        return "empty_problem"
    if rubric is None or rubric.tests:
        return None
    if not answer:
        return "empty_answer"
    if rubric.grader != "python-value" and _DAMAGED.fullmatch(answer):
        return "damaged_answer"
    is_option = rubric.grader != "choice" or not rubric.choices or answer in rubric.choices
    return None if is_option and grade(as_response(answer, rubric), answer, rubric).correct else "unmatchable_answer"


def without_repeats(dataset: Dataset) -> Dataset:
    _, firsts, inverse = np.unique(dataset.entries["key"], return_index=True, return_inverse=True)
    first, answers = firsts[inverse], dataset.entries["answer"]
    repeats, differs = first != np.arange(len(dataset)), answers[first] != answers
    dataset = dataset.without(differs, "conflicting_duplicate", "repeats an earlier problem, with another answer")
    return dataset.without(repeats[~differs], "duplicate", "repeats an earlier problem")


def without_overlong(dataset: Dataset, prompt_tokens: Callable[[Problem], int], limit: int, reason: str) -> Dataset:
    overlong = np.zeros(len(dataset), bool)
    if dataset:
        # A token holds at least a byte, so short problems need no tokenizing. One prompt bounds the template.
        template = 2 * prompt_tokens(dataset[0]) + 128
        for index in np.flatnonzero(dataset.entries["bytes"] + template > limit):
            overlong[index] = prompt_tokens(dataset[index]) > limit
    return dataset.without(overlong, "overlong", reason)


def report(dataset: Dataset, name: str, known: Iterable[str] = ()) -> Dataset:
    """Say what was left out, other than the `known` kinds. It is an error if nothing is left."""
    findings = [finding for kind, finding in dataset.findings.items() if kind not in known]
    if not dataset:
        causes = "; ".join(map(str, findings))
        raise SelfcastError(f"no problem of {name} is usable: {causes}" if findings else f"{name} has no rows")
    for finding in findings:
        log.warning(f"Left out {finding.count:,} of the problems of {name}: {finding}.")
    return dataset
