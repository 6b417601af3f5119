"""Calling one reward function so that a fault costs only the rollouts that it strikes.

Calls that overlap are only started early. Their outcomes are read in the order in which the calls would have been made
one by one, so the same rules give the same result whichever call ends first.
"""

import inspect
import time
from collections.abc import Callable, Iterable, Sequence

from selfcast import interruption
from selfcast.rewards.conventions import Attempt, Notes, TrainerState
from selfcast.rewards.faults import Fault
from selfcast.rewards.overlap import Outcome, Overlap, Started
from selfcast.rewards.rewarder import Rewarder
from selfcast.rewards.scores import Score, as_score

MAX_STALLED_PROBLEMS = 8  # They count in a row. Waiting out every rollout of a step could take days.

Places = tuple[int, ...]  # indices of rollouts in the batch
Beginning = Callable[[Rewarder, Sequence[Attempt]], tuple[Started, Notes]]  # starts a call, or finds it started


class Batch:
    """One function's calls for one batch."""

    def __init__(
        self, rewarder: Rewarder, attempts: Sequence[Attempt], state: TrainerState, overlap: Overlap, begin: Beginning
    ) -> None:
        self._rewarder, self._attempts, self._state, self._overlap = rewarder, attempts, state, overlap
        self._adapted, self._begin = rewarder.adapted, begin
        self._scores: dict[int, Score] = {}
        self._metrics: dict[int, list[tuple[str, float]]] = {}  # The key is the call's first rollout.
        self._started: dict[Places, tuple[Started, Notes]] = {}
        self._stalled: dict[int, Fault] = {}  # These groups have timed out since a call last returned.
        groups: dict[int, list[int]] = {}
        for at, attempt in enumerate(attempts):
            groups.setdefault(attempt.group, []).append(at)
        self._groups = list(map(tuple, groups.values()))
        self._everything = tuple(range(len(attempts)))

    @property
    def metrics(self) -> list[tuple[str, float]]:
        """What went to `log_metric` in the calls whose rewards count."""
        return [metric for at in sorted(self._metrics) for metric in self._metrics[at]]

    def start(self) -> None:
        """Lets the first calls overlap with each other, and with those of other functions."""
        if self._adapted.batched:
            self._start(self._groups if self._rewarder.is_split else [self._everything])
        else:
            self._start((at,) for at in self._everything if at not in self._scores)

    def scores(self) -> list[Score]:
        idle_before = time.monotonic() - time.process_time()
        if not self._adapted.batched:
            self._call_each()
        elif self._rewarder.is_split or not self._call(self._everything):
            self._call_by_group()
        self._rewarder.advise_on_wait(time.monotonic() - time.process_time() - idle_before)
        self._overlap.cancel(started for started, _ in self._started.values())  # An outage leaves some over.
        scores = [self._scores[at] for at in self._everything]
        self._rewarder.faults.require_working([score.fault for score in scores])
        return scores

    def _call_each(self) -> None:
        """After a timeout the next group goes first, which tells a hard problem from an outage."""
        postponed = []
        for at in self._everything:
            if self._attempts[at].group in self._stalled:
                postponed.append(at)
            else:
                self._call((at,))
        for at in postponed:
            self._call((at,))

    def _call_by_group(self) -> None:
        """The function may compare a group's rollouts, so calls with one rollout only find those to leave out."""
        self._start(self._groups)
        for group in [group for group in self._groups if not self._call(group) and len(group) > 1]:
            self._start((at,) for at in group)
            if sound := tuple(at for at in group if self._call((at,))):
                self._call(sound)

    def _call(self, places: Places) -> bool:
        """Sets these rollouts' scores, and tells whether the function returned."""
        outcome, notes = self._outcome(places)
        if isinstance(outcome, Fault):
            scores = [Score(fault=outcome)] * len(places)
        else:
            name, extras = self._adapted.name, notes.extras
            scores = [
                as_score(name, value, extras and {key: one[at] for key, one in extras.items() if at < len(one)})
                for at, value in enumerate(outcome)
            ]
        for at, score in zip(places, scores, strict=True):
            self._scores[at] = score
            if self._metrics:
                self._metrics.pop(at, None)
            if score.fault:
                self._rewarder.faults.report(score.fault)
        if notes.metrics and not isinstance(outcome, Fault):
            self._metrics[places[0]] = notes.metrics
        return not isinstance(outcome, Fault)

    def _outcome(self, places: Places) -> tuple[Outcome, Notes]:
        if self._is_outage:
            return next(iter(self._stalled.values())), Notes()
        if self._rewarder.overlaps:
            self._start([places])
        if places in self._started:
            started, notes = self._started.pop(places)
            outcome = self._overlap.outcome(started)
        else:
            outcome = self._call_here(places, notes := Notes())
        interruption.check()  # The function may have swallowed it.
        if not isinstance(outcome, Fault):
            self._stalled.clear()
        elif outcome.kind == "timeout":
            self._stalled[self._attempts[places[0]].group] = outcome
        return outcome, notes

    @property
    def _is_outage(self) -> bool:
        return len(self._stalled) >= MAX_STALLED_PROBLEMS

    def _start(self, calls: Iterable[Places]) -> None:
        for places in calls if self._rewarder.overlaps and not self._is_outage else ():
            if places not in self._started:
                self._started[places] = self._begin(self._rewarder, [self._attempts[at] for at in places])

    def _call_here(self, places: Places, notes: Notes) -> Outcome:
        call = self._rewarder.prepared([self._attempts[at] for at in places], self._state, notes)
        try:
            with self._overlap.clock.limited():
                if type(value := call.run()) in (float, int, bool, list) or not inspect.isawaitable(value):
                    return call.finish(value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # That includes SystemExit, as from a program that the function runs.
            return Fault.of(call.name, error)
        self._rewarder.is_async = True  # A lambda or a decorator has hidden that, so the other calls start only now.
        self._started[places] = self._overlap.start(call._replace(run=lambda: value)), notes
        if not self._adapted.batched:
            self.start()
        return self._overlap.outcome(self._started.pop(places)[0])
