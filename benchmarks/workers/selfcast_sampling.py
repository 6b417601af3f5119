"""Sampling with the embedded sampler."""

import time
from typing import Any

from benchmarks.workers.job import serve
from selfcast.checkup.self_check import self_check
from selfcast.models.description import describe_model
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import pick_device, pick_dtype
from selfcast.models.policy import Policy
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.sampling.protocol import Request


def work(job: dict[str, Any]) -> dict[str, Any]:
    device = pick_device("auto")
    policy = Policy(describe_model(job["model"]), device, pick_dtype("auto", device))
    self_check(policy, samples=True)
    sampler = EmbeddedSampler(policy, frozenset(job.get("ends", ())), job.get("cache_tokens"))
    seconds, tokens = [], []
    for asked in job["rounds"]:
        requests = [Request(prompt, samples, budget, (seed,)) for seed, (prompt, samples, budget) in enumerate(asked)]
        started = time.perf_counter()
        sampler.submit(requests, Distribution(rounded=job.get("rounded", False)))
        groups = [group for finished in iter(sampler.poll, {}) for group in finished.values()]
        seconds.append(time.perf_counter() - started)
        tokens.append(sum(len(completion.tokens) for group in groups for completion in group))
    return {"seconds": seconds, "tokens": tokens}


if __name__ == "__main__":
    serve(work)
