"""The problems to train on and the problems to hold out."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from selfcast.config.data import DatasetConfig
from selfcast.config.in_memory import each_location
from selfcast.config.reward import RewardConfig
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.tasks.code.sandbox import require_sandbox
from selfcast.tasks.data.checks import checked, report, without_overlap, without_repeats
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.finding import Purpose
from selfcast.tasks.data.sources import Source, distinct_names
from selfcast.tasks.data.twins import TwinIndex
from selfcast.tasks.problem import Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    training: Dataset
    held_out: Dataset

    @property
    def fingerprints(self) -> dict[str, str]:
        """For each split that has problems, one digest tells what they are and one what they are judged by."""
        splits = {name: one for name, one in (("training", self.training), ("held-out", self.held_out)) if one}
        return {name: problems.fingerprint for name, problems in splits.items()} | {
            f"{name} grading": problems.grading_fingerprint for name, problems in splits.items()
        }


def load_splits(config: Config) -> Splits:
    """Each set is checked by itself, but no training problem has a twin in any held-out set."""
    sources = _named_sources(config.data, "data", "--data {}")
    for source in sources.values():
        source.require_trainable(config.dataset)
    held_out = _given_held_out(config, sources) if config.eval.every else {}
    evaluated = Dataset.joined(held_out)
    plays = bool(config.tools.environment)
    training = {
        name: report(trainable(source, "training", config.dataset, config.reward, evaluated, plays), name)
        for name, source in sources.items()
    }
    if config.eval.every and not config.eval.data and training.keys() - held_out.keys():
        counts = [0 if name in held_out else min(config.eval.problems, len(one) // 5) for name, one in training.items()]
        for name, (rest, taken) in zip(sources, list(_hold_out(training, counts, config.dataset.seed)), strict=True):
            training[name] = rest
            if taken:
                held_out[name] = taken
            elif name not in held_out:
                log.warning(
                    f"{name} has too few distinct problems to hold any out, so there is no evaluation of it. "
                    "Name problems to evaluate on with --set eval.data=FILE."
                )
    for dataset in (*training.values(), *held_out.values()):
        require_graders(dataset)
    return Splits(Dataset.joined(training, config.dataset.weights), Dataset.joined(held_out))


def _named_sources(locations: str | list[str], setting: str, given_as: str) -> dict[str, Source]:
    """`given_as` is how the command line gives a lone set. Among several, that would replace them all."""
    given_as = given_as if isinstance(locations, str) else f"{{}} in its place in {setting}"
    sources = [Source.of(location, given_as) for location in each_location(locations)]
    for location, count in Counter(source.location for source in sources).items():
        if count > 1:
            raise SelfcastError(f"{setting} lists {location} more than once: list it once")
    return dict(zip(distinct_names(sources), sources, strict=True))


def _given_held_out(config: Config, training: Mapping[str, Source]) -> dict[str, Dataset]:
    """The sets in `eval.data`, or else those that the training sets bring with them."""
    sources = _named_sources(config.eval.data, "eval.data", "--set eval.data={}") if config.eval.data else training
    held_out, plays = {}, bool(config.tools.environment)
    for name, source in sources.items():
        if settings := config.dataset if config.eval.data else source.own_held_out(config.dataset):
            problems = source.problems("evaluation", settings, config.reward, config.eval.problems, plays)
            held_out[name] = report(without_repeats(checked(problems, config.reward)), name)
    return held_out


def trainable(
    source: Source,
    purpose: Purpose,
    config: DatasetConfig,
    reward: RewardConfig,
    evaluated: Iterable[Problem],
    for_environment: bool = False,
) -> Dataset:
    """Generated problems keep their repeats: the easy ones are few, and are meant to recur."""
    problems = without_overlap(
        checked(source.problems(purpose, config, reward, None, for_environment), reward), evaluated
    )
    return problems if source.generated else without_repeats(problems)


def require_graders(dataset: Dataset) -> None:
    """A missing sandbox must stop the command before the sampling, not after it."""
    if any(problem.rubric and problem.rubric.tests for problem in (*dataset[:1], *dataset[-1:])):
        require_sandbox()


def _hold_out(sets: Mapping[str, Dataset], counts: Sequence[int], seed: int) -> Iterator[tuple[Dataset, Dataset]]:
    """Yields each set's problems to train on, and at most its count of problems to hold out.

    Problems are ranked by digest, so the order of the rows does not matter. Twins stay on one side, in all sets.
    """
    problems = Dataset.joined(sets)
    odd = np.random.default_rng(seed).integers(1 << 64, dtype=np.uint64) | np.uint64(1)
    ranked = np.argsort(problems.entries["key"] * odd)
    families, numbers, room = TwinIndex.of(problems).families(), problems.set_numbers, np.array(counts)
    by_family = np.argsort(families)
    starts = np.concatenate([[0], np.cumsum(np.bincount(families))])
    is_held_out, is_tried = np.zeros(len(problems), bool), np.zeros(len(problems), bool)
    for index in ranked:
        if is_tried[index] or not room[numbers[index]]:
            continue
        twins = by_family[starts[families[index]] : starts[families[index] + 1]]
        is_tried[twins], needed = True, np.bincount(numbers[twins], minlength=len(sets))
        if (needed <= room).all():
            is_held_out[twins], room = True, room - needed
            if not room.any():
                break
    held_out, start = ranked[is_held_out[ranked]], 0
    for number, one in enumerate(sets.values()):
        yield one[~is_held_out[numbers == number]], one[held_out[numbers[held_out] == number] - start]
        start += len(one)
