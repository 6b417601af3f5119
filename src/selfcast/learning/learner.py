"""Turning examples into updates of the policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcast.config.schema import Config, LossConfig
from selfcast.learning.examples import Example
from selfcast.learning.loss import token_losses, token_weights
from selfcast.learning.micro_batch import MicroBatch, split_examples
from selfcast.learning.optimizer import Optimizer
from selfcast.learning.output_layer import OutputLayer
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import working_memory
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy


@dataclass(frozen=True)
class Update:
    grad_norm: float | None = 0.0  # before clipping; None if it was never finite
    skipped_updates: int = 0  # not applied because their gradient was not finite
    trained_tokens: int = 0
    logprob_gap: float | None = None  # mean absolute difference between the sampler's and the learner's


class _Pass:
    """A micro-batch with everything that its loss needs."""

    def __init__(self, policy: Policy, examples: Sequence[Example], weights: Sequence[float], token_limit: int) -> None:
        self.examples = examples
        self.batch = MicroBatch(examples, policy, token_limit)
        per_example = torch.tensor([[example.advantage for example in examples], weights], dtype=torch.float32)
        lengths = torch.tensor([len(example.scored) for example in examples])
        self.advantages, self.weights = per_example.repeat_interleave(lengths, 1).to(policy.device)
        self.old_logprobs: Tensor | None = None
        self.reference_logprobs: Tensor | None = None

    def backward(self, model: PreTrainedModel, distribution: Distribution, config: LossConfig) -> Tensor:
        def loss(targets: Tensor, logprobs: Tensor) -> Tensor:
            old = logprobs.detach() if self.old_logprobs is None else self.old_logprobs[targets]
            reference = None if self.reference_logprobs is None else self.reference_logprobs[targets]
            return token_losses(logprobs, old, reference, self.advantages[targets], config) @ self.weights[targets]

        return self.batch.logprobs(model, distribution, loss)


class Learner:
    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy, self._config = policy, config
        self._reference = policy.frozen_copy() if config.loss.kl else None
        self.optimizer = Optimizer(policy, config.optimizer)
        head = policy.model.get_output_embeddings()
        self._forwards = {head: OutputLayer(head)} if policy.tuned and policy.device.type == "cpu" else {}

    def reinforce(self, examples: Sequence[Example], lr: float) -> Update:
        """Policy-gradient updates on one step's samples. Those with advantage 0 only count in the denominator."""
        config = self._config
        distribution = Distribution.of(config.sampling)
        passes = self._passes(examples, config.loss.aggregation, keep_all=self._reference is not None)
        if not passes:
            return Update()
        if self._reference is not None:
            for one in passes:
                one.reference_logprobs = one.batch.logprobs(self._reference, distribution)
        return self._update(passes, distribution, lr, config.loss.updates, clipped=True)

    def imitate(self, examples: Sequence[Example], lr: float, updates: int) -> Update:
        """Cross-entropy updates on the responses."""
        passes = self._passes(examples, "token-mean", keep_all=True)
        return self._update(passes, Distribution(), lr, updates, clipped=False)

    def _update(
        self, passes: Sequence[_Pass], distribution: Distribution, lr: float, updates: int, clipped: bool
    ) -> Update:
        norms = []
        for _ in range(updates):
            for one in passes:
                with replaced_forwards(self._forwards):
                    logprobs = one.backward(self._policy.model, distribution, self._config.loss)
                if clipped and one.old_logprobs is None:  # the first update is on-policy, so it yields them for free
                    one.old_logprobs = logprobs
            norms.append(self.optimizer.step(lr))
        return _summarise(passes, norms)

    def _passes(self, examples: Sequence[Example], aggregation: str, keep_all: bool) -> list[_Pass]:
        examples = [example for example in examples if example.scored]
        weights = token_weights([len(example.scored) for example in examples], aggregation, self._config.max_new_tokens)
        kept = [index for index, example in enumerate(examples) if keep_all or example.advantage]
        limit = self._config.compute.micro_batch_tokens or self._tokens_that_fit()
        return [
            _Pass(self._policy, [examples[kept[at]] for at in batch], [weights[kept[at]] for at in batch], limit)
            for batch in split_examples([examples[index] for index in kept], self._policy, limit)
        ]

    def _tokens_that_fit(self) -> int:
        policy = self._policy
        per_token = policy.geometry.activation_bytes(policy.dtype)
        if not policy.tuned:  # it recomputes nothing, and holds all logits
            per_token = 2 * per_token + 4 * policy.vocabulary * policy.dtype.itemsize
        return max(1, working_memory(policy.device) // per_token)


def _summarise(passes: Sequence[_Pass], norms: Sequence[float]) -> Update:
    finite = [norm for norm in norms if math.isfinite(norm)]
    examples = [example for one in passes for example in one.examples]
    sampled = [logprobs[at] for example in examples if (logprobs := example.sampler_logprobs) for at in example.scored]
    learnt = [one.old_logprobs for one in passes if one.old_logprobs is not None]
    gap = float((torch.cat(learnt).cpu() - torch.tensor(sampled)).abs().mean()) if sampled and finite else None
    tokens = sum(len(example.scored) for example in examples)
    return Update(fmean(finite) if finite else None, len(norms) - len(finite), tokens, gap)
