"""Whether two pools' results mean the same: they need the same problems, grading and way of evaluating."""

from collections.abc import Iterator, Sequence

from selfcast.reporting.pools import Pool

_OF_EVALUATION = "eval.samples", "eval.temperature", "max_new_tokens", "sampling.stop"
_OF_TOOLS = "tools.max_turns", "tools.result_tokens"
_OF_SPEED = "reward.timeout_seconds", "reward.concurrency", "reward.threaded"  # They leave a reward as it is.


def baseline_of(pools: Sequence[Pool]) -> Pool:
    return next((pool for pool in pools if pool.is_evaluated), pools[0])


def warnings(pools: Sequence[Pool]) -> Iterator[str]:
    baseline = baseline_of(pools)
    for pool in pools:
        if found := differences(pool, baseline):
            yield f"Not comparable: {pool.name} differs from {baseline.name} in {', '.join(found)}."


def differences(pool: Pool, baseline: Pool) -> list[str]:
    run, other, split = pool.runs[0], baseline.runs[0], _split(pool, baseline)
    problems = [f"its {split} problems"] if split in run.differing_fingerprints(other) else []
    settings = _differing(pool, baseline, _OF_EVALUATION) if split == "held-out" else []
    # The settings only name the tools, so their code says whether they are the same.
    has_same_tools = run.fingerprints.get("tool code") == other.fingerprints.get("tool code")
    settings += _differing(pool, baseline, _OF_TOOLS) if has_same_tools else ["its tools or environment"]
    return [*problems, *settings, *grading_differences(pool, baseline)]


def grading_differences(pool: Pool, baseline: Pool) -> list[str]:
    run, other, split = pool.runs[0], baseline.runs[0], _split(pool, baseline)
    names = [name for name in run.settings | other.settings if name.startswith("reward.")]
    found = _differing(pool, baseline, [name for name in names if name not in _OF_SPEED])
    changed = run.differing_fingerprints(other)
    if "reward code" in changed:
        found.append("the code of its reward")
    if f"{split} grading" in changed and split not in changed:  # Other problems bring other tests anyway.
        found.append(f"the grader or the tests of its {split} problems")
    return found


def _split(pool: Pool, baseline: Pool) -> str:
    """The problems on which the two are set side by side."""
    return "held-out" if pool.measure.held_out and baseline.measure.held_out else "training"


def _differing(pool: Pool, baseline: Pool, names: Sequence[str]) -> list[str]:
    own, other = pool.runs[0].settings, baseline.runs[0].settings
    return [name for name in names if own.get(name) != other.get(name)]
