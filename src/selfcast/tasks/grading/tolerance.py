"""The `math` and `number` graders: what a rubric's tolerance and unit mean for a comparison."""

import re
from dataclasses import replace

from selfcast.tasks.grading.maths import MAX_LENGTH, Comparison
from selfcast.tasks.grading.notation import normalize
from selfcast.tasks.grading.pool import Ask
from selfcast.tasks.grading.units import Unit, is_known, read_quantity, read_unit
from selfcast.tasks.grading.verdict import Rubric

DEFAULT_TOLERANCE = 0.01
_POWER_OF_TEN = re.compile(r"(?:\\cdot\s*)?(10\s*\^\s*(?:\{[-+\s\d]+\}|-?\d+))?(.*)", re.DOTALL)
_TWO_DIGITS = re.compile(r"[-+]?(?=[0.]*[1-9]\.?\d)\d*\.(\d+)(?:[eE]([-+]?\d{1,2}))?")


def same_maths(answer: str, gold: str, rubric: Rubric, ask: Ask) -> bool:
    return Comparison(ask, margin=rubric.margin, unit=_stated_unit(rubric.unit)[1]).equal(answer, gold)


def same_number(answer: str, gold: str, rubric: Rubric, ask: Ask) -> bool:
    power, unit = _stated_unit(rubric.unit)
    comparison = Comparison(ask, rubric.tolerance or 0.0, rubric.margin, unit, letters_are_units=True)
    if rubric.tolerance is None:
        comparison = replace(comparison, tolerance=DEFAULT_TOLERANCE, margin=rubric.margin or _rounding(gold))
    if not power or len(answer) > MAX_LENGTH:
        return comparison.equal(answer, gold)
    # The gold leaves the power of ten out. So may an answer, unless it goes on to name the unit without it.
    bare = not read_quantity(normalize(answer), letters_are_units=True).unit
    in_full = replace(comparison, margin=0.0)
    return (bare and comparison.equal(answer, gold)) or in_full.equal(answer, f"{gold}\\cdot {power}")


def _rounding(gold: str) -> float:
    """Half of the last digit of a decimal with two or more significant digits: 1.57 is right for 1.6."""
    decimal = _TWO_DIGITS.fullmatch(gold)
    return float(f"5e{int(decimal[2] or 0) - len(decimal[1]) - 1}") if decimal else 0.0


def _stated_unit(text: str) -> tuple[str | None, Unit]:
    """A unit's power of ten, and the rest of it if that is a unit that we can check."""
    parts = _POWER_OF_TEN.fullmatch(normalize(text)) if text else None
    if not parts:
        return None, {}
    unit = read_unit(parts[2]) or {}
    return parts[1], unit if is_known(unit) else {}
