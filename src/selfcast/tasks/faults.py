"""What can go wrong in rewarding a sample, and telling the user of it."""

import logging
import site
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from traceback import StackSummary, TracebackException
from typing import Literal

from selfcast.tasks.time_limit import TimedOut

log = logging.getLogger(__name__)

FaultKind = Literal["raised", "timeout", "nan", "died"]

_OUR_CODE = str(Path(__file__).parent)
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@dataclass(frozen=True)
class Fault:
    """Faults are equal if they differ only in their message, which may quote the sample."""

    kind: FaultKind
    message: str = field(compare=False)
    origin: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        """For what a reward function raised. It keeps no frames, which may hold GPU memory."""
        trace, name = TracebackException.from_exception(error), type(error).__name__
        place = _users_line(trace.stack)
        if isinstance(error, TimedOut):
            return cls("timeout", f"the reward function {error}{place}")
        reason = str(trace).strip().partition("\n")[0]
        return cls("raised", f"the reward function raised {name}: {reason:.200}{place}", name + place)


class FaultLog:
    def __init__(self) -> None:
        self._reported: set[Fault] = set()

    def report(self, fault: Fault) -> None:
        if fault not in self._reported:
            self._reported.add(fault)
            # As an error, since only the leader's warnings are shown and this rank may be alone in meeting it.
            log.error(f"Warning: {fault.message}. A sample that this happens to is ungraded; this is said only once.")


def _users_line(stack: StackSummary) -> str:
    """The innermost line that is in no library, if there is one."""
    called = [frame for frame in stack if not frame.filename.startswith(_OUR_CODE)]
    frames = [frame for frame in called if not frame.filename.startswith(_LIBRARIES)] or called
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
