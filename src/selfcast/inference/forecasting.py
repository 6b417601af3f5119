"""Forecasts of problems, instant or written, in one shape."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from selfcast.config.inference import AskConfig, Conditions
from selfcast.errors import SelfcastError
from selfcast.forecasts import pass_rates
from selfcast.forecasts.advice import advise
from selfcast.forecasts.format import PASS_RATE_SCALE, stated_numbers
from selfcast.forecasts.head import Head
from selfcast.forecasts.writing import ForecastWriter, Written
from selfcast.models.prompt_states import prompt_states
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.rollouts.values import Plan
from selfcast.tasks.problem import Problem

_INTERVAL = 0.9
_BUDGET_LOSS = 0.05  # the share of right solutions that pass the budget
_BUDGET_FACTOR = 2  # of the forecast length, where too few right solutions were seen to know that
_LONGEST_TOKEN = 256  # characters


@dataclass(frozen=True)
class Prediction:
    kind: str  # instant or written
    reward: float  # The expected one.
    spread: float  # The standard deviation of the problem's rewards.
    pass_rate: float | None  # This and the next three are None where the reward does not tell what is right.
    low: float | None
    high: float | None
    signal_chance: float | None  # The chance that a group has both right and wrong rollouts.
    length: int | None  # tokens in a right solution
    budget: int | None  # that few right solutions pass
    notions: list[str] | None = None
    familiar: bool | None = None  # like the problems that the head was fitted on
    texts: list[str] = field(default_factory=list)
    tokens_read: int = 0
    tokens_written: int = 0


def group_of(problem: Problem) -> int:
    """By its text, so that a problem gets the same random numbers alone as in any file."""
    return zlib.crc32((problem.whole_text + problem.setting).encode())


def checked_prompt(problem: Problem, model: FrozenModel, conditions: Conditions, written: bool) -> list[int]:
    """The solution prompt of a problem that can be forecast."""
    limit, prompter = conditions.prompt.max_tokens, model.prompter
    if not problem.text:
        raise SelfcastError("the problem is empty")
    too_long = SelfcastError(f"the prompt is longer than prompt.max_tokens = {limit}, the forecaster's limit")
    if len(problem.whole_text) > limit * _LONGEST_TOKEN:
        raise too_long
    try:
        problem.whole_text.encode()
    except UnicodeEncodeError:
        raise SelfcastError("the problem contains invalid Unicode (a lone surrogate)") from None
    if len(prompt := prompter.solution_prompt(problem)) > limit:
        raise too_long
    needed = len(prompt) + 1
    if written:
        writer = ForecastWriter(conditions, prompter)
        needed = max(needed, len(writer.prompt(problem).tokens) + writer.budget)
    if model.room_after(0, needed) < needed:
        raise SelfcastError(f"the prompt fills the model's context of {model.description.context_length} tokens")
    return prompt


def instant_predictions(
    prompts: Sequence[list[int]], model: FrozenModel, head: Head, conditions: Conditions, config: AskConfig
) -> list[Prediction]:
    states, limit = (
        prompt_states(model.policy, prompts, head.depth(model.policy.geometry.layers)).astype(float),
        conditions.max_new_tokens,
    )
    if not np.isfinite(states).all():
        raise SelfcastError("the model's output is not finite: its weights are damaged")
    predictions = []
    for prompt, forecast, familiar in zip(prompts, head.forecast(states), head.is_familiar(states), strict=True):
        low = high = None
        if forecast.belief is not None:
            low, high = pass_rates.interval(forecast.belief, _INTERVAL) if familiar else (0.0, 1.0)
        budget = head.cutoff(forecast, _BUDGET_LOSS) or round(_BUDGET_FACTOR * forecast.right_length)
        predictions.append(
            Prediction(
                "instant",
                forecast.reward,
                forecast.spread,
                forecast.pass_rate,
                low,
                high,
                forecast.signal_chance(config.group_size or conditions.samples),
                min(limit, max(1, round(forecast.right_length))),
                min(limit, max(1, budget)) if familiar else None,
                familiar=familiar,
                tokens_read=len(prompt),
            )
        )
    return predictions


def written_predictions(
    problems: Sequence[Problem], model: FrozenModel, conditions: Conditions, config: AskConfig
) -> list[Prediction | None]:
    """None where no forecast has a pass rate."""
    plans = [Plan(group_of(problem), problem, 0) for problem in problems]
    written = ForecastWriter(conditions, model.prompter).write(model.runner, plans, config.seed)
    return [_pooled(one, config.group_size or conditions.samples, conditions.max_new_tokens) for one in written]


def _pooled(written: Written, group_size: int, limit: int) -> Prediction | None:
    """Each forecast is read as so many right answers out of eight, which leaves the rate itself uncertain."""
    counts, lengths = stated_numbers(written.parsed)
    if not counts:
        return None
    advice = advise(written.parsed)
    jeffreys = np.sqrt(pass_rates.RATES * (1 - pass_rates.RATES))
    belief = pass_rates.updated(jeffreys, np.array(counts, float), np.full(len(counts), PASS_RATE_SCALE, float)).mean(0)
    rate, (low, high) = fmean(counts) / PASS_RATE_SCALE, pass_rates.interval(belief, _INTERVAL)
    return Prediction(
        "written",
        rate,
        float(np.sqrt(belief @ (pass_rates.RATES * (1 - pass_rates.RATES)))),
        rate,
        min(low, rate),
        max(high, rate),
        float(belief @ pass_rates.signal_chance(group_size)),
        round(median(lengths)) if lengths else None,
        advice.cutoff and min(limit, advice.cutoff),
        list(advice.hints),
        texts=written.texts,
        tokens_read=len(written.group.trajectories[0].prompt),
        tokens_written=written.group.tokens,
    )
