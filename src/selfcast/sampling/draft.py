"""One completion while it is being written."""

import math
from collections.abc import Sequence, Set
from functools import cached_property

import numpy as np

from selfcast.errors import SelfcastError
from selfcast.models.distribution import Allowed
from selfcast.models.policy import Policy
from selfcast.sampling.guide import Guide, Guides, Stage
from selfcast.sampling.protocol import Completion, Request


class Draft:
    def __init__(self, request: Request, sample: int, end_tokens: Set[int], guide: Guide | None) -> None:
        self.request = request
        self.completion = Completion()
        self.finished = False
        self.fed = 0  # tokens that the model has read, counted from the prompt's last
        self._sample, self._end_tokens, self._guide = sample, end_tokens, guide
        self._uniforms: list[float] = []
        self._insert()

    @property
    def next_input(self) -> int:
        return self.completion.tokens[self.fed - 1] if self.fed else self.request.prompt[-1]

    @property
    def choosing(self) -> bool:
        """Whether the model's output for `next_input` picks a token, rather than being followed by a known one."""
        return not self.finished and self.fed == len(self.completion.tokens)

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

    @property
    def seed(self) -> list[int]:
        return [self._sample, *self.request.seed]

    def uniforms(self, count: int) -> list[float]:
        """The random numbers for the next tokens."""
        stop = self.fed + count
        if stop > len(self._uniforms):
            generator = np.random.default_rng(self.seed)
            self._uniforms = generator.random(2 * stop + 64, dtype=np.float32).tolist()
        return self._uniforms[self.fed : stop]

    def choose(self, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise SelfcastError("the model's output is not finite: its weights are damaged, or lr is far too high")
        if self._guide:
            self.completion.allowed[len(self.completion.tokens)] = self._guide.allowed
            self._guide.accept(token)
        self._append(token, logprob)
        self._insert()

    def _insert(self) -> None:
        for token in self._guide.insertions() if self._guide else ():
            if not self.finished:
                self.completion.inserted.add(len(self.completion.tokens))
                self._append(token, 0.0)

    def _append(self, token: int, logprob: float) -> None:
        self.completion.tokens.append(token)
        self.completion.logprobs.append(logprob)
        if token in self._end_tokens:
            self.completion.stop = "end"
        self.finished = token in self._end_tokens or len(self.completion.tokens) == self.request.max_tokens
        if self.finished:
            self._uniforms = []


class Drafter:
    """Starts the drafts for requests, whichever engine writes them."""

    def __init__(self, policy: Policy, end_tokens: Set[int]) -> None:
        self._policy, self._end_tokens = policy, end_tokens

    def start(self, requests: Sequence[Request]) -> list[list[Draft]]:
        if any(request.form for request in requests):
            self._guides.known_sets.clear()
        return [[self._draft(request, sample) for sample in range(request.samples)] for request in requests]

    def _draft(self, request: Request, sample: int) -> Draft:
        return Draft(request, sample, self._end_tokens, self._guides.start(request.form) if request.form else None)

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._policy.description.tokenizer, self._policy.vocabulary, self._end_tokens)
