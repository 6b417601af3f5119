"""A run's tools and environments, from loading them to closing them."""

import contextvars
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from selfcast.config.presets import Settings
from selfcast.config.reward import ENVIRONMENT, RewardConfig
from selfcast.config.tools import ToolsConfig
from selfcast.errors import SelfcastError, explained
from selfcast.rewards.listing import environment_settings
from selfcast.tasks.code.sandbox import require_sandbox
from selfcast.tasks.problem import Problem
from selfcast.tasks.tool_schemas import Schema
from selfcast.tools.built_in import python
from selfcast.tools.listing import ONLY, Environments, Tool, Tools, listed_factories, listed_tools, methods_of
from selfcast.tools.seat import BrokenError, Seat
from selfcast.user_code import code_fingerprint

_CHOICE = "environment"  # Among several environments, this column picks a problem's.


class Toolbox:
    def __init__(self, config: ToolsConfig, tools: Tools | None, environments: Environments | None) -> None:
        self.config, self._functions = config, listed_tools(config, tools)
        self._factories = listed_factories(config, environments)
        if unnamed := [tool for tool in self._functions if not hasattr(tool, "__name__")]:
            raise SelfcastError(f"the tool {unnamed[0]!r:.60} has no name: wrap it in a function with a docstring")
        if python in self._functions:
            require_sandbox()
        self._pool = ThreadPoolExecutor(config.concurrency)
        self._seats: dict[Seat, str] = {}  # All that are open have their environment's name.
        self._free: dict[str, list[Seat]] = {name: [] for name in self._factories or [ONLY]}
        self._schemas: dict[str, list[Schema]] = {}
        self.fingerprint, self.has_reward = "", False

    def look(self) -> None:
        """Make one environment of each kind, since only that shows its tools."""
        kinds = []
        for name, free in self._free.items():
            free.append(seat := self._new_seat(name))
            try:
                seat.open()
            except BrokenError as error:
                raise SelfcastError(error.fault.message) from None
            if self._factories and not callable(getattr(seat.environment, "reset", None)):
                raise SelfcastError(f"the environment {type(seat.environment).__name__} needs a method reset(**row)")
            self._schemas[name] = _described([*self._functions, *methods_of(seat.environment)])
            self.has_reward |= hasattr(seat.environment, "get_reward")
            kinds.append(type(seat.environment))
        self.fingerprint = code_fingerprint([*self._functions, *self._factories.values(), *kinds, self._schemas])

    @property
    def has_environment(self) -> bool:
        return bool(self._factories)

    def schemas(self, problem: Problem) -> list[Schema]:
        return self._schemas[self._environment_of(problem)]

    def require_environments(self, problems: Iterable[Problem]) -> None:
        for problem in () if ONLY in self._free else problems:
            self._environment_of(problem)

    def row(self, problem: Problem) -> Mapping[str, Any]:
        """What `reset` gets."""
        return {key: value for key, value in problem.columns.items() if ONLY in self._free or key != _CHOICE}

    def take(self, problem: Problem) -> Seat:
        free = self._free[name := self._environment_of(problem)]
        return free.pop() if free else self._new_seat(name)

    def give_back(self, seat: Seat) -> None:
        if seat.is_sound:
            self._free[self._seats[seat]].append(seat)
        else:
            del self._seats[seat]
            self.start(seat.close)

    def start[Result](self, work: Callable[[], Result]) -> Future[Result]:
        """Have a seat's calls made and waited for. Without threads, that is done at once."""
        if self.config.concurrency > 1:
            return self._pool.submit(contextvars.copy_context().run, work)
        (done := Future[Result]()).set_result(work())
        return done

    def close(self) -> None:
        """Close all environments. Whoever uses the toolbox again gets new ones."""
        seats, self._seats, self._free = list(self._seats), {}, {name: [] for name in self._free}
        for seat in seats:
            seat.give_up()
        for seat in seats:
            self.start(seat.close)
        self._pool.shutdown()
        self._pool = ThreadPoolExecutor(self.config.concurrency)

    def _new_seat(self, name: str) -> Seat:
        self._seats[seat := Seat(self._functions, self._factories.get(name), self.config)] = name
        return seat

    def _environment_of(self, problem: Problem) -> str:
        name = ONLY if ONLY in self._free else problem.columns.get(_CHOICE)
        if not isinstance(name, str) or name not in self._free:
            known = ", ".join(self._free)
            raise SelfcastError(f"{problem.source} has {name!r:.60} in the column {_CHOICE}, but there are {known}")
        return name


@contextmanager
def open_toolbox(
    config: ToolsConfig, tools: Tools | None = None, environments: Environments | None = None
) -> Iterator[Toolbox | None]:
    """`tools` and `environments` are what Python passed, and take the place of those in the settings."""
    if not config.enabled:
        yield None
        return
    with closing(Toolbox(config, tools, environments)) as toolbox:
        toolbox.look()
        yield toolbox


def rewarded_by(toolbox: Toolbox | None, reward: RewardConfig) -> Settings:
    """The overrides that make an environment's `get_reward` one of the rewards."""
    if toolbox and toolbox.has_reward:
        return {"reward": environment_settings(reward)}
    if ENVIRONMENT in reward.references:
        raise SelfcastError(f"reward.function names {ENVIRONMENT}, but there is no environment with get_reward")
    return {}


def _described(tools: list[Tool]) -> list[Schema]:
    from transformers.utils import get_json_schema

    for name, count in Counter(tool.__name__ for tool in tools).items():
        if count > 1:
            raise SelfcastError(f"two tools are named {name}: rename one")
    schemas = []
    for tool in tools:
        needs = "a type hint for each argument, and a docstring that describes each under `Args:`"
        with explained(f"the tool {tool.__name__} needs {needs}", Exception):
            schemas.append(get_json_schema(tool))
    return schemas
