"""The key-value cache and decoding on CUDA: a fused attention kernel, and steps replayed as CUDA graphs."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfcast.models.attention import Scoring, hidden_states
from selfcast.models.delta_net import Recur
from selfcast.models.policy import Policy
from selfcast.sampling.cache import Step
from selfcast.sampling.decoding_model import DecodingModel
from selfcast.sampling.scheduler import PAGE, BatchRow

MOST_PAGES = 1 << 20
FEWEST_ROWS = 16  # A smaller batch is padded to this.


class GraphCache:
    """For each layer a pool of [page, keys or values, key head, token, head size]."""

    def __init__(self, graphs: "Graphs", pages: int) -> None:
        policy, shape = graphs.policy, graphs.policy.geometry
        size = (pages, 2, shape.key_heads, PAGE, shape.head_size)
        self.pool = [torch.empty(size, dtype=policy.dtype, device=policy.device) for _ in range(shape.attention_layers)]
        self.pages, self._graphs = pages, graphs
        graphs.addresses.copy_(torch.tensor([[layer.data_ptr()] for layer in self.pool]))

    @staticmethod
    def steps_per_sync(longest_row: int) -> int:
        """The GPU idles while the host looks at the tokens, but a row that has finished wastes the steps until then."""
        return min(max(8, longest_row // 4), 2 * PAGE)

    def store_prefixes(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.pool[layer][slots // PAGE, :, :, slots % PAGE] = torch.stack([key, value], 1)

    def load_prefixes(self, layer: int, slots: Tensor) -> Tensor:
        return self.pool[layer][slots // PAGE, :, :, slots % PAGE].movedim(2, 0)

    store_own, load_own = store_prefixes, load_prefixes

    def stepper(self, rows: Sequence[BatchRow], recur: Recur | None) -> Step:
        return self._graphs.stepper(rows, recur)


class Graphs:
    """All that decoding on CUDA keeps from one training step to the next. It finds the cache through `addresses`."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.decoding = policy, DecodingModel(policy)
        self.addresses = torch.zeros(policy.geometry.attention_layers, 1, dtype=torch.int64, device=policy.device)
        self.pages = torch.zeros(MOST_PAGES, dtype=torch.int32, device=policy.device)
        self.memory: Any = None
        # Deleting a graph frees the cuBLAS workspace of its stream, which another model's graphs must not be using.
        self.stream = torch.cuda.Stream(policy.device) if policy.graphs else None
        self._weights: list[int] = []
        self._decoders: dict[int, _Decoder] = {}

    def forget(self) -> None:
        """Capture anew after the next `follow_weights`."""
        self._weights = []

    def follow_weights(self) -> None:
        self.decoding.refresh()
        # A graph holds the weights' addresses, which change if sharded weights are gathered again.
        if (weights := [weight.data_ptr() for weight in self.policy.parameters.values()]) != self._weights:
            self._weights, self._decoders = weights, {}
            # Graphs can share memory, since each one's output is used up before another runs.
            self.memory = torch.cuda.graph_pool_handle() if self.policy.graphs else None

    def stepper(self, rows: Sequence[BatchRow], recur: Recur | None) -> Step:
        size = max(FEWEST_ROWS, 1 << (len(rows) - 1).bit_length())
        if size not in self._decoders:
            self._decoders[size] = _Decoder(self, size)
        pages, starts, table = array("i"), {}, []
        for row in rows:
            if row.prefix not in starts:
                starts[row.prefix] = len(pages)
                pages.extend(row.prefix.pages)
            table += [starts[row.prefix], row.prefix_length, len(pages), row.draft.fed, row.draft.request.max_tokens]
            pages.extend(row.pages)
        self.pages[: len(pages)].copy_(torch.frombuffer(pages, dtype=torch.int32))
        padded = array("i", table + [0] * (5 * size - len(table)))
        self._decoders[size].rows.copy_(torch.frombuffer(padded, dtype=torch.int32).view(size, 5))
        return partial(self._decoders[size].step, recur)


class _Decoder:
    """Decodes a fixed number of rows from fixed buffers, as a CUDA graph needs. A padding row has no room."""

    def __init__(self, graphs: Graphs, size: int) -> None:
        self._model, self._addresses, self._pages = graphs.decoding.model, graphs.addresses, graphs.pages
        self._captures, self._memory, self._stream = graphs.policy.graphs, graphs.memory, graphs.stream
        self._tokens = torch.zeros(size, dtype=torch.int64, device=self._pages.device)
        self.rows = torch.zeros(size, 5, dtype=torch.int32, device=self._pages.device)  # See `paged_attention`.
        self._graph: Any = None
        self._hidden: Tensor  # The graph writes its output here.

    def step(self, recur: Recur | None, tokens: Tensor) -> Tensor:
        self._tokens[: len(tokens)] = tokens
        if self._graph:
            self._graph.replay()
            return self._hidden[: len(tokens)]
        hidden = self._forward(recur)  # Kernels and workspaces have to exist before a capture.
        if self._captures:
            graph = torch.cuda.CUDAGraph()
            # Only this thread is held to a capture's rules, since a reward function may use the GPU meanwhile.
            with torch.cuda.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
                self._hidden = self._forward(recur)
            self._graph = graph
        return hidden[: len(tokens)]

    def _forward(self, recur: Recur | None) -> Tensor:
        from selfcast.sampling.paged_attention import paged_attention  # Only CUDA builds of PyTorch have Triton.

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return paged_attention((query, key, value), self._addresses[layer], self._pages, self.rows, scoring)

        _, prefix, _, fed, room = self.rows.T
        hidden = hidden_states(self._model, self._tokens, (prefix + fed.minimum(room)).long(), attend, recur)
        fed.add_(1)
        return hidden
