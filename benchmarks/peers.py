"""selfcast beside TRL and vLLM on CPU: `python -m benchmarks.peers [real] [varied] [sampling]`."""

import sys
import tempfile
from ctypes.util import find_library
from pathlib import Path
from statistics import fmean

from benchmarks.measure import ROOT, report_speed, run_worker
from benchmarks.workloads import SMALL_MODEL, Workload, sampling_job

# Each peer's fastest settings among those tried; docs/performance.md lists them.
TRL_OPTIONS = {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "cache_implementation": "static"}
VLLM_OPTIONS = {"enforce_eager": False}
TCMALLOC = find_library("tcmalloc_minimal") or sys.exit(
    "the peers are faster with tcmalloc: install libtcmalloc-minimal4"
)
VLLM_HOME = ROOT / ".venv-vllm"


def compare_steps(title: str, reward: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = Workload(reward=reward, steps=4).job(Path(folder))
        ours = run_worker("selfcast_step", job)
        theirs = run_worker("trl_step", job | {"trl": TRL_OPTIONS}, environment={"LD_PRELOAD": TCMALLOC})
    report_speed(title, "TRL", ours, theirs)
    seconds, sampling, update = (fmean(ours[name]) for name in ("seconds", "sampling", "update"))
    memory, signal = ours["peak_gb"] / theirs["peak_gb"], fmean(ours["signal_share"])
    print(f"  peak memory: {memory:.0%} of TRL's; groups with signal: {signal:.0%}")
    print(f"  sampling {sampling:.1f} s, update {update:.1f} s, the rest {1 - (sampling + update) / seconds:.2%}")


def compare_sampling() -> None:
    job = sampling_job(SMALL_MODEL, prompts=8, samples=16, budgets=[128] * 8, rounds=4)
    preloaded = [TCMALLOC, *VLLM_HOME.glob("lib/libiomp5.so")]
    ours = run_worker("selfcast_sampling", job)
    theirs = run_worker(
        "vllm_sampling",
        job | {"vllm": VLLM_OPTIONS},
        VLLM_HOME / "bin/python",
        {"LD_PRELOAD": ":".join(map(str, preloaded))},
    )
    report_speed("Sampling 8 x 16 x 128", "vLLM", ours, theirs)


COMPARISONS = {
    "real": lambda: compare_steps("GRPO step, real rewards", "real"),
    "varied": lambda: compare_steps("GRPO step, every group has signal", "varied"),
    "sampling": compare_sampling,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or COMPARISONS:
        COMPARISONS[name]()
