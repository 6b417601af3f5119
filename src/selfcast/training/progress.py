"""Where a run stands: with the weights and the optimiser, all that a checkpoint holds."""

from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from selfcast.method.cloning import Expert
from selfcast.method.instant import Observation
from selfcast.method.steering import Tally
from selfcast.runs.checkpoints import Checkpoint


class Memory(BaseModel):
    """What the instant forecast's head is fitted to. Its large parts are saved as arrays."""

    observations: list[Observation] = []
    states: list[Any] = Field(default=[], exclude=True)  # a hidden state for each observation
    own_shifts: dict[int, float] = Field(default={}, exclude=True)  # by problem


class Progress(BaseModel):
    step: int = 0
    drawn: int = 0  # from the stream of problems
    problems_seen: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0
    experts: list[Expert] = []
    gate: Tally = Field(default_factory=Tally)
    cutoff: Tally = Field(default_factory=Tally)
    memory: Memory = Field(default_factory=Memory)
    base_digest: str | None = None  # of the starting model, where training goes on needing it
    unrecorded: dict[str, Any] | None = None  # the metrics of this step, while it waits for its evaluation

    def next_indices(self, size: int, count: int, seed: int) -> dict[int, int]:
        """The next problems of an endless shuffled stream, by their place in it, which alone decides them."""
        places = range(self.drawn, self.drawn + count)
        self.drawn += count
        return {place: int(_shuffled(size, seed, place // size)[place % size]) for place in places}

    def checkpoint(self) -> Checkpoint:
        shifts = self.memory.own_shifts
        arrays: dict[str, NDArray[Any]] = {
            "states": np.array(self.memory.states, np.float32),
            "keys": np.fromiter(shifts, np.uint64),
            "shifts": np.fromiter(shifts.values(), float),
        }
        return Checkpoint(self.model_dump(), arrays)

    @classmethod
    def restore(cls, checkpoint: Checkpoint) -> Self:
        progress, arrays = cls.model_validate(checkpoint.progress), checkpoint.arrays
        progress.memory.states = list(arrays["states"])
        progress.memory.own_shifts = dict(zip(arrays["keys"].tolist(), arrays["shifts"].tolist(), strict=True))
        return progress


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
