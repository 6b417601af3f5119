"""Which problems a step samples: the next in the stream, or those that the instant forecast expects most of."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from selfcast.distributed import ranks
from selfcast.method.instant import Head, InstantForecast, Observation, fit_head
from selfcast.method.steering import Advice
from selfcast.models.prefix_tree import shared_length
from selfcast.runs.folder import Metrics
from selfcast.training.groups import Group
from selfcast.training.progress import Progress
from selfcast.training.setup import Setup

States = Callable[[Sequence[Sequence[int]]], NDArray[np.float32]]  # prompts -> a hidden state each

_MEMORY_STEPS, _MEMORY_OUTCOMES = 40, 1024
# Read for each token that the last step generated. On CPU that takes under a tenth of a step.
_POOL_TOKENS = 0.75


class Chooser:
    def __init__(self, setup: Setup, states: States, progress: Progress) -> None:
        self._config, self._settings = setup.config, setup.config.instant
        self._prompter, self._problems = setup.prompter, setup.splits.training
        self._states, self._progress = states, progress
        self._seconds = 0.0
        self.head = self._fit()

    @property
    def trusted(self) -> bool:
        return self.head is not None and self.head.beats_chance(self._settings.trust_at)

    def next_groups(self) -> list[Group]:
        settings, size = self._settings, self._config.problems_per_step
        if not settings.enabled:
            groups = self._draw(size)
        else:
            started = time.perf_counter()
            if self.trusted:
                groups = self._choose(self._affordable(self._draw(size * settings.pool)))
            else:
                groups = self._opening_batch() if self._progress.step <= settings.opening_steps else self._draw(size)
                self._forecast(groups)
            self._seconds += time.perf_counter() - started
        self._progress.problems_seen += len(groups)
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

    def _draw(self, count: int) -> list[Group]:
        """The stream is shuffled, so any first few of these are a random sample. Those not chosen return next epoch."""
        indices = self._progress.next_indices(len(self._problems), count, self._config.seed)
        keys = self._problems.entries["key"]
        return [Group(place, self._problems[index], int(keys[index])) for place, index in indices.items()]

    def _opening_batch(self) -> list[Group]:
        """The head can learn only from problems that differ in outcome, and short ones are more often within reach."""
        size = self._config.problems_per_step
        candidates, random = self._draw(size * self._settings.pool), size - size // 2
        by_length = sorted(candidates[random:], key=lambda group: len(self._prompt(group)))
        return [*candidates[:random], *islice(_new_problems(by_length, candidates[:random]), size // 2)]

    def _affordable(self, candidates: list[Group]) -> list[Group]:
        """Long prompts with short solutions get a smaller pool. What all prompts share is read only once."""
        observations = self._progress.memory.observations
        generated = sum(one.samples * one.mean_length for one in observations if one.step == observations[-1].step)
        prompts = [self._prompt(group) for group in candidates]
        shared = shared_length(min(prompts), max(prompts))
        fitting = int((np.cumsum([len(prompt) - shared for prompt in prompts]) <= _POOL_TOKENS * generated).sum())
        return candidates[: max(fitting, self._config.problems_per_step)]

    def _prompt(self, group: Group) -> list[int]:
        group.solutions.prompt = group.solutions.prompt or self._prompter.solution_prompt(group.problem)
        return group.solutions.prompt

    def _forecast(self, groups: Sequence[Group]) -> list[InstantForecast]:
        states = self._states([self._prompt(group) for group in groups])
        shifts = np.array([self._progress.memory.own_shifts.get(group.key, 0.0) for group in groups])
        forecasts = self.head.forecast(states.astype(float), shifts) if self.head else []
        for group, state, forecast in zip_longest(groups, states, forecasts):
            group.state, group.instant = state.copy(), forecast
        return forecasts

    def _choose(self, candidates: list[Group]) -> list[Group]:
        """The audited problems, then those with the most expected signal per expected token."""
        assert self.head
        settings, samples, size = self._settings, self._config.samples, self._config.problems_per_step
        strengths, worth = {}, {}
        for group, forecast in zip(candidates, self._forecast(candidates), strict=True):
            skip = forecast.signal_chance(samples) < settings.gate_below
            group.advice = Advice(skip, self.head.cutoff(forecast, settings.cutoff_loss))
            strengths[group.place] = forecast.strength(samples)
            if not skip:
                tokens = len(self._prompt(group)) + samples * forecast.mean_length
                worth[group.place] = strengths[group.place] / tokens
        batch = candidates[: self._audit_count()]
        ranked = sorted((group for group in candidates if group.place in worth), key=lambda group: -worth[group.place])
        wanted = settings.signal * size * fmean(strengths.values())
        for group in islice(_new_problems(ranked, batch), max(0, size - len(batch))):
            if sum(strengths[chosen.place] for chosen in batch) >= wanted:
                break
            group.followed = True
            batch.append(group)
        return batch

    def _audit_count(self) -> int:
        """A fraction of a problem is carried over to later steps, but no step is left without one."""
        per_step, step = self._settings.audit_share * self._config.problems_per_step, self._progress.step
        return max(1, int(per_step * step) - int(per_step * (step - 1)))

    def _observe(self, group: Group) -> Observation:
        return Observation.of(
            group.solutions.graded,
            group.solutions.has_signal,
            self._progress.step,
            uncut=group.cutoff is None,
            own_shift=self._progress.memory.own_shifts.get(group.key, 0.0),
        )

    def _fit(self) -> Head | None:
        memory = self._progress.memory
        # By one rank for all: machines that round otherwise would come to choose other problems.
        return ranks.lead(lambda: fit_head(np.array(memory.states, float), memory.observations, self._config.samples))


def _new_problems(groups: Iterable[Group], batch: Sequence[Group]) -> Iterator[Group]:
    """A small data set comes round more than once in a pool."""
    keys = {group.key for group in batch}
    for group in groups:
        if group.key not in keys:
            keys.add(group.key)
            yield group
