"""`python -m benchmarks.overlap`: a vLLM server on one core and the learner on another, in turn and at once."""

import os
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import ROOT, run_worker
from benchmarks.vllm_server import VllmServer
from benchmarks.workloads import SMALL_MODEL, Workload

if __name__ == "__main__":
    server_core, learner_core, *_ = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {learner_core})
    python, seconds = ["taskset", "-c", str(server_core), str(ROOT / ".venv-vllm/bin/python")], {}
    with tempfile.TemporaryDirectory() as home:
        server = VllmServer(SMALL_MODEL, Path(home, "log"), python, cache_mb=512)
        try:
            server.start()
            for ahead in (False, True):
                settings = {"sampler": {"engine": "vllm-server", "url": server.url, "ahead": ahead}}
                workload = Workload(problems=2, samples=8, max_new_tokens=64, steps=5, settings=settings)
                job = workload.job(Path(tempfile.mkdtemp(dir=home))) | {"unsaved": True}
                steps = run_worker("selfcast_step", job, environment={"OMP_NUM_THREADS": "1"})
                # The last step has none after it to sample, and so is left out.
                seconds[ahead], update = fmean(steps["seconds"][:-1]), fmean(steps["update"][:-1])
                print(
                    f"sampler.ahead={ahead}: {seconds[ahead]:.1f} s a step, with {update:.1f} s of update", flush=True
                )
        finally:
            server.kill()
    print(f"{seconds[False] / seconds[True]:.2f} times as fast")
