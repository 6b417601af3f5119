"""Decoding several tokens on CPU before the drafts see them, which can take longer than a small model's layers."""

from collections.abc import Sequence

import numpy as np
import torch

from selfcast.models.policy import Policy
from selfcast.sampling.drawing import draw_mixed
from selfcast.sampling.interludes import interlude
from selfcast.sampling.kernel_cache import KernelCache, row_tables
from selfcast.sampling.scheduler import BatchRow


def decode_burst(policy: Policy, cache: KernelCache, rows: Sequence[BatchRow], steps: int, others_wait: bool) -> int:
    """The rows' drafts are plain. One that ends leaves the batch at once, so no work is wasted. Returns the steps."""
    drafts, head = [row.draft for row in rows], policy.model.get_output_embeddings()
    pages, table = row_tables([(row, row.draft.fed) for row in rows])
    uniforms = np.array([draft.uniforms(steps) for draft in drafts])
    counts = np.minimum([draft.request.max_tokens - draft.fed for draft in drafts], steps)
    chosen, logprobs = np.empty(uniforms.shape, np.int64), np.empty_like(uniforms)
    is_end = np.zeros(policy.vocabulary, bool)
    is_end[[token for token in drafts[0].end_tokens if token < len(is_end)]] = True
    live, tokens, taken = np.arange(len(rows)), np.array([draft.next_input for draft in drafts]), 0
    while len(live) > (0.75 * len(rows) if others_wait else 0):
        interlude()
        logits = head(cache.decode(torch.from_numpy(tokens), pages, table[live] + (0, 0, 0, taken)))
        distributions, numbers = (
            [drafts[at].distribution for at in live.tolist()],
            torch.from_numpy(uniforms[live, taken]),
        )
        tokens, logprobs[live, taken] = (
            part.numpy() for part in draw_mixed(logits, distributions, [None] * len(live), numbers)
        )
        chosen[live, taken], taken = tokens, taken + 1
        counts[live[is_end[tokens]]] = taken
        going = counts[live] > taken
        live, tokens = live[going], tokens[going]
    for draft, count, own_tokens, own_logprobs in zip(drafts, counts.clip(max=taken), chosen, logprobs, strict=True):
        draft.choose_all(own_tokens[:count].tolist(), own_logprobs[:count].tolist(), policy.version)
    return taken
