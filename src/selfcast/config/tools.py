"""The tools that the model may call, and the limits on them."""

import os
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator

from selfcast.config.section import Section

SEEDS = "seeds"  # As `data`, it stands for rows that hold only a seed, for an environment that makes its own problems.


class ToolsConfig(Section):
    functions: list[str] = []
    """The tools that the model may call: `calculator`, `python`, or [your own](tools.md) as `file.py:name`."""
    environment: str | dict[str, str] | None = None
    """A class whose methods are tools, as `file.py:name`, or a table of them for the `environment` column to pick from."""  # noqa: E501
    max_turns: PositiveInt = 16
    """The most turns of the model in a rollout. One that calls a tool in the last is cut off."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 60.0
    """How long one call of a tool, or of an environment's `reset` or `get_reward`, may take."""
    result_tokens: Annotated[int, Field(ge=32)] = 1024
    """A longer result loses its middle, as does one that would leave the rollout little room."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 64
    """How many calls a process has under way at once. At 1 there are no threads."""

    @property
    def enabled(self) -> bool:
        return bool(self.functions or self.environment)

    def without_paths(self) -> Self:
        """As it is saved with a model, which may be published."""

        def named(reference: str) -> str:
            return f"<python>:{reference.rpartition(':')[2]}" if ":" in reference else reference

        given = self.environment
        environment = (
            {key: named(one) for key, one in given.items()} if isinstance(given, dict) else given and named(given)
        )
        return self.model_copy(update={"functions": list(map(named, self.functions)), "environment": environment})

    @field_validator("functions", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if any(map(callable, listed)):
            raise ValueError("a setting cannot hold a function: pass it as tools=")
        return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in listed]

    @field_validator("environment", mode="before")
    @classmethod
    def _check_environment(cls, given: Any) -> Any:
        """Pydantic would complain once for each member of the union."""
        named = list(given.values()) if isinstance(given, dict) else [given]
        if given is not None and not (named and all(one and isinstance(one, str) for one in named)):
            raise ValueError("must be file.py:name or a table of those. From Python, pass environment_factory=")
        return given
