"""From logits to the distribution that tokens are drawn from. The sampler and the learner both use this one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from selfcast.config.sampler import SamplingConfig

BLOCK_ELEMENTS = {"cpu": 3 << 18, "cuda": 1 << 27}  # On CPU a block fits the cache.

Allowed = bytes  # It is a set of tokens: bit i, counted from the low end of each byte, stands for token i.


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0  # 0 is greedy, with log-probabilities as at temperature 1.
    top_p: float = 1.0
    top_k: int = 0  # 0 is off.
    rounded: bool = False  # A sampler may round its logits more coarsely, since importance weights correct for that.

    @classmethod
    def of(cls, config: SamplingConfig) -> Self:
        return cls(config.temperature, config.top_p, config.top_k)

    def to_probabilities(
        self, logits: Tensor, allowed: Sequence[Allowed | None], drawn: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Turn fp32 logits into probabilities, overwriting them.

        `drawn` has (rows, tokens) that were sampled: `top_k` and `top_p` keep them even if rounding has moved the edge.
        """
        if self.temperature not in (0, 1):
            logits.div_(self.temperature)
        if any(allowed):
            masks = [_forbidden(tokens, logits.shape[1], logits.device) for tokens in allowed]
            logits.masked_fill_(torch.stack(masks), -torch.inf)
        if (edge := self._edge(logits)) is not None:
            outside = logits < edge
            if drawn is not None:
                outside[drawn] = False
            logits.masked_fill_(outside, -torch.inf)
        return torch.softmax(logits, -1, out=logits) if logits.is_cpu else logits.softmax(-1)

    def _edge(self, logits: Tensor) -> Tensor | None:
        """Each row's lowest logit that is kept. As in vLLM and transformers, `top_k` comes first and keeps ties."""
        has_top_k = 0 < self.top_k < logits.shape[1]
        kth = logits.topk(self.top_k, sorted=False).values.amin(-1, keepdim=True) if has_top_k else None
        if self.top_p == 1:
            return kth
        ranked = logits.sort(-1, descending=True).values
        weights = (ranked if kth is None else ranked.masked_fill(ranked < kth, -torch.inf)).softmax(-1)
        last = (weights.cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
        return ranked.gather(-1, last) if kth is None else ranked.gather(-1, last).maximum(kth)


def fp32_blocks(matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows in fp32, a block at a time in one reused buffer."""
    size = min(len(matrix), max(2, BLOCK_ELEMENTS[matrix.device.type] // matrix[0].numel()))
    buffer = torch.empty_like(matrix[:size], dtype=torch.float32)
    for start in range(0, len(matrix), size):
        block = matrix[start : start + size]
        yield slice(start, start + len(block)), buffer[: len(block)].copy_(block)


@lru_cache(maxsize=256)
def _forbidden(allowed: Allowed | None, vocabulary: int, device: torch.device) -> Tensor:
    if allowed is None:
        return torch.zeros(vocabulary, dtype=torch.bool, device=device)
    bits = np.unpackbits(~np.frombuffer(allowed, np.uint8), count=vocabulary, bitorder="little")
    return torch.from_numpy(bits.view(bool)).to(device)
