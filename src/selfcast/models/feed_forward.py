"""Feed-forward blocks that compute `down(activation(gate) * up)`, for which there are leaner ways."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from selfcast.models.patching import replaced_forwards

_SEPARATE, _FUSED = {"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}


def mark_gated_blocks(model: nn.Module) -> None:
    """A block is tried with stand-ins for its linear layers, since some with the same parts also clamp or scale."""
    block: Any
    for block in model.modules():
        parts = {name.partition(".")[0] for name, _ in block.named_parameters()} if hasattr(block, "down_proj") else {}
        if parts in (_SEPARATE, _FUSED) and isinstance(block.down_proj, nn.Linear) and activation(block):
            block.is_plainly_gated = _is_plainly_gated(block)


def gated_blocks(model: nn.Module) -> list[Any]:
    return [block for block in model.modules() if vars(block).get("is_plainly_gated")]


def activation(block: nn.Module) -> Any:
    return getattr(block, "act_fn", None) or getattr(block, "activation_fn", None)


def has_silu(block: nn.Module) -> bool:
    return isinstance(activation(block), nn.SiLU | SiLUActivation)


def is_fused(block: nn.Module) -> bool:
    return hasattr(block, "gate_up_proj")


def gate_and_up(block: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    if is_fused(block):
        return block.gate_up_proj(states).chunk(2, -1)
    return block.gate_proj(states), block.up_proj(states)


def _is_plainly_gated(block: Any) -> bool:
    states = torch.tensor([[[-300.0, -2.0, 0.5, 3.0, 200.0]]])
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {block.down_proj: torch.neg}
    if is_fused(block):
        forwards[block.gate_up_proj] = lambda states: torch.cat([states, states + 1], -1)
    else:
        forwards |= {block.gate_proj: torch.clone, block.up_proj: lambda states: states + 1}
    with replaced_forwards(forwards):
        try:
            return torch.equal(block(states), -activation(block)(states) * (states + 1))
        except (TypeError, RuntimeError):  # It takes other arguments, or gives more than a tensor.
            return False
