"""The sampler that runs in the training process, on the learner's own weights."""

from collections.abc import Sequence, Set

import torch

from selfcast.models.distribution import Distribution
from selfcast.models.policy import Policy
from selfcast.sampling.draft import Drafter
from selfcast.sampling.general import run_general
from selfcast.sampling.protocol import Completion, Request
from selfcast.sampling.tuned import run_tuned


class EmbeddedSampler:
    def __init__(self, policy: Policy, end_tokens: Set[int], cache_tokens: int | None = None) -> None:
        self._policy, self._drafter, self._cache_tokens = policy, Drafter(policy, end_tokens), cache_tokens

    def sync(self) -> None:
        self._policy.gather()

    def release(self) -> None:
        self._policy.release()

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Completion]]:
        groups = self._drafter.start(requests)
        if drafts := [draft for group in groups for draft in group]:
            run = run_tuned if self._policy.tuned else run_general
            run(self._policy, drafts, distribution, self._cache_tokens)
        return [[draft.completion for draft in group] for group in groups]
