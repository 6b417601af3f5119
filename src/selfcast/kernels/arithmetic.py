"""Pieces that several kernels are built from."""

import math
from functools import partial, reduce
from operator import mul
from typing import NamedTuple

from selfcast.kernels.control import Variable, loop, pieces
from selfcast.kernels.values import LANES, Number, Pointer, Value, intrinsic, minimum, where

multiply_add = partial(intrinsic, "fmuladd")
# Adding this to a small number leaves the nearest whole one in the low bits of the sum.
ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # It has few bits, so that its multiples are exact.


def exp(power: Value) -> Value:
    """Within two units of the last place. Results below 1e-30 are 0, since some processors crawl near underflow."""
    bounded = minimum(88.0, power)
    shifted = multiply_add(bounded, 1 / math.log(2), ROUNDER)
    twos = shifted - ROUNDER
    rest = multiply_add(twos, _LN2_HIGH - math.log(2), multiply_add(twos, -_LN2_HIGH, bounded))
    series: Number = 1 / math.factorial(7)
    for order in reversed(range(7)):
        series = multiply_add(rest, series, 1 / math.factorial(order))
    return where(power < -69.0, 0.0, ((shifted.bits_as("i32") + 127) << 23).bits_as("float") * series)


def dot(size: int, *rows: Pointer) -> Value:
    """The sum of the rows' products."""
    sums = Variable(0.0, LANES)
    for start, lanes in pieces(size):
        sums.value += reduce(mul, (row.vector(start, lanes) for row in rows)).picked(range(LANES))
    return sums.value.reduced()


def copy(target: Pointer, source: Pointer, size: int, factor: Number = 1.0, add: bool = False) -> None:
    for start, lanes in pieces(size):
        scaled = source.vector(start, lanes) * factor
        target[start] = scaled + target.vector(start, lanes) if add else scaled


def fill(target: Pointer, size: int, number: float) -> None:
    for start, lanes in pieces(size):
        target[start] = Variable(number, lanes).value


class Matrix(NamedTuple):
    start: Pointer
    row_step: Value | int
    column_step: Value | int = 1  # Only a product's left side may have another.


def multiply(
    target: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Value | int, Value | int, int],
    tile: tuple[int, int],
    add: bool = False,
    upcoming: Pointer | None = None,
) -> None:
    """A product of [rows, depth] and [depth, width], in tiles of so many rows and vectors that stay in registers.

    Each sum is taken in order, so its rounding depends neither on the tile nor on how the depth is split among calls.
    `upcoming` is the next call's right side.
    """
    rows, depth, width = shape
    for column, columns in pieces(width, tile[1] * LANES):
        vectors = [(start, min(LANES, columns - start)) for start in range(0, columns, LANES)]
        for row, height in pieces(rows, tile[0]):
            outputs = [target.start + ((row + line) * target.row_step + column) for line in range(height)]
            sums = [
                [Variable(output.vector(start, lanes) if add else 0.0, lanes) for start, lanes in vectors]
                for output in outputs
            ]
            for step in loop(0, depth):
                lefts = left.start + (row * left.row_step + step * left.column_step)
                rights = right.start + (step * right.row_step + column)
                if upcoming:
                    for start, _ in vectors[:: (32 if upcoming.kind == "half" else 16) // LANES]:  # One for each line.
                        upcoming.prefetch(step * right.row_step + column + start)
                numbers = [lefts[line * left.row_step] for line in range(height)]
                loaded = [rights.vector(start, lanes) for start, lanes in vectors]
                # The shorter side is held in registers while the longer one passes by.
                order = [(line, at) for line in range(height) for at in range(len(vectors))]
                for line, at in order if height >= len(vectors) else sorted(order, key=lambda pair: pair[1]):
                    sums[line][at].value = multiply_add(numbers[line], loaded[at], sums[line][at].value)
            for output, line_sums in zip(outputs, sums, strict=True):
                for (start, _), one in zip(vectors, line_sums, strict=True):
                    output[start] = one.value
