"""The output layer on CPU, with its two vocabulary-sized results in buffers that are used again.

Allocated afresh each time, blocks that large fragment glibc's heap, which then grows by a gigabyte.
"""

from typing import Any

import torch
from torch import Tensor, nn


class OutputLayer:
    """The logits last until the next call, and the weight's gradient until the next backward pass."""

    def __init__(self, linear: nn.Linear, total: Tensor | None) -> None:
        """In fp32 the gradient is added straight to its `total`, and needs no buffer."""
        self.weight, self.total = linear.weight if total is None else linear.weight.detach(), total
        self.logits = linear.weight.new_empty(0)
        self.weight_grad = torch.empty_like(linear.weight) if total is None else None

    def __call__(self, features: Tensor) -> Tensor:
        return _Product.apply(features, self.weight, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, layer: OutputLayer) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.layer = layer
        return torch.mm(features, weight.T, out=layer.logits.resize_(len(features), len(weight))).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        if ctx.layer.total is not None:
            ctx.layer.total.addmm_(grad.T, features)
            return grad @ weight, None, None
        return grad @ weight, torch.mm(grad.T, features, out=ctx.layer.weight_grad).detach(), None
