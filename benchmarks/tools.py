"""A step of three turns with a tool that takes 0.2 s, beside TRL: `python -m benchmarks.tools`."""

import argparse
import json
import tempfile
from math import isclose
from pathlib import Path
from statistics import fmean

from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen2_5_chat_template

from benchmarks.environments import CALLS, Plain
from benchmarks.measure import report_speed, run_worker
from benchmarks.peers import TCMALLOC, TRL_OPTIONS
from benchmarks.scripted_model import MOST_WORDS, write_scripted_model
from benchmarks.workloads import Workload, step_by_step

_RATE = 1e-9  # An update costs the same at any learning rate, and a usual one would undo the model's wiring.
_RESULT_TOKENS = 32  # A result with the template's text around it has fewer.
_LIMIT = (CALLS + 1) * (MOST_WORDS + 2) + CALLS * _RESULT_TOKENS


def compare(environment: str, model: str, options: argparse.Namespace) -> None:
    settings = {"lr": _RATE, "tools": {"environment": f"benchmarks.environments:{environment}"}}
    workload = Workload(model, options.problems, options.samples, _LIMIT, steps=options.steps + 1, settings=settings)
    trl = TRL_OPTIONS | {"learning_rate": _RATE} | options.trl
    with tempfile.TemporaryDirectory() as folder:
        job = workload.job(Path(folder)) | {"unsaved": True, "trl": trl}
        ours = run_worker("selfcast_step", job)
        theirs = run_worker("trl_step", job, environment={"LD_PRELOAD": TCMALLOC})
    for result in (ours, theirs):
        calls = fmean(result["tool_calls"]) / (options.problems * options.samples)
        if not isclose(calls, CALLS) or any(result["tool_errors"]):
            raise SystemExit(f"a rollout made {calls:.2f} calls, not {CALLS}, or one failed")
    report_speed(f"{environment} tool", "TRL", ours, theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="30 gives the whole of SmolLM2-135M's shape")
    parser.add_argument("--problems", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2, help="how many are timed, after one to warm up")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="other settings for GRPOConfig")
    options = parser.parse_args()
    texts = [json.dumps(get_json_schema(Plain().advance)), step_by_step("What is it?"), "Not there yet."]
    with tempfile.TemporaryDirectory() as folder:
        model = write_scripted_model(Path(folder), options.layers, qwen2_5_chat_template, texts)
        for environment in ("Plain", "Async"):
            compare(environment, model, options)
