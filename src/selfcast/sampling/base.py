"""What every sampler shares: tickets, and the spread of requests over the ranks."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from selfcast import progress
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError
from selfcast.interruption import interruptible
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import memory_explained
from selfcast.models.policy import Policy
from selfcast.sampling.draft import Draft, Drafter
from selfcast.sampling.interludes import interlude
from selfcast.sampling.protocol import Completion, Request

_Submitted = tuple[Request, Distribution]


class Advance(NamedTuple):
    steps: int  # So many decoding steps were taken.
    drafts: Iterable[Draft]  # They include every draft that those steps finished.


class BaseSampler(ABC):
    """A subclass writes the drafts of this rank's requests. A request stays on the rank that began it."""

    def __init__(self, policy: Policy, end_tokens: Set[int]) -> None:
        self._policy, self._drafter = policy, Drafter(policy, end_tokens)
        self._tickets = itertools.count()
        # These two are the same on all ranks.
        self._queued: dict[int, _Submitted] = {}
        self._begun: dict[int, tuple[int, int]] = {}  # It has each ticket's rank and token budget.
        self._drafts: dict[int, list[Draft]] = {}
        self._budget = 0  # It sums the budgets of the drafts that this rank has begun since it was last idle.
        self._paused: dict[int, Draft] = {}
        self._is_apart, self.steps = False, 0

    def submit(self, requests: Sequence[Request], distribution: Distribution) -> list[int]:
        self._check(requests, distribution)
        # The prompt is copied, because a caller may extend its list for a further turn.
        submitted = {next(self._tickets): (replace(one, prompt=tuple(one.prompt)), distribution) for one in requests}
        self._queued |= submitted
        return list(submitted)

    def poll(self, max_steps: int | None = None, keeps_weights: bool = False) -> dict[int, list[Completion]]:
        empty = [ticket for ticket, (request, _) in self._queued.items() if not request.samples]
        if empty or not (self._queued or self._begun):
            for ticket in empty:
                del self._queued[ticket]
            return {ticket: [] for ticket in empty}
        try:
            if not (self._is_apart or keeps_weights):
                self._take_weights()
            with ranks.alone() if self._is_apart else nullcontext():
                sample = partial(self._sample, self._share_out(), sys.maxsize if max_steps is None else max_steps)
                finished = dict(sorted(item for share in ranks.gather(sample) for item in share.items()))
        except BaseException:
            self.cancel()  # Drafts may be half written, and the caller may need the memory to save a checkpoint.
            raise
        for ticket in finished:
            del self._begun[ticket]
        return finished

    @contextmanager
    def apart(self) -> Iterator[None]:
        self._take_weights()
        shared, self._tickets, self._is_apart = self._tickets, itertools.count(), True
        try:
            yield
        finally:
            self._tickets, self._is_apart = shared, False
            self.cancel()

    def go_on(self, additions: Mapping[int, Sequence[int]]) -> None:
        for ticket, tokens in additions.items():
            draft = self._paused.pop(ticket)
            draft.extend(tokens)
            self._drafts[ticket], self._begun[ticket] = [draft], (0, draft.request.max_tokens)
        self._add([self._drafts[ticket][0] for ticket in additions])

    def let_go(self, ticket: int) -> None:
        if draft := self._paused.pop(ticket, None):
            draft.is_paused = False

    def cancel(self) -> None:
        self._queued, self._begun, self._drafts, self._paused = {}, {}, {}, {}
        self._clear()

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def _take_weights(self) -> None:
        """Get ready to sample with the policy's current weights. All ranks call this together."""

    @abstractmethod
    def _add(self, drafts: Sequence[Draft]) -> None:
        """Queue unfinished drafts behind those that were added before."""

    @abstractmethod
    def _advance(self, max_steps: int) -> Advance:
        """Write some more of the drafts. How much must not depend on timing."""

    @abstractmethod
    def _clear(self) -> None:
        """Forget all drafts, and free what was held for them."""

    def _running(self) -> AbstractContextManager[object]:
        """The context in which one poll calls `_advance`."""
        return nullcontext()

    def _check(self, requests: Sequence[Request], distribution: Distribution) -> None:
        if any(len(request.prompt) == 0 for request in requests):
            raise SelfcastError("a prompt has no tokens: check the problem's text and the chat template")
        if any(min(request.samples, request.max_tokens) < 0 for request in requests):
            raise ValueError("a request's samples and max_tokens cannot be negative")

    def _share_out(self) -> dict[int, _Submitted]:
        """Give each queued request to a rank, evening out the token budgets in flight. Returns this rank's."""
        tickets, queued, self._queued = list(self._queued), self._queued, {}
        costs = [request.cost for request, _ in queued.values()]
        loads = [0] * ranks.count()
        for rank, cost in self._begun.values():
            loads[rank] += cost
        shares = ranks.balanced(costs, loads)
        self._begun |= {tickets[at]: (rank, costs[at]) for rank, share in enumerate(shares) for at in share}
        return {tickets[at]: queued[tickets[at]] for at in shares[ranks.index()]}

    def _sample(self, new: Mapping[int, _Submitted], max_steps: int) -> dict[int, list[Completion]]:
        with interruptible(), memory_explained():
            added = sum(request.samples * request.max_tokens for request, _ in new.values())
            self._budget = added + (self._budget if self._drafts or self._paused else 0)
            self._drafts |= self._drafter.start(new)
            progress.follow(self._share_done)
            drafts = [draft for ticket in new for draft in self._drafts[ticket]]
            self._add([draft for draft in drafts if not draft.finished])
            wanted = len(self._drafts) if ranks.count() > 1 else 1
            finished = self._collect(drafts)
            if len(finished) < wanted:
                with self._running():
                    while len(finished) < wanted and max_steps > 0:
                        interlude()
                        advance = self._advance(max_steps)
                        max_steps, self.steps = max_steps - advance.steps, self.steps + advance.steps
                        finished |= self._collect(advance.drafts)
        if not (self._drafts or self._is_apart):
            self._clear()
        return finished

    def _share_done(self) -> float:
        """A finished draft counts with its whole budget. Another thread calls this, so it looks at a copy."""
        unfinished = (draft for group in list(self._drafts.values()) for draft in group if not draft.finished)
        left = sum(draft.request.max_tokens - len(draft.tokens) for draft in unfinished)
        return 1 - left / max(1, left, self._budget)

    def _collect(self, drafts: Iterable[Draft]) -> dict[int, list[Completion]]:
        """Take out the requests that these drafts have completed."""
        tickets = {draft.ticket for draft in drafts if draft.finished}
        done = [ticket for ticket in tickets if all(draft.finished for draft in self._drafts[ticket])]
        self._paused |= {ticket: draft for ticket in done for draft in self._drafts[ticket] if draft.is_paused}
        return {ticket: [draft.completion() for draft in self._drafts.pop(ticket)] for ticket in done}
