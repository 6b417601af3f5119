"""Run every reference program in a folder's coding files through the grader, and list those that fail.

python -m benchmarks.references FOLDER
"""

import argparse
import gzip
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

from selfcast.tasks.code.task import code_task


def coding_rows(path: Path) -> list[dict[str, Any]]:
    """The rows that have a reference program, if the first one has."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        rows = (json.loads(line) for line in lines if line.strip())
        first = list(islice(rows, 1))
        task = code_task(first[0]) if first else None
        return list(chain(first, rows)) if task and task.reference else []


def outcome(row: dict[str, Any]) -> tuple[str, float]:
    task, start = code_task(row), time.perf_counter()
    assert task
    verdict = task.grade(task.reference or "")
    return "passed" if verdict.correct else "failed" if verdict.graded else "not graded", time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for path in sorted(options.folder.rglob("*.jsonl*")):
        if not (rows := coding_rows(path)):
            continue
        with ThreadPoolExecutor(options.threads) as pool:
            outcomes, seconds = zip(*pool.map(outcome, rows), strict=True)
        print(
            f"{path.name}: {outcomes.count('passed')} of {len(rows)} pass; seconds a program: "
            f"median {sorted(seconds)[len(rows) // 2]:.2f}, longest {max(seconds):.1f} "
            f"({rows[seconds.index(max(seconds))].get('task_id')})",
            flush=True,
        )
        for row, result in zip(rows, outcomes, strict=True):
            if result != "passed":
                print(f"  {row.get('task_id')}: {result}", flush=True)


if __name__ == "__main__":
    main()
