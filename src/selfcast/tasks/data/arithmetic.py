"""The built-in task: sums, differences, products and quotients, from one digit to out of a small model's reach."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice

from selfcast.errors import SelfcastError
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

NAME = "arithmetic"
_RUBRIC = Rubric("last-number")
_TRAINING_PROBLEMS = 8192
_MAX_HELD_OUT = 20_000
_WORDINGS = {
    "add": ("What is {} + {}?", "What is {} plus {}?"),
    "subtract": ("What is {} - {}?", "What is {} minus {}?"),
    "multiply": ("What is {} * {}?", "What is {} times {}?"),
    "divide": ("What is {} / {}?", "What is {} divided by {}?"),
}
# Digits of the two numbers that are added or multiplied; subtraction and division undo those.
# With how often each occurs: about half of all problems are within a 135M model's reach.
_SUM_SIZES = {(1, 1): 3, (2, 1): 3, (2, 2): 2, (3, 2): 1, (4, 4): 2}
_PRODUCT_SIZES = {(1, 1): 5, (2, 1): 2, (3, 1): 1, (3, 2): 2}


def training_problems(seed: int) -> list[Problem]:
    """Easy problems recur, since there are few of them."""
    return list(islice(_generate(seed, held_out=False), _TRAINING_PROBLEMS))


def held_out_problems(seed: int, count: int) -> list[Problem]:
    """Distinct problems whose pair of numbers occurs in no training problem, in any order, wording or operation."""
    if count > _MAX_HELD_OUT:
        raise SelfcastError(f"arithmetic holds out at most {_MAX_HELD_OUT:,} problems: lower eval.problems")
    problems: dict[str, Problem] = {}
    generated = _generate(seed, held_out=True)
    while len(problems) < count:
        problem = next(generated)
        problems.setdefault(problem.text, problem)
    return list(problems.values())


def _generate(seed: int, held_out: bool) -> Iterator[Problem]:
    rng = random.Random(f"{seed} {held_out}")
    while True:
        kind = rng.choice(list(_WORDINGS))
        sizes = _SUM_SIZES if kind in ("add", "subtract") else _PRODUCT_SIZES
        [digits] = rng.choices(list(sizes), list(sizes.values()))
        a, b = (rng.randrange(max(2, 10 ** (count - 1)), 10**count) for count in digits)
        if (zlib.crc32(f"{seed} {min(a, b)} {max(a, b)}".encode()) % 5 == 0) != held_out:
            continue
        left, answer = {"add": (a, a + b), "subtract": (a + b, a), "multiply": (a, a * b), "divide": (a * b, a)}[kind]
        text = rng.choice(_WORDINGS[kind]).format(left, b)
        columns = {"problem": text, "answer": str(answer), "kind": kind, "digits": digits[0]}
        yield Problem(text, str(answer), f"arithmetic {kind} {digits[0]}x{digits[1]}", None, columns, _RUBRIC)
