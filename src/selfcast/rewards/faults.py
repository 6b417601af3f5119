"""What can go wrong in rewarding a rollout, and telling the user of it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary, TracebackException
from typing import Literal

from selfcast.errors import SelfcastError
from selfcast.rewards.time_limit import TimedOut
from selfcast.user_code.sources import users_line

log = logging.getLogger(__name__)

FaultKind = Literal["raised", "timeout", "nan", "died"]
MAX_FAILED_BATCHES = 5  # This limit counts failures in a row.


@dataclass(frozen=True)
class Fault:
    """Faults are equal if they differ only in their message, which may quote the rollout."""

    kind: FaultKind
    message: str = field(compare=False)
    origin: str = ""

    @classmethod
    def of(cls, name: str, error: BaseException, kind_of_code: str = "the reward function") -> "Fault":
        """Describes what a reward function raised. It keeps no frames, which may hold GPU memory."""
        trace, kind = TracebackException.from_exception(error), type(error).__name__
        if isinstance(error, TimedOut):
            return cls.timeout(name, error.seconds, trace.stack)
        reason, place = str(trace).strip().partition("\n")[0], users_line(trace.stack)
        return cls("raised", f"{kind_of_code} {name} raised {kind}: {reason:.200}{place}", kind + place)

    @classmethod
    def timeout(cls, name: str, seconds: float, stack: Sequence[FrameSummary]) -> "Fault":
        limit = f"{seconds:g} s (reward.timeout_seconds)"
        return cls("timeout", f"the reward function {name} did not return within {limit}{users_line(stack)}")


class FaultLog:
    def __init__(self) -> None:
        self._reported: set[Fault] = set()
        self._has_worked, self._failed_batches = False, 0

    def require_working(self, outcomes: Sequence[Fault | None]) -> None:
        """Raises once faults persist: if they strike all of the first batch, or all of several in a row."""
        faults = [fault for fault in outcomes if fault]
        if len(faults) < len(outcomes):
            self._has_worked, self._failed_batches = True, 0
            return
        self._failed_batches += 1
        if not self._has_worked or self._failed_batches >= MAX_FAILED_BATCHES:
            batches = f"{self._failed_batches} batches in a row" if self._has_worked else "its first batch"
            raise SelfcastError(f"{faults[0].message}; it failed on every rollout of {batches}")

    def report(self, fault: Fault) -> None:
        if fault not in self._reported:
            self._reported.add(fault)
            # It is logged as an error, since only the leader's warnings are shown and this rank may be alone with it.
            log.error(f"Warning: {fault.message}. A rollout that this happens to is ungraded; this is said only once.")
