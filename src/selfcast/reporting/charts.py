"""What the page plots, as data. page/charts.js draws it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np

from selfcast.reporting.pools import Pool
from selfcast.runs.measures import set_measures, set_metric

_MOST_POINTS = 400

_AXES = {"generated_tokens": "Tokens generated", "seconds": "Seconds", "problems_seen": "Problems seen", "step": "Step"}
# Each metric has its title, and whether it is a share.
ROLLOUTS = {
    "accuracy": ("Training accuracy", True),
    "reward": ("Training reward", False),
    "signal_share": ("Groups with signal", True),
    "length": ("Rollout length, tokens", False),
    "entropy": ("Entropy, nats a token", False),
    "cut_off_share": ("Rollouts cut off at the limit", True),
    "ungraded_share": ("Ungraded rollouts", True),
    "logprob_gap": ("Sampler's gap to the learner", False),
    "grad_norm": ("Gradient norm", False),
}
TOOLS = {
    "turns": ("Turns in a rollout", False),
    "step_tool_calls": ("Tool calls in a step", False),
    "tool_error_share": ("Tool calls that ended in an error", True),
}
FORECASTS = {
    "difficulty_reward": ("Difficulty reward", False),
    "length_reward": ("Length reward", False),
    "notion_reward": ("Notion reward", False),
    "notion_score": ("Notion score: in right minus in wrong rollouts", False),
    "forecast_valid": ("Valid forecasts", True),
    "forecast_evidence": ("Instant forecast over chance, standard errors", False),
    "gated_share": ("Problems gated", True),
    "stopped_early_share": ("Rollouts stopped by a cutoff", True),
    "gate_precision": ("Gate precision, so far", True),
    "gate_f1": ("Gate F1, so far", True),
    "cutoff_precision": ("Cutoff precision, so far", True),
    "cutoff_f1": ("Cutoff F1, so far", True),
}


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    points: list[list[float]]  # A point is x and y, and for a band also its low and high.
    style: Literal["line", "dots"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    series: list[Series]
    share: bool = False
    y: str = ""
    diagonal: bool = False  # Both axes measure the same thing.
    note: str = ""
    from_zero: bool = True  # A reward's scale may lie anywhere.


def learning_charts(pools: Sequence[Pool]) -> list[Chart]:
    """Accuracy and reward never share a chart. Runs without evaluation are left out if another has one."""
    measures = dict.fromkeys(pool.measure for pool in [pool for pool in pools if pool.is_evaluated] or pools)
    return [
        chart
        for measure in measures
        for x, axis in _AXES.items()
        for chart in _chart(pools, f"{measure.title} by {axis.lower()}", measure.metric, measure.is_share, x)
    ]


def reward_charts(pools: Sequence[Pool]) -> list[Chart]:
    """The held-out reward and each function's, unless they only repeat the accuracy or the total."""
    lines = [line for pool in pools for run in pool.runs for line in run.metrics]
    parts = dict.fromkeys(name for line in lines for name in line if name.startswith(("reward/", "eval_reward/")))
    metrics = {}
    with_both = [line for line in lines if line["step"] and {"eval_reward", "eval_accuracy"} <= line.keys()]
    if any(line["eval_reward"] != line["eval_accuracy"] for line in with_both):
        metrics["eval_reward"] = "Held-out reward", False
    has_several = len({name.partition("/")[2] for name in parts}) > 1
    for name in parts:
        total, _, function = name.partition("/")
        if has_several or any(line[name] != line.get(total) for line in lines if name in line):
            metrics[name] = f"{'Training' if total == 'reward' else 'Held-out'} reward: {function}", False
    return metric_charts(pools, metrics)


def set_charts(pools: Sequence[Pool]) -> list[Chart]:
    measures = set_measures([line for pool in pools for run in pool.runs for line in run.metrics])
    metrics = {set_metric(name, one.metric): (f"{one.title}: {name}", one.is_share) for name, one in measures}
    return metric_charts(pools, metrics)


def metric_charts(pools: Sequence[Pool], metrics: dict[str, tuple[str, bool]]) -> list[Chart]:
    return [chart for metric, (title, share) in metrics.items() for chart in _chart(pools, title, metric, share)]


def rounded(points: Iterable[Iterable[float]]) -> list[list[float]]:
    return [[float(f"{value:.7g}") for value in point] for point in points]


def _chart(pools: Sequence[Pool], title: str, metric: str, share: bool, x: str = "step") -> Iterator[Chart]:
    """There is no chart if no run has the metric."""
    series = [Series(pool.name, at, points) for at, pool in enumerate(pools) if (points := _band(pool, metric, x))]
    if series:
        figure = metric.rpartition("/")[2] if metric.startswith("data/") else metric
        yield Chart(title, _AXES[x], series, share, from_zero=not figure.startswith(("reward", "eval_reward")))


def _band(pool: Pool, metric: str, x: str) -> list[list[float]]:
    """The mean of the seeds at each step, with the lowest and the highest. Long runs average neighbouring steps."""
    by_step = defaultdict(list)
    for line in (line for run in pool.runs for line in run.metrics if metric in line):
        by_step[line["step"]].append((line[x], line[metric]))
    seeds = (np.array(own, float) for _, own in sorted(by_step.items()))
    points = np.array([[*own.mean(0), own[:, 1].min(), own[:, 1].max()] for own in seeds])
    size = max(1, ceil(len(points) / _MOST_POINTS))
    width = 4 if len(pool.runs) > 1 else 2
    return rounded(points[at : at + size, :width].mean(0) for at in range(0, len(points), size))
