"""What the lab compares: for each setting, the runs of each method."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lab.pretraining import FORECAST_PROMPT
from lab.running import HOME, Run
from lab.tasks import TASKS, maze_distance

TOKENS = 480_000  # It is the default budget of a run: about 150 steps.
TUNED = Path(__file__).with_name("tuned.json")
_EVALUATE_EVERY = 1600  # It is in rollouts.

BASELINE, OURS = "GRPO, groups of 8", "selfcast"
METHODS: dict[str, dict[str, Any]] = {
    BASELINE: {"method": "grpo", "samples": 8},
    OURS: {
        "method": "selfcast",
        "samples": 8,
        "prompt.forecast": FORECAST_PROMPT,
        "forecast.reasoning_tokens": 0,
        "forecast.max_notions": 1,
    },
    "one rollout, batch mean": {
        "method": "grpo",
        "samples": 8,
        "selector": "lab.running:Singles",
        "loss.advantage": "batch-mean",
    },
} | {f"GRPO, groups of {size}": {"method": "grpo", "samples": size} for size in (2, 4, 16)}

Comparison = dict[str, list[Run]]


@dataclass(frozen=True)
class Knobs:
    """What is tuned for each method."""

    lr: float = 3e-4
    rollouts: int = 64  # A step has at most so many.
    warmup_steps: int = 0


def lab_run(task: str, method: str, knobs: Knobs, seed: int, tokens: int, changes: dict[str, Any]) -> Run:
    folder, own = HOME / task, METHODS[method]
    settings = {
        "model": str(folder / "model"),
        "data": str(folder / "train.jsonl"),
        "reward.function": f"lab.tasks:{TASKS[task].reward.__name__}",
        "seed": seed,
        "lr": knobs.lr,
        "problems_per_step": knobs.rollouts // own["samples"],
        "optimizer.warmup_steps": knobs.warmup_steps,
        "max_new_tokens": TASKS[task].limit,
        "eval.data": str(folder / "test.jsonl"),
        "eval.every": _EVALUATE_EVERY // knobs.rollouts,
        "eval.temperature": 1.0,
        "compute.precision": "fp32",
    }
    return Run(task, settings | own | changes, tokens)


def _tuning(task: str) -> dict[str, Any]:
    """By method, its best knobs and their score. A task that nothing was tuned on takes those of `chains`."""
    found = json.loads(TUNED.read_text())
    return found.get(task, found["chains"])


def tuned(task: str, method: str) -> Knobs:
    return Knobs(**_tuning(task)[method]["knobs"])


def rivals(task: str) -> list[str]:
    """Of GRPO's other group sizes, only the one that did best in tuning is compared."""
    baseline, ours, singles, *sizes = METHODS
    return [baseline, ours, singles, max(sizes, key=lambda name: _tuning(task)[name]["score"])]


def compare(task: str, methods: list[str], seeds: int, tokens: int, **changes: Any) -> Comparison:
    return {
        name: [
            replace(lab_run(task, name, tuned(task, name), seed, tokens, changes), pass_at_8=not changes)
            for seed in range(seeds)
        ]
        for name in methods
    }


def hard_cases(seeds: int, tokens: int) -> dict[str, Comparison]:
    """These are settings in which a forecast could do harm."""
    chains, mazes = ([*(HOME / task / "train.jsonl").open()] for task in ("chains", "mazes"))
    few, far = HOME / "chains/few.jsonl", HOME / "mazes/far.jsonl"
    few.write_text("".join(chains[:200]))
    far.write_text("".join(line for line in mazes if maze_distance(json.loads(line)["problem"]) >= 5))
    cases = {
        "chains, 200 problems": ("chains", {"data": str(few)}),
        "chains, graded reward": ("chains", {"reward.function": "lab.tasks:steps_right"}),
        "chains, half of the rewards arbitrary": ("chains", {"reward.function": "lab.tasks:half_arbitrary"}),
        "mazes, trained on far goals only": ("mazes", {"data": str(far)}),
    }
    return {name: compare(task, [BASELINE, OURS], seeds, tokens, **changes) for name, (task, changes) in cases.items()}
