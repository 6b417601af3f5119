"""Work on the rewards of finished groups, while the others are still sampled.

It is only started here. The judge later asks for each piece in its usual order, and gets the started one if there is
one. So a head start changes when a reward is known, and nothing else.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import cached_property

from selfcast import interruption
from selfcast.config.reward import RewardConfig
from selfcast.rewards.conventions import Attempt, Notes, TrainerState
from selfcast.rewards.overlap import Overlap, Started, overlapping
from selfcast.rewards.rewarder import Rewarder
from selfcast.rewards.time_limit import time_limit
from selfcast.tasks.grading.graders import Items, Pending, grading, verdict_of
from selfcast.tasks.grading.verdict import Rubric, Verdict

ATTEND_SECONDS = 0.02  # A thread that only waits attends to the calls so often.
_MOST_WAITING = 4096  # Calls that wait for a turn hold their rollouts. Those beyond so many are left to their batch.


class HeadStart:
    def __init__(self, config: RewardConfig, state: TrainerState, held: ExitStack) -> None:
        """Whatever is unfinished when `held` closes is ended."""
        self._config, self._state, self._held = config, state, held
        self._verdicts: dict[Hashable, Pending] = {}
        self._calls: dict[Hashable, list[tuple[Started, Notes]]] = {}  # Equal rollouts have a call each.
        self.waiting = deque[tuple[Rewarder, Sequence[Attempt]]](maxlen=_MOST_WAITING)

    @cached_property
    def overlap(self) -> Overlap:
        clock = self._held.enter_context(time_limit(self._config.timeout_seconds))
        return self._held.enter_context(overlapping(clock, self._config.concurrency))

    def grade_early(self, attempts: Sequence[Attempt]) -> None:
        self._verdicts.update(zip(map(_key, attempts), self._grade(attempts), strict=True))

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        early = [self._verdicts.get(_key(one)) if self._verdicts else None for one in attempts]
        late = iter(self._grade([one for one, pending in zip(attempts, early, strict=True) if not pending]))
        return [self._awaited(pending or next(late)) for pending in early]

    def call_early(self, rewarder: Rewarder, group: Sequence[Attempt]) -> None:
        self.waiting += [(rewarder, group)] if rewarder.adapted.batched else [(rewarder, [one]) for one in group]

    def call(self, rewarder: Rewarder, attempts: Sequence[Attempt]) -> tuple[Started, Notes]:
        early = self._calls and self._calls.get((rewarder, *map(_key, attempts)))
        return early.pop(0) if early else self._start(rewarder, attempts)

    def attend(self) -> None:
        """A call starts only into a free slot, so that the batch can still make the rest in its own order."""
        if not (self.waiting or self._calls):
            return
        self.overlap.attend()
        if free := min(len(self.waiting), self._config.concurrency - len(self.overlap.unfinished)):
            for rewarder, attempts in (self.waiting.popleft() for _ in range(free)):
                self._calls.setdefault((rewarder, *map(_key, attempts)), []).append(self._start(rewarder, attempts))
            self.overlap.attend()
        interruption.check()  # A function may have swallowed it.

    def settle(self) -> None:
        """Wait for the calls that are under way. A server may hang up on one that stands still for long."""
        for started in list(self.overlap.unfinished):
            self.overlap.outcome(started)

    def _awaited(self, pending: Pending) -> Verdict:
        while isinstance(pending, Future) and wait([pending], ATTEND_SECONDS).not_done:
            self.attend()
        return verdict_of(pending)

    def _start(self, rewarder: Rewarder, attempts: Sequence[Attempt]) -> tuple[Started, Notes]:
        return self.overlap.start(rewarder.prepared(attempts, self._state, notes := Notes())), notes

    def _grade(self, attempts: Sequence[Attempt]) -> list[Pending]:
        return self._start_grading((one.reply, one.problem.answer, one.problem.rubric or Rubric()) for one in attempts)

    @cached_property
    def _start_grading(self) -> Callable[[Items], list[Pending]]:
        return self._held.enter_context(grading())


def _key(attempt: Attempt) -> Hashable:
    """It keeps no text, since an evaluation reads its rollouts only after all are sampled and stored."""
    problem = attempt.problem.source, attempt.problem.text, attempt.problem.answer
    return attempt.group, hash((problem, attempt.reply, attempt.cut_off, id(attempt.environment), *attempt.tokens))
