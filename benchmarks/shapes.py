"""Other shapes of step, through the Python API and the command line: `python -m benchmarks.shapes [NAME ...]`."""

import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import tomli_w

from benchmarks.measure import run_process, run_worker, select, token_rate
from benchmarks.workloads import SMALL_MODEL, STORIES, Workload, sampling_job
from selfcast import Forecast, Solution
from selfcast.forecasts.reward import Outcome
from selfcast.runs.folder import RunFolder

BASE = Workload(max_new_tokens=64)


def _long_prompt(question: str) -> str:
    rng = random.Random(question)
    notes = " ".join(f"Box {rng.randrange(100, 999)} holds {rng.randrange(10, 99)} pens." for _ in range(64))
    return f"{notes}\n{question} Reason step by step."


def _random(shape: str, folder: Path, mean_length: int) -> Workload:
    from benchmarks.random_models import make_random_model, random_words

    return replace(BASE, model=make_random_model(shape, folder / "model", mean_length), prompt=random_words(45))


SHAPES: dict[str, Callable[[Path], Workload]] = {
    "base": lambda _: BASE,
    "360m": lambda _: replace(BASE, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "long-prompts": lambda _: replace(BASE, prompt=_long_prompt),
    "long-responses": lambda _: STORIES,
    "groups-of-4": lambda _: replace(BASE, problems=16, samples=4),
    "groups-of-64": lambda _: replace(BASE, problems=1, samples=64),
    "large-vocabulary": lambda folder: _random("135m-large-vocabulary", folder, 512),
    "4000-tokens": lambda folder: replace(
        _random("135m-three-layers", folder, 8000), problems=1, samples=2, max_new_tokens=4000
    ),
    "lone-rollouts": lambda _: replace(
        BASE, samples=8, settings={"selector": "lab.running:Singles", "loss": {"advantage": "batch-mean"}}, spare=8
    ),
    "lora": lambda _: replace(BASE, problems=2, settings={"lora": {"rank": 16}}),
    "ten-times": lambda _: replace(BASE, problems=40),
    "mapr": lambda _: replace(
        BASE, settings={"method": "mapr", "reward": {"function": "benchmarks.rewards:varied", "correct_at": 0.5}}
    ),
}


def time_shape(name: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job = SHAPES[name](folder).job(folder)
        api = run_worker("selfcast_step", job)
        shutil.rmtree(folder / "run")
        (folder / "run.toml").write_text(tomli_w.dumps(job["config"]))
        cli = run_process([sys.executable, "-m", "selfcast", "train", folder / "run.toml"])
        first, second = (line["seconds"] for line in RunFolder(folder / "run").read_metrics())
    seconds, tokens, sampling, update, trained = (
        api[key][0] for key in ("seconds", "tokens", "sampling", "update", "trained_tokens")
    )
    print(
        f"| {name} | {tokens:,} | {seconds:.1f} | {second - first:.1f} "
        f"| {tokens / sampling:,.0f} | {trained / update:,.0f} "
        f"| {1 - (sampling + update) / seconds:.1%} | {max(api['peak_gb'], cli['peak_gb']):.1f} |",
        flush=True,
    )


def time_far_limit() -> None:
    """One token in twelve ends an answer. The two limits take turns, with the same prompts, seeds and cache."""
    job = sampling_job(SMALL_MODEL, [[[1] * 16] * 8])
    limits = [2, *(96, 1500) * 2]
    job["rounds"] = [[(prompt, samples, limit) for prompt, samples, _ in job["rounds"][0]] for limit in limits]
    result = run_worker("selfcast_sampling", job | {"ends": list(range(0, 49_152, 12)), "cache_tokens": 16_384})
    tight, far = (token_rate(select(result, slice(first, None, 2))) for first in (0, 1))
    print(f"Short answers under a limit of 1,500 take {tight / far:.2f} times as long per token as under 96")
    print(f"  tokens in each round: {result['tokens']}")


def time_uneven(workload: Workload, carries: Sequence[int]) -> None:
    """Sampling for training, with no update. Carried rollouts are all finished and counted in the last step."""
    results = {}
    for carry in carries:
        with tempfile.TemporaryDirectory() as folder:
            job = replace(workload, reward="constant", settings={"sampler": {"carry_steps": carry}}).job(Path(folder))
            results[carry] = run_worker("selfcast_step", job | {"unsaved": True}, warm_up=False)
    mean = round(fmean(results[0]["tokens"]) / (workload.problems * workload.samples))
    rounds = [[[length] * workload.samples] * workload.problems for length in (2, mean)]
    even = token_rate(run_worker("selfcast_sampling", sampling_job(workload.model, rounds)))
    for carry, result in results.items():
        share = token_rate(result, "sampling") / even
        print(f"Uneven, with carry_steps={carry}: {share:.0%} of the {even:,.0f} tokens/s of even rollouts of {mean}")


def time_carrying() -> None:
    """Lengths are geometric. The first step and the last cannot carry, so it takes many."""
    with tempfile.TemporaryDirectory() as folder:
        workload = _random("135m-three-layers", Path(folder), 150)
        time_uneven(replace(workload, problems=2, max_new_tokens=1024, steps=10), carries=(0, 3))


def time_notions() -> None:
    """A step of the paper's size: 128 problems, 16 solutions of 6,000 tokens and 16 forecasts of 5 notions each."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(20_000)]
    words += [f"{rng.choice('xyn')}^{number}," for number in range(30_000)]
    rng.shuffle(words)
    by_rank = [1 / rank for rank in range(1, len(words) + 1)]  # Zipf's law
    seconds = 0.0

    def notion(text: list[str]) -> str:
        """Half are two words in a row of some solution, and half are any two words."""
        at = rng.randrange(len(text) - 16)
        return f"{text[at]} {text[at + 16]}" if at % 2 else " ".join(rng.choices(words, k=2))

    for _ in range(128):
        text = rng.choices(words, by_rank, k=16 * 6000)  # a word per token, which is more than real text has
        solutions = [Solution(" ".join(text[at::16]), 6000, at % 2 == 0) for at in range(16)]
        forecasts = [Forecast([notion(text) for _ in range(5)], 4, 6000) for _ in range(16)]
        started = time.perf_counter()
        outcome = Outcome("A problem.", solutions)
        for forecast in forecasts:
            outcome.score(forecast)
        seconds += time.perf_counter() - started
    print(f"Notion scoring for a step of the paper's size: {seconds:.1f} s")


def time_help() -> None:
    times = [run_process([Path(sys.executable).with_name("selfcast"), "--help"])["wall"] for _ in range(9)]
    print(f"selfcast --help: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    others = {
        "far-limit": time_far_limit,
        "uneven": lambda: time_uneven(replace(STORIES, steps=1), carries=(0,)),
        "carrying": time_carrying,
        "notions": time_notions,
        "help": time_help,
    }
    print("| Shape | Tokens | API, s | CLI, s | Sampling, tokens/s | Update, tokens/s | The rest | Peak GB |")
    for name in sys.argv[1:] or [*SHAPES, *others]:
        others[name]() if name in others else time_shape(name)
