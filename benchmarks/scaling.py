"""Two ranks with a core each beside one rank with one core; and measured memory beside `--dry-run`'s estimate.

python -m benchmarks.scaling [ranks] [memory]
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from benchmarks.measure import report_speed, run_process
from benchmarks.workloads import Workload
from selfcast.training.api import dry_run

SHORT = Workload(problems=12, samples=8, max_new_tokens=48, steps=4)
LORA = {"lora": {"rank": 16}}
TIMED = {"4 x 16 x 192 tokens": Workload(steps=3), "12 x 8 x 48 tokens": SHORT}
WEIGHED = {
    "135M": (1, {}),
    "135M, LoRA": (1, LORA),
    "135M, fp32 with KL": (1, {"compute": {"precision": "fp32"}, "loss": {"kl": 0.1}, "problems_per_step": 4}),
    "135M, 2 ranks": (2, {}),
    "135M, 2 ranks that reshard": (2, {"compute": {"reshard": True}}),
    "360M": (1, {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "360M, LoRA": (1, LORA | {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
}


def train(workload: Workload, ranks: int, pinned: bool = False) -> dict[str, Any]:
    """Through the command. The first step warms up, and is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        settings, config = workload.job(Path(folder))["config"], Path(folder, "config.toml")
        config.write_text(tomli_w.dumps(settings))
        command = [sys.executable, "-m", "selfcast", "train", config, "--nproc", str(ranks)]
        usage = run_process(
            ["taskset", "--cpu-list", f"0-{ranks - 1}", *command] if pinned else command,
            {"OMP_NUM_THREADS": "1"} if pinned else {},
        )
        lines = list(map(json.loads, Path(settings["out"], "metrics.jsonl").read_text().splitlines()))
        estimate = re.findall(r"peak +([\d.]+) GB", dry_run(settings, ranks))[-1]
    totals = {"seconds": "seconds", "tokens": "generated_tokens"}
    steps = {name: [now[key] - before[key] for before, now in pairwise(lines)] for name, key in totals.items()}
    return steps | usage | {"estimate_gb": float(estimate)}


def time_ranks() -> None:
    for name, workload in TIMED.items():
        one, two = (train(workload, ranks, pinned=True) for ranks in (1, 2))
        report_speed(f"2 ranks, {name}", "1 rank", two, one)
        slow, fast = (sum(result["tokens"]) / sum(result["seconds"]) for result in (one, two))
        print(f"  throughput: {fast:.0f} against {slow:.0f} tokens a second, {fast / slow:.2f} times", flush=True)


def weigh() -> None:
    for name, (ranks, settings) in WEIGHED.items():
        result = train(replace(SHORT, steps=2, settings=settings), ranks)
        print(f"{name}: {result['peak_gb']:.2f} GB a rank, estimated {result['estimate_gb']:.1f}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("ranks", "memory"):
        {"ranks": time_ranks, "memory": weigh}[part]()
