"""Rows for an environment, which may leave the whole problem to its `reset`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from selfcast.config.data import DatasetConfig
from selfcast.config.in_memory import StandIn
from selfcast.config.tools import SEEDS
from selfcast.errors import SelfcastError
from selfcast.tasks.data.columns import PROBLEM_NAMES, find_columns
from selfcast.tasks.data.files import Row
from selfcast.tasks.data.judged_by import grading_digest
from selfcast.tasks.problem import Problem

_LOOKED_AT = 256
_TRAINING_SEEDS, _HELD_OUT_SEEDS = 10_000, 256


def seed_rows() -> StandIn:
    rows, data = [{"seed": seed} for seed in range(_TRAINING_SEEDS + _HELD_OUT_SEEDS)], StandIn(SEEDS)
    data.value = {"train": rows[:_TRAINING_SEEDS], "test": rows[_TRAINING_SEEDS:]}
    return data


def episodes(
    rows: Iterable[Row], config: DatasetConfig, need_answers: bool, read: Callable[[Iterable[Row]], Iterator[Problem]]
) -> Iterator[Problem]:
    """A game's rows share their prompt, or have none. Such problems are the same only if their rows are."""
    rows = iter(rows)
    if not (head := list(islice(rows, _LOOKED_AT))):
        return
    if not find_columns(head, config.problem_column, PROBLEM_NAMES, "problem", needed=False):
        if need_answers:
            raise SelfcastError(
                f"{head[0].source} holds no problem for the grader: give the environment a get_reward, or name a reward"
            )
        problems: Iterator[Problem] = (Problem("", "", row.source, (), row.values) for row in chain(head, rows))
    else:
        problems = read(chain(head, rows))
    first = list(islice(problems, _LOOKED_AT))
    keys = {problem.key for problem in first}
    is_game = 2 * len(keys) <= len(first) or "" in keys
    for problem in chain(first, problems):
        yield problem.replaced(setting=f" {grading_digest(problem, True):016x}") if is_game else problem
