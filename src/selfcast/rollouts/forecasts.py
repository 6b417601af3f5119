"""Having a model write forecasts."""

from collections.abc import Sequence
from typing import NamedTuple

from selfcast.config.schema import Config
from selfcast.method.forecast import CLOSING, Forecast, forecast_schema, longest_ending, parse_forecast
from selfcast.models.distribution import Distribution
from selfcast.sampling.protocol import Completion, Form, Request, Sampler
from selfcast.tasks.problem import Problem
from selfcast.tasks.prompts import Prompter, forecast_opening


class Written(NamedTuple):
    """One problem's forecasts."""

    prompt: list[int]
    completions: list[Completion]
    texts: list[str]
    parsed: list[Forecast]


def forecast_budget(config: Config) -> int:
    return config.reasoning_tokens + longest_ending(config.max_new_tokens, config.forecast.max_notions)


def write_forecasts(
    problems: Sequence[Problem], seeds: Sequence[Sequence[int]], config: Config, prompter: Prompter, sampler: Sampler
) -> list[Written]:
    schema = forecast_schema(config.max_new_tokens, config.forecast.max_notions)
    guided = config.forecast.format == "guided"
    form = Form(config.reasoning_tokens, CLOSING, schema, prompter.end_token) if guided else None
    prompts = [prompter.encode_prompt(prompter.forecast_text(problem, config)) for problem in problems]
    requests = [
        Request(prompt, config.forecast_samples, forecast_budget(config), seed, form)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    written = []
    for prompt, completions in zip(prompts, sampler.generate(requests, Distribution.of(config.sampling)), strict=True):
        texts = [forecast_opening(config) + prompter.decode(completion.tokens) for completion in completions]
        parsed = [parse_forecast(text, config.max_new_tokens) for text in texts]
        written.append(Written(prompt, completions, texts, parsed))
    return written
