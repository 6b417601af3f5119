"""How rollouts are rewarded."""

import os
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from selfcast.config.section import Section

Grader = Literal["math", "number", "choice", "python-value", "code", "last-number"]

GRADER = "grader"  # stands for the built-in grader among the functions
ENVIRONMENT = "environment"  # stands for the environment's `get_reward`


class RewardConfig(Section):
    grader: Grader | None = None
    """How an answer is found and compared. Unset: the one that suits the data, usually `math`."""
    function: str | list[str] | None = None
    """Your own reward in place of the grader, as `file.py:name` or `module:name`, or a list of them to be summed. In a list, `grader` is the built-in one, and `environment` is [`get_reward`](tools.md#environments)."""  # noqa: E501
    weights: list[float] | None = None
    """A weight for each function. Unset: all are 1."""
    judge: str | None = None
    """The name of the function that says whether a rollout is right: it is, at `correct_at` or else at 1."""
    correct_at: float | None = None
    """The least value of the judge, or else of the sum, that counts as right."""
    timeout_seconds: Annotated[float, Field(ge=0, le=86_400)] = 300.0
    """How long one call of your own function may take; a rollout that needs longer is ungraded. 0 is off."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 16
    """How many calls of async and threaded functions a process has under way at once. At 1 there are no threads."""
    threaded: list[str] | None = None
    """Names the functions that may run in threads and start early. Unset: those whose code waits and keeps no state."""
    overlong_tokens: NonNegativeInt = 0
    """DAPO's overlong penalty grows from 0 to 1 over this many tokens before the limit. 0 is off."""

    @property
    def references(self) -> list[str]:
        return [self.function] if isinstance(self.function, str) else self.function or [GRADER]

    @property
    def uses_grader(self) -> bool:
        """If so, problems need a rubric and a gold answer."""
        return GRADER in self.references

    @property
    def uses_functions(self) -> bool:
        return any(reference != GRADER for reference in self.references)

    @field_validator("function", mode="before")
    @classmethod
    def _check_function(cls, given: Any) -> Any:
        """Pydantic would complain once for each member of the union."""
        is_list = isinstance(given, list | tuple)
        listed = [os.fspath(one) if isinstance(one, os.PathLike) else one for one in (given if is_list else [given])]
        if any(map(callable, listed)):
            raise ValueError("a setting cannot hold a function: pass it as reward=")
        if given is not None and not (listed and all(one and isinstance(one, str) for one in listed)):
            raise ValueError("must be file.py:name, module:name or grader, or a list of those")
        return listed if is_list else listed[0]

    @field_validator("weights", "threaded", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int | float) else list(given) if isinstance(given, tuple) else given
