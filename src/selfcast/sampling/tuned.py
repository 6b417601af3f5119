"""The tuned path: continuous batching over a preallocated cache, with each prompt computed once."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from selfcast.models.distribution import Distribution
from selfcast.models.hardware import working_memory
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import PrefixTree
from selfcast.models.tree_attention import split_prompts, tree_attention, tree_hidden_states
from selfcast.sampling.cache import Cache
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw
from selfcast.sampling.flash_cache import FlashCache
from selfcast.sampling.packed_weights import packed_weights
from selfcast.sampling.scheduler import Prefix, Row, Scheduler, Span, prefix_of, whole_pages

# Large enough to keep the matrix kernels busy. The CUDA value is an estimate.
_MAX_ROWS = {"cpu": 128, "cuda": 512}


def run_tuned(policy: Policy, drafts: Sequence[Draft], distribution: Distribution, cache_tokens: int | None) -> None:
    limit = cache_tokens or working_memory(policy.device) // policy.geometry.cache_bytes(policy.dtype)
    cache = (FlashCache if policy.flash else Cache)(policy, _capacity(drafts, limit))
    scheduler = Scheduler(drafts, cache.capacity, _MAX_ROWS[policy.device.type])
    with packed_weights(policy):
        while scheduler.busy:
            _prefill(policy, cache, scheduler.admit())
            _decode(policy, cache, scheduler.rows, distribution)
            scheduler.retire()


def _capacity(drafts: Sequence[Draft], limit: int) -> int:
    """No more than the drafts can use, and no less than the largest needs alone."""
    own = [whole_pages(draft.request.max_tokens) for draft in drafts]
    everything = sum(own) + sum(whole_pages(len(prefix)) for prefix in set(map(prefix_of, drafts)))
    largest = max(size + whole_pages(len(draft.request.prompt) - 1) for size, draft in zip(own, drafts, strict=True))
    return max(largest, min(everything, whole_pages(limit)))


def _prefill(policy: Policy, cache: Cache | FlashCache, spans: Mapping[Prefix, Span]) -> None:
    prefixes = [prefix for prefix in spans if prefix]
    for batch in split_prompts(prefixes, policy):
        _prefill_tree(policy, cache, {prefixes[index]: spans[prefixes[index]] for index in batch})


def _prefill_tree(policy: Policy, cache: Cache | FlashCache, spans: Mapping[Prefix, Span]) -> None:
    tree = PrefixTree.of(list(spans))
    nodes = torch.from_numpy(np.concatenate(tree.paths)).to(policy.device)
    slots = torch.cat([span.start + torch.arange(len(prefix)) for prefix, span in spans.items()]).to(policy.device)
    attend = tree_attention(tree, policy)

    def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache.store_prefixes(layer, slots, key[nodes], value[nodes])
        return attend(layer, query, key, value, scale)

    tree_hidden_states(policy.model, tree, store_and_attend)


def _decode(policy: Policy, cache: Cache | FlashCache, rows: Sequence[Row], distribution: Distribution) -> None:
    """Advance every row by some tokens, which stay on the device until the last is drawn."""
    drafts = [row.draft for row in rows]
    longest = max(draft.request.max_tokens - draft.fed for draft in drafts)
    steps = min(cache.steps_per_sync, longest, *(draft.steady_tokens or longest for draft in drafts))
    choosing = [at for at, draft in enumerate(drafts) if draft.choosing]
    allowed = [drafts[at].allowed for at in choosing]
    uniforms = torch.tensor([drafts[at].uniforms(steps) for at in choosing], device=policy.device).view(-1, steps)
    tokens = torch.tensor([draft.next_input for draft in drafts], device=policy.device)
    step, head = cache.stepper(rows), policy.model.get_output_embeddings()
    drawn = []
    for ahead in range(steps):
        hidden = step(tokens)
        if choosing:
            logits = head(hidden if len(choosing) == len(rows) else hidden[choosing])
            drawn.append(draw(logits, distribution, allowed, uniforms[:, ahead]))
            tokens = drawn[-1][0]
    for draft in drafts:
        draft.fed += not draft.choosing
    if choosing:
        chosen, logprobs = (torch.stack(part, 1).tolist() for part in zip(*drawn, strict=True))
        for at, own_tokens, own_logprobs in zip(choosing, chosen, logprobs, strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if drafts[at].choosing:  # what was drawn past its end or an insertion is dropped
                    drafts[at].choose(token, logprob)
                    drafts[at].fed += 1
