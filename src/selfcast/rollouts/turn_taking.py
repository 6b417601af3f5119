"""Sampling many conversations at once, so that the others go on while one waits for a tool.

A rollout's random numbers never depend on its batch, but its rounding does. So the decoding steps, and not the clock,
say when a result joins the batch, and a run repeats bit for bit. Only tools that are slow give that up for speed.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from selfcast.models.distribution import Distribution
from selfcast.rollouts.conversation import Conversation
from selfcast.sampling.protocol import Sampler

_BEAT = 32  # Results are due on a beat of so many decoding steps, a whole one after their call, or when nothing runs.
_PATIENCE = 1.0  # The batch waits so many seconds for results that are due. Once that fails, it waits no more.
_IDLE_SECONDS = 0.05  # With nothing to sample, the caller still gets a turn so often.


def take_turns(sampler: Sampler, conversations: Sequence[Conversation], distribution: Distribution) -> Iterator[None]:
    """Sample these conversations, which have begun, to their ends. It yields whenever some may have ended."""
    by_ticket = dict(
        zip(sampler.submit([one.request for one in conversations], distribution), conversations, strict=True)
    )
    writing, first_step, patience = len(by_ticket), sampler.steps, _PATIENCE
    waiting: dict[int, int] = {}  # By ticket, the beat on which the results are due.

    def end(ticket: int) -> None:
        sampler.let_go(ticket)
        by_ticket[ticket].end()

    while writing or waiting:
        turns = sampler.poll(_BEAT - (sampler.steps - first_step) % _BEAT if waiting else None)
        writing, beat = writing - len(turns), (sampler.steps - first_step) // _BEAT
        for ticket, [completion] in turns.items():
            if by_ticket[ticket].take_turn(completion):
                waiting[ticket] = beat + 2
            else:
                end(ticket)

        due = {ticket: by_ticket[ticket].pending for ticket, at in waiting.items() if at <= beat or not writing}
        if wait(due.values(), patience).not_done:
            patience = 0
            wait(due.values(), 0 if writing else _IDLE_SECONDS, FIRST_COMPLETED)
        additions = {}
        for ticket in [ticket for ticket, pending in due.items() if pending.done()]:
            del waiting[ticket]
            if tokens := by_ticket[ticket].take_results():
                additions[ticket] = tokens
            else:
                end(ticket)
        sampler.go_on(additions)
        writing += len(additions)
        yield
