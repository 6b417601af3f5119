"""Estimates over problems, with 95% intervals. A problem's samples are not independent, so the problem is the unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb, hypot, sqrt
from statistics import fmean, pvariance

import numpy as np

_Z = 1.959964
_PERMUTATIONS = 20_000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one. It is unbiased."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def mean_score(scores: Sequence[float]) -> Estimate:
    """Wilson's interval for scores from 0 to 1, at the number of coin flips that would vary as much as they do."""
    count, mean = len(scores), fmean(scores)
    # Two imagined problems, never and always solved, keep a few similar scores from looking certain.
    coin, variance = mean * (1 - mean), (count * pvariance(scores) + mean**2 + (1 - mean) ** 2) / (count + 2)
    flips = count * max(1, coin / variance)
    centre = (mean + _Z**2 / (2 * flips)) / (1 + _Z**2 / flips)
    half = _Z * sqrt(coin / flips + _Z**2 / (4 * flips**2)) / (1 + _Z**2 / flips)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def mean_difference(differences: Sequence[float], samples: int = 1) -> Estimate:
    """Agresti and Min's interval for paired scores: it adds two imagined pairs, so that it is never of width 0."""
    count = len(differences) + 2
    centre = sum(differences) / count
    half = _Z * sqrt(((sum(difference**2 for difference in differences) + 1 / samples) / count - centre**2) / count)
    return Estimate(fmean(differences), max(-1.0, centre - half), min(1.0, centre + half))


def sign_flip_p_value(differences: Sequence[float]) -> float:
    """How often, if neither side were better, the difference would be this large. With one sample: McNemar's test."""
    sizes, counts = np.unique(np.abs(differences).round(12), return_counts=True)
    positive = np.random.default_rng(0).binomial(counts, 0.5, (_PERMUTATIONS, len(counts)))
    as_large = np.abs((2 * positive - counts) @ sizes) >= abs(sum(differences)) - 1e-6
    return float((as_large.sum() + 1) / (_PERMUTATIONS + 1))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The unweighted mean of independent estimates."""
    mean, count = fmean(one.value for one in estimates), len(estimates)
    below, above = (
        hypot(*(one.value - one.low for one in estimates)),
        hypot(*(one.high - one.value for one in estimates)),
    )
    return Estimate(mean, mean - below / count, mean + above / count)
