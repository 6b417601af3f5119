"""The same sampling with vLLM, in process and on loopback. It runs in an environment of its own."""

import os
import time
from typing import Any

from benchmarks.workers.job import serve

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_KVCACHE_SPACE="2",
    VLLM_CPU_NUM_OF_RESERVED_CPU="0",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)


def work(job: dict[str, Any]) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    engine = LLM(job["model"], distributed_executor_backend="uni", **job["vllm"])
    seconds, tokens = [], []
    for asked in job["rounds"]:
        settings = [
            SamplingParams(n=samples, max_tokens=budget, ignore_eos=True, detokenize=False)
            for _, samples, budget in asked
        ]
        started = time.perf_counter()
        groups = engine.generate([{"prompt_token_ids": prompt} for prompt, _, _ in asked], settings, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
        tokens.append(sum(len(completion.token_ids) for group in groups for completion in group.outputs))
    return {"seconds": seconds, "tokens": tokens}


if __name__ == "__main__":
    serve(work)
