"""Rewards that are begun for one group while others are still sampled. They are read later, in the usual order."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from selfcast.config.reward import RewardConfig
from selfcast.rewards.conventions import Attempt, Notes
from selfcast.rewards.faults import Fault
from selfcast.rewards.overlap import Call, Outcome
from selfcast.rewards.worker import Worker
from selfcast.tasks.grading.children import Children
from selfcast.tasks.grading.verdict import Verdict


class Ahead:
    """An attempt is known by its identity, so the caller keeps them all until `close`."""

    def __init__(self, config: RewardConfig) -> None:
        self._seconds, self._closed, self._children = config.timeout_seconds or None, Future[None](), Children()
        self._calling, self._grading = ThreadPoolExecutor(config.concurrency), ThreadPoolExecutor(1)
        self._calls: dict[tuple[str | int, ...], tuple[Future[Outcome], Notes]] = {}
        self._graded: list[tuple[Sequence[Attempt], Future[list[Verdict]]]] = []

    def grade(self, attempts: Sequence[Attempt], grade: Callable[[Sequence[Attempt], Children], list[Verdict]]) -> None:
        self._graded.append((attempts, self._grading.submit(grade, attempts, self._children)))

    def verdicts(self) -> dict[int, Verdict]:
        """Groups whose grading has not begun are left out, since they are graded faster together."""
        begun = [(attempts, future) for attempts, future in self._graded if not future.cancel()]
        return {
            id(one): said for attempts, future in begun for one, said in zip(attempts, future.result(), strict=True)
        }

    def call(self, attempts: Sequence[Attempt], call: Call, notes: Notes) -> None:
        future = self._calling.submit(contextvars.copy_context().run, partial(self._outcome, call))
        self._calls[call.name, *map(id, attempts)] = future, notes

    def has(self, name: str, attempts: Sequence[Attempt]) -> bool:
        return (name, *map(id, attempts)) in self._calls

    def take(self, name: str, attempts: Sequence[Attempt]) -> tuple[Outcome, Notes]:
        future, notes = self._calls.pop((name, *map(id, attempts)))
        return future.result(), notes

    def close(self) -> None:
        self._closed.set_result(None)
        self._children.kill()
        for pool in (self._calling, self._grading):
            pool.shutdown(cancel_futures=True)

    def _outcome(self, call: Call) -> Outcome:
        worker = Worker(in_thread=True)
        try:
            return call.finish(worker.call(call.run, self._seconds, self._closed))
        except BaseException as error:
            return Fault.of(call.name, error)
        finally:
            worker.stop()
