"""The work between a layer's matrix products, in one pass over memory each. Tensors are contiguous."""

from collections.abc import Iterator

import torch
from torch import Tensor

from selfcast.kernels.arithmetic import copy, dot, exp, fill, multiply_add
from selfcast.kernels.control import loop, pieces
from selfcast.kernels.launching import Kernel
from selfcast.kernels.values import Pointer, Value, intrinsic, minimum

_TASK = 1 << 14  # A task has about so many numbers.


def normalise(states: Tensor, gain: Tensor, epsilon: float, output: Tensor, addend: Tensor | None = None) -> Tensor:
    """RMS normalisation. An `addend` is first added to `states`, in place."""
    tasks, rows = _split(states, len(gain))
    _normalise(tasks, rows, states, addend, gain, epsilon, output, width=len(gain))
    return output


def normalise_backward(states: Tensor, gain: Tensor, epsilon: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    tasks, rows = _split(states, len(gain))
    states_grad, gain_grads = torch.empty_like(states), gain.new_empty(tasks, len(gain))
    _normalise_backward(tasks, rows, states, gain, epsilon, grad, states_grad, gain_grads, width=len(gain))
    return states_grad, gain_grads.sum(0)


def gated(gate: Tensor, up: Tensor, output: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    _gated(*_split(gate, gate.shape[-1]), gate, up, output, width=gate.shape[-1])
    return output


def gated_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(gate), torch.empty_like(up)
    _gated_backward(*_split(gate, gate.shape[-1]), gate, up, grad, *grads, width=gate.shape[-1])
    return grads


def rotate(states: Tensor, cos: Tensor, sin: Tensor, output: Tensor, direction: float = 1.0) -> Tensor:
    """The rotary encoding of [tokens, heads, size], which pairs a head's two halves. Its gradient has direction -1."""
    width, size = states.shape[-2] * states.shape[-1], states.shape[-1]
    _rotate(*_split(states, width), states, cos, sin, direction, output, width=width, size=size)
    return output


def round_to_half(states: Tensor) -> None:
    _round_to_half(*_split(states, states.shape[-1]), states, width=states.shape[-1])


def _split(states: Tensor, width: int) -> tuple[int, int]:
    """The number of tasks and of rows."""
    rows = states.numel() // width
    return -(-rows // (_TASK // width + 1)), rows


def _own_rows(task: Value, rows: Value, width: int) -> Iterator[Value]:
    share = _TASK // width + 1
    return loop(task * share, minimum((task + 1) * share, rows))


def _scale(row: Pointer, epsilon: Value, width: int) -> Value:
    return 1 / intrinsic("sqrt", dot(width, row, row) / width + epsilon)


@Kernel
def _normalise(
    task: Value,
    rows: Value,
    states: Pointer,
    addend: Pointer | None,
    gain: Pointer,
    epsilon: Value,
    output: Pointer,
    *,
    width: int,
) -> None:
    for row in _own_rows(task, rows, width):
        source, target = states + row * width, output + row * width
        if addend:
            copy(source, addend + row * width, width, add=True)
        scale = _scale(source, epsilon, width)
        for at, lanes in pieces(width):
            target[at] = source.vector(at, lanes) * scale * gain.vector(at, lanes)


@Kernel
def _normalise_backward(
    task: Value,
    rows: Value,
    states: Pointer,
    gain: Pointer,
    epsilon: Value,
    grad: Pointer,
    states_grad: Pointer,
    gain_grads: Pointer,
    *,
    width: int,
) -> None:
    fill(gain_grad := gain_grads + task * width, width, 0.0)
    for row in _own_rows(task, rows, width):
        source, given, target = (pointer + row * width for pointer in (states, grad, states_grad))
        scale = _scale(source, epsilon, width)
        along = dot(width, source, given, gain) * scale / width
        for at, lanes in pieces(width):
            unit, own = source.vector(at, lanes) * scale, given.vector(at, lanes)
            target[at] = (own * gain.vector(at, lanes) - unit * along) * scale
            gain_grad[at] = multiply_add(own, unit, gain_grad.vector(at, lanes))


@Kernel
def _gated(task: Value, rows: Value, gate: Pointer, up: Pointer, output: Pointer, *, width: int) -> None:
    for row in _own_rows(task, rows, width):
        for start, lanes in pieces(width):
            opening = gate.vector(at := row * width + start, lanes)
            output[at] = opening / (1 + exp(0 - opening)) * up.vector(at, lanes)


@Kernel
def _gated_backward(
    task: Value,
    rows: Value,
    gate: Pointer,
    up: Pointer,
    grad: Pointer,
    gate_grad: Pointer,
    up_grad: Pointer,
    *,
    width: int,
) -> None:
    for row in _own_rows(task, rows, width):
        for start, lanes in pieces(width):
            opening = gate.vector(at := row * width + start, lanes)
            share = 1 / (1 + exp(0 - opening))
            passed = grad.vector(at, lanes) * share
            gate_grad[at] = passed * up.vector(at, lanes) * multiply_add(opening, 1 - share, 1.0)
            up_grad[at] = passed * opening


@Kernel
def _rotate(
    task: Value,
    rows: Value,
    states: Pointer,
    cos: Pointer,
    sin: Pointer,
    direction: Value,
    output: Pointer,
    *,
    width: int,
    size: int,
) -> None:
    for row in _own_rows(task, rows, width):
        for head in loop(row * width, (row + 1) * width, size):
            for at, lanes in pieces(size // 2):
                first, second = states.vector(head + at, lanes), states.vector(head + at + size // 2, lanes)
                along, across = cos.vector(row * size + at, lanes), sin.vector(row * size + at, lanes) * direction
                output[head + at] = first * along - second * across
                output[head + at + size // 2] = second * along + first * across


@Kernel
def _round_to_half(task: Value, rows: Value, states: Pointer, *, width: int) -> None:
    for row in _own_rows(task, rows, width):
        for at, lanes in pieces(width):
            states[row * width + at] = states.vector(row * width + at, lanes).to("half")
