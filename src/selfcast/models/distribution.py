"""From logits to the distribution that tokens are drawn from. The sampler and the learner both use this one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_BLOCK_ELEMENTS = 3 << 18

Allowed = bytes  # a set of tokens: bit i, counted from the low end of each byte, stands for token i


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0  # 0 is greedy, with log-probabilities as at temperature 1
    top_p: float = 1.0

    def scores(
        self, logits: Tensor, allowed: Sequence[Allowed | None], drawn: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Unnormalised fp32 log-probabilities; it may overwrite `logits`.

        `drawn` has (rows, tokens) that were sampled: they stay in the nucleus even if rounding has moved its edge.
        """
        scores = logits.float()
        if self.temperature not in (0, 1):
            scores.div_(self.temperature)
        if any(allowed):
            scores.masked_fill_(_forbidden(allowed, scores), -torch.inf)
        if self.top_p < 1:
            ranked = scores.sort(-1, descending=True).values
            last = (ranked.softmax(-1).cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
            outside = scores < ranked.gather(-1, last)
            if drawn is not None:
                outside[drawn] = False
            scores.masked_fill_(outside, -torch.inf)
        return scores


def row_blocks(matrix: Tensor) -> list[slice]:
    """Slices of rows whose fp32 copies stay in a CPU's cache. A GPU takes all rows at once."""
    size = max(2, _BLOCK_ELEMENTS // matrix[0].numel()) if matrix.is_cpu else len(matrix)
    return [slice(start, start + size) for start in range(0, len(matrix), size)]


def _forbidden(allowed: Sequence[Allowed | None], scores: Tensor) -> Tensor:
    vocabulary = scores.shape[1]
    everything = b"\xff" * len(next(filter(None, allowed)))
    bits = np.frombuffer(b"".join(tokens or everything for tokens in allowed), np.uint8).reshape(len(allowed), -1)
    return torch.from_numpy(np.unpackbits(~bits, axis=1, count=vocabulary, bitorder="little").view(bool)).to(
        scores.device
    )
