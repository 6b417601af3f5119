"""Turning examples into updates of the policy.

A step's examples are split into mini-batches, each of which makes one update. A mini-batch is shared among the ranks,
and a rank's share is split into micro-batches that fit its memory. Only the first of these splits changes the result.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from selfcast import interruption, progress
from selfcast.config.schema import Config
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError
from selfcast.learning.examples import Example
from selfcast.learning.loss import LOSSES, Loss, clipped, scales_with_advantage
from selfcast.learning.micro_batch import MicroBatch, split_examples, tokens_that_fit
from selfcast.learning.objective import Objective, PassResult
from selfcast.learning.optimizer import Optimizer
from selfcast.learning.output_layer import OutputLayer
from selfcast.learning.terms import Term, split_mini_batches, weighted_terms
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import is_out_of_memory
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import split_evenly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    grad_norm: float | None = 0.0  # It is taken before clipping, and is None if it was never finite.
    skipped_updates: int = 0  # Their gradient was not finite.
    trained_tokens: int = 0
    logprob_gap: float | None = None  # It is the mean absolute difference between the sampler's and the learner's.
    clipped_share: float | None = None  # This share of the tokens with an advantage got no gradient.


class Learner:
    """Every rank gets all examples, and learns from its share of their tokens."""

    def __init__(self, policy: Policy, config: Config, loss: Loss | None = None, reserved: float = 0) -> None:
        """Without a `loss`, the config names a built-in one. A pass needs `reserved` bytes beside its activations."""
        self.policy, self._config, self._reserved = policy, config, reserved
        self._loss = LOSSES[config.loss.function] if loss is None else loss
        self._distribution = Distribution.of(config.sampling)
        self._reference = policy.frozen_copy() if config.loss.kl else None
        self.optimizer = Optimizer(policy, config.optimizer)
        head = policy.model.get_output_embeddings()
        reuses_buffers = policy.tuned and policy.device.type == "cpu" and head.weight.requires_grad
        self._forwards = {head: OutputLayer(head, _fp32_gradient(policy, head.weight))} if reuses_buffers else {}
        self._token_limit = config.compute.micro_batch_tokens

    def reinforce(self, examples: Sequence[Example], lr: float) -> Update:
        """Policy-gradient updates on one step's rollouts. Those known to have no loss only count in the denominator."""
        settings = self._config.loss
        terms = weighted_terms(examples, settings.aggregation, self._config.max_new_tokens)
        if self._reference is None and scales_with_advantage(self._loss):
            terms = [term for term in terms if term.example.advantage]
        shares = [_own_share(mini_batch) for mini_batch in split_mini_batches(terms, settings.mini_batches)]
        for share in shares[1:]:  # The first mini-batch's own update yields its old log-probabilities.
            with progress.phase("scoring a mini-batch"):
                self._in_micro_batches(share, self._record_old_logprobs, droppable=True)
        return self._update(terms, shares, settings.updates, lr, imitating=False)

    def imitate(self, examples: Sequence[Example], lr: float, updates: int) -> Update:
        """Cross-entropy updates on the responses."""
        terms = weighted_terms(examples, "token-mean", self._config.max_new_tokens)
        shares = [_own_share(mini_batch) for mini_batch in split_mini_batches(terms, 1)]
        return self._update(terms, shares, updates, lr, imitating=True)

    def _update(
        self, terms: Sequence[Term], shares: list[list[Term]], rounds: int, lr: float, imitating: bool
    ) -> Update:
        """In each round, make one update on each of `shares`, this rank's parts of the mini-batches of `terms`."""
        if not terms:
            return Update()
        norms, passes = list[float](), list[PassResult]()
        name, count = "cloning" if imitating else "update", len(shares) * rounds
        for number, share in enumerate(shares * rounds, 1):
            with progress.phase(f"{name} {number} of {count}" if count > 1 else name):
                droppable = not (imitating or norms)
                passes += self._in_micro_batches(share, partial(self._pass, imitating), droppable)
                try:
                    ranks.gather(partial(_raise_errors, passes))
                except SelfcastError:
                    self.optimizer.clear()
                    raise
                norms.append(self.optimizer.step(lr))
        finite = [norm for norm in norms if math.isfinite(norm)]
        return Update(
            grad_norm=fmean(finite) if finite else None,
            skipped_updates=len(norms) - len(finite),
            trained_tokens=sum(len(term.example.scored) for term in terms),
            logprob_gap=_logprob_gap([term for share in shares for term in share]) if finite else None,
            clipped_share=_pooled(sum(one.clipped for one in passes), sum(one.tokens for one in passes)),
        )

    def _in_micro_batches[Result](
        self, terms: Sequence[Term], run: Callable[[Sequence[Term], int], Result], droppable: bool
    ) -> list[Result]:
        """Call `run` with each micro-batch and the token limit. Out of memory, start again with smaller ones.

        The work is `droppable` while the step has not changed the weights: an interruption may then stop it.
        """
        policy, alone = self.policy, ranks.count() == 1
        while True:
            limit, batch = self._token_limit or tokens_that_fit(policy, self._reserved), list[Term]()
            batches, results = self._micro_batches(terms, limit), []
            try:
                with interruption.interruptible() if droppable and alone else nullcontext():
                    for batch in progress.counted(batches):
                        if droppable and policy.lockstep:
                            ranks.gather(interruption.check)
                        policy.before_backward(last=batch is batches[-1])
                        with replaced_forwards(self._forwards):
                            results.append(run(batch, limit))
                return results
            except (RuntimeError, MemoryError) as error:
                smaller = min(limit, sum(len(term.example.inputs) for term in batch)) // 2
                at_its_least = len(batch) == 1 and len(batch[0].example.inputs) > limit
                # One rank of several cannot start again, since the others are in the middle of their passes.
                if not (is_out_of_memory(error) and alone and smaller) or at_its_least:
                    raise
            self._token_limit = smaller
            self.optimizer.clear()  # The failed passes have added part of their gradient.
            log.warning(f"Out of memory: going on with at most {smaller:,} tokens in a micro-batch.")

    def _micro_batches(self, terms: Sequence[Term], limit: int) -> list[list[Term]]:
        """A rank that runs out of examples still takes part in the others' passes, with a stand-in of weight 0."""
        batches = split_examples([term.example for term in terms], self.policy, limit)
        wanted = max(ranks.gather(lambda: len(batches))) if self.policy.lockstep else max(1, len(batches))
        idle = [[Term(Example([0], [0]), 0.0)] for _ in range(wanted - len(batches))]
        return [[terms[at] for at in batch] for batch in batches] + idle

    def _record_old_logprobs(self, terms: Sequence[Term], limit: int) -> None:
        """The micro-batches are those of the later update, so that both round alike."""
        batch = MicroBatch([term.example for term in terms], self.policy, limit)
        for term, own in zip(terms, batch.logprobs(self.policy.trained_model, self._distribution), strict=True):
            term.old_logprobs = own

    def _pass(self, imitating: bool, terms: Sequence[Term], limit: int) -> PassResult:
        """Add one micro-batch's gradient. Imitation keeps no old log-probabilities, so its ratio is always 1."""
        policy, batch = self.policy, MicroBatch([term.example for term in terms], self.policy, limit)
        loss, distribution = (clipped, Distribution()) if imitating else (self._loss, self._distribution)
        # In lockstep every rank runs the reference model if one does, and an idle rank's stand-in is always new.
        needs_reference = policy.lockstep or any(term.reference_logprobs is None for term in terms)
        if self._reference is not None and needs_reference and not imitating:
            for term, own in zip(terms, batch.logprobs(self._reference, distribution), strict=True):
                term.reference_logprobs = own
        objective = Objective(terms, loss, self._config.loss, policy.device)
        logprobs = batch.logprobs(policy.trained_model, distribution, objective)
        if not imitating and any(term.old_logprobs is None for term in terms):
            for term, own in zip(terms, logprobs, strict=True):
                term.old_logprobs = own
        return objective.result


def _fp32_gradient(policy: Policy, weight: Tensor) -> Tensor | None:
    [name] = (name for name, parameter in policy.parameters.items() if parameter is weight)
    return policy.masters[name].grad if weight.dtype == torch.float32 else None


def _own_share(terms: Sequence[Term]) -> list[Term]:
    return [terms[at] for at in split_evenly([term.example.inputs for term in terms], ranks.count())[ranks.index()]]


def _raise_errors(passes: Sequence[PassResult]) -> None:
    for result in passes:
        if result.error:
            raise result.error


def _logprob_gap(terms: Sequence[Term]) -> float | None:
    pairs = [(term.old_logprobs, term.example.sampled) for term in terms if term.old_logprobs is not None]
    gaps = torch.empty(0)
    if pairs:
        old, sampled = map(torch.cat, zip(*pairs, strict=True))
        gaps = (old.cpu() - sampled)[~sampled.isnan()].abs()
    return _pooled(gaps.sum(), len(gaps))


def _pooled(total: Tensor | float, count: Tensor | int) -> float | None:
    """A mean over all ranks, from each one's total and count."""
    totals, counts = zip(*ranks.gather(lambda: (float(total), int(count))), strict=True)
    return sum(totals) / sum(counts) if sum(counts) else None
