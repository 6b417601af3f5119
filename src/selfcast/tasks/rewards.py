"""Rewarding solutions, with a built-in grader or the user's own function."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcast.config.schema import RewardConfig
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.grading.graders import grade_all
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

_LARGEST_REWARD = 1e30

RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    text: str
    tokens: list[int]
    cut_off: bool


@dataclass(frozen=True)
class Judgement:
    reward: float | None  # None: it could not be graded
    correct: bool
    answer: str | None = None  # what the grader took to be the final answer


Judge = Callable[[Sequence[Attempt]], list[Judgement]]


def make_judge(config: RewardConfig, function: RewardFunction | None = None) -> Judge:
    if function is None and config.function:
        function = _import_function(config.function)
    if function is None:
        return _grade
    call = _adapt(function)

    def judge(attempts: Sequence[Attempt]) -> list[Judgement]:
        try:
            values = list(call(attempts))
        except Exception as error:
            raise SelfcastError(f"the reward function raised {type(error).__name__}: {error}") from error
        if len(values) != len(attempts):
            raise SelfcastError(f"the reward function returned {len(values)} rewards for {len(attempts)} completions")
        rewards = map(_as_reward, values)
        return [Judgement(reward, reward is not None and reward >= config.correct_at) for reward in rewards]

    return judge


def _grade(attempts: Sequence[Attempt]) -> list[Judgement]:
    """A response that was cut off is wrong, whatever it has said so far."""
    ended = (attempt for attempt in attempts if not attempt.cut_off)
    verdicts = grade_all((one.text, one.problem.answer, one.problem.rubric or Rubric()) for one in ended)
    judged = (Judgement(float(one.correct) if one.graded else None, one.correct, one.answer) for one in verdicts)
    return [Judgement(0.0, False) if attempt.cut_off else next(judged) for attempt in attempts]


def _adapt(function: RewardFunction) -> Callable[[Sequence[Attempt]], Any]:
    """A function with a `completions` parameter is in TRL's convention; any other gets one response at a time."""
    with explained("the reward function must be callable", TypeError, ValueError):
        signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def wanted(arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if takes_any or name in parameters}

    def call_batch(attempts: Sequence[Attempt]) -> Any:
        return function(**wanted(_trl_arguments(attempts)))

    if "completions" in parameters:
        if "trainer_state" in parameters and parameters["trainer_state"].default is inspect.Parameter.empty:
            raise SelfcastError("the reward function needs TRL's trainer_state, which selfcast does not have")
        return call_batch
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

    return lambda attempts: map(call_one, attempts)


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


def _as_reward(value: Any) -> float | None:
    if value is None:
        return None
    with explained(f"the reward function returned {value!r:.60}, not a number", TypeError, ValueError, OverflowError):
        reward = float(value)
    return reward if abs(reward) <= _LARGEST_REWARD else None  # NaN too


def _import_function(reference: str) -> RewardFunction:
    location, _, name = reference.rpartition(":")
    if not location:
        raise SelfcastError(f"reward.function must be file.py:name or module:name, not {reference!r}")
    sys.path.append(str(Path(location).parent.resolve()))  # the user's other files lie beside it
    with explained(f"cannot load the reward function from {location}", Exception):
        names = runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    if name not in names:
        raise SelfcastError(f"{location} defines no {name!r}")
    return names[name]
