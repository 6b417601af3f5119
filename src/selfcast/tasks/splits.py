"""The problems to train on and the problems to hold out. Whatever is left out is reported."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from selfcast.config.presets import ARITHMETIC
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.tasks import arithmetic
from selfcast.tasks.files import read_problems
from selfcast.tasks.problem import Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    training: list[Problem]
    held_out: list[Problem]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A digest of each split that has problems."""
        splits = {"training": self.training, "held-out": self.held_out}
        return {name: _digest(problems) for name, problems in splits.items() if problems}


def _digest(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(repr((problem.key, problem.answer)).encode())
    return digest.hexdigest()


def load_splits(config: Config) -> Splits:
    seed = config.dataset.seed
    training = arithmetic.training_problems(seed) if config.data == ARITHMETIC else _read(config.data, config)
    if not config.eval.every:
        return Splits(training, [])
    if (config.eval.data or config.data) == ARITHMETIC:
        held_out = arithmetic.held_out_problems(seed, config.eval.problems)
    elif config.eval.data:
        held_out = _read(config.eval.data, config)
    else:
        # By hash, so that the choice does not depend on the order of the rows.
        ranked = sorted(training, key=lambda problem: hashlib.sha256(repr((seed, problem.key)).encode()).digest())
        held_out = ranked[: min(config.eval.problems, len(training) // 5)]
        if not held_out:
            log.warning(f"{config.data} has too few problems to hold any out, so there is no evaluation.")
    keys = {problem.key for problem in held_out}
    if config.eval.data:
        return Splits(leave_out(training, lambda problem: problem.key in keys, "also in eval.data"), held_out)
    return Splits([problem for problem in training if problem.key not in keys], held_out)


def leave_out(problems: Sequence[Problem], is_unusable: Callable[[Problem], bool], reason: str) -> list[Problem]:
    kept: list[Problem] = []
    unusable: list[Problem] = []
    for problem in problems:
        (unusable if is_unusable(problem) else kept).append(problem)
    if unusable:
        where = ", ".join(problem.source for problem in unusable[:3]) + (", ..." if len(unusable) > 3 else "")
        if not kept:
            raise SelfcastError(f"no problem is usable: {reason} ({where})")
        log.warning(f"Left out {len(unusable):,} of {len(problems):,} problems: {reason} ({where}).")
    return kept


def _read(location: str, config: Config) -> list[Problem]:
    need_answers = config.reward.function is None
    problems = read_problems(location, config.dataset, need_answers)
    problems = leave_out(problems, lambda problem: not problem.text, "empty problem")
    if need_answers:
        problems = leave_out(problems, lambda problem: not problem.answer, "empty answer")
    first = {problem.key: problem for problem in reversed(problems)}
    return leave_out(problems, lambda problem: first[problem.key] is not problem, "repeats an earlier problem")
