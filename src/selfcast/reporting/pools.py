"""Reading runs, and pooling those that differ only in their seed."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any, Self

import numpy as np

from selfcast.config.loading import flatten
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.runs.figures import Figures
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.runs.measures import Measure, is_evaluation, knows_correctness, meaningful

_NO_EFFECT = {"seed", "out", "checkpoint", "records"}
_IN_EVERY_LINE = {"step", "problems_seen", "generated_tokens", "seconds"}


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    config: Config
    fingerprints: dict[str, str]
    metrics: list[Metrics]  # They lack the placeholders that `meaningful` removes.
    has_accuracy: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        config, fingerprints = folder.read_settings()
        metrics = [_numbers(line) for line in folder.read_metrics()]
        for number, line in enumerate(metrics, 1):
            if missing := _IN_EVERY_LINE - line.keys():
                raise SelfcastError(f"line {number} of the metrics in {path} has no number for {min(missing)}")
        metrics = [line | _tool_use(line, before) for line, before in zip(metrics, [{}, *metrics], strict=False)]
        has_accuracy = knows_correctness(metrics, config)
        return cls(path.name, folder, config, fingerprints, meaningful(metrics, has_accuracy), has_accuracy)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def settings(self) -> dict[str, Any]:
        return dict(flatten(self.config.model_dump(exclude=_NO_EFFECT)))

    @property
    def held_out_problems(self) -> int:
        return next((line["eval_problems"] for line in reversed(self.metrics) if "eval_problems" in line), 0)

    @cached_property
    def problems(self) -> list[Figures]:
        stored = (problem for line in self.metrics for problem in self.folder.rollouts.figures(line["step"]))
        return [problem if self.has_accuracy else problem.without_verdicts() for problem in stored]

    @cached_property
    def reward_spread(self) -> float:
        """The standard deviation of all training rewards; 0 if none is stored."""
        rewards = [reward for problem in self.problems for reward in problem.rewards]
        return float(np.std(rewards)) if len(set(rewards)) > 1 else 0.0

    def until(self, step: int, has_accuracy: bool) -> Self:
        lines = [line for line in self.metrics if line["step"] <= step]
        return replace(self, metrics=meaningful(lines, has_accuracy), has_accuracy=has_accuracy)

    def differing_fingerprints(self, other: Self) -> list[str]:
        """An older format lacks some fingerprints, which is no sign of a difference."""
        return [name for name, own in self.fingerprints.items() if other.fingerprints.get(name, own) != own]


@dataclass(frozen=True)
class Pool:
    """The seeds of one config, up to the step that all of them have reached."""

    name: str
    runs: list[Run]
    furthest: int  # The seed that is ahead has reached this step.

    @classmethod
    def of(cls, name: str, runs: Sequence[Run]) -> Self:
        steps, has_accuracy = [run.step for run in runs], all(run.has_accuracy for run in runs)
        return cls(name, [run.until(min(steps), has_accuracy) for run in runs], max(steps))

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def step(self) -> int:
        return self.runs[0].step

    @cached_property
    def measure(self) -> Measure:
        """The best one that every seed has."""
        return min((Measure.of(run.metrics) for run in self.runs), key=lambda own: (own.held_out, own.is_share))

    @property
    def is_evaluated(self) -> bool:
        return any(map(is_evaluation, self.runs[0].metrics))

    @cached_property
    def problems(self) -> list[Figures]:
        return [problem for run in self.runs for problem in run.problems]


def read_pools(paths: Iterable[Path]) -> list[Pool]:
    """A seed that comes twice is no new evidence, so it starts another pool."""
    runs = [Run.read(path) for path in dict.fromkeys(path.expanduser().resolve() for path in paths)]
    names = _distinct([run.name for run in runs], [f"{run.folder.path.parent.name}/{run.name}" for run in runs])
    alike: list[list[Run]] = []
    for run in (replace(run, name=name) for run, name in zip(runs, names, strict=True)):
        home = next((seeds for seeds in alike if all(_is_other_seed(run, seed) for seed in seeds)), None)
        if home:
            home.append(run)
        else:
            alike.append([run])
    names = _distinct(list(map(_shared_name, alike)), [f"{seeds[0].name} and other seeds" for seeds in alike])
    return [Pool.of(name, seeds) for name, seeds in zip(names, alike, strict=True)]


def _is_other_seed(run: Run, other: Run) -> bool:
    return (
        run.settings == other.settings
        and run.config.seed != other.config.seed
        and not run.differing_fingerprints(other)
    )


def _shared_name(seeds: Sequence[Run]) -> str:
    if len(seeds) == 1:
        return seeds[0].name
    stem, *others = {re.sub(r"[\W_]*(seed)?[\W_]*\d+$", "", run.name) for run in seeds}
    return stem if stem and not others else seeds[0].config.method


def _distinct(names: Sequence[str], longer: Sequence[str]) -> list[str]:
    counts = Counter(names)
    names = [name if counts[name] == 1 else other for name, other in zip(names, longer, strict=True)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _tool_use(line: Metrics, before: Metrics) -> Metrics:
    """A step's own figures, from the totals that are stored."""
    if not (line["step"] and "tool_calls" in line):
        return {}
    calls, errors = (line.get(name, 0) - before.get(name, 0) for name in ("tool_calls", "tool_errors"))
    return {"step_tool_calls": calls} | ({"tool_error_share": errors / calls} if calls else {})


def _numbers(line: object) -> Metrics:
    """Counts are whole again, as a round trip through a data frame makes them floats."""
    items = line.items() if isinstance(line, dict) else ()
    numbers = {name: value for name, value in items if isinstance(value, int | float) and isfinite(value)}
    return numbers | {name: int(numbers[name]) for name in ("step", "eval_problems") if name in numbers}
