"""What a program may say to its judge: plain values, and numbers that stand for any other object.

No class of the program's crosses, so it has no say in how its results are compared.
"""

import io
import pickle
from collections.abc import Callable, Set
from numbers import Number
from typing import Any

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, bytearray, list, tuple, set, frozenset, dict})


class PlainUnpickler(pickle.Unpickler):
    """A pickle can run only what it can name."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"the pickle asks to run {module}.{name}")


def dump(value: Any, describe: Callable[[Any], Any]) -> bytes:
    """A pickle in which each object that `describe` has a description for is replaced by it."""

    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(describe)

    stream = io.BytesIO()
    Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def load(data: bytes, rebuild: Callable[[Any], Any], base: type[pickle.Unpickler] = PlainUnpickler) -> Any:
    return type("Unpickler", (base,), {"persistent_load": staticmethod(rebuild)})(io.BytesIO(data)).load()


def describe_result(value: Any, kept: list[Any]) -> tuple[str, Any] | None:
    """None for a plain value. An object with no plain equivalent is added to `kept`."""
    if type(value) in _PLAIN:
        return None
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return "plain", value.tolist()
    if isinstance(value, complex):
        return "complex", (value.real, value.imag)
    for base in _PLAIN:
        if isinstance(value, base):
            return "plain", base(value)
    if isinstance(value, Set):
        return "plain", set(value)
    if isinstance(value, Number) and hasattr(value, "as_integer_ratio"):
        return "ratio", value.as_integer_ratio()
    kept.append(value)
    return "kept", len(kept) - 1


def rebuild_result(description: tuple[str, Any], stand_in: Callable[[int], Any]) -> Any:
    kind, content = description
    if kind == "complex":
        return complex(*content)
    if kind == "ratio":
        from fractions import Fraction  # slow to import, and rare

        return Fraction(*content)
    return stand_in(content) if kind == "kept" else content
