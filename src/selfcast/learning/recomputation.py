"""Activations that are computed again in the backward pass rather than kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from selfcast.models.feed_forward import activation, gate_and_up, gated_blocks
from selfcast.models.kernel_layers import kernel_forwards
from selfcast.models.loading import decoder_layers
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def recomputation(model: PreTrainedModel, policy: Policy, whole_layers: bool) -> Iterator[None]:
    """Recomputing whole layers takes a third more time, so only an example that does not fit otherwise gets it."""
    forwards = kernel_forwards(model) if policy.cpu_kernels else {}
    if whole_layers:
        forwards |= {layer: partial(_recomputed, layer.forward) for layer in decoder_layers(model)}
    elif policy.tuned and not policy.compiled:  # The compiler decides by itself what to keep of a feed-forward block.
        forwards = {block: partial(_lean_feed_forward, block) for block in gated_blocks(model)} | forwards
    with replaced_forwards(forwards):
        yield


def _lean_feed_forward(block: Any, states: Tensor) -> Tensor:
    """Keeps two of its four wide tensors. Recomputation stops before the matrix product, so it is nearly free."""
    return _recomputed(lambda gate, up: block.down_proj(activation(block)(gate) * up), *gate_and_up(block, states))
