"""What a benchmark trains on."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from selfcast.config.loading import load_config
from selfcast.method.selectors import Problems
from selfcast.tasks.data import arithmetic
from selfcast.tasks.data.splits import load_splits

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_MODEL_END = 2


def step_by_step(question: str) -> str:
    return f"{question} Reason step by step."


@dataclass(frozen=True)
class Workload:
    model: str = SMALL_MODEL
    problems: int = 4
    samples: int = 16
    max_new_tokens: int = 192
    reward: str = "varied"  # a function of rewards.py
    steps: int = 2  # the first warms up and is not counted
    spare: int = 1  # the data has so many times the problems that whole groups would take
    prompt: Callable[[str], str] = step_by_step
    settings: dict[str, Any] = field(default_factory=dict)

    def tiny(self) -> "Workload":
        return replace(self, problems=1, samples=8, max_new_tokens=4)

    def job(self, folder: Path) -> dict[str, Any]:
        """Write the data. Returns selfcast's config, and the rows in the order that selfcast will take them."""
        distinct = {problem.text: problem.answer for problem in arithmetic.training_problems(seed=0)}
        rows = [
            {"prompt": [{"role": "user", "content": self.prompt(text)}], "answer": answer, "end": _SMALL_MODEL_END}
            for text, answer in list(distinct.items())[: self.problems * self.steps * self.spare]
        ]
        (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "model": self.model,
            "data": str(folder / "data.jsonl"),
            "out": str(folder / "run"),
            "method": "grpo",
            "steps": self.steps,
            "problems_per_step": self.problems,
            "samples": self.samples,
            "max_new_tokens": self.max_new_tokens,
            "reward": {"function": f"benchmarks.rewards:{self.reward}"},
            "eval": {"every": 0},
        }
        training = load_splits(load_config(config)).training
        ordered = [rows[plan.index] for plan in Problems(training, self.samples, seed=0).draw(len(rows))]
        assert len(training) == len(rows), "some rows were left out, so the two trainers would get other problems"
        return {"config": config | self.settings, "rows": ordered}


STORIES = Workload(problems=2, max_new_tokens=1024, prompt="Write a story about this: {}".format)


def uneven_budgets(prompts: int, samples: int, mean: int, limit: int) -> list[list[int]]:
    """Evenly spaced quantiles of an exponential distribution, cut off at the limit."""
    count = prompts * samples
    lengths = [min(limit, math.ceil(-mean * math.log((at + 0.5) / count))) for at in range(count)]
    return [lengths[prompt::prompts] for prompt in range(prompts)]


def sampling_job(model: str, rounds: list[list[list[int]]]) -> dict[str, Any]:
    """A round has the budget of each rollout of each prompt. Prompts are 64 random tokens, new in each round.

    End tokens are ignored, so all samplers do equal work.
    """
    rng = random.Random(0)

    def requests(budgets: list[int]) -> list[tuple[list[int], int, int]]:
        prompt = [rng.randrange(100, 20_000) for _ in range(64)]
        return [(prompt, samples, budget) for budget, samples in Counter(budgets).items()]

    return {"model": model, "rounds": [[one for budgets in groups for one in requests(budgets)] for groups in rounds]}
