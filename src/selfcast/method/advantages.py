"""From one group's rewards to its advantages. A reward of None is a sample that could not be graded."""

from collections.abc import Sequence
from math import isclose
from statistics import fmean, stdev


def has_signal(rewards: Sequence[float | None]) -> bool:
    known = [reward for reward in rewards if reward is not None]
    return bool(known) and not isclose(min(known), max(known), rel_tol=1e-12, abs_tol=1e-12)


def group_advantages(rewards: Sequence[float | None], scale_by_std: bool = True) -> list[float | None]:
    """Ungraded samples get no advantage and do not move the others'."""
    if not has_signal(rewards):
        return [None if reward is None else 0.0 for reward in rewards]
    known = [reward for reward in rewards if reward is not None]
    mean, scale = fmean(known), stdev(known) + 1e-6 if scale_by_std else 1.0
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


def overlong_penalty(length: int, limit: int, ramp: int) -> float:
    """DAPO's penalty: it grows from 0 to 1 over the last `ramp` tokens before the limit."""
    return max(0, length - (limit - ramp)) / ramp if ramp else 0.0
