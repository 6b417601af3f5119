"""The values of unfinished groups as JSON and arrays, which is all that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from selfcast.forecasts.advice import Advice
from selfcast.forecasts.head import InstantForecast
from selfcast.forecasts.steering import Foreseen
from selfcast.rollouts.flight import Underway
from selfcast.rollouts.values import Plan
from selfcast.sampling.protocol import Completion, Request, Stretch

# These names and their fields' names are part of the checkpoint's format.
_RECORDS = {
    kind.__name__: kind for kind in (Underway, Plan, Request, Completion, Stretch, Foreseen, Advice, InstantForecast)
}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, frozenset)}
_LONG = 16  # More numbers than this go into an array.


def packed(value: Any, arrays: dict[str, Any]) -> Any:
    """It adds to `arrays`. A value of any other kind stays as it is, and must be fit for JSON."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return ["array", name]
    if _RECORDS.get(kind) is type(value):
        fields = value._asdict() if isinstance(value, tuple) else vars(value)
        return [kind, {name: packed(one, arrays) for name, one in fields.items()}]
    if _COLLECTIONS.get(kind) is type(value):
        if len(value) > _LONG and set(map(type, value)) in ({int}, {float}):
            return [kind, {"numbers": packed(np.array(list(value)), arrays)}]
        return [kind, [packed(one, arrays) for one in value]]
    return ["plain", value]


def unpacked(stored: Any, arrays: Mapping[str, Any]) -> Any:
    kind, content = stored
    if kind in _RECORDS:
        return _RECORDS[kind](**{name: unpacked(one, arrays) for name, one in content.items()})
    if kind in _COLLECTIONS:
        if isinstance(content, dict):
            return _COLLECTIONS[kind](unpacked(content["numbers"], arrays).tolist())
        return _COLLECTIONS[kind](unpacked(one, arrays) for one in content)
    return arrays[content] if kind == "array" else content
