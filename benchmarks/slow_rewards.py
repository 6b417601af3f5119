"""A step with uneven responses and a reward that waits, against the same step with judging after sampling.

`python -m benchmarks.slow_rewards` needs no network, and with `tiny` after it is only a rehearsal. The model is small
and random, and its lengths are roughly geometric.
"""

import asyncio
import sys
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import selfcast
from benchmarks.random_models import make_random_model, random_words
from benchmarks.workloads import Workload
from selfcast import progress
from selfcast.rewards.judge import Judge, RewardFunction


def waiting_rewards(seconds: float) -> dict[str, RewardFunction]:
    def plain(response: str, gold: str) -> float:
        time.sleep(seconds)
        return zlib.crc32(response.encode()) / 2**32

    async def coroutine(response: str, gold: str) -> float:
        await asyncio.sleep(seconds)
        return zlib.crc32(response.encode()) / 2**32

    return {"plain": plain, "coroutine": coroutine}


def step(workload: Workload, name: str, reward: RewardFunction) -> dict[str, Any]:
    """Its metrics, and how long it `waited` for rewards after sampling."""
    with tempfile.TemporaryDirectory() as folder, progress.watching("", lambda _: None) as watch:
        config = workload.job(Path(folder))["config"] | {"reward": {"threaded": [name]}}
        return dict(selfcast.train(config, reward).metrics[-1], waited=watch.took["rewarding"])


def main(is_rehearsal: bool) -> None:
    mean_length, problems, seconds = (8, 6, 0.05) if is_rehearsal else (128, 16, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        model = make_random_model("tiny", Path(folder), mean_length)
        workload = Workload(model, problems, 4, 8 * mean_length, steps=1, prompt=random_words(45))
        at_once = waiting_rewards(0)["plain"]
        step(replace(workload, max_new_tokens=8), "plain", at_once)  # This warms up.
        floor = step(workload, "plain", at_once)
        print(f"{problems} problems x 4 rollouts, {floor['generated_tokens']:,} tokens, {seconds} s a call")
        print(f"With a reward that does not wait, the step takes {floor['seconds']:.1f} s.\n")
        print("| Reward | Step, s: after | overlapping | Wait for rewards, s: after | overlapping |")
        print("| --- | --- | --- | --- | --- |")
        for name, reward in waiting_rewards(seconds).items():
            with patch.object(Judge, "begin"):
                after = step(workload, name, reward)
            during = step(workload, name, reward)
            assert all(after[key] == during[key] for key in ("reward", "grad_norm")), "the two steps differ"
            figures = (f"{one[key]:.1f}" for key in ("seconds", "waited") for one in (after, during))
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] == ["tiny"])
