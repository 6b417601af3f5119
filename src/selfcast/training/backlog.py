"""Groups that are sampled before the step that trains on them, so that no step waits for long.

Rollouts that are far longer than the others go on in the next step. And a server can sample the next step during the
update. Either way a token keeps the log-probability that it was drawn with, for the importance weights.
Every group is trained on in the end, so long rollouts count as much as short ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, Literal

import numpy as np

from selfcast import progress
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.method.selectors import Problems
from selfcast.rollouts.flight import Flight, Underway
from selfcast.rollouts.runner import Finished, Runner
from selfcast.rollouts.settings import Sampling
from selfcast.rollouts.values import Group, Plan
from selfcast.training.packing import packed, unpacked

_FINISHING = 0.9  # A pass lasts until this share of recent rollouts would have ended. The others must be read again.
_RECENT = 1024

Planning = Callable[[int], Sequence[Plan]]


class Backlog:
    def __init__(self, config: Config, problems: Problems, runner: Runner) -> None:
        self._config, self._problems, self._runner = config, problems, runner
        self._groups: list[Underway] = []
        self._stage: Literal["open", "planned", "sampled"] = "open"  # It is how far the next step's pass has come.
        self._lengths: list[int] = []
        self._flight: Flight | None = None

    @property
    def is_used(self) -> bool:
        """A resumed run may have groups left although it has turned both settings off."""
        return bool(self._config.sampler.carry_steps or self._config.sampler.ahead or self._groups)

    @property
    def carried(self) -> int:
        return len(self._groups)

    def take(self, step: int, plan: Planning, sampling: Sampling, early: Finished) -> list[Group]:
        """The groups that are finished after this step's pass, without rewards. `early` gets those that finish now."""
        arrived: dict[int, Group] = {}

        def arrive(at: int, one: Underway) -> None:
            if one.is_finished:
                arrived[at] = self._runner.group(one, sampling)
                early(arrived[at])

        if self._stage == "open":
            self._add(plan(step), sampling)
        while self._stage != "sampled" or self._must_go_on(step):
            self._flight = self._fly(step, sampling)
            self.land(arrive)
        finished = {at: one for at, one in enumerate(self._groups) if one.is_finished}
        self._groups, self._stage = [one for one in self._groups if not one.is_finished], "open"
        groups = [arrived.get(at) or self._runner.group(one, sampling) for at, one in finished.items()]
        lengths = (len(one.tokens) for group in groups for one in group.trajectories)
        self._lengths = [*self._lengths, *lengths][-_RECENT:]
        return groups

    def look_ahead(self, step: int, plan: Planning, sampling: Sampling) -> None:
        """Begin the pass of `step`, before the update of the step before it. `land` ends it."""
        if self._config.sampler.ahead and step <= self._config.steps:
            self._add(plan(step), sampling)
            self._flight = self._fly(step, sampling)
            if self._config.sampler.engine == "vllm-server":
                self._flight.launch()
            else:  # The learner is about to change this engine's weights, or needs its memory.
                self.land()
                self._runner.release()

    @property
    def is_in_flight(self) -> bool:
        return self._flight is not None

    @progress.phase("sampling")
    def land(self, arrive: Callable[[int, Underway], None] | None = None) -> None:
        assert self._flight
        self._groups, self._stage, self._flight = self._flight.land(arrive), "sampled", None

    def state_dict(self) -> dict[str, Any]:
        """Problems are found again by their index."""
        state: dict[str, Any] = {"stage": self._stage, "lengths": self._lengths}
        groups = [replace(one, plan=replace(one.plan, problem=None)) for one in self._groups]  # type: ignore[arg-type]
        state["groups"] = packed(groups, state)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stage, self._lengths, dataset = state["stage"], state["lengths"], self._problems.dataset
        groups = unpacked(state["groups"], state)
        self._groups = [replace(one, plan=replace(one.plan, problem=dataset[one.plan.index])) for one in groups]

    def _add(self, plans: Sequence[Plan], sampling: Sampling) -> None:
        if self._config.selector and any(plan.problem != self._problems.dataset[plan.index] for plan in plans):
            raise SelfcastError("a selector that changes a plan's problem needs sampler.carry_steps=0 and no ahead")
        self._groups, self._stage = [*self._groups, *self._runner.underway(plans, sampling)], "planned"

    def _fly(self, step: int, sampling: Sampling) -> Flight:
        return self._runner.fly(self._groups, sampling, self._most_tokens(step, sampling.limit))

    def _most_tokens(self, step: int, limit: int) -> int | None:
        """It goes by counts alone, so ranks, engines and kills do not change it. Any rollout is done in time."""
        if step == self._config.steps or not self._lengths:
            return None
        return max(ceil(limit / (self._config.sampler.carry_steps + 1)), ceil(np.quantile(self._lengths, _FINISHING)))

    def _must_go_on(self, step: int) -> bool:
        """A step needs something to train on, and the last leaves nothing over."""
        finished = [one.is_finished for one in self._groups if one.plan.rollouts]
        return not all(finished) and (step == self._config.steps or not any(finished))
