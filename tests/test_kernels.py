"""The CPU kernels against PyTorch, at sizes that fill no vector or tile."""

import math
import random

import pytest
import torch
from tiny import CPU, random_tokens, threads
from torch.nn.functional import linear, rms_norm, silu

from selfcast.kernels import pointwise
from selfcast.kernels.arithmetic import exp
from selfcast.kernels.control import pieces, scratch
from selfcast.kernels.launching import Kernel
from selfcast.kernels.linear import Linear
from selfcast.models.attention import Scoring
from selfcast.models.block_attention import BlockAttention
from selfcast.models.kernel_layers import KernelAttention
from selfcast.models.prefix_tree import PrefixTree


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_exp_is_accurate_and_keeps_what_is_not_finite():
    @Kernel
    def apply(_task, numbers, *, size):
        for at, lanes in pieces(size):
            numbers[at] = exp(numbers.vector(at, lanes))

    powers = torch.cat([torch.linspace(-69, 88, 10_001), torch.tensor([-math.inf, -200, math.nan])])
    apply(1, results := powers.clone(), size=len(powers))
    torch.testing.assert_close(results, powers.double().exp().float(), rtol=2.4e-7, atol=0, equal_nan=True)


def test_a_kernel_refuses_strided_tensors_and_reports_a_lack_of_memory():
    @Kernel
    def greedy(_task, output, size):
        [memory] = scratch(size)
        memory[output[0]] = 1.0
        output[0] = memory[output[1]].bits_as("i32")

    with pytest.raises(ValueError, match="contiguous"):
        greedy(1, torch.zeros(4, dtype=torch.int64)[::2], 1)
    with pytest.raises(MemoryError):
        greedy(1, torch.zeros(2, dtype=torch.int64), 1 << 58)


@pytest.mark.parametrize(("rounded", "tolerance"), [(False, 1e-6), (True, 3e-4)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (431, 77)])
def test_a_linear_layer_gives_each_token_the_same_in_any_batch(rounded, tolerance, outputs, inputs):
    weight, bias, states = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(53, inputs)
    layer, expected = Linear(weight, bias, rounded), linear(states, weight, bias)
    with threads(3):
        together = layer(states)
    assert (together - expected).norm() < tolerance * expected.norm()
    assert torch.equal(together, torch.cat([layer(part) for part in states.split([1, 7, 16, 29])]))


def test_integer_sums_never_overflow_and_damage_shows():
    rows = torch.stack([torch.ones(77), -torch.eye(77)[0], torch.zeros(77), 1e6 * torch.randn(77)])
    products, lengths = Linear(rows, None, rounded=True)(rows), rows.norm(dim=1)
    assert ((products - rows @ rows.T).abs() <= 1e-3 * lengths.outer(lengths)).all()
    for damage in math.nan, math.inf:
        damaged = rows.index_fill(1, torch.tensor(5), damage)
        assert not Linear(rows, None, rounded=True)(damaged).isfinite().any()
        assert not Linear(damaged, None, rounded=True)(rows).isfinite().any()


def test_pointwise_kernels_and_their_gradients():
    states, other, grad = 5 * torch.randn(3, 500, 77)
    gain = torch.randn(77, requires_grad=True)
    first, second = states.clone().requires_grad_(), other.clone().requires_grad_()
    with threads(2):
        ours = pointwise.gated(states, other, torch.empty_like(states)), *pointwise.gated_backward(states, other, grad)
        expected = silu(first) * second
        torch.testing.assert_close(ours, (expected, *torch.autograd.grad(expected, (first, second), grad)))
        normed = pointwise.normalise(states, gain, 0.5, torch.empty_like(states))
        expected = rms_norm(first, [77], gain, 0.5)
        torch.testing.assert_close(
            (normed, *pointwise.normalise_backward(states, gain, 0.5, grad)),
            (expected, *torch.autograd.grad(expected, (first, gain), grad)),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize(("heads", "size", "window", "has_sinks"), [(4, 12, None, False), (6, 40, 20, True)])
def test_tree_attention_and_its_gradient(heads, size, window, has_sinks):
    rng = random.Random(0)
    prompt = random_tokens(rng, 61)
    tree = PrefixTree.of(
        [prompt[:shared] + random_tokens(rng, own) for shared, own in [(61, 70), (61, 1), (9, 30), (0, 5)]]
    )
    inputs = [torch.randn(len(tree.tokens), count, size, requires_grad=True) for count in (heads, 2, 2)]
    sinks, grad = torch.randn(heads, requires_grad=True) if has_sinks else None, torch.randn_like(inputs[0])

    def results(attend):
        output = attend(0, *inputs, Scoring(0.3, window, sinks))
        return output, *torch.autograd.grad(output, inputs + [sinks] * has_sinks, grad)

    for count in 1, 3:
        with threads(count):
            ours = results(KernelAttention(tree))
        torch.testing.assert_close(ours, results(BlockAttention(tree, CPU, torch.float32)), rtol=1e-4, atol=2e-5)
