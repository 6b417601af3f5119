"""The body of a Llama-like model as a list of CPU kernels, which is recorded once and replayed for each token.

With few rows, transformers' many small operations would take longer than reading the weights. Here a token's hidden
state also does not depend, even in its last bit, on the batch or on whether the token is decoded or read.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from selfcast.kernels.launching import recording
from selfcast.kernels.linear import Linear, empty_operand, lay_out, padded
from selfcast.kernels.pointwise import gated, normalise, rotate, round_to_half
from selfcast.models.attention import Attend
from selfcast.models.geometry import Geometry
from selfcast.models.kernel_layers import scoring_of


class LlamaDecoder:
    """It stands in for the decoder's `forward`. If `rounded`, its keys and values fit a cache in half precision."""

    def __init__(self, decoder: Any, shape: Geometry, linears: Mapping[nn.Module, Linear], rounded: bool) -> None:
        self._decoder, self._shape, self._linears, self._rounded = decoder, shape, linears, rounded
        self._scorings = [scoring_of(layer.self_attn) for layer in decoder.layers]
        self._all_angles = torch.empty(2, 0, shape.head_size)
        self._weights, self._recorded_for = list(decoder.parameters()), list[int]()

    def __call__(self, input_ids: Tensor, position_ids: Tensor, attend: Attend, **_: object) -> SimpleNamespace:
        """The result lasts until the next call."""
        count = input_ids.shape[1]
        # A recording holds the weights' addresses, which change if sharded weights are gathered again.
        if (wanted := [padded(count), *map(Tensor.data_ptr, self._weights)]) != self._recorded_for:
            self._recorded_for = []
            self._record(padded(count))
            self._recorded_for = wanted
        if (last := int(position_ids.max())) >= self._all_angles.shape[1]:
            positions = torch.arange(2 * last + 256)[None]
            self._all_angles = torch.cat(self._decoder.rotary_emb(self._states, positions))
        self._angles[:, :count] = self._all_angles.index_select(1, position_ids[0])
        self._states[:count] = self._decoder.embed_tokens(input_ids)
        query, key, value = self._query[:count], self._stored[0, :count], self._stored[1, :count]
        for launch in self._first_stage:
            launch()
        for layer, stage in enumerate(self._stages):
            lay_out(attend(layer, query, key, value, self._scorings[layer]).view(count, -1), self._attended)
            for launch in stage:
                launch()
        return SimpleNamespace(last_hidden_state=self._normed[None, :count])

    def _record(self, rows: int) -> None:
        """A stage is what lies between two attentions. All layers use the same buffers, which stay in the cache."""
        shape, layers = self._shape, self._decoder.layers
        self._states, self._normed, change = torch.zeros(3, rows, shape.width)
        self._angles = torch.zeros(2, rows, shape.head_size)
        self._query = torch.empty(rows, shape.heads, shape.head_size)
        self._stored = torch.empty(2, rows, shape.key_heads, shape.head_size)
        gate, up = torch.empty(2, rows, shape.feed_forward)
        widths = shape.width, shape.heads * shape.head_size, shape.feed_forward
        self._input, self._attended, wide = (empty_operand(rows, width, self._rounded) for width in widths)
        with recording() as self._first_stage:
            self._normalise(layers[0].input_layernorm, None)
            self._project(layers[0].self_attn)
        self._stages = []
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            with recording() as stage:
                self._linears[layer.self_attn.o_proj].write(self._attended, change)
                lay_out(self._normalise(layer.post_attention_layernorm, change), self._input)
                self._linears[layer.mlp.gate_proj].write(self._input, gate)
                self._linears[layer.mlp.up_proj].write(self._input, up)
                self._linears[layer.mlp.down_proj].write(lay_out(gated(gate, up, gate), wide), change)
                self._normalise(following.input_layernorm if following else self._decoder.norm, change)
                if following:
                    self._project(following.self_attn)
            self._stages.append(stage)

    def _normalise(self, norm: Any, change: Tensor | None) -> Tensor:
        return normalise(self._states, norm.weight, norm.epsilon, self._normed, change)

    def _project(self, attention: Any) -> None:
        (key, value), (cos, sin) = self._stored, self._angles
        lay_out(self._normed, self._input)
        for linear, output in (attention.q_proj, self._query), (attention.k_proj, key), (attention.v_proj, value):
            self._linears[linear].write(self._input, output)
        for name, states in ("q_norm", self._query), ("k_norm", key):
            if norm := getattr(attention, name, None):
                normalise(states, norm.weight, norm.epsilon, states)
            rotate(states, cos, sin, states)
        if self._rounded:
            round_to_half(self._stored)
