"""Training written forecasts: checking them against the solutions, and cloning the best."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil
from typing import Any

from selfcast.config.schema import Config
from selfcast.forecasts.cloning import Expert, ScoredForecast, expert_text, refill
from selfcast.forecasts.reward import Outcome, Solution, Weights
from selfcast.forecasts.steering import foreseen
from selfcast.forecasts.writing import ForecastWriter, Written
from selfcast.learning.examples import Example
from selfcast.learning.learner import Learner
from selfcast.rollouts.runner import Runner
from selfcast.rollouts.values import Group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    """One problem's forecasts, with their rewards."""

    group: Group
    scored: list[ScoredForecast]
    outcome: Outcome


class ForecastTraining:
    def __init__(self, config: Config, writer: ForecastWriter, runner: Runner, learner: Learner) -> None:
        self._config, self._writer, self._runner, self._learner = config, writer, runner, learner
        self._experts: list[Expert] = []
        self._has_explained = False

    def check(self, batch: Sequence[Group], step: int) -> list[Checked]:
        """Write the forecasts that are due, and reward them. Without a graded solution there is no reward."""
        config, settings = self._config, self._config.forecast
        if not settings.enabled or not self._can_be_checked():
            return []
        groups = [group for group in batch if group.graded]
        written = {group.id: early for group in groups if (early := foreseen(group.plan).written)}
        # Skip occasional forecasts when no group has signal: they alone would cause an update.
        worthwhile = settings.every == 1 or any(group.has_signal for group in groups)
        if worthwhile and (step - 1) % settings.every == 0:
            # A pass rate cannot be checked against a rollout or two.
            whole = [group for group in groups if group.plan.rollouts >= config.samples]
            due = [group.plan for group in whole[: ceil(settings.share * len(whole))] if group.id not in written]
            written |= {one.group.id: one for one in self._writer.write(self._runner, due, config.seed)}
        return [self._checked(written[group.id], group) for group in groups if group.id in written]

    def clone(self, checked: Sequence[Checked], step: int, lr: float) -> tuple[int | None, int]:
        """Returns how many experts were trained on, and how many of those updates were skipped."""
        settings = self._config.cloning
        if not (self._config.forecast.enabled and settings.enabled):
            return None, 0
        new = self._new_experts(checked, step)
        experts, self._experts = refill(self._experts, new, step, settings.buffer, settings.max_age)
        examples = [Example(expert.prompt, expert.response) for expert in experts]
        return len(experts), self._learner.imitate(examples, lr, settings.updates).skipped_updates

    def state_dict(self) -> dict[str, Any]:
        return {"experts": [vars(expert) for expert in self._experts]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._experts = [Expert(**expert) for expert in state["experts"]]

    def _can_be_checked(self) -> bool:
        if not self._runner.knows_correctness and not self._has_explained:
            self._has_explained = True
            log.warning(
                "Written forecasts are off, as the reward does not tell which rollouts are right. "
                "To train them, set reward.judge or reward.correct_at."
            )
        return self._runner.knows_correctness

    def _checked(self, written: Written, solved: Group) -> Checked:
        settings = self._config.forecast
        solutions = [Solution(one.written, len(one.tokens), bool(one.correct)) for one in solved.graded]
        # The whole prompt counts as stated, so that echoing its instructions ("final answer") names no notion.
        outcome = Outcome(self._runner.prompter.solution_text(solved.plan.problem), solutions, settings.notion_rule)
        weights = Weights(settings.difficulty_weight, settings.length_weight, settings.notion_weight)
        scored = [
            ScoredForecast(text, forecast, outcome.score(forecast, weights))
            for text, forecast in zip(written.texts, written.parsed, strict=True)
        ]
        trajectories = tuple(
            replace(trajectory, reward=one.reward.total, rewards=asdict(one.reward))
            for trajectory, one in zip(written.group.trajectories, scored, strict=True)
        )
        return Checked(Group(written.group.plan, trajectories), scored, outcome)

    def _new_experts(self, checked: Sequence[Checked], step: int) -> Iterator[Expert]:
        settings, prompter = self._config.cloning, self._runner.prompter
        for one in checked:
            if text := expert_text(one.scored, one.outcome, settings.min_notion_reward, settings.numbers_alone):
                first = one.group.trajectories[0]
                opening = one.scored[0].text.removesuffix(first.text)  # The prompt has written this already.
                context, cloned = (prompter.encode_continuation(part.removeprefix(opening)) for part in text[:2])
                cloned += [prompter.end_token] if text.complete else []
                if len(context) + len(cloned) <= self._writer.budget:
                    yield Expert(step, [*first.prompt, *context], cloned)
