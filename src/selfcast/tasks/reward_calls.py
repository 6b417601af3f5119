"""Calling the user's reward function so that a fault costs only the samples that it strikes."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from selfcast import interruption
from selfcast.errors import SelfcastError
from selfcast.tasks.faults import Fault, FaultLog
from selfcast.tasks.reward_function import Adapted, Attempt
from selfcast.tasks.time_limit import Limited, time_limit

MAX_FAILED_BATCHES = 5  # in a row
MAX_STALLED_PROBLEMS = 8  # in a row; waiting out every sample of a step could take days
_LARGEST_REWARD = 1e30

Reward = float | Fault | None


class Rewarder:
    """Raises once faults persist: if they strike all of the first batch, or all of several in a row."""

    def __init__(self, function: Adapted, seconds: float) -> None:
        self._function, self._seconds, self._faults = function, seconds, FaultLog()
        self._has_worked, self._failed_batches = False, 0

    def rewards(self, attempts: Sequence[Attempt]) -> list[Reward]:
        if not attempts:
            return []
        with time_limit(self._seconds) as limited:
            rewards = _Batch(self._function, attempts, limited, self._faults).rewards()
        faults = [reward for reward in rewards if isinstance(reward, Fault)]
        if len(faults) < len(rewards):
            self._has_worked, self._failed_batches = True, 0
            return rewards
        self._failed_batches += 1
        if not self._has_worked or self._failed_batches >= MAX_FAILED_BATCHES:
            batches = f"{self._failed_batches} batches in a row" if self._has_worked else "its first batch"
            raise SelfcastError(f"{faults[0].message}; it failed on every sample of {batches}")
        return rewards


class _Batch:
    def __init__(self, function: Adapted, attempts: Sequence[Attempt], limited: Limited, faults: FaultLog) -> None:
        self._function, self._attempts, self._limited, self._faults = function, attempts, limited, faults
        self._rewards: list[Reward] = [None] * len(attempts)
        self._stalled: dict[int, Fault] = {}  # the problems that timed out since a call last returned

    def rewards(self) -> list[Reward]:
        places = range(len(self._attempts))
        if not self._function.batched:
            self._call_each(places)
        elif not self._call(places):
            self._call_by_problem(places)
        return self._rewards

    def _call_each(self, places: Sequence[int]) -> None:
        """After a timeout the next problem goes first, which tells a hard problem from an outage."""
        postponed = []
        for at in places:
            if self._problem(at) in self._stalled:
                postponed.append(at)
            else:
                self._call([at])
        for at in postponed:
            self._call([at])

    def _call_by_problem(self, places: Sequence[int]) -> None:
        """The function may compare a problem's samples. So calls with one sample only find those to leave out."""
        groups = [list(group) for _, group in groupby(places, self._problem)]
        for group in [group for group in groups if not self._call(group)]:
            if len(group) > 1 and (sound := [at for at in group if self._call([at])]):
                self._call(sound)

    def _call(self, places: Sequence[int]) -> bool:
        """Sets these samples' rewards, and tells whether the function returned."""
        result = self._result(places)
        for at, value in zip(places, [result] * len(places) if isinstance(result, Fault) else result, strict=True):
            self._rewards[at] = reward = value if isinstance(value, Fault) else _as_reward(value)
            if isinstance(reward, Fault):
                self._faults.report(reward)
        return not isinstance(result, Fault)

    def _result(self, places: Sequence[int]) -> list[Any] | Fault:
        if len(self._stalled) >= MAX_STALLED_PROBLEMS:
            return next(iter(self._stalled.values()))
        try:
            values = self._limited(lambda: self._function.call([self._attempts[at] for at in places]))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit too, as from a program that the function runs
            fault = Fault.of(error)
            if fault.kind == "timeout":
                self._stalled[self._problem(places[0])] = fault
            return fault
        finally:
            interruption.check()  # the function may have swallowed it
        self._stalled.clear()
        return values

    def _problem(self, at: int) -> int:
        return id(self._attempts[at].problem)


def _as_reward(value: Any) -> Reward:
    if value is None:
        return None
    try:
        reward = float(value)
    except OverflowError:
        reward = float("inf")
    except (TypeError, ValueError, RuntimeError) as error:  # the last is torch's, for several numbers
        raise SelfcastError(f"the reward function returned {value!r:.60}, not a number") from error
    return reward if abs(reward) <= _LARGEST_REWARD else Fault("nan", f"the reward function returned {reward}")
