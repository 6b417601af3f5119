"""The key-value cache for our CPU kernels."""

from array import array
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from selfcast.kernels.decoding_attention import ROW_FIELDS, decoding_attention
from selfcast.models.attention import Scoring, hidden_states
from selfcast.models.delta_net import Recur
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import Indices
from selfcast.sampling.cache import Step
from selfcast.sampling.scheduler import PAGE, BatchRow

_MOST_READ = 1024  # A pass reads at most so many tokens.


class KernelCache:
    """For each layer, keys of [key head, page, head size, token] and values of [key head, page, token, head size]."""

    def __init__(self, policy: Policy, pages: int, rounded: bool) -> None:
        shape, self._dtype = policy.geometry, torch.float16 if rounded else torch.float32
        self._model, self.pages = policy.model, pages
        # A tensor per layer fits in the memory that the learner's activations left.
        sizes = (shape.head_size, PAGE), (PAGE, shape.head_size)
        self._keys, self._values = (
            [torch.empty(shape.key_heads, pages, *size, dtype=self._dtype) for _ in range(shape.attention_layers)]
            for size in sizes
        )

    @staticmethod
    def steps_per_sync(_longest_row: int) -> int:
        """Only a burst takes more than one."""
        return 16

    def store_prefixes(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self._keys[layer][:, slots // PAGE, :, slots % PAGE] = key.to(self._dtype)
        self._values[layer].flatten(1, 2)[:, slots] = value.transpose(0, 1).to(self._dtype)

    store_own = store_prefixes

    def stepper(self, rows: Sequence[BatchRow], recur: Recur | None) -> Step:
        """It is good for one step."""
        pages, table = row_tables([(row, row.draft.fed) for row in rows])
        return lambda tokens: self.decode(tokens, pages, table, recur)

    def catch_up(self, rows: Sequence[BatchRow]) -> None:
        """Read the tokens that were added to cached rows. Each is decoded as if it were a row of its own."""
        places = [(row, place) for row in rows for place in range(row.cached, row.draft.fed)]
        for batch in batched(places, _MOST_READ):
            tokens = torch.tensor([row.draft.tokens[place - 1] for row, place in batch])
            slots = torch.tensor([row.pages[place // PAGE] * PAGE + place % PAGE for row, place in batch])
            self.decode(tokens, *row_tables(batch), slots=slots)

    def decode(
        self, tokens: Tensor, pages: Tensor, table: Indices, recur: Recur | None = None, slots: Tensor | None = None
    ) -> Tensor:
        """The hidden states of these tokens. If some of them see others, their `slots` are needed."""
        rows = torch.from_numpy(table)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            if slots is not None:
                self.store_own(layer, slots, key, value)
            cache = self._keys[layer], self._values[layer]
            return decoding_attention((query, key, value), cache, pages, rows, scoring)

        return hidden_states(self._model, tokens, torch.from_numpy(table[:, 1] + table[:, 3]), attend, recur)


def row_tables(places: Sequence[tuple[BatchRow, int]]) -> tuple[Tensor, Indices]:
    """The `pages` and `rows` of `decoding_attention`, for tokens at these places among their rows' own."""
    pages, starts, fields = array("i"), dict[int, int](), array("q")
    for row, place in places:
        for own in row.prefix.pages, row.pages:
            if id(own) not in starts:
                starts[id(own)] = len(pages)
                pages.extend(own)
        fields.extend((starts[id(row.prefix.pages)], row.prefix_length, starts[id(row.pages)], place))
    return torch.frombuffer(pages, dtype=torch.int32), np.array(fields).reshape(-1, ROW_FIELDS)
