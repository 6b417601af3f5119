"""The border between the algorithm and whatever generates text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from selfcast.models.distribution import Allowed, Distribution


@dataclass(frozen=True)
class Form:
    """A guided response: free text up to a closing tag or a budget, JSON that fits a schema, and an end token."""

    free_tokens: int
    closing: str
    schema: Mapping[str, Any]
    end_token: int


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    samples: int
    max_tokens: int
    seed: Sequence[int]  # fixes each sample's random numbers, whatever shares its batch
    form: Form | None = None


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the end token, if there was one
    logprobs: list[float] = field(default_factory=list)  # 0 for an inserted token
    stop: Literal["end", "length", "cutoff"] = "length"  # samplers say "length" for any budget
    inserted: set[int] = field(default_factory=set)  # positions of the tokens that the model did not choose
    allowed: dict[int, Allowed] = field(default_factory=dict)  # by position, the restriction it chose under


class Sampler(Protocol):
    def sync(self) -> None:
        """Take the policy's current weights. All ranks call this together, before `generate`."""
        ...

    def release(self) -> None:
        """Give memory back until the next `sync`."""
        ...

    def generate(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Completion]]:
        """For each request, in order, its completions."""
        ...
