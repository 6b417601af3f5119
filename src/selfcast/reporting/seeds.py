"""Figures over the seeds of one config: means with intervals, and the cost of reaching an accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

import mpmath
import numpy as np
from numpy.typing import NDArray

from selfcast.evaluation.estimates import Estimate
from selfcast.reporting.pools import Pool

Curves = NDArray[np.float64]  # by seed and evaluation: tokens, seconds, accuracy and step
TOKENS, SECONDS, ACCURACY, STEP = range(4)


class Cost(NamedTuple):
    tokens: float
    seconds: float


@dataclass(frozen=True)
class Reaching:
    on_mean_curve: Cost | None
    by_seed: list[Cost | None]

    @property
    def by_all(self) -> list[Cost]:
        """Empty unless every seed got there: a mean over the lucky ones would flatter."""
        reached = [cost for cost in self.by_seed if cost]
        return reached if len(reached) == len(self.by_seed) else []


def over_seeds(values: Sequence[float]) -> Estimate:
    """The mean, with Student's 95% interval. One seed gives no interval, so it has width 0."""
    mean = fmean(values)
    half = _student(len(values) - 1) * stdev(map(float, values)) / len(values) ** 0.5 if len(values) > 1 else 0.0
    return Estimate(mean, mean - half, mean + half)


def plus_minus(values: Sequence[float], scale: float = 1, digits: int = 1) -> str:
    mean = over_seeds(values)
    interval = f" ± {scale * (mean.high - mean.value):,.{digits}f}" if len(values) > 1 else ""
    return f"{scale * mean.value:,.{digits}f}{interval}"


def curves(pool: Pool) -> Curves:
    """At the steps at which every seed was evaluated."""
    evaluations = [{line["step"]: line for line in run.metrics if "eval_accuracy" in line} for run in pool.runs]
    steps = sorted(set.intersection(*map(set, evaluations)))
    names = "generated_tokens", "seconds", "eval_accuracy", "step"
    rows = [[[lines[step][name] for name in names] for step in steps] for lines in evaluations]
    return np.array(rows, float).reshape(len(rows), len(steps), len(names))


def goals(baseline: Curves) -> tuple[float, float]:
    """Its final accuracy, and 90% of its gain, which depends less on the noise of a curve that has levelled off."""
    start, final = baseline[:, [0, -1], ACCURACY].mean(0)
    return final, start + 0.9 * (final - start)


def reaching(own: Curves, accuracy: float) -> Reaching:
    return Reaching(_first_reaching(own.mean(0), accuracy), [_first_reaching(seed, accuracy) for seed in own])


def _first_reaching(points: NDArray[np.float64], accuracy: float) -> Cost | None:
    """Interpolated between evaluations."""
    if points[0, ACCURACY] >= accuracy - 1e-9:
        return Cost(*points[0, :ACCURACY])
    for before, after in pairwise(points):
        if after[ACCURACY] >= accuracy - 1e-9:
            part = (accuracy - before[ACCURACY]) / (after[ACCURACY] - before[ACCURACY])
            return Cost(*(before + part * (after - before))[:ACCURACY])
    return None


@cache
def _student(freedom: int) -> float:
    def outside(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05

    return float(mpmath.findroot(outside, (1.9, 13), solver="bisect", tol=1e-9))
