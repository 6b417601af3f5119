"""What the learner trains on, and how it is packed."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from selfcast.models.distribution import Allowed


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    response: Sequence[int]
    advantage: float = 1.0
    inserted: Set[int] = frozenset()  # positions in the response that carry no loss
    allowed: Mapping[int, Allowed] = field(default_factory=dict)  # by position, the restriction it was sampled under
    sampler_logprobs: Sequence[float] | None = None

    @cached_property
    def scored(self) -> list[int]:
        """The positions in the response that carry loss."""
        return [position for position in range(len(self.response)) if position not in self.inserted]

    @cached_property
    def sampled(self) -> Tensor | None:
        """The sampler's log-probabilities of those."""
        return torch.tensor([self.sampler_logprobs[at] for at in self.scored]) if self.sampler_logprobs else None

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """What the model has to read to predict them."""
        return (*self.prompt, *self.response[: self.scored[-1]])
