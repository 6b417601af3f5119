"""Inverting cumulative distributions, with sums in fp64."""

import torch
from torch import Tensor

from selfcast.kernels.control import Variable, loop, pieces, scratch, when
from selfcast.kernels.launching import Kernel
from selfcast.kernels.values import LANES, Pointer, Value, as_value, minimum

_BUCKET = 128


def invert(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """The index that each row's number in [0, 1) falls on. It is never one without probability."""
    rows, size = probabilities.shape
    indices = torch.empty(rows, dtype=torch.int64)
    _invert(rows, probabilities, uniforms.contiguous(), indices, size=size)
    return indices


@Kernel
def _invert(row: Value, probabilities: Pointer, uniforms: Pointer, indices: Pointer, *, size: int) -> None:
    weights, buckets, zero = probabilities + row * size, -(-size // _BUCKET), as_value(0.0, "double")
    totals, whole = Pointer(scratch(2 * buckets)[0].name, "double"), Variable(zero)
    for start, count in pieces(size, _BUCKET):
        sums = Variable(zero, LANES)
        for at, lanes in pieces(count):
            sums.value += weights.vector(start + at, lanes).picked(range(LANES)).to("double")
        totals[start // _BUCKET] = total = sums.value.reduced()
        whole.value += total
    bucket, rest = _pick(totals, as_value(buckets), uniforms[row].to("double") * whole.value)
    start = bucket * _BUCKET
    indices[row] = start + _pick(weights + start, minimum(size - start, _BUCKET), rest)[0]


def _pick(weights: Pointer, count: Value, target: Value) -> tuple[Value, Value]:
    """The last index with weight whose share starts at or before the target, and how far before."""
    left, picked, rest = Variable(target), Variable(0), Variable(target)
    for index in loop(0, count):
        weight = weights[index].to("double")
        with when((weight > 0) & (left.value >= 0)):
            picked.value, rest.value = index, left.value
        left.value -= weight
    return picked.value, rest.value
