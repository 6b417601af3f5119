"""Written forecasts: sampling them, taking their advice, scoring them against the solutions, and picking experts."""

from collections.abc import Iterator, Sequence
from math import ceil

from selfcast.method.cloning import Expert, ScoredForecast, expert_text
from selfcast.method.forecast_reward import Outcome, Weights
from selfcast.method.steering import Advice, advise
from selfcast.rollouts import streams
from selfcast.rollouts.forecasts import forecast_budget, write_forecasts
from selfcast.sampling.protocol import Sampler
from selfcast.tasks.prompts import forecast_opening
from selfcast.training.groups import Forecasts, Group
from selfcast.training.setup import Setup


class ForecastWriter:
    def __init__(self, setup: Setup, sampler: Sampler) -> None:
        self._config, self._prompter, self._sampler = setup.config, setup.prompter, sampler

    def steer(self, groups: Sequence[Group]) -> None:
        """Forecast before solving, and have the groups follow the advice that is switched on."""
        switches = self._config.steering
        self._write(groups)
        for group in groups:
            full = advise(group.forecasts.parsed)
            cutoff, hints = full.cutoff if switches.cutoff else None, full.hints if switches.hints else ()
            group.advice, group.followed = Advice(full.skip and switches.gating, cutoff, hints), True

    def check(self, groups: Sequence[Group], step: int) -> None:
        """Score the forecasts, after writing those that are due. Without a graded solution there is no score."""
        settings = self._config.forecast
        groups = [group for group in groups if group.solutions.graded]
        # Where they are rationed, none is spent on a step that would otherwise need no update.
        worthwhile = settings.every == 1 or any(group.solutions.has_signal for group in groups)
        if worthwhile and (step - 1) % settings.every == 0:
            due = groups[: ceil(settings.share * len(groups))]
            self._write([group for group in due if not group.forecasts.completions])
        for group in groups:
            if group.forecasts.completions:
                self._score(group)
                if not group.advice and not self._config.instant.enabled:  # what steering would have done
                    group.advice = advise(group.forecasts.parsed)

    def experts(self, groups: Sequence[Group], step: int) -> Iterator[Expert]:
        settings, prompter = self._config.cloning, self._prompter
        for forecasts in (group.forecasts for group in groups):
            outcome = forecasts.outcome
            text = outcome and expert_text(
                forecasts.scored, outcome, settings.min_notion_reward, settings.numbers_alone
            )
            if text:
                context, cloned = (
                    prompter.encode_continuation(part.removeprefix(forecast_opening(self._config))) for part in text[:2]
                )
                cloned += [prompter.end_token] if text.complete else []
                if len(context) + len(cloned) <= forecast_budget(self._config):
                    yield Expert(step, forecasts.prompt + context, cloned)

    def _write(self, groups: Sequence[Group]) -> None:
        seeds = [(self._config.seed, streams.FORECASTS, group.place) for group in groups]
        problems = [group.problem for group in groups]
        written = write_forecasts(problems, seeds, self._config, self._prompter, self._sampler)
        for group, (prompt, completions, texts, parsed) in zip(groups, written, strict=True):
            group.forecasts = Forecasts(prompt, completions, texts, [None] * len(texts), parsed)

    def _score(self, group: Group) -> None:
        settings, forecasts = self._config.forecast, group.forecasts
        # The whole prompt, so that echoing its instructions ("final answer") is no notion either.
        outcome = Outcome(self._prompter.solution_text(group.problem), group.solutions.graded, settings.notion_rule)
        weights = Weights(settings.difficulty_weight, settings.length_weight, settings.notion_weight)
        forecasts.outcome = outcome
        forecasts.scored = [
            ScoredForecast(text, forecast, outcome.score(forecast, weights))
            for text, forecast in zip(forecasts.texts, forecasts.parsed, strict=True)
        ]
        forecasts.rewards = [one.reward.total for one in forecasts.scored]
