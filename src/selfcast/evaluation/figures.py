"""From verdicts to figures. Each is a mean over problems, with a 95% interval."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from selfcast.evaluation.estimates import Estimate, mean_number, mean_of, mean_score, pass_at_k
from selfcast.runs.records import Record
from selfcast.tasks.data.benchmarks import SUITES

REWARD = "eval_reward"


def knows_correctness(verdicts: Iterable[Record]) -> bool:
    """A reward of 0 or 1 means wrong or right only if no rollout of the whole evaluation has another."""
    said = {pair for one in verdicts for pair in zip(one["correct"], one["graded"], strict=True)}
    return (None, True) not in said and any(correct is not None for correct, _ in said)


def rewards_of(verdict: Record) -> dict[str, list[float]]:
    """The rewards of a problem's graded rollouts, by the name of their figure. Format 1 stored none."""
    values: dict[str, list[float]] = {}
    for reward, parts in zip(verdict.get("rewards", ()), verdict.get("parts", ()), strict=True):
        for name, value in {REWARD: reward, **{f"reward/{name}": part for name, part in parts.items()}}.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return values


def are_binary(groups: Iterable[Sequence[float]]) -> bool:
    return all(value in (0, 1) for group in groups for value in group)


def mean_reward(groups: Sequence[Sequence[float]]) -> Record:
    """The mean of the problems' means."""
    means = list(map(fmean, groups))
    return asdict(mean_score(means)) if are_binary(groups) else unbounded_mean(means)


def unbounded_mean(values: Sequence[float]) -> Record:
    """One number tells nothing of the spread, so it has no interval."""
    return asdict(mean_number(values)) if len(values) > 1 else {"value": values[0], "low": None, "high": None}


def summarise(verdicts: Sequence[Record], with_accuracy: bool) -> Record:
    lengths = [length for one in verdicts for length in one["tokens"]]
    summary = _scores(verdicts, with_accuracy) | {
        "mean_length": None if None in lengths else fmean(lengths),
        "cut_off_share": fmean(cut_off for one in verdicts for cut_off in one["cut_off"]),
        "ungraded": sum(one["graded"].count(False) for one in verdicts),
    }
    if uses := [use for one in verdicts for use in one.get("tool_use", ())]:
        summary |= {f"mean_{name}": fmean(use[name] for use in uses) for name in uses[0]}
    if refused := sum(one["refused"] for one in verdicts):
        summary["refused"] = refused
    if all("trained_on" in one for one in verdicts):
        flags = [one["trained_on"] for one in verdicts]
        summary["trained_on"] = None if None in flags else sum(flags)
        if summary["trained_on"] is not None:
            summary["unseen"] = _scores([one for one in verdicts if not one["trained_on"]], with_accuracy)
    return summary


def means(summaries: Mapping[str, Record]) -> dict[str, Record]:
    """Over each suite that is complete, and over all data sets. Each data set counts once, whatever its size."""
    groups = {suite: list(names) for suite, names in SUITES.items() if names.keys() <= summaries.keys()}
    if len(summaries) > 1 and not any(len(names) == len(summaries) for names in groups.values()):
        groups["all"] = list(summaries)
    return {group: _mean([summaries[name] for name in names]) for group, names in groups.items()}


def _mean(figures: Sequence[Any]) -> Record:
    """The mean of each estimate that all of them have, however deep it lies."""
    if not all(isinstance(figure, dict) for figure in figures):
        return {}
    if all(figure.get("low") is not None for figure in figures):
        return asdict(mean_of([Estimate(**figure) for figure in figures]))
    return {name: mean for name in figures[0] if (mean := _mean([figure.get(name) for figure in figures]))}


def _scores(verdicts: Sequence[Record], with_accuracy: bool) -> Record:
    scores: Record = {"problems": len(verdicts)}
    if verdicts and with_accuracy:
        samples, right = len(verdicts[0]["correct"]), [one["correct"].count(True) for one in verdicts]
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            scores[f"pass@{k}"] = asdict(mean_score([pass_at_k(samples, count, k) for count in right]))
        if samples > 1 and all(one["majority"] is not None for one in verdicts):
            scores["majority"] = asdict(mean_score([one["majority"] for one in verdicts]))
    rewards: dict[str, list[list[float]]] = {}
    for verdict in verdicts:
        for name, values in rewards_of(verdict).items():
            rewards.setdefault(name, []).append(values)
    return scores | {name: mean_reward(groups) for name, groups in rewards.items()}
