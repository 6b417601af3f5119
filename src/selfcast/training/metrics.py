"""The figures of a step. docs/runs.md defines each."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from selfcast.method.forecast import PASS_RATE_SCALE
from selfcast.runs.folder import Metrics
from selfcast.training.groups import Group


def solution_metrics(groups: Sequence[Group]) -> Metrics:
    """Over every sampled group, so that dynamic sampling does not flatter them."""
    solutions = [group.solutions for group in groups]
    completions = [completion for one in solutions for completion in one.completions]
    rewards = [reward for one in solutions for reward in one.rewards]
    return {
        "reward": _mean(reward for reward in rewards if reward is not None),
        "signal_share": _mean(one.has_signal for one in solutions),
        "accuracy": _mean(judgement.correct for one in solutions for judgement in one.judgements),
        "length": _mean(len(completion.tokens) for completion in completions),
        "cut_off_share": _mean(completion.stop == "length" for completion in completions),
        "ungraded_share": _mean(reward is None for reward in rewards),
    }


def forecast_metrics(groups: Sequence[Group]) -> Metrics:
    forecasts = [group.forecasts for group in groups if group.forecasts]
    if not forecasts:
        return {}
    scored = [one for group in forecasts for one in group.scored]
    metrics = {
        "meta_reward": _mean(one.reward.total for one in scored),
        "forecast_valid": _mean(one.forecast.valid for one in scored),
        "difficulty_reward": _mean(one.reward.difficulty for one in scored),
        "length_reward": _mean(one.reward.length for one in scored),
        "notion_reward": _mean(one.reward.notion for one in scored),
        "forecast_signal_share": _mean(group.has_signal for group in forecasts),
    }
    pairs = [
        (one.forecast.pass_rate / PASS_RATE_SCALE, group.outcome.pass_rate)
        for group in forecasts
        for one in group.scored
        if one.forecast.pass_rate is not None
    ]
    if pairs:
        best_constant = median(actual for _, actual in pairs)
        metrics["pass_rate_error"] = _mean(abs(forecast - actual) for forecast, actual in pairs)
        metrics["constant_pass_rate_error"] = _mean(abs(best_constant - actual) for _, actual in pairs)
    return metrics


def evaluation_metrics(groups: Sequence[Group]) -> Metrics:
    metrics = solution_metrics(groups)
    return {f"eval_{name}": metrics[name] for name in ("accuracy", "length", "cut_off_share", "ungraded_share")}


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])
