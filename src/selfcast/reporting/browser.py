"""The rollout browser's sample. It is chosen by the figures, so only the texts that the page shows are read."""

import base64
import gzip
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import isclose, sqrt
from random import Random
from typing import Any

from selfcast.errors import explained
from selfcast.forecasts.format import PASS_RATE_SCALE
from selfcast.reporting.highlighting import highlighted
from selfcast.reporting.pools import Run
from selfcast.runs.figures import Figures
from selfcast.runs.measures import reward_texts

MOST_PROBLEMS, MOST_BYTES = 400, 20_000_000
_BADLY = 0.5  # A bad forecast misses the pass rate by at least this.
_PREVIEW = 300  # The list shows so many characters of a problem.
_FAULTS = {  # Format 1 stores these in place of a reason.
    "raised": "The reward function raised an exception.",
    "timeout": "The reward function ran past reward.timeout_seconds.",
    "nan": "The reward function returned a number that is not finite.",
    "died": "The process that was grading it died.",
}
_NO_REASON = "The grader could not decide, or the reward function returned None. The run did not record more."


def _is_badly_forecast(problem: Figures) -> bool:
    """A pass rate's miss must also reach two standard errors, as few rollouts can miss a true one by chance."""
    rates = [rate for rate in (problem.written.pass_rate, problem.instant.pass_rate) if rate is not None]
    if not rates and problem.instant.reward is None:
        return False
    actual, instant = problem.actual, problem.instant
    if rates and actual.pass_rate is not None:
        chances = ((rate, 2 * sqrt(max(0, rate * (1 - rate)) / len(problem.verdicts))) for rate in rates)
        return any(abs(rate - actual.pass_rate) >= max(_BADLY, chance) for rate, chance in chances)
    if instant.reward is None or instant.spread is None or actual.reward is None:
        return False
    return abs(instant.reward - actual.reward) > 2 * instant.spread and not isclose(instant.reward, actual.reward)


FILTERS: dict[str, Callable[[Figures], bool]] = {
    "signal": lambda problem: problem.signal,
    "gated": lambda problem: problem.gated,
    "cut by forecast": lambda problem: problem.stopped_early > 0,
    "cut at limit": lambda problem: problem.cut_off > 0,
    "audited": lambda problem: problem.audited,
    "badly forecast": _is_badly_forecast,
    "ungraded": lambda problem: problem.ungraded > 0,
    "tool error": lambda problem: problem.tool_errors > 0,
}


@dataclass(frozen=True)
class Sample:
    entries: list[dict[str, Any]]
    stored: int  # So many problems have their text.
    total: int
    totals: dict[str, int]  # It counts each filter's matches among all problems.


def sample(runs: Sequence[Run]) -> Sample:
    """Random problems take turns with random ones of each filter, so that rare kinds are in it too."""
    problems = [(at, problem) for at, run in enumerate(runs) for problem in run.problems]
    order = Random(0).sample(range(len(problems)), len(problems))
    kinds = {name: [at for at in order if matches(problems[at][1])] for name, matches in FILTERS.items()}
    sizes = {at: problem.text.unpacked for at, (_, problem) in enumerate(problems) if problem.text}
    turns = zip_longest(*([at for at in own if at in sizes] for own in (order, *kinds.values())))
    chosen = _within_limits((at for turn in turns for at in turn if at is not None), sizes)
    entries = [_entry(runs, *problems[at]) for at in sorted(chosen)]
    return Sample(entries, len(sizes), len(problems), {name: len(own) for name, own in kinds.items()})


def _within_limits(candidates: Iterator[int], sizes: dict[int, int]) -> set[int]:
    """It ends at the first that does not fit: passing over long problems would favour short ones."""
    chosen: set[int] = set()
    room = MOST_BYTES
    for at in candidates:
        if at not in chosen:
            room -= sizes[at]
            if len(chosen) == MOST_PROBLEMS or (chosen and room < 0):
                break
            chosen.add(at)
    return chosen


def _entry(runs: Sequence[Run], run_index: int, problem: Figures) -> dict[str, Any]:
    """The list needs little. The rest stays compressed until the reader opens the problem."""
    assert problem.text
    run = runs[run_index]
    record = run.folder.rollouts.record(problem.step, problem.text)
    with explained(f"step {problem.step}'s rollouts in {run.folder.path} are damaged", KeyError, TypeError):
        notions = {notion for one in record["forecasts"] for notion in one["forecast"]["notions"] or ()}
        record["solutions"] = [_rollout(one, notions, run.has_accuracy) for one in record["solutions"]]
        expectations = {name: getattr(problem, name)._asdict() for name in ("actual", "written", "instant")}
        details = json.dumps(record | expectations | {"scale": PASS_RATE_SCALE, "has_accuracy": run.has_accuracy})
        # An environment may give the whole problem.
        opening = next((one["observation"] for one in record["solutions"] if "observation" in one), "")
        return {
            "run": run.name,
            "run_index": run_index,
            "step": problem.step,
            "preview": (record["problem"] + opening)[:_PREVIEW],
            "outcome": _outcome(problem),
            "tags": [name for name, matches in FILTERS.items() if matches(problem)],
            "packed": base64.b64encode(gzip.compress(details.encode(), compresslevel=6, mtime=0)).decode(),
        }


def _rollout(stored: dict[str, Any], notions: set[str], has_accuracy: bool) -> dict[str, Any]:
    reason = stored.get("reason")
    if stored["reward"] is None:
        reason = reason or _FAULTS.get(stored.get("fault", ""), _NO_REASON)
    turns = stored.get("turns", [{"role": "assistant", "text": stored["text"]}])
    return {name: value for name, value in stored.items() if name != "text"} | {
        # What a tool returned earns no notion reward, so it has no highlights.
        "turns": [
            turn | {"text": highlighted(turn["text"], notions if turn["role"] == "assistant" else ())} for turn in turns
        ],
        "has_tools": "turns" in stored,
        "correct": stored["correct"] if has_accuracy else None,
        # A JavaScript object would reorder names that look like numbers.
        "rewards": list(stored.get("rewards", {}).items()),
        "reason": reason,
    }


def _outcome(problem: Figures) -> str:
    if verdicts := problem.verdicts:
        return f"{sum(correct for _, correct in verdicts)} of {len(verdicts)} right"
    if (reward := problem.actual.reward) is not None:
        return f"{'mean ' if problem.rewards[1:] else ''}reward {reward_texts(reward)[0]}"
    return f"{len(problem.graded)} of {problem.rollouts} graded" if problem.rollouts else "not sampled"
