"""The tools and the environments, from the settings or from what Python passed."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from selfcast.config.presets import Settings
from selfcast.config.tools import ToolsConfig
from selfcast.errors import SelfcastError
from selfcast.tools.built_in import BUILT_IN
from selfcast.user_code import load

Tool = Callable[..., Any]
Factory = Callable[[], Any]
Tools = Tool | str | Sequence[Tool | str]
Environments = Factory | str | Mapping[str, Factory | str]

ONLY = ""  # It is the name of an environment that all problems share.
_FROM_PYTHON = "<python>:"


def tool_settings(tools: Tools | None, environments: Environments | None) -> Settings:
    """The overrides that stand for `tools=` and `environment_factory=`."""
    section: Settings = {}
    if tools is not None:
        section["functions"] = [_reference(one, "a tool") for one in _as_list(tools)]
    if environments is not None:
        named = {name: _reference(one, "environment_factory") for name, one in _by_name(environments).items()}
        section["environment"] = named.get(ONLY, named)
    return {"tools": section} if section else {}


def listed_tools(config: ToolsConfig, given: Tools | None) -> list[Tool]:
    listed = config.functions if given is None else _as_list(given)
    return [BUILT_IN[one] if isinstance(one, str) and one in BUILT_IN else _loaded(one, "tool") for one in listed]


def listed_factories(config: ToolsConfig, given: Environments | None) -> dict[str, Factory]:
    named = _by_name((config.environment or {}) if given is None else given)
    return {name: _loaded(one, "environment") for name, one in named.items()}


def methods_of(environment: Any) -> list[Tool]:
    """Its tools. They are looked up on the class, since looking at the object would run its properties."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction) if not name.startswith("_")]
    others = ["reset", "get_reward", *(["close"] if closer_of(environment) else [])]
    return [getattr(environment, name) for name in names if name not in others]


def closer_of(environment: Any) -> Callable[[], Any] | None:
    """A `close` with an argument, as for a door, is a tool."""
    close = getattr(environment, "close", None)
    if not inspect.ismethod(close):
        return None
    needed = [one for one in inspect.signature(close).parameters.values() if one.default is one.empty]
    return None if any(one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in needed) else close


def _as_list(tools: Tools) -> list[Tool | str]:
    return list(tools) if isinstance(tools, list | tuple) else [tools]  # type: ignore[list-item]


def _by_name(environments: Environments) -> Mapping[str, Factory | str]:
    return environments if isinstance(environments, Mapping) else {ONLY: environments}


def _reference(given: Any, what: str) -> str:
    if not (callable(given) or isinstance(given, str)):
        raise SelfcastError(f'{what} must be a function, a class or "file.py:name", not {given!r:.60}')
    return given if isinstance(given, str) else _FROM_PYTHON + getattr(given, "__name__", type(given).__name__)


def _loaded(given: Tool | str, what: str) -> Tool:
    if callable(given):
        return given
    if given.startswith(_FROM_PYTHON):
        raise SelfcastError(f"the {what} {given} was passed from Python: pass it again, or name it as file.py:name")
    if what == "tool" and ":" not in given:
        raise SelfcastError(f"a tool is {', '.join(BUILT_IN)}, or your own as file.py:name, not {given!r}")
    if not callable(loaded := load(given, what)):
        raise SelfcastError(f"the {what} {given} must be a function or a class, not {loaded!r:.60}")
    return loaded
