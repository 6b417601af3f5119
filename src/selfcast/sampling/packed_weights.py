"""Weights laid out in advance for oneDNN's bf16 kernels, which otherwise repack them on every call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfcast.models.hardware import has_native_bf16
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy

_TYPICAL_ROWS = 64


def packed_weights(policy: Policy) -> AbstractContextManager[None]:
    """Within this block a tuned model's linear layers run on a packed copy of their current weights."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    if policy.device.type == "cpu" and policy.dtype == torch.bfloat16 and has_native_bf16(policy.device):
        for module in policy.model.modules():
            if isinstance(module, nn.Linear):
                forwards[module] = partial(_linear, _pack(module), module.bias)
        if policy.model.config.hidden_act == "silu":
            for layer in policy.model.base_model.layers:
                gate: Any = forwards[layer.mlp.gate_proj]
                forwards[layer.mlp.gate_proj] = partial(gate, activation="swish")
                forwards[layer.mlp.act_fn] = lambda states: states
    return replaced_forwards(forwards)


def _pack(linear: nn.Linear) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)


def _linear(weight: Tensor, bias: Tensor | None, states: Tensor, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, activation, [], "")
