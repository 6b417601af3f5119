"""How the sampler's linear layers run on CPU: in fp32 on our own kernels, and in bf16 on oneDNN's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfcast.kernels.linear import Linear
from selfcast.models.feed_forward import gated_blocks, has_silu, is_fused
from selfcast.models.hardware import device_memory, has_native_bf16
from selfcast.models.kernel_layers import is_llama_like
from selfcast.models.policy import Policy
from selfcast.sampling.decoding_model import copies_weights
from selfcast.sampling.llama_decoder import LlamaDecoder

_TYPICAL_ROWS = 64

_Packed = tuple[Tensor, Tensor | None]  # weight and bias


def can_round(policy: Policy) -> bool:
    """Rounding would magnify differences in the last bit between batches, and only `LlamaDecoder` has none."""
    has_integer_products = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return policy.cpu_kernels and has_integer_products and is_llama_like(policy.model)


def packed_forwards(policy: Policy, rounded: bool = False) -> dict[nn.Module, Callable[..., Any]]:
    """Replacements for a tuned model's linear layers, which last until its weights change."""
    if policy.cpu_kernels:
        return _kernel_forwards(policy, rounded)
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    if policy.device.type == "cpu" and policy.dtype == torch.bfloat16 and has_native_bf16(policy.device):
        packed = {module: (_pack(weight), module.bias) for module, weight in _linear_layers(policy)}
        forwards = {linear: partial(_linear, weights) for linear, weights in packed.items()}
        for block in gated_blocks(policy.model):
            if has_silu(block) and not is_fused(block):
                gate, up, down = packed[block.gate_proj], packed[block.up_proj], packed[block.down_proj]
                forwards[block] = partial(_gated, gate, up, down)
    return forwards


def _kernel_forwards(policy: Policy, rounded: bool) -> dict[nn.Module, Callable[..., Any]]:
    model, size = policy.model, sum(weight.nbytes for weight in policy.model.parameters())
    if policy.adapters and not (rounded or copies_weights(size, device_memory(policy.device, 1), lora=True)):
        layers = ((module, module.weight) for module in model.modules() if type(module) is nn.Linear)
        return {module: Linear(weight, module.bias, rounded) for module, weight in layers}
    linears = {module: Linear(weight, module.bias, rounded) for module, weight in _linear_layers(policy)}
    if not is_llama_like(model):
        return dict(linears)
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    return {decoder: LlamaDecoder(decoder, policy.geometry, linears, rounded), head: linears[head]}


def _linear_layers(policy: Policy) -> Iterator[tuple[Any, Tensor]]:
    """LoRA is merged into the copy, so it costs nothing per token."""
    adapters, model = policy.adapters, policy.model
    used = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for name, module in model.named_modules():
        if module not in used:
            continue
        if adapters and name in adapters.layers and type(module.get_base_layer()) is nn.Linear:
            yield module, adapters.merged(name, policy.parameters.__getitem__)
        elif type(module) is nn.Linear and (not adapters or adapters.plain_name(f"{name}.") == f"{name}."):
            yield module, module.weight


def _pack(weight: Tensor) -> Tensor:
    """Otherwise oneDNN lays the weight out again on every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def _linear(weights: _Packed, states: Tensor, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, *weights, activation, [], "")


def _gated(gate: _Packed, up: _Packed, down: _Packed, states: Tensor) -> Tensor:
    """The feed-forward block, with its activation and its product done inside the matrix kernels."""
    return _linear(down, torch.ops.mkldnn._linear_pointwise.binary(states, _linear(gate, states, "swish"), *up, "mul"))
