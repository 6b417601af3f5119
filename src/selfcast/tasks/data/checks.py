"""The checks that `data check`, training and evaluation all run. Whatever fails one is left out and reported."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from selfcast.config.reward import RewardConfig
from selfcast.errors import SelfcastError
from selfcast.progress import phase, with_progress
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.duplicates import find_repeats
from selfcast.tasks.data.twins import TwinIndex
from selfcast.tasks.grading.graders import is_matchable
from selfcast.tasks.problem import Problem

log = logging.getLogger(__name__)

_FAULTS = {
    "empty_problem": "empty problem",
    "total_row": "a spreadsheet's row of totals",
    "empty_answer": "the answer is empty, a placeholder or several different values",
    "damaged_answer": "the answer is a spreadsheet's error, date or rounded number, or a JSON object",
    "unmatchable_answer": "no naturally written response could match the answer",
}
_TOTAL = re.compile(r"(?:(?:grand |sub-? ?)?totals?|sum|average|mean):?", re.IGNORECASE)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAMAGED = re.compile(
    rf'#[A-Z/0]+[!?]?|N/A|nan|NaN|\d\d?-{_MONTH}|{_MONTH}-\d\d|\d\.\d{{5}}E\+[1-9]\d|\{{"\w+":.*', re.DOTALL
)
_CODES = {kind: code for code, kind in enumerate([None, *_FAULTS])}


def checked(problems: Iterable[Problem], reward: RewardConfig | None = None) -> Dataset:
    """Runs the checks that look at one problem at a time, in a single pass."""
    faults = bytearray()

    def noted() -> Iterator[Problem]:
        for problem in problems:
            faults.append(_CODES[_fault(problem)])
            yield problem

    with phase("reading the data"):
        dataset = Dataset.of(noted(), reward)
    codes = np.frombuffer(faults, np.uint8)
    for kind, reason in _FAULTS.items():
        dataset, codes = dataset.without(codes == _CODES[kind], kind, reason), codes[codes != _CODES[kind]]
    return dataset


def why_ungradable(problem: Problem) -> str | None:
    return _FAULTS.get(_fault(problem) or "")


def _fault(problem: Problem) -> str | None:
    answer, rubric = problem.answer, problem.rubric
    if not (problem.text or problem.setting):
        return "empty_problem"
    if len(problem.text) < 16 and problem.history is None and _TOTAL.fullmatch(problem.text):
        return "total_row"
    if rubric is None or rubric.tests:
        return None
    if not answer:
        return "empty_answer"
    if rubric.grader in ("math", "last-number") and answer.isascii() and answer.isdecimal() and len(answer) < 100:
        return None  # Most golds are whole numbers, which need no closer look.
    if rubric.grader != "python-value" and _DAMAGED.fullmatch(answer):
        return "damaged_answer"
    is_option = rubric.grader != "choice" or not rubric.choices or answer in rubric.choices
    return None if is_option and is_matchable(answer, rubric) else "unmatchable_answer"


def without_overlap(dataset: Dataset, evaluated: Iterable[Problem]) -> Dataset:
    if not (index := TwinIndex.of(evaluated)):
        return dataset
    return dataset.without(index.twins_among(dataset), "overlap", "also in the evaluation data")


def without_repeats(dataset: Dataset) -> Dataset:
    repeats, conflicts = find_repeats(dataset)
    reason = "the same problem has different answers, so none of its rows is used"
    dataset = dataset.without(conflicts, "conflicting_duplicate", reason)
    return dataset.without(repeats[~conflicts], "duplicate", "repeats an earlier problem")


def without_overlong(dataset: Dataset, prompt_tokens: Callable[[Problem], int], limit: int, reason: str) -> Dataset:
    overlong = np.zeros(len(dataset), bool)
    if dataset:
        # A token holds at least a byte, so short problems need no tokenizing. One prompt bounds the template.
        template = 2 * prompt_tokens(dataset[0]) + 128
        for index in with_progress(np.flatnonzero(dataset.entries["bytes"] + template > limit), "measuring prompts"):
            overlong[index] = prompt_tokens(dataset[index]) > limit
    return dataset.without(overlong, "overlong", reason)


def report(dataset: Dataset, name: str, known: Iterable[str] = ()) -> Dataset:
    """Says what was left out, other than the `known` kinds. It is an error if nothing is left."""
    findings = [finding for kind, finding in dataset.findings.items() if kind not in known]
    if not dataset:
        causes = "; ".join(map(str, findings))
        raise SelfcastError(f"no problem of {name} is usable: {causes}" if findings else f"{name} has no rows")
    for finding in findings:
        log.warning(f"Left out {finding.count:,} of the problems of {name}: {finding}.")
    return dataset
