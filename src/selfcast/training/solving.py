"""Sampling and grading solutions."""

from collections.abc import Mapping
from itertools import islice

from selfcast.method.advantages import overlong_penalty
from selfcast.models.distribution import Distribution
from selfcast.sampling.protocol import Request, Sampler
from selfcast.tasks.problem import Problem
from selfcast.tasks.rewards import Attempt, Judge
from selfcast.training.groups import Group, Solutions
from selfcast.training.progress import Progress
from selfcast.training.setup import Setup

_TRAINING_STREAM, _EVALUATION_STREAM = 0, 1


class Solver:
    def __init__(self, setup: Setup, sampler: Sampler, judge: Judge) -> None:
        self._config, self._prompter, self._splits = setup.config, setup.prompter, setup.splits
        self._sampler, self._judge = sampler, judge

    def next_batch(self, progress: Progress) -> list[Group]:
        """Solve the next problems. Dynamic sampling goes on until enough groups have signal, and keeps those."""
        config = self._config
        distribution = Distribution.of(config.sampling)
        groups: list[Group] = []
        for _ in range(config.dynamic_sampling.max_rounds):
            problems = progress.next_problems(self._splits.training, config.problems_per_step, config.seed)
            groups += self._solve(problems, config.samples, distribution, _TRAINING_STREAM)
            if not config.dynamic_sampling.enabled:
                break
            useful = [group.place for group in groups if group.solutions.has_signal][: config.problems_per_step]
            for group in groups:
                group.kept = group.place in useful
            if len(useful) == config.problems_per_step:
                break
        return groups

    def held_out(self) -> list[Group]:
        problems, settings = dict(enumerate(self._splits.held_out)), self._config.eval
        return self._solve(problems, settings.samples, Distribution(settings.temperature), _EVALUATION_STREAM)

    def _solve(
        self, problems: Mapping[int, Problem], samples: int, distribution: Distribution, stream: int
    ) -> list[Group]:
        limit, prompter = self._config.max_new_tokens, self._prompter
        prompts = {place: prompter.solution_prompt(problem) for place, problem in problems.items()}
        requests = [
            Request(prompt, samples, limit, (self._config.seed, stream, place)) for place, prompt in prompts.items()
        ]
        sampled = dict(zip(problems, self._sampler.generate(requests, distribution), strict=True))
        attempts = [
            Attempt(problems[place], prompter.decode(completion.tokens), completion.tokens, completion.stop != "end")
            for place, completions in sampled.items()
            for completion in completions
        ]
        judged = zip(attempts, self._judge(attempts), strict=True)
        groups = []
        for place, completions in sampled.items():
            own = list(islice(judged, len(completions)))
            rewards = [self._penalised(judgement.reward, len(attempt.tokens)) for attempt, judgement in own]
            texts, judgements = [attempt.text for attempt, _ in own], [judgement for _, judgement in own]
            groups.append(
                Group(place, problems[place], Solutions(prompts[place], completions, rewards, texts, judgements))
            )
        return groups

    def _penalised(self, reward: float | None, length: int) -> float | None:
        penalty = overlong_penalty(length, self._config.max_new_tokens, self._config.reward.overlong_tokens)
        return None if reward is None else reward - penalty
