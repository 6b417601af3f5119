"""The sampler that runs in the training process, on the learner's own weights."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

import torch

from selfcast.models.distribution import Distribution
from selfcast.models.policy import Policy
from selfcast.sampling.base import Advance, BaseSampler
from selfcast.sampling.draft import Draft
from selfcast.sampling.general import GeneralPath
from selfcast.sampling.graph_cache import Graphs
from selfcast.sampling.packed_weights import can_round
from selfcast.sampling.protocol import Request
from selfcast.sampling.tuned import TunedPath


class EmbeddedSampler(BaseSampler):
    """The drafts are all the state there is. What a path holds can be dropped, and is then computed from them again."""

    def __init__(self, policy: Policy, end_tokens: Set[int], cache_tokens: int | None = None) -> None:
        super().__init__(policy, end_tokens)
        self._cache_tokens, self._version = cache_tokens, policy.version
        self._path: TunedPath | GeneralPath | None = None
        self._graphs: Graphs | None = None
        self._rounded = False

    def submit(self, requests: Sequence[Request], distribution: Distribution) -> list[int]:
        if (rounded := distribution.rounded and can_round(self._policy)) != self._rounded:
            if self._queued or self._begun or self._paused:
                raise ValueError("rounded and exact requests cannot be in flight together")
            self._clear()
            self._rounded = rounded
        return super().submit(requests, distribution)

    def release(self) -> None:
        self._clear()
        self._policy.release()

    def _take_weights(self) -> None:
        if self._version != self._policy.version:
            self._clear()
            self._version = self._policy.version
        self._policy.gather()

    def _add(self, drafts: Sequence[Draft]) -> None:
        if self._path:
            self._path.add(drafts)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.inference_mode():
            if not self._path:
                self._path = self._open_path()
                self._path.add([draft for group in self._drafts.values() for draft in group if not draft.finished])
            with self._path.running():
                yield

    def _open_path(self) -> TunedPath | GeneralPath:
        if not self._policy.tuned:
            return GeneralPath(self._policy, self._cache_tokens)
        if self._policy.paged:
            self._graphs = self._graphs or Graphs(self._policy)
        return TunedPath(self._policy, self._cache_tokens, self._graphs, self._rounded)

    def _advance(self, max_steps: int) -> Advance:
        assert self._path
        return self._path.advance(max_steps)

    def _clear(self) -> None:
        self._path = None
