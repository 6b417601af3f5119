"""One completion while it is being written."""

import math
from collections.abc import Mapping, Sequence, Set
from functools import cache, cached_property, partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from selfcast.errors import SelfcastError
from selfcast.models.distribution import Allowed, Distribution
from selfcast.models.policy import Policy
from selfcast.sampling.guide import Guide, Guides, Stage
from selfcast.sampling.loops import CHECK_EVERY, is_looping
from selfcast.sampling.protocol import Completion, Request, Stretch
from selfcast.sampling.stop_strings import StopStrings

_NO_NUMBERS = np.empty(0, np.float32)


class Draft:
    def __init__(
        self,
        ticket: int,
        request: Request,
        distribution: Distribution,
        index: int,
        end_tokens: Set[int],
        guide: Guide | None,
        stops: StopStrings | None,
        version: int,
    ) -> None:
        self.ticket, self.request, self.distribution = ticket, request, distribution
        self.seed = [request.first + index, *request.seed]
        self.tokens: list[int] = []
        self.finished = not request.max_tokens
        self.is_paused = False  # It has finished a turn, and another may follow.
        self.fed = 0  # The model has read so many tokens, counted from the prompt's last.
        self.end_tokens, self._guide, self._first_version = end_tokens, guide, version
        self._stops, self._turn_start = stops, 0
        self._stop: Literal["end", "length", "loop"] = "length"
        self._logprobs: list[float] = []
        self._inserted: set[int] = set()
        self._restrictions: dict[int, Allowed] = {}
        self._versions: list[Stretch] = []
        self._uniforms = _NO_NUMBERS
        if begun := request.begun:
            self.tokens, self._logprobs, self._versions = list(begun.tokens), list(begun.logprobs), list(begun.versions)
            self.fed = len(self.tokens)
        self._insert()

    @property
    def next_input(self) -> int:
        return self.tokens[self.fed - 1] if self.fed else self.request.prompt[-1]

    @property
    def inputs(self) -> tuple[int, ...]:
        """The prompt and the response, up to and including `next_input`."""
        return (*self.request.prompt, *self.tokens[: self.fed])

    @property
    def choosing(self) -> bool:
        """Whether the model's output for `next_input` picks a token, rather than being followed by a known one."""
        return not self.finished and self.fed == len(self.tokens)

    @property
    def is_plain(self) -> bool:
        """It has no grammar and no stop strings."""
        return not (self._guide or self._stops)

    @property
    def allowed(self) -> Allowed | None:
        return self._guide.allowed if self._guide else None

    @property
    def steady_tokens(self) -> int | None:
        """How many tokens can be drawn before the draft has to see them; None is any number."""
        return self._guide.steady_tokens if self._guide else None

    @property
    def stage(self) -> Stage | None:
        return self._guide.stage if self._guide else None

    def uniforms(self, count: int) -> NDArray[np.float32]:
        """The random numbers for the next tokens. Each depends only on the seed and the token's position."""
        stop = self.fed + count
        if stop > len(self._uniforms):
            generator = np.random.default_rng(self.seed)
            self._uniforms = generator.random(2 * stop + 64, dtype=np.float32)
        return self._uniforms[self.fed : stop]

    def choose_all(self, tokens: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        """Take tokens that were all drawn under `allowed`, each fed before the next was drawn.

        Those past its end, an insertion or a change of `allowed` are dropped.
        """
        skips = self.is_plain and self.end_tokens.isdisjoint(tokens) and math.isfinite(sum(logprobs))
        at, allowed = 0, self.allowed
        while at < len(tokens) and self.choosing and self.allowed is allowed:
            self.choose(tokens[at], logprobs[at], version)
            at, self.fed = at + 1, self.fed + 1
            if skips and not self.finished:  # A GPU would wait for this loop, so uneventful tokens are taken at once.
                length = len(self.tokens)
                count = min(len(tokens) - at, -(length + 1) % CHECK_EVERY, self.request.max_tokens - length - 1)
                self.tokens += tokens[at : at + count]
                self._logprobs += logprobs[at : at + count]
                at, self.fed = at + count, self.fed + count

    def choose(self, token: int, logprob: float, version: int) -> None:
        if not math.isfinite(logprob):
            raise SelfcastError("the model's output is not finite: its weights are damaged, or lr is far too high")
        if not self._versions or self._versions[-1].version != version:
            self._versions.append(Stretch(len(self.tokens) if self._versions else 0, version))
        if self._guide:
            self._restrictions[len(self.tokens)] = self._guide.allowed
            self._guide.accept(token)
        self._append(token, logprob)
        self._insert()

    def extend(self, tokens: Sequence[int]) -> None:
        """Begin another turn, after tokens that the model did not choose. They must leave it room for one more."""
        self._inserted.update(range(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens
        self._logprobs += [0.0] * len(tokens)
        self.fed = self._turn_start = len(self.tokens)
        self._stop, self.finished, self.is_paused = "length", False, False

    def completion(self) -> Completion:
        return Completion(
            tuple(self.tokens),
            tuple(self._logprobs),
            self._stop,
            frozenset(self._inserted),
            self._restrictions,
            tuple(self._versions or [Stretch(0, self._first_version)]),
        )

    def _insert(self) -> None:
        for token in self._guide.insertions() if self._guide else ():
            if not self.finished:
                self._inserted.add(len(self.tokens))
                self._append(token, 0.0)

    def _append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if token in self.end_tokens or (self._stops and self._stops.completed_by(self.tokens, self._turn_start)):
            self._stop = "end"
        elif self.request.stop_loops and len(self.tokens) % CHECK_EVERY == 0 and is_looping(self.tokens):
            self._stop = "loop"
        self.finished = self._stop != "length" or len(self.tokens) == self.request.max_tokens
        if self.finished:
            self._uniforms, self.is_paused = _NO_NUMBERS, self.request.has_turns and self._stop == "end"


class Drafter:
    """Starts the drafts for requests, whichever engine writes them."""

    def __init__(self, policy: Policy, end_tokens: Set[int]) -> None:
        self._policy, self._end_tokens = policy, end_tokens
        self._stop_strings = cache(partial(StopStrings, policy.description.tokenizer))

    def start(self, submitted: Mapping[int, tuple[Request, Distribution]]) -> dict[int, list[Draft]]:
        if any(request.form for request, _ in submitted.values()):
            self._guides.known_sets.clear()
        return {
            ticket: [self._draft(ticket, request, distribution, index) for index in range(request.samples)]
            for ticket, (request, distribution) in submitted.items()
        }

    def _draft(self, ticket: int, request: Request, distribution: Distribution, index: int) -> Draft:
        guide = self._guides.start(request.form) if request.form else None
        stops = self._stop_strings(request.stop) if request.stop else None
        return Draft(ticket, request, distribution, index, self._end_tokens, guide, stops, self._policy.version)

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._policy.description.tokenizer, self._policy.vocabulary, self._end_tokens)
