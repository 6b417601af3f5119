"""`python -m lab.tool_use`: learn to use a tool and to play a game, by GRPO and by the default method. It resumes."""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np

from lab.comparisons import BASELINE, METHODS, OURS, Comparison
from lab.running import HOME, Run, curves, workers
from lab.summary import margins_of, on_grid
from lab.tool_pretraining import build
from lab.tool_tasks import TOOL_TASKS

GAIN = 0.3  # A method's cost is that of gaining so much accuracy.
_FOLDER = HOME / "tools"
_RATES, _TUNING_SEED = (3e-4, 6e-4, 1.2e-3), 100
_TOKENS = {"directory": 55_000, "guessing": 80_000}  # They are enough for GRPO to gain that much.
_SETTINGS: dict[str, dict[str, Any]] = {
    "directory": {"tools.functions": "lab.tool_tasks:find", "reward.function": "lab.tasks:states_answer"},
    "guessing": {"tools.environment": "lab.tool_tasks:Guessing"},
}


def run_of(task: str, method: str, lr: float, seed: int) -> Run:
    settings = {
        "model": str(_FOLDER / "model"),
        "data": str(_FOLDER / task / "train.jsonl"),
        "seed": seed,
        "lr": lr,
        "problems_per_step": 8,
        "max_new_tokens": TOOL_TASKS[task].limit,
        "tools.max_turns": 5,
        "tools.concurrency": 1,  # These tools take no time, so threads would only cost some.
        "eval.data": str(_FOLDER / task / ("tune.jsonl" if seed == _TUNING_SEED else "test.jsonl")),
        "eval.every": 10,
        "eval.temperature": 1.0,
        "compute.precision": "fp32",
    }
    return Run(task, settings | _SETTINGS[task] | METHODS[method], _TOKENS[task])


def tuned_rate(task: str, method: str) -> float:
    """The one with the best mean accuracy over a run, on the tuning problems."""
    runs = [run_of(task, method, lr, _TUNING_SEED) for lr in _RATES]
    means = on_grid(curves(runs), "eval_reward", _TOKENS[task]).mean(1)
    print(f"{task}, {method}:", ", ".join(f"{mean:.1%} at {lr:g}" for mean, lr in zip(means, _RATES, strict=True)))
    return _RATES[means.argmax()]


def best_without_tool() -> float:
    """GRPO's best accuracy on `directory` when a rollout has a single turn, so that no call is answered."""
    run = run_of("directory", BASELINE, _RATES[1], seed=0)
    [curve] = curves([replace(run, settings=run.settings | {"tools.max_turns": 1})])
    return max(line["eval_reward"] for line in curve)


def table(title: str, comparison: Comparison) -> str:
    """A method's cost is where its mean curve first lies `GAIN` above the baseline's start."""
    budget = comparison[BASELINE][0].tokens
    target = on_grid(curves(comparison[BASELINE]), "eval_reward", budget)[:, 0].mean() + GAIN
    rows = [
        f"| {title} | Learning rate | Start | End | Tokens to {target:.0%} | Tool calls to it |",
        "| --- " * 6 + "|",
    ]
    for name, runs in comparison.items():
        scores, *costs = (
            on_grid(curves(runs), figure, budget) for figure in ("eval_reward", "generated_tokens", "tool_calls")
        )
        reached = np.flatnonzero(scores.mean(0) >= target)
        spent = [f"{cost[:, reached[0]].mean():,.0f}" if len(reached) else "not reached" for cost in costs]
        start, end, margin = 100 * scores[:, 0].mean(), 100 * scores[:, -1].mean(), 100 * margins_of(scores)[-1]
        cells = [name, f"{runs[0].settings['lr']:g}", f"{start:.1f}", f"{end:.1f} ± {margin:.1f}", *spent]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    if not 2 <= len(seeds) <= _TUNING_SEED:
        parser.error(f"--seeds must be from 2 to {_TUNING_SEED}")
    if not (_FOLDER / "model/model.safetensors").exists():
        workers().submit(build, _FOLDER).result()
    for task in TOOL_TASKS:
        rates = {method: tuned_rate(task, method) for method in (BASELINE, OURS)}
        print(table(task, {name: [run_of(task, name, lr, seed) for seed in seeds] for name, lr in rates.items()}))
    print(f"Without its tool, directory reaches {best_without_tool():.1%}.")
