"""Weights laid out in advance for oneDNN's bf16 kernels, which otherwise repack them on every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from selfcast.models.hardware import has_native_bf16
from selfcast.models.policy import Policy

_TYPICAL_ROWS = 64


@contextmanager
def packed_weights(policy: Policy) -> Iterator[None]:
    """Within this block the model's linear layers run on a packed copy of their current weights."""
    applies = policy.device.type == "cpu" and policy.dtype == torch.bfloat16 and has_native_bf16(policy.device)
    linears = [module for module in policy.model.modules() if applies and type(module) is nn.Linear]
    try:
        for linear in linears:
            packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
            vars(linear)["forward"] = partial(_packed_linear, packed, linear.bias)
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _packed_linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
