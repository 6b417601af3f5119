"""Turning examples into updates of the policy."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from selfcast import interruption
from selfcast.config.schema import Config
from selfcast.distributed import ranks
from selfcast.learning.examples import Example
from selfcast.learning.loss import importance_weights, token_losses, token_weights
from selfcast.learning.micro_batch import MicroBatch, split_examples, tokens_that_fit
from selfcast.learning.optimizer import Optimizer
from selfcast.learning.output_layer import OutputLayer
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import is_out_of_memory
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import split_evenly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    grad_norm: float | None = 0.0  # before clipping; None if it was never finite
    skipped_updates: int = 0  # not applied because their gradient was not finite
    trained_tokens: int = 0
    logprob_gap: float | None = None  # mean absolute difference between the sampler's and the learner's


@dataclass
class _Term:
    """An example's part in the loss. It is the same in whichever micro-batch and on whichever rank."""

    example: Example
    weight: float  # of each of its tokens
    old_logprobs: Tensor | None = None  # before the first update, which is on-policy and yields them for free
    reference_logprobs: Tensor | None = None


class Learner:
    """Every rank gets all examples, and learns from its share of their tokens."""

    def __init__(self, policy: Policy, config: Config, reserved: float = 0) -> None:
        """`reserved` bytes of what is free are what a pass needs beside its activations."""
        self.policy, self._config, self._reserved = policy, config, reserved
        self._reference = policy.frozen_copy() if config.loss.kl else None
        self.optimizer = Optimizer(policy, config.optimizer)
        head = policy.model.get_output_embeddings()
        reuses_buffers = policy.tuned and policy.device.type == "cpu" and head.weight.requires_grad
        self._forwards = {head: OutputLayer(head)} if reuses_buffers else {}
        self._token_limit = config.compute.micro_batch_tokens

    def reinforce(self, examples: Sequence[Example], lr: float) -> Update:
        """Policy-gradient updates on one step's samples. Those with advantage 0 only count in the denominator."""
        config = self._config
        terms = self._terms(examples, config.loss.aggregation)
        terms = [term for term in terms if term.example.advantage or self._reference is not None]
        return self._update(terms, Distribution.of(config.sampling), lr, config.loss.updates, imitating=False)

    def imitate(self, examples: Sequence[Example], lr: float, updates: int) -> Update:
        """Cross-entropy updates on the responses."""
        return self._update(self._terms(examples, "token-mean"), Distribution(), lr, updates, imitating=True)

    def _terms(self, examples: Sequence[Example], aggregation: str) -> list[_Term]:
        examples = [example for example in examples if example.scored]
        weights = token_weights([len(example.scored) for example in examples], aggregation, self._config.max_new_tokens)
        return list(map(_Term, examples, weights))

    def _update(
        self, terms: Sequence[_Term], distribution: Distribution, lr: float, updates: int, imitating: bool
    ) -> Update:
        if not terms:
            return Update()
        share = split_evenly([term.example.inputs for term in terms], ranks.count())[ranks.index()]
        own, norms = [terms[at] for at in share], list[float]()
        for _ in range(updates):
            self._accumulate(own, distribution, imitating, droppable=not (imitating or norms))
            norms.append(self.optimizer.step(lr))
        finite = [norm for norm in norms if math.isfinite(norm)]
        tokens = sum(len(term.example.scored) for term in terms)
        return Update(
            fmean(finite) if finite else None, len(norms) - len(finite), tokens, _gap(own) if finite else None
        )

    def _accumulate(self, terms: Sequence[_Term], distribution: Distribution, imitating: bool, droppable: bool) -> None:
        """Sum the gradient. A failed pass has added part of its own, so a retry starts from nothing."""
        policy, alone = self.policy, ranks.count() == 1
        while True:
            limit, batch = self._token_limit or tokens_that_fit(policy, self._reserved), list[_Term]()
            batches = self._batches(terms, limit)
            try:
                with interruption.interruptible() if droppable and alone else nullcontext():
                    for batch in batches:
                        if droppable and policy.lockstep:
                            ranks.gather(interruption.check)
                        policy.before_backward(last=batch is batches[-1])
                        self._pass(batch, limit, distribution, imitating)
                return
            except (RuntimeError, MemoryError) as error:
                smaller = min(limit, sum(len(term.example.inputs) for term in batch)) // 2
                at_its_least = len(batch) == 1 and len(batch[0].example.inputs) > limit
                if not (is_out_of_memory(error) and alone and smaller) or at_its_least:  # other ranks are mid-pass
                    raise
            self._token_limit = smaller
            self.optimizer.clear()
            log.warning(f"Out of memory: going on with at most {smaller:,} tokens in a micro-batch.")

    def _batches(self, terms: Sequence[_Term], limit: int) -> list[list[_Term]]:
        """A rank that runs out of examples still takes part in the others' passes, with a weightless one."""
        batches = split_examples([term.example for term in terms], self.policy, limit)
        wanted = max(ranks.gather(lambda: len(batches))) if self.policy.lockstep else max(1, len(batches))
        idle = [[_Term(Example([0], [0]), 0.0)] for _ in range(wanted - len(batches))]
        return [[terms[at] for at in batch] for batch in batches] + idle

    def _pass(self, terms: Sequence[_Term], limit: int, distribution: Distribution, imitating: bool) -> None:
        policy, config, examples = self.policy, self._config.loss, [term.example for term in terms]
        batch, lengths = MicroBatch(examples, policy, limit), [len(example.scored) for example in examples]
        per_example = torch.tensor([[term.example.advantage, term.weight] for term in terms], dtype=torch.float32)
        advantages, weights = per_example.T.repeat_interleave(torch.tensor(lengths), 1).to(policy.device)
        old = _joined([term.old_logprobs for term in terms])
        sampled = _joined([example.sampled for example in examples], policy.device) if config.importance_cap else None
        reference = None if policy.lockstep else _joined([term.reference_logprobs for term in terms])
        if self._reference is not None and reference is None and not imitating:
            reference = batch.logprobs(self._reference, distribution)
            for term, own in zip(terms, reference.split(lengths), strict=True):
                term.reference_logprobs = own

        def loss(targets: Tensor, logprobs: Tensor) -> Tensor:
            before = logprobs.detach() if old is None else old[targets]
            gains = advantages[targets]
            if sampled is not None:
                gains = gains * importance_weights(before, sampled[targets], config.importance_cap)
            anchor = None if reference is None else reference[targets]
            return token_losses(logprobs, before, anchor, gains, config) @ weights[targets]

        with replaced_forwards(self._forwards):
            logprobs = batch.logprobs(policy.trained_model, distribution, loss)
        if old is None and not imitating:
            for term, own in zip(terms, logprobs.split(lengths), strict=True):
                term.old_logprobs = own


def _joined(parts: Sequence[Tensor | None], device: torch.device | None = None) -> Tensor | None:
    known = [part for part in parts if part is not None]
    return torch.cat(known).to(device) if known and len(known) == len(parts) else None


def _gap(terms: Sequence[_Term]) -> float | None:
    learnt, sampled = _joined([term.old_logprobs for term in terms]), _joined([term.example.sampled for term in terms])
    gaps = torch.empty(0) if learnt is None or sampled is None else (learnt.cpu() - sampled).abs()
    total, tokens = map(sum, zip(*ranks.gather(lambda: (float(gaps.sum()), len(gaps))), strict=True))
    return total / tokens if tokens else None
