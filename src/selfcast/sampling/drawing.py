"""Drawing tokens from logits."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from selfcast.kernels.inversion import invert
from selfcast.kernels.launching import CAN_COMPILE
from selfcast.models.distribution import Allowed, Distribution, fp32_blocks

_BUCKET = 128


def draw(
    logits: Tensor, distribution: Distribution, allowed: Sequence[Allowed | None], uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """One token and its log-probability per row, decided by that row's number in [0, 1)."""
    tokens, chosen = [], []
    for block, wide in fp32_blocks(logits):
        probabilities = distribution.to_probabilities(wide, allowed[block])
        tokens.append(_invert(probabilities, uniforms[block]) if distribution.temperature else probabilities.argmax(-1))
        chosen.append(probabilities.gather(1, tokens[-1][:, None]))
    return torch.cat(tokens), torch.cat(chosen).squeeze(1).log()


def draw_mixed(
    logits: Tensor, distributions: Sequence[Distribution], allowed: Sequence[Allowed | None], uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Like `draw`, with a distribution for each row. Neighbours that have the same one are drawn together."""
    parts, start = [], 0
    for distribution, members in groupby(distributions):
        rows = slice(start, start + len(list(members)))
        parts.append(draw(logits[rows], distribution, allowed[rows], uniforms[rows]))
        start = rows.stop
    tokens, logprobs = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (torch.cat(tokens), torch.cat(logprobs))


def _invert(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the cumulative distribution in two levels: a running sum over the whole vocabulary is slow and drifts."""
    if probabilities.is_cpu and CAN_COMPILE:
        return invert(probabilities, uniforms)
    rows, vocabulary = probabilities.shape
    if vocabulary % _BUCKET:
        probabilities = pad(probabilities, (0, -vocabulary % _BUCKET))
    buckets = probabilities.view(rows, -1, _BUCKET)
    bucket, rest = _pick(buckets.sum(-1), uniforms[:, None].double())
    within, _ = _pick(buckets[torch.arange(rows, device=buckets.device), bucket[:, 0]], rest)
    return (bucket * _BUCKET + within).squeeze(1).clamp_(max=vocabulary - 1)


def _pick(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The index that each number falls on, and where in that index's share it falls."""
    edges = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    target = uniforms.clamp(max=1 - 1e-12) * edges[:, -1:]
    index = (torch.searchsorted(edges, target, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    low, high = edges.gather(1, index), edges.gather(1, index + 1)
    return index, (target - low) / (high - low)
