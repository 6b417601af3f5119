"""What the page plots, as data. page/charts.js draws it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np

from selfcast.reporting.diagnosis import has_solutions
from selfcast.reporting.pools import Pool

_MOST_POINTS = 400

_AXES = {"generated_tokens": "Tokens generated", "seconds": "Seconds", "problems_seen": "Problems seen", "step": "Step"}
# A metric's title, and whether it is a share.
SOLUTIONS = {
    "accuracy": ("Training accuracy", True),
    "reward": ("Reward", False),
    "signal_share": ("Groups with signal", True),
    "length": ("Solution length, tokens", False),
    "entropy": ("Entropy, nats a token", False),
    "cut_off_share": ("Solutions cut off at the limit", True),
    "ungraded_share": ("Ungraded solutions", True),
    "logprob_gap": ("Sampler's gap to the learner", False),
    "grad_norm": ("Gradient norm", False),
}
FORECASTS = {
    "difficulty_reward": ("Difficulty reward", False),
    "length_reward": ("Length reward", False),
    "notion_reward": ("Notion reward", False),
    "notion_score": ("Notion score: in right minus in wrong solutions", False),
    "forecast_valid": ("Valid forecasts", True),
    "forecast_evidence": ("Instant forecast over chance, standard errors", False),
    "gated_share": ("Problems gated", True),
    "stopped_early_share": ("Solutions stopped by a cutoff", True),
    "gate_precision": ("Gate precision, so far", True),
    "gate_f1": ("Gate F1, so far", True),
    "cutoff_precision": ("Cutoff precision, so far", True),
    "cutoff_f1": ("Cutoff F1, so far", True),
}


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    points: list[list[float]]  # x and y, and for a band its low and high
    style: Literal["line", "dots"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    series: list[Series]
    share: bool = False
    y: str = ""
    diagonal: bool = False  # both axes measure the same thing
    note: str = ""


def learning_charts(pools: Sequence[Pool]) -> list[Chart]:
    held_out = any("eval_accuracy" in line for pool in pools for run in pool.runs for line in run.metrics)
    metric, title = ("eval_accuracy", "Held-out accuracy") if held_out else ("accuracy", "Training accuracy")
    return [chart for x in _AXES for chart in _chart(pools, f"{title} by {_AXES[x].lower()}", metric, True, x)]


def metric_charts(pools: Sequence[Pool], metrics: dict[str, tuple[str, bool]]) -> list[Chart]:
    return [chart for metric, (title, share) in metrics.items() for chart in _chart(pools, title, metric, share)]


def rounded(points: Iterable[Iterable[float]]) -> list[list[float]]:
    return [[float(f"{value:.5g}") for value in point] for point in points]


def _chart(pools: Sequence[Pool], title: str, metric: str, share: bool, x: str = "step") -> Iterator[Chart]:
    """None, if no run has the metric."""
    series = [Series(pool.name, at, points) for at, pool in enumerate(pools) if (points := _band(pool, metric, x))]
    if series:
        yield Chart(title, _AXES[x], series, share)


def _band(pool: Pool, metric: str, x: str) -> list[list[float]]:
    """The mean of the seeds at each step, with the lowest and the highest. Long runs average neighbouring steps."""
    by_step = defaultdict(list)
    for line in (line for run in pool.runs for line in run.metrics if metric in line):
        # Step 0's other figures describe the evaluation.
        if metric not in SOLUTIONS or (line["step"] and has_solutions(line)):
            by_step[line["step"]].append((line[x], line[metric]))
    seeds = (np.array(own, float) for _, own in sorted(by_step.items()))
    points = np.array([[*own.mean(0), own[:, 1].min(), own[:, 1].max()] for own in seeds])
    size = max(1, ceil(len(points) / _MOST_POINTS))
    width = 4 if len(pool.runs) > 1 else 2
    return rounded(points[at : at + size, :width].mean(0) for at in range(0, len(points), size))
