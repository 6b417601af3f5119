"""Multiple choice: finding a row's options, however they are stored, and showing them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from selfcast.errors import SelfcastError
from selfcast.tasks.data.columns import as_text
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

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
    """The answer may be a label or an option's text."""
    answer = problem.answer
    if answer not in choices:
        named = [label for label, text in choices.items() if answer in (text, label.lower())]
        answer = named[0] if len(named) == 1 else answer
    listing = "\n".join(f"{label}) {text}" for label, text in choices.items())
    return replace(
        problem, text=f"{problem.text}\n\n{listing}", answer=answer, rubric=Rubric("choice", choices=choices)
    )
