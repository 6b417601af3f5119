"""The border between the algorithm and whatever generates text."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from selfcast.models.distribution import Allowed, Distribution


@dataclass(frozen=True)
class Form:
    """A guided response: free text up to a closing tag or a budget, a JSON object, and an end token."""

    free_tokens: int
    closing: str
    schema: Mapping[str, Any]  # The object has all of its properties, in order.
    end_token: int


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    samples: int
    max_tokens: int
    seed: Sequence[int]  # It fixes each completion's random numbers, whatever shares its batch.
    form: Form | None = None
    stop: tuple[str, ...] = ()  # The token that completes one of these strings is a completion's last.
    stop_loops: bool = False
    has_turns: bool = False  # Its one completion, if it ends of itself, waits for `go_on` or `let_go`.
    first: int = 0  # Its completions have the places from this one on in their group, and those places' random numbers.
    begun: "Completion | None" = None  # Its one completion goes on from these tokens, which count towards `max_tokens`.

    @property
    def cost(self) -> int:
        """Ranks even out these numbers of tokens."""
        return len(self.prompt) + self.samples * self.max_tokens


class Stretch(NamedTuple):
    """From position `start` on, the tokens were sampled by the weights whose `policy.version` is `version`."""

    start: int
    version: int


@dataclass(frozen=True)
class Completion:
    """The tokens that follow one prompt: a whole rollout, or its turns so far."""

    tokens: tuple[int, ...]  # They include the end token, if there was one.
    logprobs: tuple[float, ...]  # An inserted token has 0.
    stop: Literal["end", "length", "loop"]  # "end" means an end token or a stop string.
    inserted: frozenset[int] = frozenset()  # The model did not choose the tokens at these positions.
    # It gives the grammar's restriction on the token at a position.
    allowed: Mapping[int, Allowed] = field(default_factory=dict)
    versions: tuple[Stretch, ...] = (Stretch(0, 0),)  # The first starts at 0, and each has another version.


class Sampler(Protocol):
    """All ranks make the same calls in the same order and get the same results, which never depend on timing."""

    steps: int  # This rank has taken so many decoding steps.

    def submit(self, requests: Sequence[Request], distribution: Distribution) -> list[int]:
        """Queue the requests behind those in flight, and return a ticket for each. Nothing is sampled yet."""
        ...

    def poll(self, max_steps: int | None = None, keeps_weights: bool = False) -> dict[int, list[Completion]]:
        """Sample with the policy's current weights until a request has all its completions, and return the finished
        requests by ticket. The result is empty if nothing is in flight.

        Several ranks each finish their whole share before they exchange results, so that they wait for one another
        only once. `max_steps` ends a poll after that many decoding steps, even if nothing has finished.
        With `keeps_weights`, an engine that has its own copy goes on with the weights of the last poll.
        """
        ...

    def apart(self) -> AbstractContextManager[None]:
        """All ranks enter this block together, with nothing in flight. Within it each makes its own calls and waits for
        no other, the weights stay as they are, and the cache lasts. What is in flight at its end is dropped.
        """
        ...

    def go_on(self, additions: Mapping[int, Sequence[int]]) -> None:
        """Within `apart`: by ticket, add tokens to requests that have finished a turn, and queue their next turn."""
        ...

    def let_go(self, ticket: int) -> None:
        """A request that has finished a turn gets no other, and gives up its part of the cache."""
        ...

    def release(self) -> None:
        """Give memory back. Unfinished requests stay, and the next poll goes on from their tokens so far."""
        ...

    def cancel(self) -> None:
        """Drop everything in flight, as a poll does when it raises."""
        ...
