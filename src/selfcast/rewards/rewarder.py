"""One reward function, and how it may be called."""

import inspect
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from selfcast.config.reward import RewardConfig
from selfcast.rewards.conventions import Adapted, Attempt, Notes, TrainerState
from selfcast.rewards.faults import FaultLog
from selfcast.rewards.overlap import Call
from selfcast.rewards.threads import is_safe_in_threads

log = logging.getLogger(__name__)

_LONG_WAIT_SECONDS = 10.0  # A function that waits this long in one batch gets advice on threads.


class Rewarder:
    """One function, with what is known of it from batch to batch."""

    def __init__(self, adapted: Adapted, config: RewardConfig) -> None:
        self.adapted, self.faults, function = adapted, FaultLog(), adapted.function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.is_split = config.concurrency > 1 and adapted.name in (config.threaded or ())
        may_choose = config.concurrency > 1 and config.threaded is None
        in_any_order = self.is_split or (may_choose and is_safe_in_threads(function, self.is_async))
        self.in_threads = in_any_order and not self.is_async
        self.starts_early = self.is_split if adapted.batched else in_any_order
        self._may_advise = may_choose and (adapted.batched or not self.in_threads)

    @property
    def overlaps(self) -> bool:
        return self.is_async or self.in_threads

    def prepared(self, attempts: Sequence[Attempt], state: TrainerState, notes: Notes) -> Call:
        finish = partial(_one_for_each, len(attempts)) if self.adapted.batched else lambda value: [value]
        return Call(self.adapted.name, self.adapted.bound(attempts, state, notes), finish, self.in_threads)

    def advise_on_wait(self, seconds: float) -> None:
        if self._may_advise and seconds > _LONG_WAIT_SECONDS and not self.is_async:
            name, self._may_advise = self.adapted.name, False
            log.warning(
                f"The reward function {name} waited for {seconds:.0f} s in one batch, one call at a time. "
                f'If it is safe in threads, set reward.threaded = ["{name}"].'
            )


def _one_for_each(count: int, returned: Iterable[Any]) -> list[Any]:
    if len(values := list(returned)) != count:
        raise ValueError(f"it returned {len(values)} rewards for {count} completions")
    return values
