"""The list of rewards, from the settings or from what Python passed as `reward=`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from selfcast.config.reward import ENVIRONMENT, GRADER, RewardConfig
from selfcast.errors import SelfcastError
from selfcast.user_code import load

RewardFunction = Callable[..., Any]
Rewards = RewardFunction | str | Sequence[RewardFunction | str | tuple[RewardFunction | str, float]]

_FROM_PYTHON = "<python>"
_BUILT_IN = GRADER, ENVIRONMENT


@dataclass(frozen=True)
class Listed:
    name: str
    function: RewardFunction | None  # None for the built-in grader and the environment
    weight: float


def reward_settings(reward: Rewards | None) -> dict[str, Any]:
    """The overrides of the `reward` section that stand for `reward=`."""
    if reward is None:
        return {}
    given, weights = _unpaired(reward)
    names = _names(given)
    if len(given) == 1 and callable(given[0]):  # Stored runs name a lone partial "partial".
        names = [getattr(given[0], "__name__", type(given[0]).__name__)]
    references = [f"{_FROM_PYTHON}:{name}" if callable(one) else one for one, name in zip(given, names, strict=True)]
    return {"function": references if len(references) > 1 else references[0]} | (
        {"weights": weights} if weights else {}
    )


def environment_settings(config: RewardConfig) -> dict[str, Any]:
    """The overrides that add `get_reward` with weight 1, as TRL does. The grader stays only if it was asked for."""
    if ENVIRONMENT in config.references:
        return {}
    if not (config.function or config.grader):
        return {"function": ENVIRONMENT}
    references, weights = config.references, config.weights or []
    lacks_weight = len(weights) == len(references)
    return {"function": [*references, ENVIRONMENT]} | ({"weights": [*weights, 1.0]} if lacks_weight else {})


def listed_rewards(config: RewardConfig, reward: Rewards | None) -> list[Listed]:
    given, weights = _unpaired(config.references if reward is None else reward)
    if ENVIRONMENT in config.references[len(given) :]:
        given, weights = [*given, ENVIRONMENT], None
    names = _names(given)
    weights = weights or ([1.0] * len(given) if config.weights is None else config.weights)
    if len(weights) != len(given):
        raise SelfcastError(f"reward.weights is {weights}, but needs one number for each of {', '.join(names)}")
    for setting, named in (("judge", [config.judge]), ("threaded", config.threaded or [])):
        if unknown := [name for name in named if name is not None and name not in names]:
            raise SelfcastError(f"reward.{setting} names {unknown[0]!r}, but the rewards are {', '.join(names)}")
    return [Listed(name, _function(one), weight) for name, one, weight in zip(names, given, weights, strict=True)]


def _unpaired(reward: Any) -> tuple[list[RewardFunction | str], list[float] | None]:
    """The functions and references, and their weights if any has one."""
    entries = [reward] if _is_pair(reward) or not isinstance(reward, list | tuple) else list(reward)
    given = [entry[0] if _is_pair(entry) else entry for entry in entries]
    for one in given or [reward]:
        if not (callable(one) or (one and isinstance(one, str))):
            raise SelfcastError(
                f'a reward must be a function, "file.py:name", "{GRADER}" or a (function, weight) pair, '
                f"alone or in a list, not {one!r:.60}"
            )
    weights = [float(entry[1]) if _is_pair(entry) else 1.0 for entry in entries]
    return given, weights if any(map(_is_pair, entries)) else None


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], Real)


def _names(given: Iterable[RewardFunction | str]) -> list[str]:
    """A name that is taken gets a number. No function is called "grader" or "environment"."""
    names: list[str] = []
    for one in given:
        is_built_in = isinstance(one, str) and one in _BUILT_IN
        while isinstance(one, partial) and not hasattr(one, "__name__"):
            one = one.func
        name = stem = one.rpartition(":")[2] if isinstance(one, str) else getattr(one, "__name__", type(one).__name__)
        count = 1
        while name in names or (name in _BUILT_IN and not is_built_in):
            name = f"{stem}_{(count := count + 1)}"
        names.append(name)
    return names


def _function(given: RewardFunction | str) -> RewardFunction | None:
    if callable(given):
        return given
    if given.startswith(_FROM_PYTHON):
        raise SelfcastError(
            f"the reward {given} was passed from Python: pass it as reward= again, "
            "or set reward.function to its file.py:name"
        )
    if given in _BUILT_IN:
        return None
    if not callable(function := load(given, "reward function")):
        raise SelfcastError(f"the reward {given} must be a function, not {function!r:.60}")
    return function
