"""Sampling and grading solutions."""

from collections.abc import Sequence

from selfcast.method.advantages import overlong_penalty
from selfcast.models.distribution import Distribution
from selfcast.sampling.protocol import Request, Sampler
from selfcast.tasks.rewards import Attempt, Judge
from selfcast.training.groups import Group
from selfcast.training.setup import Setup

_TRAINING_STREAM, _EVALUATION_STREAM, _LATER_STREAM = 0, 1, 3
_WORTH_MORE = 0.3  # the chance of signal at which a group gets the rest of its samples


class Solver:
    def __init__(self, setup: Setup, sampler: Sampler, judge: Judge) -> None:
        self._config, self._prompter, self._held_out = setup.config, setup.prompter, setup.splits.held_out
        self._context = setup.model.context_length
        self._sampler, self._judge = sampler, judge

    def solve(self, groups: Sequence[Group]) -> None:
        """Give each group its solutions, within the advice that it follows."""
        config, distribution = self._config, Distribution.of(self._config.sampling)
        first = min(config.instant.first_samples or config.samples, config.samples)
        groups = [group for group in groups if not group.gated]
        counts = [first if group.followed and group.instant else config.samples for group in groups]
        self._add_solutions(groups, counts, distribution, _TRAINING_STREAM)
        if promising := [group for group in groups if self._deserves_more(group)]:
            self._add_solutions(promising, [config.samples - first] * len(promising), distribution, _LATER_STREAM)

    def held_out(self) -> list[Group]:
        groups, settings = [Group(*numbered) for numbered in enumerate(self._held_out)], self._config.eval
        self._add_solutions(
            groups, [settings.samples] * len(groups), Distribution(settings.temperature), _EVALUATION_STREAM
        )
        return groups

    def _deserves_more(self, group: Group) -> bool:
        solutions = group.solutions
        more = self._config.samples - len(solutions.completions)
        if not more or not group.instant:
            return False
        right = sum(solution.correct for solution in solutions.graded)
        return solutions.has_signal or group.instant.change_chance(right, len(solutions.graded), more) >= _WORTH_MORE

    def _add_solutions(
        self, groups: Sequence[Group], counts: Sequence[int], distribution: Distribution, stream: int
    ) -> None:
        limit = self._config.max_new_tokens
        requests = []
        for group, count in zip(groups, counts, strict=True):
            group.solutions.prompt = self._prompt(group)
            budget = min(limit, group.cutoff or limit)
            requests.append(Request(group.solutions.prompt, count, budget, (self._config.seed, stream, group.place)))
        sampled = self._sampler.generate(requests, distribution)
        pairs = [(group, one) for group, completions in zip(groups, sampled, strict=True) for one in completions]
        attempts = [
            Attempt(group.problem, self._prompter.decode(one.tokens), one.tokens, one.stop != "end")
            for group, one in pairs
        ]
        judgements = self._judge(attempts) if attempts else []
        for (group, completion), attempt, judgement in zip(pairs, attempts, judgements, strict=True):
            if completion.stop == "length" and len(completion.tokens) < limit:
                completion.stop = "cutoff"
            penalty = overlong_penalty(len(completion.tokens), limit, self._config.reward.overlong_tokens)
            reward = None if judgement.reward is None else judgement.reward - penalty
            group.solutions.add(completion, attempt.text, judgement, reward)

    def _prompt(self, group: Group) -> list[int]:
        prompt = self._prompter.solution_prompt(group.problem, group.hints)
        if self._context and len(prompt) + self._config.max_new_tokens > self._context:  # no room for the hints
            return self._prompter.solution_prompt(group.problem)
        return prompt
