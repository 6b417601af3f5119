"""The rollout browser's sample. It is chosen by the figures, so only the texts that the page shows are read."""

import base64
import gzip
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from random import Random
from typing import Any

from selfcast.errors import explained
from selfcast.method.forecast import PASS_RATE_SCALE
from selfcast.reporting.highlighting import highlighted
from selfcast.reporting.pools import Run
from selfcast.runs.figures import Figures

MOST_PROBLEMS, MOST_BYTES = 400, 20_000_000
_BADLY = 0.5  # of pass rate
_PREVIEW = 300  # characters


def _is_badly_forecast(problem: Figures) -> bool:
    rates = [rate for rate in (problem.written.pass_rate, problem.instant.pass_rate) if rate is not None]
    actual = problem.actual.pass_rate if rates else None
    return actual is not None and any(abs(rate - actual) >= _BADLY for rate in rates)


FILTERS: dict[str, Callable[[Figures], bool]] = {
    "signal": lambda problem: problem.signal,
    "gated": lambda problem: problem.gated,
    "cut by forecast": lambda problem: problem.stopped_early > 0,
    "cut at limit": lambda problem: problem.cut_off > 0,
    "audited": lambda problem: problem.audited,
    "badly forecast": _is_badly_forecast,
    "ungraded": lambda problem: problem.ungraded > 0,
}


@dataclass(frozen=True)
class Sample:
    entries: list[dict[str, Any]]
    stored: int  # problems with their text
    total: int
    totals: dict[str, int]  # by filter, of all problems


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
        for solution in record["solutions"]:
            solution["text"] = highlighted(solution["text"], notions)
            solution["reward"] = None if solution["reward"] is None else f"{solution['reward']:.3g}"
        expectations = {name: getattr(problem, name)._asdict() for name in ("actual", "written", "instant")}
        details = json.dumps(record | expectations | {"scale": PASS_RATE_SCALE})
        return {
            "run": run.name,
            "run_index": run_index,
            "step": problem.step,
            "preview": record["problem"][:_PREVIEW],
            "right": sum(correct for _, correct in problem.graded),
            "graded": len(problem.graded),
            "tags": [name for name, matches in FILTERS.items() if matches(problem)],
            "packed": base64.b64encode(gzip.compress(details.encode(), compresslevel=6, mtime=0)).decode(),
        }
