"""Linear layers for decoding. A token's result is the same to the last bit, whichever tokens are beside it.

A vector's lanes are tokens, so weights are read where they lie, once, and at the speed of memory when tokens are few.

A `rounded` layer multiplies 16-bit integers, which AVX2 does twice as fast as floats. Each token and each row of
weights is scaled to the same length. That bounds every sum, so 32 bits hold it exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from selfcast.kernels.arithmetic import ROUNDER, dot, multiply_add
from selfcast.kernels.control import Variable, loop, pieces, when
from selfcast.kernels.launching import Kernel
from selfcast.kernels.values import LANES, Pointer, Value, intrinsic, maximum, minimum

_LENGTH = 32766  # No number of a scaled row can be larger, and an int16 holds it.
_TILE = 6  # So many rows of weights meet two vectors of tokens. Their sums fill most of AVX2's registers.
_GROUP = 8 * _TILE  # So many rows stay in the cache while all tokens pass.
_LEAST_TASK = 1 << 18  # A task of fewer multiplications is not worth another thread.


class Operand(NamedTuple):
    """One side of a product. A word is a float, or two neighbouring integers."""

    words: Tensor  # Tokens are [block, word, token of the block]. Weights are [row, word].
    scales: Tensor | None  # A row of integers is multiplied by its scale.


def padded(tokens: int) -> int:
    return -(-tokens // LANES) * LANES


def empty_operand(rows: int, width: int, rounded: bool) -> Operand:
    if rounded:
        return Operand(torch.empty(rows, -(-width // 2), dtype=torch.int32), torch.empty(rows))
    return Operand(torch.empty(rows, width), None)


def lay_out(states: Tensor, operand: Operand) -> Operand:
    """Write [tokens, width] into an operand that has `padded` rows."""
    _lay_out(padded(len(states)) // LANES, states, *operand, len(states), width=states.shape[1], block=LANES)
    return operand


class Linear:
    """Unless it is rounded, it follows changes of `weight`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rounded: bool) -> None:
        self.outputs, self.inputs = weight.shape
        self._weight, self._bias, self._rounded = Operand(weight.contiguous(), None), bias, rounded
        if rounded:
            self._weight = empty_operand(self.outputs, self.inputs, rounded)
            _lay_out(self.outputs, weight.contiguous(), *self._weight, self.outputs, width=self.inputs, block=1)

    def __call__(self, states: Tensor) -> Tensor:
        flat = states.reshape(-1, self.inputs).contiguous()
        rows = padded(len(flat))
        output = torch.empty(rows, self.outputs)
        self.write(lay_out(flat, empty_operand(rows, self.inputs, self._rounded)), output)
        return output[: len(flat)].view(*states.shape[:-1], self.outputs)

    def write(self, tokens: Operand, output: Tensor) -> None:
        """`output` has a row for each of the operand's."""
        rows, depth = tokens.words.shape
        tiles = -(-self.outputs // _TILE)
        tasks = max(1, min(2 * torch.get_num_threads(), tiles, rows * depth * self.outputs // _LEAST_TASK))
        sizes = rows // LANES, self.outputs, -(-tiles // tasks) * _TILE
        _product(tasks, *tokens, *self._weight, self._bias, output, *sizes, depth=depth, tile=min(_TILE, self.outputs))


@Kernel
def _lay_out(
    task: Value, rows: Pointer, words: Pointer, scales: Pointer | None, count: Value, *, width: int, block: int
) -> None:
    """The last row also fills the padding."""
    depth = -(-width // 2) if scales else width
    for seat in loop(0, block):
        row, target = rows + minimum(task * block + seat, count - 1) * width, words + (task * block * depth + seat)
        if scales:
            scales[task * block + seat] = scale = maximum(1e-18, intrinsic("sqrt", dot(width, row, row))) / _LENGTH
            factor = 1 / scale
        for start, lanes in pieces(width):
            vector, first = row.vector(start, lanes), start
            if scales:
                whole = multiply_add(vector.picked(range(LANES)), factor, ROUNDER).bits_as("i32").to("i16")
                vector, first, lanes = whole.bits_as("i32"), start // 2, -(-lanes // 2)
            for lane in range(lanes):
                (target + first * block)[lane * block] = vector.lane(lane)


@Kernel
def _product(
    task: Value,
    tokens: Pointer,
    token_scales: Pointer | None,
    weights: Pointer,
    weight_scales: Pointer | None,
    bias: Pointer | None,
    output: Pointer,
    blocks: Value,
    outputs: Value,
    share: Value,
    *,
    depth: int,
    tile: int,
) -> None:
    def compute(group: Value, block: Value, count: int) -> None:
        for start in loop(group, minimum(group + _GROUP, stop), tile):
            row = minimum(start, outputs - tile)  # The last tile may overlap the one before.
            sums = _sums(tokens + block * (depth * LANES), weights + row * depth, count, tile, depth)
            for first, block_sums in zip((block * LANES, (block + 1) * LANES), sums, strict=False):
                for line, vector in enumerate(block_sums):
                    if token_scales and weight_scales:
                        vector = vector.to("float") * token_scales.vector(first) * weight_scales[row + line]
                    staged[line * LANES] = vector + bias[row + line] if bias else vector
                for token in loop(0, LANES):
                    for line in range(tile):
                        (output + ((first + token) * outputs + row))[line] = (staged + token)[line * LANES]

    staged, stop = Variable(0.0, tile * LANES).memory, minimum((task + 1) * share, outputs)
    for group in loop(task * share, stop, _GROUP):
        for block in loop(0, blocks - 1, 2):
            compute(group, block, 2)
        with when(blocks % 2 > 0):
            compute(group, blocks - 1, 1)


def _sums(tokens: Pointer, weights: Pointer, blocks: int, tile: int, depth: int) -> list[list[Value]]:
    """For each block of tokens and each row of weights."""
    zero = Value("0", "i32") if tokens.kind == "i32" else 0.0
    sums = [[Variable(zero, LANES) for _ in range(tile)] for _ in range(blocks)]
    for step in loop(0, depth):
        weights.prefetch(tile * (depth + step))  # This is the next tile's memory, in order.
        vectors = [(tokens + step * LANES).vector(block * depth * LANES) for block in range(blocks)]
        for line in range(tile):
            weight = (weights + step)[line * depth].spread(LANES)
            for vector, block_sums in zip(vectors, sums, strict=True):
                block_sums[line].value = _add_product(block_sums[line].value, weight, vector)
    return [[one.value for one in block_sums] for block_sums in sums]


def _add_product(total: Value, first: Value, second: Value) -> Value:
    if total.kind == "float":
        return multiply_add(first, second, total)
    # The compiler knows this pattern as one instruction.
    products = first.bits_as("i16").to("i32") * second.bits_as("i16").to("i32")
    return total + (products.picked(range(0, 2 * LANES, 2)) + products.picked(range(1, 2 * LANES, 2)))
