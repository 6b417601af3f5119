"""What one rollout in flight has to itself: its environment, and the thread for its calls."""

import inspect
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any

from selfcast.config.reward import ENVIRONMENT
from selfcast.config.tools import ToolsConfig
from selfcast.rewards.faults import Fault
from selfcast.rewards.scores import Score, as_score
from selfcast.rewards.time_limit import TimedOut
from selfcast.rewards.worker import Worker
from selfcast.tasks.grading.children import DiedError, KilledError
from selfcast.tools.built_in import ToolError, python
from selfcast.tools.listing import Factory, Tool, closer_of, methods_of
from selfcast.tools.turns import UNKNOWN, Call, Turn

log = logging.getLogger(__name__)

MOST_CALLS = 32  # A turn may make so many.
_CLOSING_SECONDS = 10.0


class BrokenError(Exception):
    """The fault is the environment's, or the sandbox's, and not the model's."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Seat:
    """As in TRL, an environment is made once and then reset for one rollout after another."""

    def __init__(self, functions: Sequence[Tool], factory: Factory | None, config: ToolsConfig) -> None:
        self._functions, self._factory, self._seconds = functions, factory, config.timeout_seconds
        self._worker, self._given_up = Worker(in_thread=config.concurrency > 1), Future[None]()
        self.tools = {tool.__name__: tool for tool in functions}
        self.environment: Any = None
        self.is_sound = True  # No call has hung and the environment has not broken, so it may serve again.

    def open(self) -> None:
        if self._factory and self.environment is None:
            self.environment = self._own("factory", self._factory)
            self.tools |= {method.__name__: method for method in methods_of(self.environment)}

    def reset(self, row: Mapping[str, Any]) -> str:
        """What the environment adds to the problem."""
        self.open()

        def reset() -> Any:
            parameters = inspect.signature(self.environment.reset).parameters
            takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
            return self.environment.reset(**{key: deepcopy(row[key]) for key in row if takes_any or key in parameters})

        observation = self._own("reset", reset) if self._factory else None
        return "" if observation is None else _as_text(observation)

    def answer(self, calls: Sequence[Call]) -> list[Turn]:
        """A turn's calls are made in their order, since one may change what the next finds."""
        if len(calls) > MOST_CALLS:
            calls = [Call(UNKNOWN, {}, f"a turn may make at most {MOST_CALLS} calls, so none was made")]
        return [self._answer(call) for call in calls]

    def score(self) -> Score:
        if not hasattr(self.environment, "get_reward"):
            return Score()
        return as_score(ENVIRONMENT, self._own("get_reward", self.environment.get_reward), {})

    def give_up(self) -> None:
        """End the wait for any call, now and from now on."""
        self.is_sound = False
        if not self._given_up.done():
            self._given_up.set_result(None)

    def close(self) -> None:
        try:
            if close := closer_of(self.environment):
                self._worker.call(close, min(self._seconds, _CLOSING_SECONDS))
        except (Exception, SystemExit, TimedOut) as error:  # It must not hide the error that ends a run.
            log.warning(f"{self._fault('close', error).message}.")
        finally:
            self._worker.stop()

    def _answer(self, call: Call) -> Turn:
        name = call.name if call.name in self.tools else UNKNOWN
        try:
            if call.flaw or call.name not in self.tools:
                raise ToolError(call.flaw or f"there is no tool {call.name!r:.60}. The tools: {', '.join(self.tools)}")
            tool = self.tools[name]
            # The sandbox counts a program's own time, which the load on the machine does not change.
            value = self._call(partial(tool, **deepcopy(call.arguments)), None if tool is python else self._seconds)
            return Turn("tool", _as_text(value), name)
        except (DiedError, KilledError) as error:
            raise BrokenError(Fault("died", f"the tool {name} failed: {error}", name)) from None
        except TimedOut:
            self.is_sound, reason = False, f"{name} did not return within {self._seconds:g} s"
        except BaseException as error:
            _pass_on_ctrl_c(error)
            reason = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        return Turn("tool", _as_text(f"Error: {reason}"), name, error=True)

    def _own(self, name: str, work: Callable[[], Any]) -> Any:
        """Call a part of the environment that is no tool."""
        try:
            return self._call(work, self._seconds)
        except BaseException as error:
            _pass_on_ctrl_c(error)
            self.is_sound = False
            raise BrokenError(self._fault(name, error)) from None

    def _call(self, work: Callable[[], Any], seconds: float | None) -> Any:
        if self._given_up.done():
            raise TimedOut
        return self._worker.call(work, seconds, self._given_up)

    def _fault(self, name: str, error: BaseException) -> Fault:
        if isinstance(error, TimedOut):
            limit = f"{error.seconds:g} s (tools.timeout_seconds)"
            return Fault("timeout", f"the environment's {name} did not return within {limit}", name)
        return Fault.of(name, error, "the environment's")


def _pass_on_ctrl_c(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error


def _as_text(value: Any) -> str:
    """TRL also takes a list of content blocks. A lone surrogate cannot be tokenised or stored."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and one.get("type") == "text" for one in value):
        value = "".join(str(block.get("text", "")) for block in value)
    return str(value).encode(errors="replace").decode()
