"""Where a run stands: with the weights and the optimiser, all that a checkpoint holds."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from selfcast.method.cloning import Expert
from selfcast.method.instant import Observation
from selfcast.method.steering import Tally
from selfcast.runs.checkpoints import Checkpoint

_STATES, _KEYS, _SHIFTS = (f"forecaster/{name}" for name in ("states", "keys", "shifts"))


class Memory(BaseModel):
    """What the instant forecast's head is fitted to. Its large parts are saved as tensors."""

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

    def next_indices(self, size: int, count: int, seed: int) -> dict[int, int]:
        """The next problems of an endless shuffled stream, by their place in it, which alone decides them."""
        places = range(self.drawn, self.drawn + count)
        self.drawn += count
        return {place: int(_shuffled(size, seed, place // size)[place % size]) for place in places}

    def checkpoint(self, weights: Mapping[str, torch.Tensor]) -> Checkpoint:
        shifts = self.memory.own_shifts
        arrays = {
            _STATES: np.array(self.memory.states, np.float32),
            _KEYS: np.fromiter(shifts, np.uint64).view(np.int64),
            _SHIFTS: np.fromiter(shifts.values(), float),
        }
        return Checkpoint(
            self.model_dump(), {**weights, **{name: torch.tensor(array) for name, array in arrays.items()}}
        )

    @classmethod
    def restore(cls, checkpoint: Checkpoint) -> Self:
        progress = cls.model_validate(checkpoint.progress)
        states, keys, shifts = (checkpoint.tensors[name].numpy().copy() for name in (_STATES, _KEYS, _SHIFTS))
        progress.memory.states = list(states)
        progress.memory.own_shifts = dict(zip(keys.view(np.uint64).tolist(), shifts.tolist(), strict=True))
        return progress


def weights_of(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """What `Progress.checkpoint` was given."""
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name not in (_STATES, _KEYS, _SHIFTS)}


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
