"""Parity and speed on a GPU, with no network: `python -m benchmarks.gpu [SHAPE ...]`.

The shape `tiny` is a rehearsal of the script itself, and also runs on CPU.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks.measure import ROOT, report_speed, run_worker
from benchmarks.random_models import make_random_model, random_words
from benchmarks.workloads import Workload, sampling_job
from selfcast.models.geometry import Geometry
from selfcast.models.hardware import pick_device

PROMPT_TOKENS = 128
TRL_OPTIONS = {"per_device_train_batch_size": 4, "gradient_checkpointing": False}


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


def benchmark(shape: str, folder: Path) -> None:
    side, problems, mean_length, limit = (512, 1, 8, 16) if shape == "tiny" else (8192, 8, 400, 1024)
    bandwidth, peak = hardware_peaks(side)
    model = make_random_model(shape, folder / "model", mean_length)
    weight_bytes = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    per_token = Geometry.of(AutoConfig.from_pretrained(model)).cache_bytes(torch.bfloat16)
    print(f"{shape}: {bandwidth / 1e9:,.0f} GB/s, {peak / 1e12:.1f} TFLOP/s")

    budgets = [limit * (index + 1) // 8 for index in range(8)]
    [seconds] = run_worker("selfcast_sampling", sampling_job(model, 8, 16, budgets, rounds=2))["seconds"]
    # The least to read: the weights in every step, each row's own tokens, and each prompt once for its group.
    cached = sum(budget * (16 * budget / 2 + 64) for budget in budgets)
    floor = (limit * weight_bytes + cached * per_token) / bandwidth
    print(
        f"  decoding: {16 * sum(budgets) / seconds:,.0f} tokens/s, {floor / seconds:.0%} of the bandwidth floor's speed"
    )

    job = Workload(model, problems, max_new_tokens=limit, steps=3, prompt=random_words(PROMPT_TOKENS)).job(folder)
    ours = run_worker("selfcast_step", job)
    operations = (
        6 * (weight_bytes / 2) * (sum(ours["trained_tokens"]) + 2 * problems * PROMPT_TOKENS)
    )  # attention aside
    print(f"  update: {operations / sum(ours['update']) / peak:.0%} of the matrix-product peak")
    if importlib.util.find_spec("trl"):
        report_speed("  step", "TRL", ours, run_worker("trl_step", job | {"trl": TRL_OPTIONS}))
    else:
        print(f"  step: {sum(ours['seconds']) / 2:.1f} s; install the extra `bench` to compare with TRL")


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    shapes = sys.argv[1:] or ["qwen3-0.6b", "qwen3-1.7b"]
    if shapes != ["tiny"] and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device")
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_flash.py"], cwd=ROOT).returncode:
        raise SystemExit("parity failed, so nothing was timed")
    for shape in shapes:
        with tempfile.TemporaryDirectory() as temporary:
            benchmark(shape, Path(temporary))
