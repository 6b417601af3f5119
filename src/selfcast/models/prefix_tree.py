"""Sequences packed without padding, with every shared prefix stored once.

A group's prompt, the system message of all prompts and the common start of two solutions are all such prefixes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """One node per token, in depth-first order."""

    tokens: Indices
    positions: Indices  # a node's depth, which is its position in its sequences
    ends: Indices  # node j is node i or an ancestor of it exactly if j <= i < ends[j]
    paths: list[Indices]  # the nodes of each sequence, in the order given

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "PrefixTree":
        capacity = sum(map(len, sequences))
        tokens, positions, ends = (np.empty(capacity, np.int64) for _ in range(3))
        path, size = np.empty(0, np.int64), 0
        paths = [path] * len(sequences)
        previous: Sequence[int] = ()
        for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            added = np.arange(size, size + len(sequence) - shared)
            tokens[added], positions[added] = sequence[shared:], np.arange(shared, len(sequence))
            size += len(added)
            paths[index] = path = np.concatenate([path[:shared], added])
            ends[path] = size
            previous = sequence
        return cls(tokens[:size], positions[:size], ends[:size], paths)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(first), len(second)))


def split_by_tokens(sequences: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
    """Split sequences, by index, into trees of at most `budget` nodes and of similar size.

    A sequence longer than the budget gets a tree of its own.
    """
    order = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
    ordered = [sequences[index] for index in order]
    added = [len(this) - shared_length(last, this) for last, this in zip([(), *ordered], ordered, strict=False)]
    even_size = sum(added) / max(1, -(-sum(added) // budget))
    batches: list[list[int]] = []
    size = 0
    for index, nodes in zip(order, added, strict=True):
        if not batches or (nodes and (size + nodes > budget or size >= even_size * 1.1)):
            batches.append([])
            size, nodes = 0, len(sequences[index])
        batches[-1].append(index)
        size += nodes
    return batches
