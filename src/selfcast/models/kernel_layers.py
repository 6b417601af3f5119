"""Parts of a layer on our CPU kernels, with their gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from selfcast.kernels import pointwise, tree_attention
from selfcast.models.attention import Attend, Scoring
from selfcast.models.feed_forward import gate_and_up, gated_blocks, has_silu
from selfcast.models.prefix_tree import PrefixTree
from selfcast.models.rms_norm import RMSNorm

_LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3"}


def is_llama_like(model: PreTrainedModel) -> bool:
    """These families differ only in biases, windows and the norms of queries and keys, so one layer's code serves."""
    if model.config.model_type not in _LLAMA_LIKE:
        return False
    decoder = model.get_decoder()
    return type(decoder.norm) is RMSNorm and sum(map(has_silu, gated_blocks(decoder))) == len(decoder.layers)


def scoring_of(attention: Any) -> Scoring:
    """For the attention of a model that `is_llama_like`."""
    owner = attention.config if attention.config.model_type == "mistral" else attention
    return Scoring(attention.scaling, getattr(owner, "sliding_window", None) or None)


def kernel_forwards(model: PreTrainedModel) -> dict[nn.Module, Callable[..., Any]]:
    """Replacements for the norms, the gated blocks, and the rotary encoding where we know it."""
    forwards: dict[nn.Module, Callable[..., Any]] = {
        norm: partial(_normalised, norm) for norm in model.modules() if type(norm) is RMSNorm
    }
    forwards |= {block: partial(_feed_forward, block) for block in gated_blocks(model) if has_silu(block)}
    for layer in model.get_decoder().layers if is_llama_like(model) else ():
        forwards[layer.self_attn] = partial(_self_attention, layer.self_attn)
    return forwards


def recomputing_pointwise() -> AbstractContextManager[None]:
    """In this block, autograd keeps how to make the result of a norm or a gate, rather than the result."""

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        whole = saved if saved._base is None else saved._base
        if (again := vars(whole).get("again")) and not whole._version:
            layout = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: again().as_strided(*layout)
        return saved.detach().detach

    return saved_tensors_hooks(pack, call)


def _not_kept(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """It is computed once more, and lasts until the last layer that needs it has its gradient."""
    result = function(*arguments)
    if result.requires_grad:
        vars(result)["again"] = cache(partial(torch.no_grad()(function), *arguments))
    return result


class KernelAttention:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = torch.from_numpy(np.stack([tree.ends, tree.positions]).astype(np.int32))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return _TreeAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self._tree, *scoring)


def _normalised(norm: RMSNorm, states: Tensor) -> Tensor:
    return _not_kept(_Normalised.apply, states.contiguous(), norm.weight, norm.epsilon)


def _feed_forward(block: Any, states: Tensor) -> Tensor:
    return block.down_proj(_not_kept(_Gated.apply, *(part.contiguous() for part in gate_and_up(block, states))))


def _self_attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: object
) -> tuple[Tensor, None]:
    states = hidden_states.squeeze(0)
    linears = module.q_proj, module.k_proj, module.v_proj
    query, key, value = (linear(states).unflatten(1, (-1, module.head_dim)) for linear in linears)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    query, key = (_Rotated.apply(part, *position_embeddings) for part in (query, key))
    output = attend(module.layer_idx, query, key, value, scoring_of(module))
    return module.o_proj(output.flatten(1)).unsqueeze(0), None


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(states, gain)
        ctx.epsilon = epsilon
        return pointwise.normalise(states, gain, epsilon, torch.empty_like(states))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, gain = ctx.saved_tensors
        return *pointwise.normalise_backward(states, gain, ctx.epsilon, grad.contiguous()), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return pointwise.gated(gate, up, torch.empty_like(gate))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return pointwise.gated_backward(gate, up, grad.contiguous())


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = ctx.angles = cos.contiguous(), sin.contiguous()
        return pointwise.rotate(states, cos, sin, torch.empty_like(states))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return pointwise.rotate(grad.contiguous(), cos, sin, grad.new_empty(grad.shape), -1.0), None, None


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tree: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        output, totals = tree_attention.forward((query, key, value), tree, (scale, window, sinks))
        ctx.save_for_backward(query, key, value, tree, sinks, output, totals)
        ctx.scoring = scale, window, None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *states, tree, sinks, output, totals = ctx.saved_tensors
        grads = tree_attention.backward(tuple(states), tree, ctx.scoring, (output, totals), grad.contiguous())
        sink_grad = None if sinks is None else -((sinks - totals).exp() * (grad * output).sum(-1)).sum(0)
        return *grads, None, None, None, sink_grad
