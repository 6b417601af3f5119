"""Where a run stands: with the weights and the optimiser, all that a checkpoint holds."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from pydantic import BaseModel

from selfcast.method.cloning import Expert
from selfcast.tasks.problem import Problem


class Progress(BaseModel):
    step: int = 0
    problems_seen: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0
    experts: list[Expert] = []

    def next_problems(self, problems: Sequence[Problem], count: int, seed: int) -> dict[int, Problem]:
        """The next problems of an endless shuffled stream, by their place in it, which alone decides them."""
        places = range(self.problems_seen, self.problems_seen + count)
        self.problems_seen += count
        size = len(problems)
        return {place: problems[_shuffled(size, seed, place // size)[place % size]] for place in places}


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
