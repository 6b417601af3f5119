"""Attention for one new token per row, over a paged cache. A row costs what its own length needs.

Its arithmetic is that of `tree_attention` to the last bit, so a row that is read again goes on as it would have.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from selfcast.kernels.arithmetic import Matrix, copy, exp, fill, multiply
from selfcast.kernels.control import Variable, loop, pieces, scratch, when
from selfcast.kernels.launching import Kernel
from selfcast.kernels.values import LANES, Pointer, Value, as_value, maximum, minimum, where

ROW_FIELDS = 4  # A row has its prefix's start in `pages` and its length, and then the same of its own tokens so far.


def decoding_attention(
    states: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    pages: Tensor,
    rows: Tensor,
    scoring: tuple[float, int | None, Tensor | None],
) -> Tensor:
    """Store the new key and value, and attend. The queries, keys and values of `states` are [row, head, size].

    The cache's keys are [head, page, size, token], and its values are [head, page, token, size].
    """
    query, key, value = (part.contiguous() for part in states)
    (count, heads, size), (key_heads, capacity, _, page) = query.shape, cache[0].shape
    output, shape = torch.empty_like(query), _Shape(key_heads, heads // key_heads, size, page)
    _attend(key_heads * count, query, key, value, *cache, pages, rows, output, count, capacity, *scoring, shape=shape)
    return output


class _Shape(NamedTuple):
    key_heads: int
    group: int  # So many query heads share a key head.
    size: int
    page: int


@Kernel
def _attend(
    task: Value,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    keys: Pointer,
    values: Pointer,
    pages: Pointer,
    rows: Pointer,
    output: Pointer,
    count: Value,
    capacity: Value,
    scale: Value,
    window: Value | None,
    sinks: Pointer | None,
    *,
    shape: _Shape,
) -> None:
    key_heads, group, size, page = shape
    head, row = task // count, task % count  # Neighbouring tasks find their common prefix in the processor's cache.
    prefix_start, prefix, own_start, own = (rows[row * ROW_FIELDS + field] for field in range(ROW_FIELDS))
    length, prefix_pages = prefix + own + 1, (prefix + page - 1) // page
    first = as_value(0) if window is None else maximum(length - window, 0)
    last_page, stride, at = prefix_pages + own // page, length + page, (row * key_heads + head) * size

    def address(index: Value) -> Value:
        place = where(index < prefix_pages, prefix_start + index, own_start + index - prefix_pages)
        return (head * capacity + pages[place].to("i64")) * (page * size)

    def seen_pages() -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each one's address, the next one's, its first position, and the position after its last."""
        for index in loop(0, last_page + 1):
            start = where(index < prefix_pages, index * page, prefix + (index - prefix_pages) * page)
            stop = minimum(start + page, where(index < prefix_pages, prefix, length))
            with when(stop > first):
                yield address(index), address(minimum(index + 1, last_page)), start, stop

    queries, scores, sums, factors = scratch(group * size, group * stride, group * size, group)
    newest = address(last_page)
    for line in loop(0, size):
        keys[newest + line * page + own % page] = key[at + line]
    copy(values + (newest + own % page * size), value + at, size)
    copy(queries, query + at * group, group * size, scale)
    tile = (min(group, 3), 4 if group > 1 else 8)

    # Unwritten memory may hold anything. Its scores are overwritten by the next page's, or by the padding.
    for here, upcoming, start, _ in seen_pages():
        sides = Matrix(queries, size), Matrix(keys + here, page)
        multiply(Matrix(scores + start, stride), *sides, (group, size, page), tile, upcoming=keys + upcoming)
    for member in loop(0, group):
        sink = sinks[head * group + member] if sinks else None
        factors[member] = _to_weights(scores + (member * stride + first), length - first, sink)
    fill(sums, group * size, 0.0)
    for here, upcoming, start, stop in seen_pages():
        skipped = maximum(first - start, 0)
        sides = Matrix(scores + (start + skipped), stride), Matrix(values + (here + skipped * size), size)
        multiply(Matrix(sums, size), *sides, (group, stop - start - skipped, size), tile, True, values + upcoming)
    for member in loop(0, group):
        copy(output + (at * group + member * size), sums + member * size, size, factors[member])


def _to_weights(scores: Pointer, count: Value, sink: Value | None) -> Value:
    """The softmax, but for the factor that is returned. Its sum is in fp64, so that the order does not show."""
    fill(scores + count, LANES, -math.inf)
    tops = Variable(-math.inf if sink is None else sink, LANES)
    for at, _ in pieces(count):
        tops.value = maximum(tops.value, scores.vector(at))
    top, sums = tops.value.reduced(maximum), Variable(as_value(0.0, "double"), LANES)
    for at, _ in pieces(count):
        scores[at] = weights = exp(scores.vector(at) - top)
        sums.value += weights.to("double")
    total = sums.value.reduced()
    return 1 / (total if sink is None else total + exp(sink - top).to("double")).to("float")
