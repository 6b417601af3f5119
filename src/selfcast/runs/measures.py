"""What a run is judged by: accuracy where correctness is known, and otherwise reward."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import floor, log10
from typing import Any, Literal, Self

from selfcast.config.schema import Config

Line = Mapping[str, Any]  # It is one line of metrics.jsonl.

_OF_CORRECTNESS = {"accuracy", "eval_accuracy"}
_OF_GRADING = {"reward", "accuracy"}
_OF_ROLLOUTS = _OF_GRADING | {"signal_share", "length", "entropy"}
_OF_ROLLOUTS |= {"cut_off_share", "loop_share", "ungraded_share", "fault_share"}
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Measure:
    name: Literal["accuracy", "reward"]
    held_out: bool

    @classmethod
    def of(cls, lines: Sequence[Line]) -> Self:
        """The best measure that `meaningful` lines offer. Format 1 has no held-out reward after step 0."""
        name: Literal["accuracy", "reward"] = "reward"
        if any(_OF_CORRECTNESS & line.keys() for line in lines):
            name = "accuracy"
        graded = [line for line in lines if is_evaluation(line) and line.get("eval_ungraded_share") != 1]
        return cls(name, bool(graded) and f"eval_{name}" in graded[-1])

    @property
    def metric(self) -> str:
        return f"eval_{self.name}" if self.held_out else self.name

    @property
    def title(self) -> str:
        return f"{'Held-out' if self.held_out else 'Training'} {self.name}"

    @property
    def is_share(self) -> bool:
        return self.name == "accuracy"

    def texts(self, *values: float) -> list[str]:
        return [f"{value:.1%}" for value in values] if self.is_share else reward_texts(*values)

    def span(self, start: float, end: float) -> str:
        return " to ".join(self.texts(start, end))

    def changes(self, *values: float) -> list[str]:
        """Signed differences, in `unit`."""
        digits = decimals(*values)
        return [f"{100 * value:+z.1f}" if self.is_share else f"{value:+z,.{digits}f}" for value in values]

    @property
    def unit(self) -> str:
        return " points" if self.is_share else ""


def decimals(*values: float) -> int:
    """Rewards have any scale, so this gives enough decimals for two digits of the largest, and at least two."""
    largest = max(map(abs, values))
    return max(2, 1 - floor(log10(largest))) if largest > _ROUNDING else 2


def reward_texts(*values: float) -> list[str]:
    return [f"{value:z,.{decimals(*values)}f}" for value in values]


def is_evaluation(line: Line) -> bool:
    return any(name.startswith("eval_") for name in line)


def knows_correctness(history: Sequence[Line], config: Config) -> bool:
    """A reward function stands for right and wrong only until it gives another value than 0 or 1."""
    for line in map(_without_placeholders, history):
        if any(f"{kind}reward" in line and f"{kind}accuracy" not in line for kind in ("", "eval_")):
            return False
    return not any(_hides_other_rewards(line, config) for line in history)


def meaningful(history: Sequence[Line], has_accuracy: bool) -> list[dict[str, Any]]:
    """The lines without placeholders, such as the reward of a step in which no rollout was graded."""
    return [
        {name: value for name, value in line.items() if has_accuracy or not _is_of_correctness(name)}
        for line in map(_without_placeholders, history)
    ]


def best_step(history: Sequence[Line], config: Config, among: Container[int] | None = None) -> int | None:
    """The step with the highest held-out accuracy, and then reward. Of equals, it is the earliest."""
    evaluated = [
        line
        for line in meaningful(history, knows_correctness(history, config))
        if line.keys() & {"eval_accuracy", "eval_reward"} and (among is None or line["step"] in among)
    ]
    # Format 1 has no held-out reward after step 0, and a figure that some lines lack cannot rank them.
    names = [name for name in ("eval_accuracy", "eval_reward") if all(name in line for line in evaluated)]
    if not (evaluated and names):
        return None
    return max(evaluated, key=lambda line: [line[name] for name in names])["step"]


def set_metric(dataset: str, figure: str) -> str:
    """The name of one data set's figure, such as `eval_reward`."""
    return f"data/{dataset}/{figure}"


def set_measures(lines: Sequence[Line]) -> list[tuple[str, Measure]]:
    """Each data set with the measures that it has, the held-out ones first. A reward that only repeats the accuracy is
    left out.
    """
    names = dict.fromkeys(name for line in lines for name in line if name.startswith("data/"))
    datasets = dict.fromkeys(name.removeprefix("data/").rpartition("/")[0] for name in names)
    found = []
    for held_out, dataset in product((True, False), datasets):
        measures = Measure("accuracy", held_out), Measure("reward", held_out)
        accuracy, reward = (set_metric(dataset, measure.metric) for measure in measures)
        if accuracy in names:
            found.append((dataset, measures[0]))
        if any(reward in line and line[reward] != line.get(accuracy) for line in lines):
            found.append((dataset, measures[1]))
    return found


def _is_of_correctness(name: str) -> bool:
    return (name.rpartition("/")[2] if name.startswith("data/") else name) in _OF_CORRECTNESS


def _without_placeholders(line: Line) -> Line:
    """A mean over no rollouts is stored as 0, and step 0 stores its evaluation under the names of training."""
    if not line["step"] and "reward" in line:
        line = {"eval_reward": line["reward"], **line}
    if not line["step"] or line.get("gated_share") == 1:
        empty = _OF_ROLLOUTS | {name for name in line if name.startswith("reward/")}
    else:
        empty = _OF_GRADING if line.get("ungraded_share") == 1 else set()
    if line.get("eval_ungraded_share") == 1:
        empty = empty | {f"eval_{name}" for name in _OF_GRADING}
    return {name: value for name, value in line.items() if name not in empty}


def _hides_other_rewards(line: Line, config: Config) -> bool:
    """Format 1 stored an accuracy for any function. If it gave only 0 and 1, its mean is the share of right ones."""
    is_format_1 = line.keys() >= _OF_GRADING and not any("reward/" in name for name in line)
    graded_share = 1 - line.get("ungraded_share", 0)
    if not (is_format_1 and graded_share and config.reward.function) or config.reward.correct_at not in (None, 1):
        return False
    penalty = line["accuracy"] / graded_share - line["reward"]
    return not -_ROUNDING <= penalty <= bool(config.reward.overlong_tokens) + _ROUNDING
