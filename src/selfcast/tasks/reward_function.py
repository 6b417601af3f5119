"""Loading the user's reward function, and giving it the arguments that it asks for."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcast.errors import SelfcastError, explained
from selfcast.tasks.problem import Problem

RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    text: str
    tokens: list[int]
    cut_off: bool


@dataclass(frozen=True)
class Adapted:
    call: Callable[[Sequence[Attempt]], list[Any]]
    batched: bool


def adapt(function: RewardFunction) -> Adapted:
    """A function with a `completions` parameter is in TRL's convention; any other gets one response at a time."""
    with explained("the reward function must be callable", TypeError, ValueError):
        signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def wanted(arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if takes_any or name in parameters}

    def call_batch(attempts: Sequence[Attempt]) -> list[Any]:
        values = list(function(**wanted(_trl_arguments(attempts))))
        if len(values) != len(attempts):
            raise ValueError(f"it returned {len(values)} rewards for {len(attempts)} completions")
        return values

    if "completions" in parameters:
        if "trainer_state" in parameters and parameters["trainer_state"].default is inspect.Parameter.empty:
            raise SelfcastError("the reward function needs TRL's trainer_state, which selfcast does not have")
        return Adapted(call_batch, batched=True)
    positional = list(parameters)[:2]
    with explained("a reward function takes (response, gold), or (completions, **columns) as in TRL", TypeError):
        signature.bind_partial("response", "gold")

    def call_one(attempt: Attempt) -> Any:
        columns = {**attempt.problem.columns, "problem": attempt.problem.text, "cut_off": attempt.cut_off}
        return function(
            attempt.text,
            attempt.problem.answer,
            **{name: value for name, value in wanted(columns).items() if name not in positional},
        )

    return Adapted(lambda attempts: [call_one(attempt) for attempt in attempts], batched=False)


def _trl_arguments(attempts: Sequence[Attempt]) -> dict[str, list[Any]]:
    names = {name for attempt in attempts for name in attempt.problem.columns}
    arguments = {name: [attempt.problem.columns.get(name) for attempt in attempts] for name in names}
    arguments |= {"prompts": [], "completions": [], "completion_ids": [attempt.tokens for attempt in attempts]}
    arguments["cut_off"] = [attempt.cut_off for attempt in attempts]
    for attempt in attempts:
        problem = attempt.problem
        plain = problem.history is None
        messages = [*(problem.history or ()), {"role": "user", "content": problem.text}]
        arguments["prompts"].append(problem.text if plain else messages)
        arguments["completions"].append(attempt.text if plain else [{"role": "assistant", "content": attempt.text}])
    return arguments


def import_function(reference: str) -> RewardFunction:
    location, _, name = reference.rpartition(":")
    if not location:
        raise SelfcastError(f"reward.function must be file.py:name or module:name, not {reference!r}")
    sys.path.append(str(Path(location).parent.resolve()))  # the user's other files lie beside it
    with explained(f"cannot load the reward function from {location}", Exception):
        names = runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    if name not in names:
        raise SelfcastError(f"{location} defines no {name!r}")
    return names[name]
