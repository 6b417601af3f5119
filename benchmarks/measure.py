"""Running a contender in a fresh process, and reporting ratios."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def run_process(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> dict[str, float]:
    """Its wall-clock seconds and peak resident memory."""
    variables = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **(environment or {})}
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{output[-4000:]}\n{' '.join(map(str, command))} failed")
    # After a failed self-check or a lack of memory, the figures are those of a slower path.
    for warning in re.findall(r"(?im)^.*going on with.*$", output):
        print(f"  {warning}", flush=True)
    return {"wall": time.perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def run_worker(
    name: str,
    job: Mapping[str, Any],
    python: str | Path = sys.executable,
    environment: Mapping[str, str] | None = None,
    warm_up: bool = True,
) -> dict[str, Any]:
    """The worker's figures, one per step or round, without the first if that is to `warm_up`."""
    with tempfile.NamedTemporaryFile("w+", suffix=".json") as file:
        Path(file.name).write_text(json.dumps(job))
        usage = run_process([python, "-m", f"benchmarks.workers.{name}", file.name], environment)
        return select(json.loads(file.read()) | usage, slice(warm_up, None))


def select(result: Mapping[str, Any], rounds: slice) -> dict[str, Any]:
    return {name: values[rounds] if isinstance(values, list) else values for name, values in result.items()}


def token_rate(result: Mapping[str, Any], seconds: str = "seconds") -> float:
    return sum(result["tokens"]) / sum(result[seconds])


def report_speed(work: str, peer: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    ratios = [slow / fast for fast, slow in zip(ours["seconds"], theirs["seconds"], strict=True)]
    overall = sum(theirs["seconds"]) / sum(ours["seconds"])
    print(f"{work}: {overall:.2f} times as fast as {peer} ({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)})")
    if ours["tokens"] != theirs["tokens"]:
        print(f"  per token, as the two drew other rollouts: {token_rate(ours) / token_rate(theirs):.2f} times")
    for name, result in (("selfcast", ours), (peer, theirs)):
        seconds, tokens = (sum(result[figure]) / len(ratios) for figure in ("seconds", "tokens"))
        print(f"  {name}: {seconds:.1f} s, {tokens:,.0f} tokens, {result['peak_gb']:.2f} GB of host memory", flush=True)
