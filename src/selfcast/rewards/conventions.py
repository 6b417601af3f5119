"""Giving a reward function the arguments that it asks for: in our convention, TRL's or verl's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from selfcast.errors import explained
from selfcast.rewards.listing import RewardFunction
from selfcast.rewards.scores import Score
from selfcast.tasks.problem import Message, Problem
from selfcast.user_code import objects


@dataclass(frozen=True)
class Attempt:
    """A rollout, as a reward sees it."""

    problem: Problem
    text: str
    tokens: list[int]
    cut_off: bool
    group: int
    opening: str = ""  # what the prompt wrote of the reply, such as an open <think>
    messages: Sequence[Message] = ()  # With tools, these are its turns and their results, and `text` is the last turn.
    environment: Any = None
    outcome: Score = Score()  # noqa: RUF009 (It is what `get_reward` gave, or the fault that broke the environment.)

    @property
    def reply(self) -> str:
        return self.opening + self.text


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class of this name that schedules in reward functions read."""

    global_step: int = 0
    max_steps: int = 1


@dataclass
class Notes:
    """What one call has logged. Its methods are TRL's arguments of the same names."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(values)


class Adapted:
    """A function whose convention has been told from its parameters."""

    def __init__(self, name: str, function: RewardFunction) -> None:
        self.name, self.function = name, function
        with explained(f"cannot tell which arguments the reward function {name} takes", TypeError, ValueError):
            signature = objects.signature(function)
        self._parameters = names = list(signature.parameters)
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        self._takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self.batched = (
            "completions" in names
            or "environments" in names
            or names[:1] == ["completion_ids"]
            or names[:2] == ["prompts", "completion_ids"]
            or kinds == [inspect.Parameter.VAR_KEYWORD]
        )
        self._is_verls = "solution_str" in names and (names[0] != "solution_str" or "ground_truth" in names)
        self._takes_only_ours = len(names) == 2 and not (self.batched or self._is_verls or self._takes_any)
        if not (self.batched or self._is_verls):
            forms = "(response, gold), or (completions, **columns) as in TRL, or the arguments of verl's compute_score"
            with explained(f"{name} does not fit: a reward function takes {forms}", TypeError):
                signature.bind_partial("response", "gold")

    def bound(self, attempts: Sequence[Attempt], state: TrainerState, notes: Notes) -> Callable[[], Any]:
        """The call for these rollouts. There is just one unless the function is `batched`."""
        if self._takes_only_ours:
            return partial(self.function, attempts[0].reply, attempts[0].problem.answer)
        training = {"trainer_state": state, "log_metric": notes.log_metric, "log_extra": notes.log_extra}
        if self.batched:
            return partial(self.function, **self._wanted(_trl_arguments(attempts) | training))
        (attempt,) = attempts
        ours = {**attempt.problem.columns, "problem": attempt.problem.text, "cut_off": attempt.cut_off}
        if attempt.messages:
            ours |= {"messages": attempt.messages, "environment": attempt.environment}
        if self._is_verls:
            return partial(self.function, **self._named(training | ours) | self._wanted(_verl_arguments(attempt)))
        further = self._named(training) | self._wanted(ours)
        further = {name: value for name, value in further.items() if name not in self._parameters[:2]}
        return partial(self.function, attempt.reply, attempt.problem.answer, **further)

    def _wanted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if self._takes_any else self._named(arguments)

    def _named(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._parameters if name in arguments}


def _trl_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    names = {name: None for attempt in attempts for name in attempt.problem.columns}
    arguments = {name: [attempt.problem.columns.get(name) for attempt in attempts] for name in names}
    prompts = [attempt.problem.original_prompt for attempt in attempts]
    if any(attempt.environment is not None for attempt in attempts):
        arguments["environments"] = [attempt.environment for attempt in attempts]
    return arguments | {
        "prompts": prompts,
        "completions": [
            list(attempt.messages)
            or (attempt.text if isinstance(prompt, str) else [{"role": "assistant", "content": attempt.text}])
            for attempt, prompt in zip(attempts, prompts, strict=True)
        ],
        "completion_ids": [attempt.tokens for attempt in attempts],
        "cut_off": [attempt.cut_off for attempt in attempts],
    }


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    """The ground truth of a row in verl's layout is passed as it is stored, since it may be a list or a struct."""
    columns, gold = attempt.problem.columns, attempt.problem.answer
    stored = columns.get("reward_model")
    return {
        "data_source": columns.get("data_source") or "",
        "solution_str": attempt.text,
        "ground_truth": copy(stored.get("ground_truth", gold) if isinstance(stored, Mapping) else gold),
        "extra_info": copy(columns.get("extra_info") or {}),
    }
