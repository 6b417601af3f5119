"""Reading runs, and pooling those that differ only in their seed."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any, Self

from selfcast.config.loading import flatten
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.runs.figures import Figures
from selfcast.runs.folder import Metrics, RunFolder

_NO_EFFECT = {"seed", "out", "checkpoint", "records"}
_IN_EVERY_LINE = {"step", "problems_seen", "generated_tokens", "seconds"}
_IN_EVERY_LINE |= {"accuracy", "signal_share", "length", "cut_off_share", "ungraded_share"}


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    config: Config
    fingerprints: dict[str, str]
    metrics: list[Metrics]

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        config, fingerprints = folder.read_settings()
        metrics = [_numbers(line) for line in folder.read_metrics()]
        for number, line in enumerate(metrics, 1):
            if missing := _IN_EVERY_LINE - line.keys():
                raise SelfcastError(f"line {number} of the metrics in {path} has no number for {min(missing)}")
        return cls(path.name, folder, config, fingerprints, metrics)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def settings(self) -> dict[str, Any]:
        return dict(flatten(self.config.model_dump(exclude=_NO_EFFECT)))

    @cached_property
    def problems(self) -> list[Figures]:
        return [problem for line in self.metrics for problem in self.folder.rollouts.figures(line["step"])]

    def until(self, step: int) -> Self:
        return replace(self, metrics=[line for line in self.metrics if line["step"] <= step])


@dataclass(frozen=True)
class Pool:
    """The seeds of one config, up to the step that all of them have reached."""

    name: str
    runs: list[Run]
    furthest: int  # the step of the seed that is ahead

    @classmethod
    def of(cls, name: str, runs: Sequence[Run]) -> Self:
        steps = [run.step for run in runs]
        return cls(name, [run.until(min(steps)) for run in runs], max(steps))

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def step(self) -> int:
        return self.runs[0].step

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
    return (run.settings, run.fingerprints) == (other.settings, other.fingerprints) and (
        run.config.seed != other.config.seed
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


def _numbers(line: object) -> Metrics:
    """Counts are whole again, as a round trip through a data frame makes them floats."""
    items = line.items() if isinstance(line, dict) else ()
    numbers = {name: value for name, value in items if isinstance(value, int | float) and isfinite(value)}
    return numbers | {name: int(numbers[name]) for name in ("step", "eval_problems") if name in numbers}
