"""One forward and backward pass: the log-probabilities of some examples' tokens, and the gradient of a loss on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcast.learning.examples import Example
from selfcast.learning.recomputation import recomputation
from selfcast.learning.token_logprobs import token_logprobs
from selfcast.models.distribution import Allowed, Distribution
from selfcast.models.hardware import working_memory
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import PrefixTree, split_by_tokens
from selfcast.models.tree_attention import tree_attention, tree_hidden_states

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
BEST_SIZE = {"cpu": 1024, "cuda": 32768}  # in tokens: larger is no faster on CPU; CUDA's is an estimate

# (indices of scored tokens, their log-probabilities) -> their summed loss
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Chunk:
    """Some rows of the output layer, and the scored tokens that they predict."""

    rows: slice
    allowed: list[Allowed | None]
    targets: Tensor  # indices of scored tokens
    choices: tuple[Tensor, Tensor]  # the distinct (row in the chunk, token) among them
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
        padded = np.arange(len(examples) * self._width).reshape(-1, self._width)
        rows: dict[tuple[int, Allowed | None], int] = {}  # tokens that follow the same node share its logits
        targets: list[tuple[int, int]] = []
        for example, path in zip(examples, self._tree.paths if self._tree else padded, strict=True):
            nodes = path[len(example.prompt) - 1 :].tolist()
            for position in example.scored:
                row = rows.setdefault((nodes[position], example.allowed.get(position)), len(rows))
                targets.append((row, example.response[position]))
        self._nodes = torch.tensor([node for node, _ in rows], device=device)
        self._allowed = [allowed for _, allowed in rows]
        self._target_rows, self._target_tokens = torch.tensor(targets).T

    def logprobs(self, model: PreTrainedModel, distribution: Distribution, loss: Loss | None = None) -> Tensor:
        """Each scored token's log-probability. With a `loss`, its gradient is accumulated too.

        The output layer runs forward and backward a chunk at a time, so a batch's logits never exist at once.
        """
        result = torch.empty(len(self._target_rows), device=self._device)
        with torch.set_grad_enabled(loss is not None), recomputation(model, self._policy.tuned, self._too_long):
            features, head = self._features(model)
            feature_grad = torch.empty_like(features)
            for chunk in self._chunks():
                inputs = features[chunk.rows].detach().requires_grad_(loss is not None)
                logprobs = token_logprobs(head(inputs), distribution, chunk.allowed, *chunk.choices)[
                    chunk.choice_of_target
                ]
                result[chunk.targets] = logprobs.detach()
                if loss:
                    loss(chunk.targets, logprobs).backward()
                    assert inputs.grad is not None
                    feature_grad[chunk.rows] = inputs.grad
            if loss:
                features.backward(feature_grad)
        return result

    def _features(self, model: PreTrainedModel) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A vector for each row, and the function that turns such vectors into logits."""
        if self._tree:
            tree, attend = self._tree, tree_attention(self._tree, self._policy)
            # As a call of the whole model, since that is where FSDP's hooks are.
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
        size = max(1, CHUNK_LOGITS[self._device.type] // vocabulary)
        for start in range(0, len(self._nodes), size):
            rows = slice(start, start + size)
            targets = ((self._target_rows >= start) & (self._target_rows < rows.stop)).nonzero().squeeze(1)
            keys = (self._target_rows[targets] - start) * vocabulary + self._target_tokens[targets]
            distinct, inverse = keys.unique(return_inverse=True)
            choices = distinct // vocabulary, distinct % vocabulary
            yield _Chunk(rows, self._allowed[rows], targets.to(self._device), choices, inverse.to(self._device))


def tokens_that_fit(policy: Policy, reserved: float) -> int:
    per_token = policy.geometry.activation_bytes(policy.dtype)
    if not policy.tuned:  # it recomputes nothing, and holds all logits
        per_token = 2 * per_token + 4 * policy.vocabulary * policy.dtype.itemsize
    return max(1, working_memory(policy.device, reserved) // per_token)


def split_examples(examples: Sequence[Example], policy: Policy, token_limit: int) -> list[list[int]]:
    """Split examples, by index, into micro-batches of at most `token_limit` tokens, or of one longer example."""
    budget = min(token_limit, BEST_SIZE[policy.device.type])
    if policy.tuned:
        return split_by_tokens([example.inputs for example in examples], budget, token_limit)
    batches: list[list[int]] = []
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index].inputs)):
        if not batches or (len(batches[-1]) + 1) * len(examples[batches[-1][0]].inputs) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches
