"""A worker process: reads one question a line, and replies true, false or null (undecided)."""

import json
import resource
import signal
import sys
from contextlib import suppress

from selfcast.tasks.grading.pool import TIME_LIMIT, Question
from selfcast.tasks.grading.symbolic import decide, forbid_eval

_MEMORY_LIMIT = 1 << 30


def main() -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    replies, sys.stdout = sys.stdout, sys.stderr  # a library's print must not pass for a reply
    forbid_eval()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.alarm(int(TIME_LIMIT) + 1)  # unhandled, it ends this process even if the parent cannot
        same = None
        with suppress(MemoryError, RecursionError):  # the answer is beyond us, and the worker is sound
            same = decide(Question(*json.loads(line)))
        print(json.dumps(same), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
