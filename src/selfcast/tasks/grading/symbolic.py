"""Comparing formulas, inside a worker: Math-Verify's parser reads them, and their values at a few points decide."""

import re
from functools import lru_cache
from typing import Any

import mpmath
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.parsing import sympy_parser

from selfcast.tasks.grading.notation import WORD
from selfcast.tasks.grading.points import Point, TooLargeError
from selfcast.tasks.grading.pool import Question

_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)  # or 2(3) would be 5
_DECORATED = re.compile(r"(\\[a-zA-Z]+|[a-zA-Z])((?:_(?:\{[^{}]*\}|\\[a-zA-Z]+|\w))?'*)")
_OPERATORS = ("\\log", "\\sum", "\\prod", "\\int", "\\lim")
_BITS = 200
_MAX_BITS = 20_000
_STEPWISE = (sympy.floor, sympy.ceiling, sympy.Mod, sympy.binomial, sympy.factorial)
_PIECEWISE = (sympy.Abs, sympy.Max, sympy.Min)


def forbid_eval() -> None:
    """SymPy turns strings into expressions with `eval`, and the parser hands it model text. Allow only numerals."""

    def numeral(text: str, *_: Any, **__: Any) -> sympy.Rational:
        if not re.fullmatch(r"-?\d*\.?\d+", text):
            raise ValueError("not a numeral")
        return sympy.Rational(text)

    sympy_parser.parse_expr = sympy_parser.eval_expr = numeral


def decide(question: Question) -> bool | None:
    answer, gold = _parse(question.answer), _parse(question.gold)
    if answer is None or gold is None:
        return False
    if answer == gold:
        return True
    try:
        return _agree_everywhere(answer, gold, question)
    except TooLargeError:
        return None if _too_large(answer) == _too_large(gold) else False
    except NotImplementedError:
        return _agree_once_simplified(answer, gold, question)
    except (ArithmeticError, ValueError, TypeError):  # such as a pole: the expression has no value
        return False


@lru_cache(maxsize=1024)
def _parse(text: str) -> sympy.Expr | None:
    if re.search(r"\d_", text):  # the parser would drop the base
        return None
    text = _DECORATED.sub(_plain_variable, text.replace(WORD, ""))
    text = re.sub(r"\^(?:T|\{T\})", "^{(T)}", text)  # a power, not a transpose
    try:
        parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    except MemoryError:
        raise
    except Exception:  # the parser raises nothing more specific
        return None
    return parsed if isinstance(parsed, sympy.Expr) else None


def _plain_variable(variable: re.Match[str]) -> str:
    """The parser fails on many subscripts, drops primes and takes gamma for a constant: rename such variables."""
    if variable[1] in _OPERATORS or not (variable[2] or variable[1] == "\\gamma"):
        return variable[0]
    return f"\\variable{{v{re.sub(r'[{} ]', '', variable[0]).encode().hex()}}}"


def _agree_everywhere(answer: sympy.Expr, gold: sympy.Expr, question: Question) -> bool | None:
    variables = {symbol.name for symbol in answer.free_symbols | gold.free_symbols} - {"i"}
    whole, signed = (answer.has(*kinds) or gold.has(*kinds) for kinds in (_STEPWISE, _PIECEWISE))
    count = 1 if not variables else 24 if whole or signed else 3
    points = [Point(index, whole, signed) for index in range(count)]
    if question.kind != "value":
        return bool(variables) and _proportional(answer, gold, points, question.kind == "inequality")
    if not variables and (question.tolerance or question.margin):
        with mpmath.workprec(_BITS):
            ours, theirs = points[0].value(answer), points[0].value(gold)
            return bool(ours == theirs or abs(ours - theirs) <= max(question.tolerance * abs(theirs), question.margin))
    for point in points:
        if not (same := _agree_at(answer, gold, point)):
            return same
    return True


def _agree_at(answer: sympy.Expr, gold: sympy.Expr, point: Point) -> bool | None:
    """A difference is rounding if it shrinks with more precision, and real if it stays: there is no tolerance."""

    def difference(bits: int) -> Any:
        with mpmath.workprec(bits):
            ours, theirs = point.value(answer), point.value(gold)
            return 0 if ours == theirs else abs(ours - theirs)

    difference(_BITS)  # finds how far apart the terms of its sums are
    bits = min(_BITS + 2 * point.spread, _MAX_BITS)
    coarse, fine = difference(bits), difference(2 * bits)
    if not mpmath.isfinite(fine) or (coarse and fine > mpmath.ldexp(coarse, -bits // 4)):
        return False
    return True if bits < _MAX_BITS else None


def _proportional(answer: sympy.Expr, gold: sympy.Expr, points: list[Point], same_sign: bool) -> bool:
    with mpmath.workprec(_BITS):
        first, *others = (point.value(answer) / point.value(gold) for point in points)
        noise = mpmath.ldexp(1, -_BITS // 2)
        constant = abs(first) > noise and all(abs(ratio / first - 1) < noise for ratio in others)
        return bool(constant and (not same_sign or first.real > 0))


def _too_large(expression: sympy.Expr) -> bool:
    try:
        Point(0).value(expression)
    except TooLargeError:
        return True
    except (ArithmeticError, ValueError, TypeError, NotImplementedError):
        pass
    return False


def _agree_once_simplified(answer: sympy.Expr, gold: sympy.Expr, question: Question) -> bool | None:
    """For sums, integrals, limits and whatever else has no direct numerical value."""
    try:
        if question.kind == "value":
            return bool(sympy.simplify((answer - gold).doit()) == 0)
        ratio = sympy.simplify((answer / gold).doit())
        return bool(ratio.is_positive or (question.kind == "equation" and ratio.is_negative))
    except Exception:  # SymPy fails in many ways
        return None
