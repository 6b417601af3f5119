"""A block of queries in a prefix tree, and the keys that it sees: what both passes of `tree_attention` share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from selfcast.kernels.arithmetic import Matrix, copy, multiply
from selfcast.kernels.control import Variable, loop, pieces, scratch, when
from selfcast.kernels.values import LANES, Pointer, Value, as_value, minimum, where

BLOCK, CHUNK = 3 * LANES, 48  # A block has so many queries, and a chunk so many keys.
_SCORE_TILE, _SUM_TILE = (4, 3), (6, 2)


class Shape(NamedTuple):
    key_heads: int
    group: int  # So many query heads share a key head.
    size: int

    @classmethod
    def of(cls, query: Tensor, key: Tensor) -> "Shape":
        return cls(key.shape[1], query.shape[1] // key.shape[1], query.shape[2])


class Block:
    """A column is one query of one head. The last token fills the padding."""

    def __init__(self, tree: Pointer, count: Value, window: Value | None, head: Value, shape: Shape) -> None:
        self._ends, self._positions, self._count, self._window = tree, tree + count, count, window
        self._head, self._shape, self.width = head, shape, shape.group * BLOCK
        lists = scratch(count + CHUNK, BLOCK, BLOCK)
        self._seen, self._queries, self._earliest = (Pointer(one.name, "i32") for one in lists)

    def begin(self, start: Value) -> None:
        self._start, self._stop = start, minimum(start + BLOCK, self._count)
        earliest, found = Variable(self._positions[start]), Variable(0)
        for seat in loop(0, BLOCK):
            self._queries[seat] = token = minimum(start + seat, self._count - 1)
            if self._window is not None:
                self._earliest[seat] = own = self._positions[token] - self._window.to("i32")
                earliest.value = minimum(earliest.value, own)
        for node in loop(0, self._stop):
            is_seen = self._ends[node].to("i64") > start
            self._seen[found.value] = node
            if self._window is not None:
                is_seen &= self._positions[node] > earliest.value
            found.value += where(is_seen, 1, 0)
        self.keys = found.value

    def columns(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each column, its index among all tokens' heads, and whether it is more than padding."""
        key_heads, group, _ = self._shape
        for column in loop(0, self.width):
            token = self._start + column % BLOCK
            index = (minimum(token, self._count - 1) * key_heads + self._head) * group + column // BLOCK
            yield column, index, token < self._count

    def transpose(self, target: Pointer, column: Value, source: Pointer, factor: Value | float) -> None:
        for line in loop(0, self._shape.size):
            target[line * self.width + column] = source[line] * factor

    def chunks(self) -> Iterator[tuple[Value, Value]]:
        for first in loop(0, self.keys, CHUNK):
            yield first, minimum(self.keys - first, CHUNK)

    def place(self, index: Value) -> Value:
        """Where a seen key is among all tokens' keys. The last one fills the padding."""
        node = self._seen[minimum(index, self.keys - 1)].to("i64")
        return (node * self._shape.key_heads + self._head) * self._shape.size

    def gather(self, target: Pointer, source: Pointer, first: Value, count: Value) -> None:
        for line in loop(0, minimum(count + max(_SCORE_TILE[0], _SUM_TILE[0]), CHUNK)):
            copy(target + line * self._shape.size, source + self.place(first + line), self._shape.size)

    def score(self, target: Pointer, keys: Pointer, queries: Pointer, count: Value) -> None:
        sides, size = (Matrix(keys, self._shape.size), Matrix(queries, self.width)), self._shape.size
        multiply(Matrix(target, self.width), *sides, (count, size, self.width), _SCORE_TILE)

    def weigh(
        self, target: Pointer, weights: Matrix, rows: Pointer, shape: tuple[Value | int, Value | int], add: bool
    ) -> None:
        size = self._shape.size
        multiply(Matrix(target, size), weights, Matrix(rows, size), (*shape, size), _SUM_TILE, add)

    def mask(self, scores: Pointer, first: Value, count: Value) -> None:
        for line in loop(0, count):
            node = self._seen[first + line]
            end = self._ends[node.to("i64")]
            # Most keys are ancestors of the whole block.
            inner = minimum(self._start - node.to("i64"), end.to("i64") - self._stop) if self._window is None else None
            with when(as_value(1, "i1") if inner is None else inner < 0):
                for column, _ in pieces(self.width):
                    queries = self._queries.vector(column % BLOCK)
                    sees = (queries >= node) & (queries < end)
                    if self._window is not None:
                        sees &= self._earliest.vector(column % BLOCK) < self._positions[node.to("i64")]
                    at = line * self.width + column
                    scores[at] = where(sees, scores.vector(at), -math.inf)
