"""selfcast beside TRL and vLLM on CPU, in bf16 if it has that and else in fp32: `python -m benchmarks.peers`."""

import argparse
import json
import sys
import tempfile
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.measure import ROOT, report_speed, run_worker, select
from benchmarks.workloads import SMALL_MODEL, STORIES, Workload, sampling_job, uneven_budgets
from selfcast.models.hardware import has_native_bf16, pick_device

HAS_BF16 = has_native_bf16(pick_device("auto"))
# Each peer's fastest settings among those tried; docs/performance.md lists them.
TRL_OPTIONS = {
    "per_device_train_batch_size": 8 if HAS_BF16 else 2,
    "gradient_checkpointing": False,
    "cache_implementation": "static",
    "bf16": HAS_BF16,
}
# One long rollout at a time needs no padding, and a static cache would be attended to up to the limit.
TRL_FOR_LONG = {"per_device_train_batch_size": 1, "cache_implementation": None}
VLLM_OPTIONS = {
    "enforce_eager": False,
    "dtype": "bfloat16" if HAS_BF16 else "float32",
    "max_model_len": 1280,
    "block_size": 32,  # With its usual 128, rollouts would share nothing of their prompt.
}
TCMALLOC = find_library("tcmalloc_minimal") or sys.exit(
    "the peers are faster with tcmalloc: install libtcmalloc-minimal4"
)
VLLM_HOME = ROOT / ".venv-vllm"


def compare_steps(title: str, workload: Workload, trl: dict[str, Any], options: argparse.Namespace) -> None:
    warm_up = options.repeats > 1
    workload = replace(workload, steps=options.repeats + warm_up, settings=options.selfcast)
    with tempfile.TemporaryDirectory() as folder:
        job = (workload.tiny() if options.tiny else workload).job(Path(folder)) | {"unsaved": options.tiny}
        ours = run_worker("selfcast_step", job, warm_up=warm_up)
        job["trl"] = TRL_OPTIONS | trl | options.trl
        theirs = run_worker("trl_step", job, environment={"LD_PRELOAD": TCMALLOC}, warm_up=warm_up)
    report_speed(title, "TRL", ours, theirs)
    seconds, sampling, update = (fmean(ours[name]) for name in ("seconds", "sampling", "update"))
    memory, signal = ours["peak_gb"] / theirs["peak_gb"], fmean(ours["signal_share"])
    print(f"  peak memory: {memory:.0%} of TRL's; groups with signal: {signal:.0%}")
    print(f"  sampling {sampling:.1f} s, update {update:.1f} s, the rest {1 - (sampling + update) / seconds:.2%}")


def compare_sampling(options: argparse.Namespace) -> None:
    """One process of each contender does both kinds, since vLLM takes long to start."""
    shrink = 32 if options.tiny else 1
    kinds = {
        "8 x 16 x 128": [[128 // shrink] * 16] * 8,
        "2 x 16, uneven, up to 1,024": uneven_budgets(2, 16, 200 // shrink, 1024 // shrink),
    }
    job = sampling_job(SMALL_MODEL, [[[2] * 16] * 2, *list(kinds.values()) * options.repeats])
    environment = {"LD_PRELOAD": ":".join(map(str, [TCMALLOC, *VLLM_HOME.glob("lib/libiomp5.so")]))}
    theirs = run_worker(
        "vllm_sampling", job | {"vllm": VLLM_OPTIONS | options.vllm}, VLLM_HOME / "bin/python", environment
    )
    for rounded in (False,) if HAS_BF16 else (False, True):
        ours = run_worker("selfcast_sampling", job | {"rounded": rounded})
        for index, kind in enumerate(kinds):
            own = slice(index, None, len(kinds))
            report_speed(f"Sampling {kind}{', rounded' * rounded}", "vLLM", select(ours, own), select(theirs, own))


COMPARISONS = {
    "real": lambda options: compare_steps("GRPO step, real rewards", Workload(reward="real"), {}, options),
    "varied": lambda options: compare_steps("GRPO step, every group has signal", Workload(), {}, options),
    "uneven": lambda options: compare_steps(
        "GRPO step, uneven, up to 1,024 tokens", replace(STORIES, problems=1, samples=12), TRL_FOR_LONG, options
    ),
    "sampling": compare_sampling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*COMPARISONS])
    parser.add_argument("--repeats", type=int, default=3, help="how many are timed; a single step gets no warm-up")
    parser.add_argument("--tiny", action="store_true", help="only rehearse, with a few tokens")
    for contender in ("selfcast", "trl", "vllm"):
        parser.add_argument(f"--{contender}", type=json.loads, default={}, metavar="JSON", help="other settings")
    options = parser.parse_args()
    for name in options.names or COMPARISONS:
        COMPARISONS[name](options)
