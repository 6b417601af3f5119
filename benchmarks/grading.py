"""Agreement with the published labels of real model outputs, and throughput beside Math-Verify.

python -m benchmarks.grading FOLDER, where FOLDER holds `model-outputs/` and `cruxeval/`.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MATHS = ("math", "math500", "aime25", "minerva")  # the outputs that are asked to box their answers


class Output(NamedTuple):
    name: str
    response: str
    gold: str
    label: bool
    grader: str = "math"


def _rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def outputs(folder: Path, source: str) -> Iterator[Output]:
    path = next((folder / "model-outputs").glob(f"{source}.*"))
    if source == "cruxeval-o":
        published = json.loads(path.read_text(encoding="utf-8"))
        for row in _rows(folder / "cruxeval/cruxeval.jsonl"):
            samples = published["raw_generations"][row["id"]], published["raw_scored_generations"][row["id"]]
            for response, label in zip(*samples, strict=True):
                yield Output(row["id"], response, row["output"], label, "python-value")
        return
    for index, row in enumerate(_rows(path)):
        if source == "gsm8k":
            gold = row["ground_truth"].rpartition("A:")[2]
            for model in (key for key in row if key.endswith(("finetuning", "verification"))):
                yield Output(f"{index}/{model}", row[model]["solution"], gold, row[model]["is_correct"])
        elif source == "aime25":
            yield Output(str(index), row["completion"], str(row["answer"]), row["is_correct"])
        else:
            gold, grader = (row["gt"], "number") if source == "minerva" else (row["answer"], "math")
            for sample, (response, label) in enumerate(zip(row["code"], row["score"], strict=True)):
                yield Output(f"{index}/{sample}", response, gold, label, grader)


def grade_outputs(rows: list[Output]) -> list[Any]:
    from selfcast.tasks.grading.graders import grade_all
    from selfcast.tasks.grading.verdict import Rubric

    return grade_all((row.response, row.gold, Rubric(row.grader)) for row in rows)


def report_agreement(folder: Path) -> None:
    for source in (*MATHS, "gsm8k", "cruxeval-o"):
        rows = list(outputs(folder, source))
        graded = list(zip(rows, grade_outputs(rows), strict=True))
        differing = [(row, verdict) for row, verdict in graded if verdict.correct != row.label]
        agreed, ungraded = len(rows) - len(differing), sum(not verdict.graded for _, verdict in graded)
        print(f"{source}: {agreed}/{len(rows)} agree ({agreed / len(rows):.2%}), {ungraded} not graded")
        for row, verdict in differing:
            print(f"  {row.name}: label {row.label}, gold {row.gold!r}, answer {verdict.answer!r:.150}")


def time_once(folder: Path, sources: list[str], tool: str) -> dict[str, float]:
    """Start-up is the imports and one symbolic comparison, which for us starts the worker."""
    rows = [row for source in sources for row in outputs(folder, source)]
    warm_up = [Output("", "\\boxed{x+1}", "1+x", True)]
    start = time.perf_counter()
    if tool == "selfcast":
        grade = grade_outputs
    else:
        from math_verify import parse, verify

        def grade(rows: list[Output]) -> list[Any]:
            golds = {gold: parse(f"${gold}$") for gold in {row.gold for row in rows}}
            return [verify(golds[row.gold], parse(row.response)) for row in rows]

    grade(warm_up)
    ready = time.perf_counter()
    grade(rows)
    return {"outputs": len(rows), "start": ready - start, "grading": time.perf_counter() - ready}


def report_throughput(folder: Path, sources: list[str], repeats: int) -> None:
    """Math-Verify uses one core, so both are held to one, our worker included. Each run is a new process."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    runs: dict[str, list[dict[str, float]]] = {"selfcast": [], "math-verify": []}
    for _ in range(repeats):
        for tool, results in runs.items():
            command = [sys.executable, "-m", "benchmarks.grading", str(folder), "--time", tool, "--timed", *sources]
            before = _children_cpu()
            result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            results.append(result | {"total": result["start"] + result["grading"], "cpu": _children_cpu() - before})
    ours, theirs = ({key: statistics.median(run[key] for run in each) for key in each[0]} for each in runs.values())
    print(f"\n{ours['outputs']:.0f} maths outputs, one core, median seconds of {repeats} runs")
    print(f"{'':24}{'selfcast':>10}{'Math-Verify':>13}{'ratio':>8}")
    for key, title in {"start": "start-up", "grading": "grading", "total": "both", "cpu": "CPU, whole process"}.items():
        print(f"{title:24}{ours[key]:10.2f}{theirs[key]:13.2f}{theirs[key] / ours[key]:8.1f}")


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each tool; 0 for agreement only")
    parser.add_argument("--timed", nargs="+", choices=MATHS, default=MATHS, help="the outputs to time")
    parser.add_argument("--time", choices=["selfcast", "math-verify"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        print(json.dumps(time_once(arguments.folder, arguments.timed, arguments.time)))
        return
    report_agreement(arguments.folder)
    if arguments.repeats:
        report_throughput(arguments.folder, arguments.timed, arguments.repeats)


if __name__ == "__main__":
    main()
