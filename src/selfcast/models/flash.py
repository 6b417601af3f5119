"""PyTorch's fused variable-length attention kernel, on CUDA."""

import torch
from torch import Tensor

from selfcast.models.hardware import has_native_bf16


def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and head_size % 8 == 0
        and head_size <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and has_native_bf16(device)
    )


def flash_attention(
    states: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    key_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention within each of several sequences. Returns the output and the log of each softmax's denominator.

    `states` are queries, keys and values, each [tokens, heads, head size]. `starts` and `longest` are of the queries
    and of the keys; starts are int32, with one more for the end. Without `key_lengths` it is causal, the last query
    seeing all keys. With them, each query sees that many keys from its sequence's start.
    """
    causal = key_lengths is None
    output, log_total, *_ = torch.ops.aten._flash_attention_forward(
        *states, *starts, *longest, 0.0, causal, False, scale=scale, seqused_k=key_lengths
    )
    return output, log_total.T
