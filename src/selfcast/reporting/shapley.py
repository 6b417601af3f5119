"""The Shapley (LMG) split of a linear regression's R² over its predictors."""

from functools import cache
from itertools import permutations

import numpy as np
from numpy.typing import NDArray


def split_r_squared(predictors: NDArray[np.float64], outcome: NDArray[np.float64]) -> list[float]:
    """What each column adds to R², averaged over the orders of adding them. The outcome must vary."""
    predictors, outcome = predictors - predictors.mean(0), outcome - outcome.mean()

    @cache
    def r_squared(columns: frozenset[int]) -> float:
        used = predictors[:, sorted(columns)]
        fitted = used @ np.linalg.lstsq(used, outcome)[0]
        return float(fitted @ fitted / (outcome @ outcome))

    orders = list(permutations(range(predictors.shape[1])))
    parts = [0.0] * predictors.shape[1]
    for order in orders:
        for at, column in enumerate(order):
            parts[column] += (r_squared(frozenset(order[: at + 1])) - r_squared(frozenset(order[:at]))) / len(orders)
    return parts
