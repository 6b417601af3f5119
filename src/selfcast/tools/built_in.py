"""The tools that come with selfcast. Their docstrings are what the model reads."""

import ast
import math
import operator
import os
import threading
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from selfcast.tasks.code.sandbox import Ended, run_script

_CPU_SECONDS = 10
_CORES = threading.Semaphore(os.cpu_count() or 1)
_LONGEST_EXPRESSION, _MOST_BITS, _LARGEST_COUNT = 2000, 10_000, 1000

# This runs in the sandbox. As a notebook does, it shows the value of a last expression. A null marks a failure.
_NOTEBOOK = """
import ast, sys, traceback
sys.stderr = sys.stdout
try:
    body, names = ast.parse(sys.stdin.read(), "<code>").body, {"__name__": "__main__"}
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive(last), "<code>", "single"), names)
except SystemExit as stop:
    print(end=f"SystemExit: {stop.code}\\0" if stop.code else "")
except BaseException as error:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<code>"]
    print(end=f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "") + "\\0")
"""


class ToolError(Exception):
    """The model gets its message as it is."""


def python(code: str) -> str:
    """Run a Python program and return what it prints. It has NumPy, no network, and no memory of earlier calls.

    Args:
        code: The program.
    """
    try:
        with _CORES:
            output = run_script([_NOTEBOOK], str(code), _CPU_SECONDS)
    except Ended as ending:
        raise ToolError(f"the program {ending}") from None
    if output.endswith("\0"):
        raise ToolError(output[:-1])
    return output.rstrip() or "The program printed nothing."


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (17 * 23 + sqrt(2)) / 4 ** 3.

    Args:
        expression: The expression.
    """
    if len(expression := str(expression)) > _LONGEST_EXPRESSION:
        raise ToolError("the expression is too long")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
        return str(value) if isinstance(value, int) else f"{float(value):.12g}"
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except (SyntaxError, ArithmeticError, ValueError, TypeError, RecursionError) as error:
        raise ToolError(f"cannot evaluate that: {getattr(error, 'msg', error)}") from None


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, float) or not isinstance(exponent, int):
        return math.pow(base, exponent)
    if abs(exponent) * (_bits(base) - 1) > _MOST_BITS:
        raise OverflowError("the result is too large")
    return Fraction(base) ** exponent


def _counting(function: Callable[..., int]) -> Callable[..., int]:
    def bounded(*numbers: int) -> int:
        if numbers and (min(numbers) > _LARGEST_COUNT or min(numbers) * _bits(max(numbers)) > 2 * _MOST_BITS):
            raise OverflowError("the result is too large")
        return function(*numbers)

    return bounded


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: (left if isinstance(left, float) else Fraction(left)) / right,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan degrees radians floor ceil gcd lcm"
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(math, name) for name in _MATH.split()} | {
    "abs": abs,
    "min": min,
    "max": max,
    "ln": math.log,
    "round": lambda number, digits=0: round(number, max(-_LARGEST_COUNT, min(digits, _LARGEST_COUNT))),
    "factorial": _counting(math.factorial),
    "comb": _counting(math.comb),
}


def _value(node: ast.expr) -> Any:
    """The expression is walked and never run. Fractions keep 0.1 + 0.2 exact, and no number may grow without bound."""
    match node:
        case ast.Constant(int() | float() as number):
            value = Fraction(repr(number))
        case ast.Name("pi" | "e" as name):
            value = getattr(math, name)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise ValueError(f"only numbers, + - * / // % **, pi, e and {', '.join(_FUNCTIONS)} are known")
    if not math.isfinite(value) if isinstance(value, float) else _bits(value) > _MOST_BITS:
        raise OverflowError("the result is too large")
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value


def _bits(number: int | Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


BUILT_IN: dict[str, Callable[..., str]] = {"calculator": calculator, "python": python}
