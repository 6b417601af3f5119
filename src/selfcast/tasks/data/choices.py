"""Multiple choice: finding a row's options, however they are stored, and showing them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from string import ascii_uppercase
from typing import Any

from selfcast.errors import SelfcastError
from selfcast.tasks.data.columns import as_text
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

_READINGS = ("text", "from-0", "from-1")
_LABELLED = re.compile(r"\(?([A-Z])[).:]\s*(.*)", re.DOTALL)


def listed_choices(options: Any, source: str) -> dict[str, str]:
    if isinstance(options, Mapping):  # label -> text, or a list of each
        pairs = (
            zip(options["label"], options["text"], strict=False)
            if {"label", "text"} <= options.keys()
            else options.items()
        )
        return {as_text(label): as_text(text) for label, text in pairs if text is not None}
    if not isinstance(options, list) or len(options) > len(ascii_uppercase):
        raise SelfcastError(f"{source}: the options must be a list of at most 26, or columns named A, B, C, ...")
    if all(isinstance(option, Mapping) for option in options):
        return {as_text(option.get("label")): as_text(option.get("text")) for option in options}
    choices = lettered([as_text(option) for option in options])
    own = {match[1]: match[2] for text in choices.values() if (match := _LABELLED.fullmatch(text))}
    return own if list(own) == list(choices) else choices


def lettered(options: Sequence[str]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, options, strict=False))


def with_choices(problem: Problem, choices: Mapping[str, str]) -> Problem:
    listing = "\n".join(f"{label}) {text}" for label, text in choices.items())
    return replace(problem, text=f"{problem.text}\n\n{listing}", rubric=Rubric("choice", choices=choices))


def labelled(problem: Problem, reading: str) -> Problem:
    """With its answer as an option's label."""
    label = _label(problem, reading)
    return replace(problem, answer=label) if label else problem


def find_reading(problems: Sequence[Problem]) -> str:
    """The way to read the answers that fits most of them. It is one for a file: "2" can be read in all three."""
    labels = {reading: [_label(problem, reading) for problem in problems] for reading in _READINGS}
    misfits = {reading: labels[reading].count(None) for reading in _READINGS}
    best, *rivals = (reading for reading in _READINGS if misfits[reading] == min(misfits.values()))
    if rivals := [reading for reading in rivals if labels[reading] != labels[best]]:
        raise SelfcastError(
            f"{problems[0].source}: the answers may be options' texts or their numbers. Say which with "
            f"--set dataset.answer_is={' or '.join([best, *rivals])}"
        )
    return best


def _label(problem: Problem, reading: str) -> str | None:
    answer, choices = problem.answer, problem.rubric.choices if problem.rubric else {}
    if answer in choices:
        return answer
    first = {"from-0": 0, "from-1": 1}.get(reading)
    meanings = choices.values() if first is None else map(str, count(first))
    named = [label for label, meaning in zip(choices, meanings, strict=False) if meaning == answer]
    named = named or [label for label in choices if answer.strip("().").upper() == label]
    return named[0] if len(named) == 1 else None
