"""Which problems a step samples: the next in the stream, or those that the instant forecast expects most of."""

import time
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from selfcast.method.instant import Head, Observation, fit_head
from selfcast.method.pass_rates import strength
from selfcast.method.steering import Advice
from selfcast.runs.folder import Metrics
from selfcast.training.groups import Group
from selfcast.training.progress import Progress
from selfcast.training.setup import Setup

States = Callable[[Sequence[Sequence[int]]], NDArray[np.float32]]  # prompts -> a hidden state each

_MEMORY_STEPS, _MEMORY_OUTCOMES = 40, 1024


class Chooser:
    def __init__(self, setup: Setup, states: States, progress: Progress) -> None:
        self._config, self._settings = setup.config, setup.config.instant
        self._prompter, self._problems = setup.prompter, setup.splits.training
        self._states, self._progress = states, progress
        self._seconds = 0.0
        self.head = self._fit()

    @property
    def trusted(self) -> bool:
        return self.head is not None and bool(self.head.evidence >= self._settings.trust_at)

    def next_groups(self) -> list[Group]:
        config, progress = self._config, self._progress
        count = config.problems_per_step * (self._settings.pool if self.trusted else 1)
        indices = progress.next_indices(len(self._problems), count, config.seed)
        groups = [
            Group(place, self._problems[index], int(self._problems.entries["key"][index]))
            for place, index in indices.items()
        ]
        if self._settings.enabled:
            started = time.perf_counter()
            groups = self._forecast_and_choose(groups)
            self._seconds += time.perf_counter() - started
        progress.problems_seen += len(groups)
        return groups

    def learn(self, groups: Sequence[Group]) -> Metrics:
        """Refit the head with this step's outcomes."""
        if not self._settings.enabled:
            return {}
        started, memory, was_trusted = time.perf_counter(), self._progress.memory, self.trusted
        graded = [group for group in groups if group.solutions.graded]
        for group in graded:
            observation = self._observe(group)
            memory.observations.append(observation)
            memory.states.append(group.state)
            if group.instant:
                memory.own_shifts[group.key] = group.instant.shift_after(observation)
        recent = sum(self._progress.step - one.step < _MEMORY_STEPS for one in memory.observations)
        stale = len(memory.observations) - min(recent, _MEMORY_OUTCOMES)
        del memory.observations[:stale], memory.states[:stale]
        self.head = self._fit()
        seconds, self._seconds = self._seconds + time.perf_counter() - started, 0.0
        evidence = float(self.head.evidence) if self.head else 0.0
        return {"trusted": was_trusted, "forecast_evidence": evidence, "instant_seconds": seconds}

    def _forecast_and_choose(self, candidates: list[Group]) -> list[Group]:
        settings, samples = self._settings, self._config.samples
        prompts = [self._prompter.solution_prompt(group.problem) for group in candidates]
        states = self._states(prompts)
        for group, state in zip(candidates, states, strict=True):
            group.state = state
        if self.head is None:
            return candidates
        shifts = np.array([self._progress.memory.own_shifts.get(group.key, 0.0) for group in candidates])
        forecasts = self.head.forecast(states.astype(float), shifts)
        for group, forecast in zip(candidates, forecasts, strict=True):
            group.instant = forecast
        if not self.trusted:
            return candidates

        for group, forecast in zip(candidates, forecasts, strict=True):
            skip = forecast.signal_chance(samples) < settings.gate_below
            group.advice = Advice(skip, self.head.cutoff(forecast, settings.cutoff_loss))
        # The stream is shuffled, so its first problems are a random sample.
        audited = self._audit_count()
        strengths = [forecast.strength(samples) for forecast in forecasts]
        tokens = [len(prompt) + samples * one.mean_length for prompt, one in zip(prompts, forecasts, strict=True)]
        ranked = sorted(range(audited, len(candidates)), key=lambda at: -strengths[at] / tokens[at])
        chosen = list(range(audited))
        wanted = settings.signal * self._config.problems_per_step * fmean(strengths) if settings.signal else np.inf
        for at in ranked:
            if len(chosen) >= self._config.problems_per_step or sum(strengths[index] for index in chosen) >= wanted:
                break
            group = candidates[at]
            if not (group.advice and group.advice.skip) and all(candidates[index].key != group.key for index in chosen):
                group.followed = True
                chosen.append(at)
        return [candidates[at] for at in chosen]

    def _audit_count(self) -> int:
        """A fraction of a problem is carried over to later steps, but no step is left without one."""
        per_step, step = self._settings.audit_share * self._config.problems_per_step, self._progress.step
        return max(1, int(per_step * step) - int(per_step * (step - 1)))

    def _observe(self, group: Group) -> Observation:
        solutions = group.solutions.graded
        right = [solution.length for solution in solutions if solution.correct]
        # Rewards can differ among solutions that are all right or all wrong.
        mixed = strength(len(right), len(solutions)) or 1.0
        return Observation(
            step=self._progress.step,
            samples=len(solutions),
            right_lengths=right,
            mean_length=fmean(solution.length for solution in solutions),
            strength=mixed if group.solutions.has_signal else 0.0,
            uncut=group.cutoff is None,
            own_shift=self._progress.memory.own_shifts.get(group.key, 0.0),
        )

    def _fit(self) -> Head | None:
        memory = self._progress.memory
        return fit_head(np.array(memory.states, float), memory.observations, self._config.samples)
