"""Training runs through `selfcast.train`, a core each. A finished run is kept, and never run again."""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import selfcast
from selfcast.config.loading import nested
from selfcast.runs.atomic import write_text

HOME = Path("runs/lab")
_PASS_AT_PROBLEMS = 128
Curve = list[dict[str, float]]  # The lines of metrics that have an evaluation.


@dataclass(frozen=True)
class Run:
    task: str  # It is only a label.
    settings: dict[str, Any]  # They are as for `--set`.
    tokens: int  # It ends at the first evaluation with about so many generated tokens.
    pass_at_8: bool = False  # Its last line of metrics then also has this figure.

    @property
    def path(self) -> Path:
        key = {"task": self.task, "settings": self.settings, "tokens": self.tokens}
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return HOME / "curves" / f"{self.task}-{digest[:12]}.json"


class Singles(selfcast.Selector):
    """It gives each problem one rollout, and knows no forecast."""

    def plan(self, step: int) -> list[selfcast.Plan]:
        plans = self.problems.draw(self.config.problems_per_step * self.config.samples)
        return [replace(plan, rollouts=1) for plan in plans]


def curves(runs: Iterable[Run]) -> list[Curve]:
    runs = list(runs)
    missing = {run.path: run for run in runs if not run.path.exists()}
    if missing:
        list(workers().map(_train, missing.values()))
    return [json.loads(run.path.read_text())["curve"] for run in runs]


@cache
def workers() -> ProcessPoolExecutor:
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn"), logging.disable, (logging.WARNING,))


def _train(run: Run) -> None:
    curve, cpu_seconds, last = Curve(), 0.0, (0.0, time.perf_counter(), time.process_time())

    def on_step(metrics: dict[str, float]) -> bool:
        # The step's seconds count only for the share of them in which this process had its core.
        nonlocal cpu_seconds, last
        now = metrics["seconds"], time.perf_counter(), time.process_time()
        stepping, wall, cpu = (after - before for before, after in zip(last, now, strict=True))
        cpu_seconds, last = cpu_seconds + stepping * cpu / wall, now
        if "eval_reward" in metrics:
            curve.append(metrics | {"cpu_seconds": cpu_seconds})
        return "eval_reward" in metrics and metrics["generated_tokens"] >= 0.97 * run.tokens

    fixed = {"steps": 100_000, "checkpoint.every": 0, "records.rollouts_share": 0.0, "compute.device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        config = nested(fixed | {"out": f"{out}/run"} | run.settings)
        model = selfcast.train(config, on_step=on_step).model
        if run.pass_at_8:
            asked = {"samples": 8, "limit": _PASS_AT_PROBLEMS, "temperature": 1.0, "reward": config["reward"]}
            [scores] = selfcast.evaluate(model, config["eval"]["data"], f"{out}/eval", **asked)["datasets"].values()
            curve[-1]["pass@8"] = scores["pass@8"]["value"]
    print(
        f"{run.task}, {run.settings['method']}, seed {run.settings['seed']}: {curve[-1]['eval_reward']:.2f}", flush=True
    )
    write_text(run.path, json.dumps(asdict(run) | {"curve": curve}))
