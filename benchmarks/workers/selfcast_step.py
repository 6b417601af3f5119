"""Training steps through `selfcast.train`, with the time of each phase."""

import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import selfcast
from benchmarks.workers.job import serve
from selfcast.learning.learner import Learner
from selfcast.sampling.embedded import EmbeddedSampler


def work(job: dict[str, Any]) -> dict[str, Any]:
    spent: dict[str, float] = defaultdict(float)
    result: dict[str, list[Any]] = defaultdict(list)
    lengths: list[int] = []

    def time_calls(owner: type, method: str, phase: str) -> None:
        original = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            value = original(*arguments)
            spent[phase] += time.perf_counter() - started
            if phase == "sampling":
                lengths.extend(len(completion.tokens) for group in value.values() for completion in group)
            return value

        setattr(owner, method, timed)

    def on_step(metrics: dict[str, Any]) -> None:
        totals = {"seconds": metrics["seconds"], "tokens": metrics["generated_tokens"], **spent}
        totals |= {name: metrics.get(name, 0) for name in ("tool_calls", "tool_errors")}
        for name, total in totals.items():
            result[name].append(total - sum(result[name]))
        for name in ("signal_share", "trained_tokens"):
            result[name].append(metrics[name])
        result["lengths"].append(lengths.copy())
        lengths.clear()

    time_calls(EmbeddedSampler, "poll", "sampling")
    time_calls(Learner, "reinforce", "update")
    time_calls(Learner, "imitate", "update")
    with ExitStack() as stack:
        if job.get("unsaved"):  # Tens of gigabytes would take longer to write than the steps take.
            stack.enter_context(patch("selfcast.training.saving.Saver.save"))
            stack.enter_context(patch("selfcast.training.launch._save_final"))
        selfcast.train(job["config"], on_step=on_step)
    return result


if __name__ == "__main__":
    serve(work)
