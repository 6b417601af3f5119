"""One forward and backward pass: the log-probabilities of some examples' tokens, and the gradient of a loss on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcast.learning.examples import Example
from selfcast.learning.objective import Objective
from selfcast.learning.recomputation import recomputation
from selfcast.learning.token_logprobs import token_logprobs
from selfcast.models.compiling import FEWEST_TRAINED_TOKENS
from selfcast.models.distribution import Allowed, Distribution
from selfcast.models.hardware import device_memory, working_memory
from selfcast.models.kernel_layers import recomputing_pointwise
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import Indices, PrefixTree
from selfcast.models.tree_attention import split_into_trees, tree_attention, tree_hidden_states

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 30}
BEST_SIZE = {"cpu": 1024, "cuda": 32768}  # More tokens than this are no faster on CPU. The CUDA value is an estimate.


@dataclass(frozen=True)
class _Chunk:
    """Some rows of the output layer, and the scored tokens that they predict."""

    rows: slice
    allowed: list[Allowed | None]
    targets: Tensor  # These are indices of scored tokens.
    choices: tuple[Tensor, Tensor]  # These are their distinct pairs of a row in the chunk and a token.
    choice_of_target: Tensor


class MicroBatch:
    """Scored tokens are numbered through the examples, in order.

    The tuned path packs the examples as a prefix tree. The general path pads them on the right, which a causal model
    cannot see.
    """

    def __init__(self, examples: Sequence[Example], policy: Policy, token_limit: int) -> None:
        device = policy.device
        self._examples, self._policy, self._device = examples, policy, device
        sequences = [example.inputs for example in examples]
        self._tree = PrefixTree.of(sequences) if policy.tuned else None
        self._width = max(map(len, sequences))
        self._too_long = self._width > token_limit
        paths = (
            self._tree.paths if self._tree else list(np.arange(len(examples) * self._width).reshape(-1, self._width))
        )
        nodes, restrictions, tokens, distinct = _scored_tokens(examples, paths)
        # Tokens that follow the same node under the same restriction share a row of logits.
        firsts, rows = _number_by_first_use(nodes * len(distinct) + restrictions)
        self._nodes = torch.from_numpy(nodes[firsts]).to(device)
        self._allowed = [distinct[restriction] for restriction in restrictions[firsts].tolist()]
        self._target_rows, self._target_tokens = torch.from_numpy(rows), torch.from_numpy(tokens)

    def logprobs(
        self, model: PreTrainedModel, distribution: Distribution, objective: Objective | None = None
    ) -> Sequence[Tensor]:
        """The log-probabilities of each example's scored tokens. With an `objective`, its gradient is accumulated too.

        The output layer runs forward and backward a chunk at a time, so a batch's logits never exist at once. If the
        objective needs whole rollouts and there are several chunks, the output layer first runs forward on all of them.
        """
        result, chunks = torch.empty(len(self._target_rows), device=self._device), list(self._chunks())
        fused = self._policy.compiled and len(self._nodes) >= FEWEST_TRAINED_TOKENS
        with torch.set_grad_enabled(objective is not None), recomputation(model, self._policy, self._too_long):
            # Around the loss too, this would keep PyTorch from noticing that it overwrites what its gradient needs.
            with recomputing_pointwise() if self._policy.cpu_kernels else nullcontext():
                features, head = self._features(model)

            def forward(chunk: _Chunk, inputs: Tensor) -> Tensor:
                chosen = token_logprobs(head(inputs), distribution, chunk.allowed, *chunk.choices, fused)
                logprobs = chosen[chunk.choice_of_target]
                result[chunk.targets] = logprobs.detach()
                return logprobs

            looks_ahead = objective is not None and objective.needs_whole_rollouts and len(chunks) > 1
            if objective is None or looks_ahead:
                with torch.no_grad():
                    for chunk in chunks:
                        forward(chunk, features[chunk.rows])
            if objective is not None:
                everything = torch.arange(len(result), device=self._device)
                known = objective.gradient(everything, result) if looks_ahead else None
                feature_grad = torch.empty_like(features)
                for chunk in chunks:
                    inputs = features[chunk.rows].detach().requires_grad_()
                    logprobs, targets = forward(chunk, inputs), chunk.targets
                    logprobs.backward(
                        objective.gradient(targets, logprobs.detach()) if known is None else known[targets]
                    )
                    assert inputs.grad is not None
                    feature_grad[chunk.rows] = inputs.grad
                features.backward(feature_grad)
        return result.split([len(example.scored) for example in self._examples])

    def _features(self, model: PreTrainedModel) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A vector for each row, and the function that turns such vectors into logits."""
        if self._tree:
            tree, attend = self._tree, tree_attention(self._tree, self._policy)
            # This must be a call of the whole model, since that is where FSDP's hooks are.
            with replaced_forwards({model: lambda: tree_hidden_states(model, tree, attend)[self._nodes]}):
                return model(), model.get_output_embeddings()
        padded = [
            example.inputs + example.inputs[-1:] * (self._width - len(example.inputs)) for example in self._examples
        ]
        tokens = torch.tensor(padded, device=self._device)
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return logits.flatten(0, 1)[self._nodes], torch.clone

    def _chunks(self) -> Iterator[_Chunk]:
        vocabulary = self._policy.vocabulary
        size = max(1, chunk_logits(self._device.type, device_memory(self._device, 1), self._policy.dtype) // vocabulary)
        for start in range(0, len(self._nodes), size):
            rows = slice(start, start + size)
            targets = ((self._target_rows >= start) & (self._target_rows < rows.stop)).nonzero().squeeze(1)
            keys = (self._target_rows[targets] - start) * vocabulary + self._target_tokens[targets]
            distinct, inverse = keys.unique(return_inverse=True)
            choices = distinct // vocabulary, distinct % vocabulary
            yield _Chunk(rows, self._allowed[rows], targets.to(self._device), choices, inverse.to(self._device))


def _scored_tokens(
    examples: Sequence[Example], paths: Sequence[Indices]
) -> tuple[Indices, Indices, Indices, list[Allowed | None]]:
    """For each scored token: the node before it, the index of its restriction, and its id. Then the restrictions."""
    distinct: dict[Allowed | None, int] = {None: 0}
    parts = []
    for example, path in zip(examples, paths, strict=True):
        scored = np.array(example.scored)
        restrictions = np.zeros_like(scored)
        if example.allowed:
            restrictions[:] = [distinct.setdefault(example.allowed.get(at), len(distinct)) for at in example.scored]
        parts.append((path[len(example.prompt) - 1 + scored], restrictions, np.array(example.response)[scored]))
    nodes, restrictions, tokens = map(np.concatenate, zip(*parts, strict=True))
    return nodes, restrictions, tokens, list(distinct)


def _number_by_first_use(keys: Indices) -> tuple[Indices, Indices]:
    """Where each distinct key first occurs, in that order, and each key's place among those."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[inverse]


def chunk_logits(kind: str, capacity: float, dtype: torch.dtype) -> int:
    """A small GPU gets smaller chunks, which would otherwise leave no room for the activations."""
    most = CHUNK_LOGITS[kind]
    return most if kind == "cpu" else min(most, int(capacity / 32 / dtype.itemsize))


def tokens_that_fit(policy: Policy, reserved: float) -> int:
    per_token = policy.geometry.activation_bytes(policy.dtype)
    if not policy.tuned:  # The general path recomputes nothing, and holds all logits.
        per_token = 2 * per_token + 4 * policy.vocabulary * policy.dtype.itemsize
    return max(1, working_memory(policy.device, reserved) // per_token)


def split_examples(examples: Sequence[Example], policy: Policy, token_limit: int) -> list[list[int]]:
    """Split examples, by index, into micro-batches of at most `token_limit` tokens, or of one longer example."""
    budget = min(token_limit, BEST_SIZE[policy.device.type])
    if policy.tuned:
        return split_into_trees([example.inputs for example in examples], policy, budget, token_limit)
    batches: list[list[int]] = []
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index].inputs)):
        if not batches or (len(batches[-1]) + 1) * len(examples[batches[-1][0]].inputs) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches
