"""Attention over a prefix tree: each token sees itself and its ancestors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from selfcast.models import flash
from selfcast.models.attention import Attend, Scoring, hidden_states
from selfcast.models.block_attention import BlockAttention
from selfcast.models.delta_net import Recur
from selfcast.models.kernel_layers import KernelAttention
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import PrefixTree, split_by_tokens
from selfcast.models.tree_recurrence import TreeRecurrence, most_padding

# So many tokens keep the matrix kernels busy. The CUDA value is an estimate.
_PROMPT_TOKENS = {"cpu": 1024, "cuda": 16384}


class FlashAttention:
    """One fused call: each branch of the tree is a sequence of queries, and its keys are the path down to its leaf."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        to_leaf = {int(path[-1]): path for path in tree.paths if tree.ends[path[-1]] == path[-1] + 1}
        paths = [to_leaf[leaf] for leaf in sorted(to_leaf)]
        query_starts, key_starts = [0, *(path[-1] + 1 for path in paths)], np.cumsum([0, *map(len, paths)])
        self.starts = torch.tensor(query_starts).int().to(device), torch.tensor(key_starts).int().to(device)
        self.longest = int(np.diff(query_starts).max()), max(map(len, paths))
        self.keys = torch.from_numpy(np.concatenate(paths)).to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if query.requires_grad and len(self.keys) > 1.5 * len(key):  # The copies of long prompts are too large to keep.
            return checkpoint(self._attend, query, key, value, scoring, use_reentrant=False)
        return self._attend(query, key, value, scoring)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        states = query.contiguous(), key[self.keys], value[self.keys]
        return flash.flash_attention(states, self.starts, self.longest, scoring)


def split_into_trees(sequences: Sequence[Sequence[int]], policy: Policy, size: int, limit: int) -> list[list[int]]:
    padding = most_padding(policy.device) if policy.geometry.recurrence.layers else 0
    return split_by_tokens(sequences, size, limit, padding)


def split_prompts(prompts: Sequence[Sequence[int]], policy: Policy, most_tokens: int | None = None) -> list[list[int]]:
    """Split prompts, by index, into trees to read without a gradient."""
    size = _PROMPT_TOKENS[policy.device.type]
    return split_into_trees(prompts, policy, size, limit=min(4 * size, most_tokens or 4 * size))


def tree_attention(tree: PrefixTree, policy: Policy) -> Attend:
    if policy.flash:
        return FlashAttention(tree, policy.device)
    return KernelAttention(tree) if policy.cpu_kernels else BlockAttention(tree, policy.device, policy.dtype)


def tree_hidden_states(model: PreTrainedModel, tree: PrefixTree, attend: Attend, recur: Recur | None = None) -> Tensor:
    tokens, positions = (torch.from_numpy(part).to(model.device) for part in (tree.tokens, tree.positions))
    return hidden_states(model, tokens, positions, attend, recur or TreeRecurrence(tree))
