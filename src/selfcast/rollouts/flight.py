"""One pass of the sampler over some groups, which may stop their rollouts midway and later go on with them."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from selfcast.models.distribution import Distribution
from selfcast.rollouts.values import Plan
from selfcast.sampling.protocol import Completion, Request, Sampler


@dataclass(frozen=True)
class Underway:
    """A plan's request, and what has been written for it so far."""

    plan: Plan
    request: Request
    completions: tuple[Completion, ...] = ()

    @property
    def is_finished(self) -> bool:
        return not any(self.requests(1))

    def requests(self, most: int) -> Iterator[Request]:
        """What would take each unfinished rollout at most so many tokens further."""
        request = self.request
        if request.samples and not self.completions:
            yield replace(request, max_tokens=min(most, request.max_tokens))
        for place, one in enumerate(self.completions):
            if one.stop == "length" and (written := len(one.tokens)) < request.max_tokens:
                budget = min(written + most, request.max_tokens)
                yield replace(request, samples=1, max_tokens=budget, first=place, begun=one)


class Flight:
    """The sampler must have nothing else in flight."""

    def __init__(
        self, sampler: Sampler, groups: Sequence[Underway], distribution: Distribution, most: int | None = None
    ) -> None:
        self._sampler, self._groups, self._is_launched = sampler, groups, False
        self._written = [dict(enumerate(group.completions)) for group in groups]
        asked = [(at, one) for at, group in enumerate(groups) for one in group.requests(most or sys.maxsize)]
        self._requests_left = Counter(at for at, _ in asked)
        tickets = sampler.submit([one for _, one in asked], distribution)
        self._waiting = {ticket: (at, one.first) for ticket, (at, one) in zip(tickets, asked, strict=True)}

    def launch(self) -> None:
        """Set a sampler that has weights of its own to work. It keeps them to the end, whatever the learner does."""
        self._poll(0)
        self._is_launched = True

    def land(self, arrive: Callable[[int, Underway], None] | None = None) -> list[Underway]:
        """`arrive` gets each group and its index once this pass is done with it, while others are in flight."""
        while self._waiting:
            self._poll(arrive=arrive)
        return list(map(self._so_far, range(len(self._groups))))

    def _so_far(self, at: int) -> Underway:
        return replace(self._groups[at], completions=tuple(self._written[at].values()))

    def _poll(self, max_steps: int | None = None, arrive: Callable[[int, Underway], None] | None = None) -> None:
        try:
            for ticket, completions in self._sampler.poll(max_steps, self._is_launched).items():
                at, first = self._waiting.pop(ticket)
                self._written[at].update(enumerate(completions, first))
                self._requests_left[at] -= 1
                if arrive and not self._requests_left[at]:
                    arrive(at, self._so_far(at))
        except BaseException:
            self._sampler.cancel()
            raise
