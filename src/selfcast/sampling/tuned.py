"""The tuned path: continuous batching over a preallocated cache, with each prompt computed once."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from selfcast.models.distribution import Distribution
from selfcast.models.policy import Policy, hidden_states
from selfcast.models.prefix_tree import PrefixTree, split_by_tokens
from selfcast.models.tree_attention import tree_attention, tree_hidden_states
from selfcast.sampling.cache import Cache, Geometry, Layout
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw
from selfcast.sampling.packed_weights import packed_weights
from selfcast.sampling.scheduler import Prefix, Row, Scheduler, Span, prefix_of, whole_pages

_MAX_ROWS = 256
_PREFILL_TOKENS = 2048
_CACHE_BYTES = 2 << 30


def run_tuned(policy: Policy, drafts: Sequence[Draft], distribution: Distribution, cache_tokens: int | None) -> None:
    geometry = Geometry.of(policy.model.config)
    limit = cache_tokens or _CACHE_BYTES // geometry.bytes_per_token(policy.dtype)
    cache = Cache(geometry, _capacity(drafts, limit), policy.device, policy.dtype)
    scheduler = Scheduler(drafts, cache.capacity, _MAX_ROWS)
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


def _prefill(policy: Policy, cache: Cache, spans: Mapping[Prefix, Span]) -> None:
    prefixes = [prefix for prefix in spans if prefix]
    for batch in split_by_tokens(prefixes, _PREFILL_TOKENS):
        _prefill_tree(policy, cache, {prefixes[index]: spans[prefixes[index]] for index in batch})


def _prefill_tree(policy: Policy, cache: Cache, spans: Mapping[Prefix, Span]) -> None:
    tree = PrefixTree.of(list(spans))
    nodes = torch.from_numpy(np.concatenate(tree.paths)).to(policy.device)
    slots = torch.cat([span.start + torch.arange(len(prefix)) for prefix, span in spans.items()]).to(policy.device)
    attend = tree_attention(tree, policy.device, policy.dtype)

    def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache.store_prefixes(layer, slots, key[nodes], value[nodes])
        return attend(layer, query, key, value, scale)

    tree_hidden_states(policy.model, tree, store_and_attend)


def _decode(policy: Policy, cache: Cache, rows: Sequence[Row], distribution: Distribution) -> None:
    inputs = [(row.draft.next_input, row.prefix_length + row.draft.fed) for row in rows]
    tokens, positions = torch.tensor(inputs, device=policy.device).T
    hidden = hidden_states(policy.model, tokens, positions, cache.decoding(Layout.of(rows)))
    if choosing := {at: row.draft for at, row in enumerate(rows) if row.draft.choosing}:
        drafts = choosing.values()
        logits = policy.model.get_output_embeddings()(hidden[list(choosing)])
        uniforms = torch.tensor([draft.uniform() for draft in drafts], device=policy.device)
        tokens, logprobs = draw(logits, distribution, [draft.allowed for draft in drafts], uniforms)
        for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
            draft.choose(token, logprob)
    for row in rows:
        row.draft.fed += 1
