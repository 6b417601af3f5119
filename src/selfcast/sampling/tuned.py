"""The tuned path: continuous batching over a preallocated cache, with each prompt computed once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcast.models.attention import Scoring
from selfcast.models.hardware import GPU_WORKING_SHARE, working_memory
from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import Indices, PrefixTree
from selfcast.models.tree_attention import split_prompts, tree_attention, tree_hidden_states
from selfcast.sampling.base import Advance
from selfcast.sampling.bursts import decode_burst
from selfcast.sampling.cache import Cache, Step
from selfcast.sampling.catching_up import catch_up
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw_mixed
from selfcast.sampling.graph_cache import MOST_PAGES, GraphCache, Graphs
from selfcast.sampling.kernel_cache import KernelCache
from selfcast.sampling.packed_weights import packed_forwards
from selfcast.sampling.row_states import RowStates, seats_that_fit
from selfcast.sampling.scheduler import PAGE, BatchRow, Pages, Prefix, Scheduler, pages_for, prefix_of

# So many tokens keep the matrix kernels busy. The CUDA value is an estimate.
_MAX_ROWS = {"cpu": 128, "cuda": 512}
_BYTES_PER_LOGIT = 48  # Drawing with top_p sorts the logits in fp32, with 64-bit indices.

_AnyCache = Cache | GraphCache | KernelCache


class TunedPath:
    """The cache and the packed weights for one version of the policy. They last from poll to poll."""

    def __init__(self, policy: Policy, cache_tokens: int | None, graphs: Graphs | None, rounded: bool) -> None:
        self._policy, self._graphs, self._rounded = policy, graphs, rounded
        memory, self._states = working_memory(policy.device), None
        self._max_rows, self._most_read = _largest_passes(policy, memory)
        if row_bytes := policy.geometry.recurrence.row_bytes(policy.dtype):
            self._max_rows = seats_that_fit(memory // 2 // row_bytes, self._max_rows)
            memory = max(memory // 2, memory - self._max_rows * row_bytes)
            self._states = RowStates(policy, self._max_rows)
            if graphs:
                graphs.forget()  # They hold the addresses of the states before these.
        tokens = cache_tokens or memory // policy.geometry.cache_bytes(policy.dtype)
        self._limit, self._forwards = min(pages_for(tokens), MOST_PAGES), packed_forwards(policy, rounded)
        self._model = graphs.decoding.model if graphs else policy.model
        self._scheduler = Scheduler(0, self._max_rows)
        self._cache: _AnyCache | None = None

    @torch.inference_mode()
    def add(self, drafts: Sequence[Draft]) -> None:
        if not drafts:
            return
        # The longest budgets go first, so that the batch stays full to the end. The sort keeps groups together.
        self._scheduler.add(sorted(drafts, key=lambda draft: -draft.request.max_tokens))
        in_flight, pages = self._scheduler.drafts, self._cache.pages if self._cache else 0
        least, most = _pages_needed(in_flight)
        if least > pages or (most > pages and self._limit > pages):
            # A larger cache starts empty and has to be filled again, so it doubles to make that rare.
            pages = max(least, min(max(most, 2 * pages), self._limit))
            self._cache = None  # The old cache and the new one may not fit together.
            self._cache = self._new_cache(pages)
            self._scheduler = Scheduler(pages, self._max_rows, keeps_paused=not self._states)
            self._scheduler.add(in_flight)

    def _new_cache(self, pages: int) -> _AnyCache:
        if self._graphs:
            return GraphCache(self._graphs, pages)
        policy = self._policy
        return KernelCache(policy, pages, self._rounded) if policy.cpu_kernels else Cache(policy, pages)

    def running(self) -> AbstractContextManager[None]:
        if self._graphs:
            self._graphs.follow_weights()
        return replaced_forwards(self._forwards)

    def advance(self, max_steps: int) -> Advance:
        assert self._cache
        longest_row = max((row.draft.fed for row in self._scheduler.rows), default=0)
        steps = min(max_steps, self._cache.steps_per_sync(longest_row))
        prefixes, admitted = self._scheduler.plan(steps)
        if behind := [row for row in admitted if row.cached]:
            if isinstance(self._cache, Cache | GraphCache):
                catch_up(self._model, self._cache, self._policy.geometry, behind)
            else:
                self._cache.catch_up(behind)
        fills = _fills(prefixes, [row for row in admitted if not row.cached])
        rows, states = self._scheduler.rows, self._states
        if states:
            rows, unread = states.seat(rows)
            fills += [_Fill(tokens, [], len(tokens), seats=seats) for tokens, seats in unread.items()]
        for batch in split_prompts([fill.tokens for fill in fills], self._policy, self._most_read):
            _prefill(self._policy, self._model, self._cache, states, [fills[index] for index in batch])
        steps = self._take_steps(rows, steps)
        if states:
            states.stepped(steps)
        self._scheduler.retire()
        return Advance(steps, [row.draft for row in rows])

    def _take_steps(self, rows: Sequence[BatchRow], steps: int) -> int:
        assert self._cache
        if not isinstance(self._cache, Cache | GraphCache):
            if not self._states and all(row.draft.is_plain for row in rows):
                return decode_burst(self._policy, self._cache, rows, steps, self._scheduler.has_waiting)
            steps = 1
        return _decode(
            self._policy, self._cache.stepper(rows, self._states.step if self._states else None), rows, steps
        )


class _Fill(NamedTuple):
    """Tokens to read. The keys and values of all but the first `skipped` go into the pages."""

    tokens: tuple[int, ...]
    pages: Pages
    skipped: int = 0
    own: bool = False  # The pages are a row's own, not a prefix's.
    seats: Sequence[int] = ()  # They get the recurrent state after the tokens.


def _largest_passes(policy: Policy, memory: int) -> tuple[int, int | None]:
    """The most rows to decode and tokens to read at once. On a GPU they have only what the cache's `memory` leaves."""
    rows, shape = _MAX_ROWS[policy.device.type], policy.geometry
    if policy.device.type == "cpu":
        return rows, None
    spare = int(memory / GPU_WORKING_SHARE) - memory
    tokens = spare * shape.layers // shape.activation_bytes(policy.dtype)
    return seats_that_fit(spare // (_BYTES_PER_LOGIT * policy.vocabulary), rows), max(1, tokens)


def _pages_needed(drafts: Sequence[Draft]) -> tuple[int, int]:
    """What the largest draft may need alone, and what all may need together."""
    own = [pages_for(draft.request.max_tokens) for draft in drafts]
    largest = max(size + pages_for(len(draft.request.prompt) - 1) for size, draft in zip(own, drafts, strict=True))
    return largest, sum(own) + sum(pages_for(len(prefix)) for prefix in set(map(prefix_of, drafts)))


def _fills(prefixes: Sequence[Prefix], rows: Sequence[BatchRow]) -> list[_Fill]:
    """The new prefixes, and what the new rows had written before they were set aside or lost their cache."""
    written = [_Fill(row.draft.inputs[:-1], row.pages, row.prefix_length, own=True) for row in rows if row.draft.fed]
    return [_Fill(prefix.tokens, prefix.pages) for prefix in prefixes if prefix.tokens] + written


def _prefill(
    policy: Policy, model: PreTrainedModel, cache: _AnyCache, states: RowStates | None, fills: Sequence[_Fill]
) -> None:
    tree = PrefixTree.of([fill.tokens for fill in fills])
    stores = []
    for own, store in ((False, cache.store_prefixes), (True, cache.store_own)):
        kept = [
            (fill.pages, path[fill.skipped :]) for fill, path in zip(fills, tree.paths, strict=True) if fill.own == own
        ]
        if kept:
            slots = torch.from_numpy(np.concatenate([_slots(pages)[: len(path)] for pages, path in kept]))
            nodes = torch.from_numpy(np.concatenate([path for _, path in kept]))
            stores.append((store, slots.to(policy.device), nodes.to(policy.device)))
    attend = tree_attention(tree, policy)

    def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        for store, slots, nodes in stores:
            store(layer, slots, key[nodes], value[nodes])
        return attend(layer, query, key, value, scoring)

    recur = states.reader(tree, [fill.seats for fill in fills]) if states else None
    tree_hidden_states(model, tree, store_and_attend, recur)


def _slots(pages: Pages) -> Indices:
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()


def _decode(policy: Policy, step: Step, rows: Sequence[BatchRow], max_steps: int) -> int:
    """Advance every row by some tokens, which stay on the device until the last is drawn. Returns how many."""
    drafts = [row.draft for row in rows]
    longest = max(draft.request.max_tokens - draft.fed for draft in drafts)
    steps = min(max_steps, longest, *(draft.steady_tokens or longest for draft in drafts))
    choosing = [at for at, draft in enumerate(drafts) if draft.choosing]
    allowed, distributions = [drafts[at].allowed for at in choosing], [drafts[at].distribution for at in choosing]
    uniforms = torch.from_numpy(np.array([drafts[at].uniforms(steps) for at in choosing])).to(policy.device)
    tokens = torch.tensor([draft.next_input for draft in drafts], device=policy.device)
    head = policy.model.get_output_embeddings()
    drawn = []
    for ahead in range(steps):
        hidden = step(tokens)
        if choosing:
            logits = head(hidden if len(choosing) == len(rows) else hidden[choosing])
            drawn.append(draw_mixed(logits, distributions, allowed, uniforms[:, ahead]))
            tokens = drawn[-1][0]
    for draft in drafts:
        draft.fed += not draft.choosing
    if choosing:
        chosen, logprobs = (torch.stack(part, 1).tolist() for part in zip(*drawn, strict=True))
        for at, own_tokens, own_logprobs in zip(choosing, chosen, logprobs, strict=True):
            drafts[at].choose_all(own_tokens, own_logprobs, policy.version)
    return steps
