"""The key-value cache and decoding attention, in operations that run on any device and are fastest on CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from selfcast.models.attention import Scoring, hidden_states
from selfcast.models.delta_net import Recur
from selfcast.models.policy import Policy
from selfcast.sampling.scheduler import PAGE, BatchRow, Pages, Prefix, pages_for

Step = Callable[[Tensor], Tensor]  # It feeds each row its next token, and returns their hidden states.


@dataclass(frozen=True)
class CacheLayout:
    """Where a batch's rows are in the cache, and which of them share a prefix."""

    own_pages: Tensor  # There is a line for each row.
    own_lengths: Tensor  # A row's length includes the token that is being fed.
    prefix_of_row: Tensor
    seat_of_row: Tensor  # A row's seat is its place among the rows that share its prefix.
    prefix_pages: Tensor  # There is a line for each prefix.
    prefix_lengths: Tensor

    @classmethod
    def of(cls, rows: Sequence[BatchRow]) -> Self:
        prefixes: dict[Prefix, list[int]] = {}  # It gives a prefix's index and its rows so far.
        per_row = []
        for row in rows:
            prefix = prefixes.setdefault(row.prefix, [len(prefixes), 0])
            per_row.append((row.draft.fed + 1, *prefix))
            prefix[1] += 1
        # An empty prefix has no tokens of its own to read, so it borrows a page that is written.
        prefix_pages = page_table([prefix.pages or rows[0].pages[:1] for prefix in prefixes])
        own_lengths, prefix_of_row, seats = torch.tensor(per_row).T
        lengths = torch.tensor([len(prefix.tokens) for prefix in prefixes])
        return cls(page_table([row.pages for row in rows]), own_lengths, prefix_of_row, seats, prefix_pages, lengths)


def page_table(lines: Sequence[Pages]) -> Tensor:
    table = np.zeros((len(lines), max(map(len, lines))), np.int32)
    for index, pages in enumerate(lines):
        table[index, : len(pages)] = pages
    return torch.from_numpy(table)


def token_slots(pages: Tensor, last: Tensor, width: int) -> Tensor:
    """For each line of `pages`, where its first `width` tokens are. Those after its `last` repeat that one."""
    every = (pages[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32)).flatten(1)
    return every.gather(1, torch.arange(width).minimum(last[:, None]))


class Cache:
    """A preallocated pool, for each layer [keys or values, key head, token, head size].

    A prefix is attended to once for all its rows, by a matrix product. A row's own tokens have too few queries for
    that, so `embedding_bag`, a weighted sum of table rows, reads them in place; for this their keys are stored
    transposed within each page.
    """

    def __init__(self, policy: Policy, pages: int) -> None:
        geometry, device, dtype = policy.geometry, policy.device, policy.dtype
        self.model, self.geometry, self.pages = policy.model, geometry, pages
        self.device = device
        # A tensor per layer fits in the memory that the learner's activations left. It is not cleared: see _Decoding.
        shape = (2, geometry.key_heads, pages * PAGE, geometry.head_size)
        self.pool = [torch.empty(shape, dtype=dtype, device=device) for _ in range(geometry.attention_layers)]

    @staticmethod
    def steps_per_sync(_longest_row: int) -> int:
        return 1

    def store_prefixes(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.pool[layer][0, :, slots] = key.transpose(0, 1)
        self.pool[layer][1, :, slots] = value.transpose(0, 1)

    def store_own(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        keys, values = self.pool[layer]
        keys.view(len(keys), -1, self.geometry.head_size, PAGE)[:, slots // PAGE, :, slots % PAGE] = key
        values[:, slots] = value.transpose(0, 1)

    def load_prefixes(self, layer: int, slots: Tensor) -> Tensor:
        """For a table of slots, [keys or values, row, token, key head, head size]."""
        return self.pool[layer][:, :, slots].movedim(1, 3)

    def load_own(self, layer: int, slots: Tensor) -> Tensor:
        keys, values = self.pool[layer]
        keys = keys.view(len(keys), -1, self.geometry.head_size, PAGE)[:, slots // PAGE, :, slots % PAGE]
        return torch.stack([keys, values[:, slots].movedim(0, 2)])

    def stepper(self, rows: Sequence[BatchRow], recur: Recur | None) -> Step:
        positions = torch.tensor([row.prefix_length + row.draft.fed for row in rows], device=self.device)
        return lambda tokens: hidden_states(self.model, tokens, positions, _Decoding(self, CacheLayout.of(rows)), recur)


class _Decoding:
    """Attention for one new token per row, which it also stores. Its indices are worked out once for all layers.

    Unwritten memory may hold anything. Scores from it are overwritten, and indices past a sequence's end repeat a
    written value, with weight 0.
    """

    def __init__(self, cache: Cache, layout: CacheLayout) -> None:
        self.pool = cache.pool
        heads, key_heads, size = cache.geometry.heads, cache.geometry.key_heads, cache.geometry.head_size
        rows, prefixes = len(layout.own_pages), len(layout.prefix_pages)
        group, seats = heads // key_heads, int(layout.seat_of_row.max()) + 1
        # Round up, so that the matrix products keep their shapes and the kernels that were built for them.
        self.prefix_width = (int(layout.prefix_lengths.max()) // 16 + 1) * 16
        self.prefix_shape = (prefixes * key_heads, -1, size)
        self.own_width = int(layout.own_lengths.max())
        self.pages = pages_for(self.own_width)
        device = cache.device

        def indices(values: Tensor) -> Tensor:
            return values.flatten().to(device, torch.int32)

        def count(stop: int, step: int = 1) -> Tensor:
            return torch.arange(0, stop * step, step, dtype=torch.int32)

        head_starts, last = count(key_heads, cache.pages * PAGE)[:, None], layout.own_lengths - 1
        own = token_slots(layout.own_pages, last, self.own_width)[:, None]
        self.new_values = (own[..., -1:] + head_starts).flatten().to(device, torch.int64)
        self.new_pages, self.new_columns = self.new_values // PAGE, self.new_values % PAGE

        query_starts = head_starts.repeat_interleave(group, 0)
        pages = (own[..., ::PAGE] + query_starts) // PAGE
        self.key_rows = indices(pages[..., None] * size + count(size))
        self.key_bags = indices(count(rows * heads * self.pages, size))
        self.value_rows = indices(own + query_starts)
        self.value_bags = indices(count(rows * heads, self.own_width))

        shared = token_slots(layout.prefix_pages, (layout.prefix_lengths - 1).clamp(min=0), self.prefix_width)
        self.prefix_rows = indices(shared[:, None] + head_starts)
        # Queries sit in a [prefix, key head, seat, head of the group] grid; an empty seat repeats query 0.
        grid = torch.arange(prefixes * heads * seats).view(prefixes, key_heads, seats, group)
        self.seated = grid[layout.prefix_of_row, :, layout.seat_of_row].flatten().to(device)
        self.sitter = torch.zeros(grid.numel(), dtype=torch.int64, device=device)
        self.sitter[self.seated] = torch.arange(rows * heads, device=device)

        # This is how far back each score's token is. Padding has a negative number.
        prefix_lengths, places = layout.prefix_lengths[layout.prefix_of_row, None], count(self.prefix_width)
        in_prefix = torch.where(places < prefix_lengths, prefix_lengths + last[:, None] - places, -1)
        self._distances = torch.cat([in_prefix, last[:, None] - count(self.own_width)], 1)[:, None]
        self._unseen: dict[int | None, Tensor] = {}

    def unseen(self, scores: Tensor, window: int | None) -> Tensor:
        if window not in self._unseen:
            hidden = (self._distances < 0) | (self._distances >= window) if window else self._distances < 0
            each_head = hidden.expand(-1, len(scores) // len(hidden), -1)
            self._unseen[window] = each_head.flatten().nonzero().squeeze(1).to(scores.device)
        return self._unseen[window]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, size = query.shape
        keys, values = self.pool[layer].view(2, -1, size)
        keys.view(-1, size, PAGE)[self.new_pages, :, self.new_columns] = key.flatten(0, 1)
        values.index_copy_(0, self.new_values, value.flatten(0, 1))
        query = (query * scoring.scale).flatten(0, 1)

        seated = query.index_select(0, self.sitter).view(self.prefix_shape)
        prefix_scores = seated @ keys.index_select(0, self.prefix_rows).view(self.prefix_shape).mT
        per_page = query[:, None].expand(-1, self.pages, -1).flatten()
        own_scores = _weighted_sums(keys.view(-1, PAGE), self.key_rows, self.key_bags, per_page).view(rows * heads, -1)
        scores = torch.cat(
            [prefix_scores.flatten(0, 1).index_select(0, self.seated), own_scores[:, : self.own_width]], 1
        )
        scores.view(-1).index_fill_(0, self.unseen(scores, scoring.window), -torch.inf)
        if scoring.sinks is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.cat([scores, scoring.sinks.repeat(rows)[:, None]], 1).softmax(-1)[:, :-1]

        prefix_weights = weights[:, : self.prefix_width].index_select(0, self.sitter).view(prefix_scores.shape)
        from_prefix = prefix_weights @ values.index_select(0, self.prefix_rows).view(self.prefix_shape)
        output = _weighted_sums(values, self.value_rows, self.value_bags, weights[:, self.prefix_width :].flatten())
        return output.add_(from_prefix.flatten(0, 1).index_select(0, self.seated)).view(rows, heads, size)


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, table, bags, mode="sum", per_sample_weights=weights)
