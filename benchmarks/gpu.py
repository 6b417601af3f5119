"""Parity and speed on a GPU, with no network: `python -m benchmarks.gpu [CASE ...]`.

`parity` is the GPU's tests. It and `1.7b` run only if named, to keep the usual cases within ten minutes. The case
`tiny` is a rehearsal of the script itself, and also runs on CPU.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig

from benchmarks.measure import ROOT, report_speed, run_worker
from benchmarks.random_models import make_random_model, random_words
from benchmarks.workloads import Workload, sampling_job
from selfcast.models.geometry import Geometry
from selfcast.models.hardware import pick_device

PARITY = ["tests/test_flash.py", "tests/test_paged_attention.py", "tests/test_gpu.py"]
PROMPT_TOKENS = 128
TRL_OPTIONS = {"per_device_train_batch_size": 8, "gradient_checkpointing": False}
PROBLEMS, SAMPLES = 8, 16


@dataclass(frozen=True)
class Case:
    shape: str
    mean_length: int = 400
    limit: int = 1024
    steps: int = 3  # The first warms up.
    lora_rank: int = 0
    beside_trl: bool = False


CASES = {
    "0.6b": Case("qwen3-0.6b", steps=2, beside_trl=True),
    "1.7b": Case("qwen3-1.7b"),
    "lora": Case("qwen3-1.7b", lora_rank=16),
    "long": Case("qwen3-0.6b", mean_length=2500, limit=8000, steps=2),
}
USUAL = ["0.6b", "lora", "long"]
REHEARSAL = Case("tiny", mean_length=4, limit=8, beside_trl=True)


def rate(work: Callable[[], object], amount: float) -> float:
    """The best of several tries, per second."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(5):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / 5)
    return amount / min(times)


def hardware_peaks(side: int) -> tuple[float, float]:
    """Measured bytes per second and bf16 operations per second."""
    source = torch.randn(2, side, side, device=pick_device("auto")).bfloat16()
    target = torch.empty_like(source)
    return rate(lambda: target.copy_(source), 2 * source.nbytes), rate(lambda: source[0] @ source[1], 2 * side**3)


def benchmark(name: str, case: Case, folder: Path) -> None:
    bandwidth, peak = hardware_peaks(512 if case is REHEARSAL else 8192)
    with pick_device("auto"):  # Drawing the weights takes a CPU much longer.
        model = make_random_model(case.shape, folder / "model", case.mean_length)
    torch.cuda.empty_cache()
    weight_bytes = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    shape = Geometry.of(AutoConfig.from_pretrained(model))
    print(f"{name}: {case}; {bandwidth / 1e9:,.0f} GB/s, {peak / 1e12:.1f} TFLOP/s", flush=True)

    def report_sampling(work: str, steps: Sequence[Sequence[int]], prompt: int, seconds: float) -> None:
        """The least to read: the weights for each token of the longest row, a row's own tokens, and a prompt once."""
        cached = sum(length * (length / 2 + prompt / SAMPLES) for lengths in steps for length in lengths)
        floor = (sum(map(max, steps)) * weight_bytes + cached * shape.cache_bytes(torch.bfloat16)) / bandwidth
        print(f"  {work}: {sum(map(sum, steps)) / seconds:,.0f} tokens/s, {floor / seconds:.0%} of the floor's speed")

    prompt, lora = random_words(PROMPT_TOKENS), {"lora": {"rank": case.lora_rank}}
    job = Workload(model, PROBLEMS, SAMPLES, case.limit, steps=case.steps, prompt=prompt, settings=lora).job(folder)
    ours = run_worker("selfcast_step", job | {"unsaved": True})
    report_sampling("sampling in a step", ours["lengths"], PROMPT_TOKENS, sum(ours["sampling"]))
    lengths = [length for step in ours["lengths"] for length in step]
    # Under LoRA the frozen weights need no gradient, which saves one product in three.
    products = (2 if case.lora_rank else 3) * weight_bytes * (sum(lengths) + len(lengths) / SAMPLES * PROMPT_TOKENS)
    pairs = sum(length * (length / 2 + PROMPT_TOKENS) for length in lengths)
    attention, possible = 12 * shape.layers * shape.heads * shape.head_size * pairs, peak * sum(ours["update"])
    print(f"  update: {products / possible:.0%} of the peak, {(products + attention) / possible:.0%} with attention")
    step, sampling, update = (fmean(ours[part]) for part in ("seconds", "sampling", "update"))
    print(f"  step: {step:.2f} s, with {sampling:.2f} s of sampling and {update:.2f} s of update", flush=True)
    if case.limit <= 1024 and not case.lora_rank:
        budgets = [case.limit * (index + 1) // PROBLEMS for index in range(PROBLEMS)]
        rounds = [[[budget] * SAMPLES for budget in budgets]] * 2
        [seconds] = run_worker("selfcast_sampling", sampling_job(model, rounds))["seconds"]
        report_sampling("decoding evenly spread lengths", [budgets * SAMPLES], 64, seconds)
    if case.beside_trl and importlib.util.find_spec("trl"):
        report_speed("  step", "TRL", ours, run_worker("trl_step", job | {"trl": TRL_OPTIONS}))
    elif case.beside_trl:
        print("  install the extra `bench` to compare with TRL")


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    names, cases = sys.argv[1:] or USUAL, CASES | {"tiny": REHEARSAL}
    if unknown := set(names) - {"parity", *cases}:
        raise SystemExit(f"there is no case {min(unknown)}, only parity, {', '.join(cases)}")
    if names != ["tiny"] and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device")
    if "parity" in names and subprocess.run([sys.executable, "-m", "pytest", "-q", *PARITY], cwd=ROOT).returncode:
        raise SystemExit("parity failed, so nothing was timed")
    for name in filter(cases.__contains__, names):
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as temporary:
            benchmark(name, cases[name], Path(temporary))
        print(f"  the case took {time.perf_counter() - started:.0f} s", flush=True)
