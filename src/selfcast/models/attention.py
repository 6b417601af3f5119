"""The seam in transformers' models through which our own attention runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from selfcast.models.delta_net import Recur

IMPLEMENTATION = "selfcast"


class UnsupportedLayerError(Exception):
    """The tuned path cannot run a layer. The message completes "because"."""


class Scoring(NamedTuple):
    """How one layer turns products of queries and keys into weights."""

    scale: float
    window: int | None = None  # A token sees so many tokens, itself included.
    sinks: Tensor | None = None  # Each head has one more score in its softmax, which has no value.


# (layer, query, key, value, scoring) -> output. Each tensor is [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]


@torch.compiler.disable  # One compiled layer then serves every depth and every kind of `attend`.
def _plugged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap"):
        raise UnsupportedLayerError("it caps its attention scores")
    if mask is not None:
        raise UnsupportedLayerError("its attention has a mask of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(float(scale), options.get("sliding_window") or None, options.get("s_aux"))
    query, key, value = (part.transpose(1, 2).squeeze(0) for part in (query, key, value))
    return attend(module.layer_idx, query, key, value, scoring).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _plugged_attention)


def hidden_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, attend: Attend, recur: Recur | None
) -> Tensor:
    """Run a tuned model's body over a flat list of tokens; `attend` and `recur` decide which tokens see which."""
    output = model.get_decoder()(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend, recur=recur
    )
    return output.last_hidden_state.squeeze(0)
