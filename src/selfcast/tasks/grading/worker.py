"""A worker process: reads [answer, gold] lines, and answers each with whether Math-Verify finds them equal."""

import json
import resource
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify

from selfcast.tasks.grading.pool import TIME_LIMIT

_MEMORY_LIMIT = 2 << 30


def _equal(answer: str, gold: str) -> bool:
    parsed = [parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], parsing_timeout=None) for text in (gold, answer)]
    return verify(*parsed, timeout_seconds=None)


def main() -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    _equal("x+1", "1+x")  # the first call is slow, and must not count against an answer's time
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(int(2 * TIME_LIMIT) + 1)  # unhandled, it ends this process even if the parent is gone
        print(json.dumps(_equal(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
