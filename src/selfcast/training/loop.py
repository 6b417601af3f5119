"""The training loop, the same for every method and every number of ranks."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from selfcast import progress
from selfcast.config.schema import Config
from selfcast.forecasts.baseline import written_advantages
from selfcast.forecasts.training import ForecastTraining
from selfcast.learning.learner import Learner
from selfcast.learning.optimizer import learning_rate
from selfcast.method.advantages import Advantage
from selfcast.method.selectors import Selector
from selfcast.models.distribution import Distribution
from selfcast.rewards.judge import Judge
from selfcast.rollouts.runner import Purpose, Runner, Sampling
from selfcast.rollouts.values import Group, Plan
from selfcast.runs.folder import Metrics
from selfcast.tasks.problem import Problem
from selfcast.training.backlog import Backlog
from selfcast.training.examples import to_examples
from selfcast.training.recording import Recorder, evaluation_metrics, rollout_metrics
from selfcast.training.saving import Saver


@dataclass(frozen=True)
class Trainer:
    config: Config
    held_out: Sequence[Problem]
    selector: Selector
    runner: Runner
    backlog: Backlog
    judge: Judge
    advantage: Advantage
    learner: Learner
    forecasts: ForecastTraining
    recorder: Recorder
    saver: Saver

    def run(self) -> None:
        """Train until the last step, or until a listener stops the run."""
        config, recorder, stops = self.config, self.recorder, False
        self.saver.keep_best(recorder.step, recorder.history)  # A kill may have come just before this was done.
        if self.held_out and not recorder.step:
            stops = self._record(self.evaluate(in_full=True))
        while not stops and (recorder.step < config.steps or recorder.pending):
            if not recorder.pending:  # A run that was stopped in an evaluation goes on with that.
                self.step(recorder.step + 1)
            stops = self._record(self.evaluate() if self.held_out and self._is_due(config.eval.every) else {})

    def step(self, step: int) -> None:
        config, selector, lr = self.config, self.selector, learning_rate(self.config, step)
        distribution = replace(Distribution.of(config.sampling), rounded=config.sampler.rounded)
        sampling = self._sampling(Purpose.SOLUTIONS, distribution)
        with self.saver.protecting("step"):
            started = time.perf_counter()
            self.recorder.begin(step)
            groups = self._rewarded_groups(step, sampling)
            while not selector.is_full(groups):
                groups += self._rewarded_groups(step, sampling)
            batch = selector.keep(groups)
            with progress.phase("forecasts"):
                checked = self.forecasts.check(batch, step)
            self.runner.release()
            observed = dict(selector.observe(step, groups) or {})
            observed["carried_groups"] = self.backlog.carried if config.sampler.carry_steps else None
            self.backlog.look_ahead(step + 1, selector.plan, sampling)

            examples = to_examples(batch, self.advantage, config)
            examples += to_examples([one.group for one in checked], written_advantages, config)
            update = self.learner.reinforce(examples, lr)

        metrics = asdict(update) | {"lr": lr} | observed
        metrics["cloned"], skipped = self.forecasts.clone(checked, step, lr)
        metrics["skipped_updates"] += skipped
        self.recorder.finish(groups, batch, examples, checked, metrics, started)
        if self.backlog.is_in_flight:
            with self.saver.protecting("sampling ahead"), self.recorder.timing():
                self.backlog.land()

    def evaluate(self, in_full: bool = False) -> Metrics:
        settings = self.config.eval
        plans = [Plan(index, problem, settings.samples) for index, problem in enumerate(self.held_out)]
        sampling = self._sampling(Purpose.EVALUATION, Distribution(settings.temperature))
        with self.saver.protecting("evaluation"), progress.phase("evaluating"):
            groups = self.runner.run(plans, sampling, self.judge)
        return (rollout_metrics(groups) if in_full else {}) | evaluation_metrics(groups)

    def _rewarded_groups(self, step: int, sampling: Sampling) -> list[Group]:
        if not self.backlog.is_used:
            return self.runner.run(self.selector.plan(step), sampling, self.judge)
        with self.runner.judging_early(self.judge) as finished:
            groups = self.backlog.take(step, self.selector.plan, sampling, finished)
            return self.runner.reward(groups, self.judge, sampling.penalty)

    def _record(self, evaluation: Metrics) -> bool:
        """Returns whether a listener stops the run."""
        recorder = self.recorder
        recorder.append(evaluation)
        if recorder.step and self._is_due(self.config.checkpoint.every):
            self._save()
        elif evaluation:
            self.saver.keep_best(recorder.step, recorder.history)
        return recorder.announce(self._save)

    def _save(self) -> None:
        self.saver.save()
        self.saver.keep_best(self.recorder.step, self.recorder.history)

    def _sampling(self, purpose: Purpose, distribution: Distribution) -> Sampling:
        config = self.config
        sampling = Sampling.of(config.sampling, config.seed, purpose, config.max_new_tokens)
        return replace(sampling, distribution=distribution, overlong_tokens=config.reward.overlong_tokens)

    def _is_due(self, every: int) -> bool:
        return self.recorder.step == self.config.steps or (every > 0 and self.recorder.step % every == 0)
