"""How a batch of plans is sampled."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from selfcast.config.sampler import SamplingConfig
from selfcast.models.distribution import Distribution
from selfcast.rollouts.values import Trajectory
from selfcast.sampling.protocol import Form


class Purpose(IntEnum):
    """What a group's random numbers are for. Different purposes share none."""

    SOLUTIONS = 0
    EVALUATION = 1
    FORECASTS = 2
    CONTINUATIONS = 3
    FITTING = 4
    THINNING = 5


@dataclass(frozen=True)
class Sampling:
    seed: int
    purpose: Purpose
    distribution: Distribution
    limit: int  # The most tokens in a rollout.
    form: Form | None = None
    overlong_tokens: int = 0  # DAPO's penalty grows from 0 to 1 over so many tokens before the limit.
    stop: tuple[str, ...] = ()  # A rollout ends once it has written one of these strings.
    stop_loops: bool = False

    @classmethod
    def of(cls, settings: SamplingConfig, seed: int, purpose: Purpose, limit: int) -> Self:
        stop = tuple(settings.stop)
        return cls(seed, purpose, Distribution.of(settings), limit, stop=stop, stop_loops=settings.stop_loops)

    def penalty(self, trajectory: Trajectory) -> float:
        """A loop would have reached the limit."""
        ramp, length = self.overlong_tokens, self.limit if trajectory.stop == "loop" else len(trajectory.tokens)
        return max(0, length - (self.limit - ramp)) / ramp if ramp else 0.0

    def up_to_stop(self, text: str) -> str:
        """The token that completes a stop string may run on past it. The text ends with the string all the same."""
        return text[: min((text.index(one) + len(one) for one in self.stop if one in text), default=None)]
