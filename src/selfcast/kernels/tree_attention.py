"""Attention over a prefix tree and its gradient, for [tokens, heads, size] tensors. Memory is linear in the tokens.

A block of queries, with all the heads that share a key head, meets the keys that it can see a chunk at a time. Scores
are [key, query], so that the softmax runs down the lanes of vectors.
"""

import math

import torch
from torch import Tensor

from selfcast.kernels.arithmetic import Matrix, copy, dot, exp, fill
from selfcast.kernels.control import loop, pieces, scratch, when
from selfcast.kernels.launching import Kernel
from selfcast.kernels.query_block import BLOCK, CHUNK, Block, Shape
from selfcast.kernels.values import Pointer, Value, intrinsic, maximum, where

_MOST_PARTS = 8  # Each part of the backward pass has its own gradient of the keys and values.

type Scoring = tuple[float, int | None, Tensor | None]  # scale, window and sinks


def forward(states: tuple[Tensor, ...], tree: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """`tree` has the nodes' ends and positions, as int32. Returns the output, and each softmax's log-sum-exp."""
    query, key, _ = states
    output, totals = torch.empty_like(query), query.new_empty(query.shape[:2])
    tasks = key.shape[1] * -(-len(query) // BLOCK)
    _forward(tasks, *states, tree, len(query), *scoring, output, totals, shape=Shape.of(query, key))
    return output, totals


def backward(
    states: tuple[Tensor, ...], tree: Tensor, scoring: Scoring, results: tuple[Tensor, Tensor], grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the queries, keys and values."""
    query, key, _ = states
    threads, shape = torch.get_num_threads(), Shape.of(query, key)
    parts = min(threads // math.gcd(threads, shape.key_heads), _MOST_PARTS)
    grads = torch.empty_like(query), key.new_zeros(parts, *key.shape), key.new_zeros(parts, *key.shape)
    given = *states, tree, len(query), *scoring[:2], *results, grad
    _backward(shape.key_heads * parts, *given, *grads, parts, shape=shape)
    return grads[0], *(part.sum(0) if parts > 1 else part[0] for part in grads[1:])


@Kernel
def _forward(
    task: Value,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    tree: Pointer,
    count: Value,
    scale: Value,
    window: Value | None,
    sinks: Pointer | None,
    output: Pointer,
    totals: Pointer,
    *,
    shape: Shape,
) -> None:
    blocks, size = (count + BLOCK - 1) // BLOCK, shape.size
    block = Block(tree, count, window, task // blocks, shape)
    block.begin(task % blocks * BLOCK)
    width = block.width
    scores, queries, chunk, sums = scratch((block.keys + CHUNK) * width, size * width, CHUNK * size, width * size)
    tops, wide = scratch(width, 2 * width)
    weight_sums = Pointer(wide.name, "double")
    for column, index, _ in block.columns():
        block.transpose(queries, column, query + index * size, scale)
        tops[column] = sinks[index % (shape.key_heads * shape.group)] if sinks else -math.inf
        weight_sums[column] = 0.0
    for first, keys in block.chunks():
        block.gather(chunk, key, first, keys)
        block.score(own := scores + first * width, chunk, queries, keys)
        block.mask(own, first, keys)
        for line in loop(0, keys):
            for at, _ in pieces(width):
                tops[at] = maximum(tops.vector(at), own.vector(line * width + at))
    fill(sums, width * size, 0.0)
    for first, keys in block.chunks():
        own = scores + first * width
        for line in loop(0, keys):
            for at, _ in pieces(width):
                own[line * width + at] = weights = exp(own.vector(line * width + at) - tops.vector(at))
                weight_sums[at] = weight_sums.vector(at) + weights.to("double")
        block.gather(chunk, value, first, keys)
        block.weigh(sums, Matrix(own, 1, width), chunk, (width, keys), add=True)
    for column, index, _ in block.columns():
        total = weight_sums[column]
        if sinks:
            total += exp(sinks[index % (shape.key_heads * shape.group)] - tops[column]).to("double")
        copy(output + index * size, sums + column * size, size, 1 / total.to("float"))
        totals[index] = tops[column] + intrinsic("log", total.to("float"))


@Kernel
def _backward(
    task: Value,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    tree: Pointer,
    count: Value,
    scale: Value,
    window: Value | None,
    output: Pointer,
    totals: Pointer,
    grad: Pointer,
    query_grad: Pointer,
    key_grad: Pointer,
    value_grad: Pointer,
    parts: Value,
    *,
    shape: Shape,
) -> None:
    block, part, size = Block(tree, count, window, task // parts, shape), task % parts, shape.size
    width, own_part = block.width, part * count * (shape.key_heads * size)
    queries, grads, query_columns, grad_columns, query_sums = scratch(*[width * size] * 5)
    weights, score_grads, own_totals, mean_grads = scratch(CHUNK * width, CHUNK * width, width, width)
    key_chunk, chunk = scratch(CHUNK * size, CHUNK * size)
    for start in loop(part * BLOCK, count, parts * BLOCK):
        block.begin(start)
        for column, index, is_real in block.columns():
            copy(own_query := queries + column * size, query + index * size, size, scale)
            copy(own_grad := grads + column * size, grad + index * size, size, where(is_real, 1.0, 0.0))
            block.transpose(query_columns, column, own_query, 1.0)
            block.transpose(grad_columns, column, own_grad, 1.0)
            own_totals[column], mean_grads[column] = totals[index], dot(size, own_grad, output + index * size)
        fill(query_sums, width * size, 0.0)
        for first, keys in block.chunks():
            for source, rows, columns, target in (
                (key, key_chunk, query_columns, weights),
                (value, chunk, grad_columns, score_grads),
            ):
                block.gather(rows, source, first, keys)
                block.score(target, rows, columns, keys)
            block.mask(weights, first, keys)
            for line in loop(0, keys * width, width):
                for at, _ in pieces(width):
                    weights[line + at] = weight = exp(weights.vector(line + at) - own_totals.vector(at))
                    score_grads[line + at] = weight * (score_grads.vector(line + at) - mean_grads.vector(at))
            block.weigh(query_sums, Matrix(score_grads, 1, width), key_chunk, (width, keys), add=True)
            for target, left, rows in (key_grad, score_grads, queries), (value_grad, weights, grads):
                block.weigh(chunk, Matrix(left, width), rows, (keys, width), add=False)
                for line in loop(0, keys):
                    copy(target + (own_part + block.place(first + line)), chunk + line * size, size, add=True)
        for column, index, is_real in block.columns():
            with when(is_real):
                copy(query_grad + index * size, query_sums + column * size, size, scale)
