"""`python -m lab.tuning TASK ...`: the same six trials for every method. It resumes, and writes `lab/tuned.json`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial

from lab.comparisons import METHODS, TOKENS, TUNED, Knobs, lab_run
from lab.running import HOME, curves, workers
from lab.summary import on_grid

_SEED = 100  # No comparison uses it.
_TRIALS_EVALUATE_EVERY = 2400  # It is in rollouts.


def score(task: str, method: str, knobs: Knobs) -> float:
    """The mean accuracy on the tuning problems in the second half of the budget, which is steadier than the last."""
    evaluation = {"eval.data": str(HOME / task / "tune.jsonl"), "eval.every": _TRIALS_EVALUATE_EVERY // knobs.rollouts}
    [accuracies] = on_grid(curves([lab_run(task, method, knobs, _SEED, TOKENS, evaluation)]), "eval_reward", TOKENS)
    return float(accuracies[len(accuracies) // 2 :].mean())


def tune(task: str, method: str) -> Knobs:
    """Step the rate, then the batch: again if that helps, and else the other way. Then try a warm-up."""
    best = partial(max, key=partial(score, task, method))
    knobs = Knobs()
    for name, factor in (("lr", 2), ("rollouts", 0.5)):
        start = getattr(knobs, name)
        first, further, back = (replace(knobs, **{name: type(start)(start * factor**power)}) for power in (1, 2, -1))
        knobs = best(first, further) if best(knobs, first) is first else best(knobs, back)
    return best(knobs, replace(knobs, warmup_steps=10))


if __name__ == "__main__":
    workers()  # The threads below must share one pool.
    for task in sys.argv[1:]:
        with ThreadPoolExecutor(len(METHODS)) as threads:
            best = dict(zip(METHODS, threads.map(partial(tune, task), METHODS), strict=True))
        found = {name: {"knobs": asdict(one), "score": round(score(task, name, one), 3)} for name, one in best.items()}
        TUNED.write_text(json.dumps(json.loads(TUNED.read_text()) | {task: found}, indent=2) + "\n")
