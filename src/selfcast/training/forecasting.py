"""Sampling forecasts, scoring them against the solutions, and picking the experts."""

from collections.abc import Iterator, Sequence

from selfcast.method.cloning import Expert, ScoredForecast, expert_text
from selfcast.method.forecast import CLOSING, forecast_schema, parse_forecast
from selfcast.method.forecast_reward import Outcome, Solution, Weights
from selfcast.models.distribution import Distribution
from selfcast.sampling.protocol import Completion, Form, Request, Sampler
from selfcast.tasks.prompts import forecast_opening
from selfcast.training.groups import Forecasts, Group
from selfcast.training.setup import Setup, forecast_budget

_FORECAST_STREAM = 2


class Forecaster:
    def __init__(self, setup: Setup, sampler: Sampler) -> None:
        self._config, self._prompter, self._sampler = setup.config, setup.prompter, sampler

    def add_forecasts(self, groups: Sequence[Group]) -> None:
        """Groups without one graded solution get none: there would be nothing to check them against."""
        config = self._config
        groups = [group for group in groups if any(reward is not None for reward in group.solutions.rewards)]
        schema = forecast_schema(config.max_new_tokens, config.forecast.max_notions)
        guided = config.forecast.format == "guided"
        form = Form(config.reasoning_tokens, CLOSING, schema, self._prompter.end_token) if guided else None
        prompts = [
            self._prompter.encode_prompt(self._prompter.forecast_text(group.problem, config)) for group in groups
        ]
        requests = [
            Request(
                prompt,
                config.forecast_samples,
                forecast_budget(config),
                (config.seed, _FORECAST_STREAM, group.place),
                form,
            )
            for group, prompt in zip(groups, prompts, strict=True)
        ]
        sampled = self._sampler.generate(requests, Distribution.of(config.sampling))
        for group, prompt, completions in zip(groups, prompts, sampled, strict=True):
            group.forecasts = self._score(group, prompt, completions)

    def experts(self, groups: Sequence[Group], step: int) -> Iterator[Expert]:
        settings, prompter = self._config.cloning, self._prompter
        for forecasts in filter(None, (group.forecasts for group in groups)):
            text = expert_text(forecasts.scored, forecasts.outcome, settings.min_notion_reward, settings.numbers_alone)
            if text:
                context, cloned = (
                    prompter.encode_continuation(part.removeprefix(forecast_opening(self._config))) for part in text[:2]
                )
                cloned += [prompter.end_token] if text.complete else []
                if len(context) + len(cloned) <= forecast_budget(self._config):
                    yield Expert(step, forecasts.prompt + context, cloned)

    def _score(self, group: Group, prompt: list[int], completions: list[Completion]) -> Forecasts:
        settings, solutions = self._config.forecast, group.solutions
        graded = [
            Solution(text, len(completion.tokens), judgement.correct)
            for text, completion, judgement in zip(
                solutions.texts, solutions.completions, solutions.judgements, strict=True
            )
            if judgement.reward is not None
        ]
        # The whole prompt, so that echoing its instructions ("final answer") is no notion either.
        outcome = Outcome(self._prompter.solution_text(group.problem), graded, settings.notion_rule)
        weights = Weights(settings.difficulty_weight, settings.length_weight, settings.notion_weight)
        scored = []
        for completion in completions:
            text = forecast_opening(self._config) + self._prompter.decode(completion.tokens)
            forecast = parse_forecast(text, self._config.max_new_tokens)
            scored.append(ScoredForecast(text, forecast, outcome.score(forecast, weights)))
        return Forecasts(prompt, completions, [one.reward.total for one in scored], scored, outcome)
