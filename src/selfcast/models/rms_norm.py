"""RMS normalisation in fewer passes over memory than transformers' version, which also keeps an fp32 copy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, float(epsilon)

    def forward(self, states: Tensor) -> Tensor:
        return _scaled(states, self.weight, self.epsilon)


class OffsetRMSNorm(RMSNorm):
    """Its gain is 1 + weight. That is worked out in fp32, since bf16 would round a small weight away."""

    def forward(self, states: Tensor) -> Tensor:
        return _scaled(states.float(), 1 + self.weight.float(), self.epsilon).to(states.dtype)


def replace_rms_norms(model: nn.Module) -> None:
    """A norm is replaced only by one that gives the same on a trial input."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("RMSNorm") and (same := _equivalent(child)):
                setattr(parent, name, same.eval())


@torch.no_grad()
def _equivalent(norm: Any) -> RMSNorm | None:
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    if not epsilon or list(norm.state_dict()) != ["weight"] or norm.weight.ndim != 1:
        return None
    weight = torch.linspace(0.5, 2, len(norm.weight))
    states = torch.stack([weight, weight * epsilon**0.5])[None]
    try:
        expected = functional_call(norm, {"weight": weight}, (states,))
    except (TypeError, RuntimeError):  # It takes other inputs.
        return None
    for kind in (RMSNorm, OffsetRMSNorm):
        if torch.allclose(kind(nn.Parameter(weight), epsilon)(states), expected, rtol=1e-4):
            return kind(norm.weight, epsilon)
    return None


def _scaled(states: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    if not states.is_cpu:  # On a GPU, PyTorch has a fused kernel.
        return rms_norm(states, gain.shape, gain, epsilon)
    if torch.is_grad_enabled():
        return _Normalise.apply(states, gain, epsilon)
    return _normalise(states, epsilon)[0].mul_(gain)


def _normalise(states: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = states.to(torch.float32, copy=True)
    norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.addcmul(norm.new_full((), epsilon), norm, norm, value=1 / states.shape[-1]).rsqrt_()
    return wide.mul_(scale).to(states.dtype), scale


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        unit, scale = _normalise(states, epsilon)
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, weight = ctx.saved_tensors
        product = (grad * unit).flatten(0, -2)
        along = (product @ weight).view(scale.shape) / unit.shape[-1]
        states_grad = (grad * weight).addcmul_(unit, along, value=-1).mul_(scale.to(grad.dtype))
        return states_grad, product.sum(0), None
