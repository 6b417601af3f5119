"""Sampling the rollouts that an evaluation still lacks, from an endpoint. A problem is saved as soon as it is whole."""

import asyncio
import logging
import zlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from queue import Empty, SimpleQueue
from typing import Any

from selfcast.distributed.environment import process_count
from selfcast.errors import SelfcastError
from selfcast.evaluation.endpoint.asking import EndpointAsker, PromptTooLongError
from selfcast.evaluation.endpoint.connection import Connection, find_key
from selfcast.evaluation.endpoint.prompts import EndpointPrompter
from selfcast.evaluation.job import EvaluationJob
from selfcast.evaluation.sets import EvaluationSet
from selfcast.evaluation.verdicts import begin_grading
from selfcast.rewards.head_start import ATTEND_SECONDS
from selfcast.runs.records import Record

log = logging.getLogger(__name__)

Outcome = Record | str  # It is a problem's rollouts, or why it has none.


def respond(job: EvaluationJob, held: ExitStack) -> None:
    """The folder stays claimed until `held` closes."""
    if process_count() > 1:
        raise SelfcastError("one process is enough for an endpoint: drop --nproc, and raise endpoint.concurrency")
    key, prompter = find_key(job.config.endpoint), EndpointPrompter(job.config.prompt)
    if job.config.reward.uses_functions and not job.config.endpoint.options.get("return_token_ids"):
        log.info("An endpoint sends no token ids, so a reward function's `completion_ids` are empty.")
    held.enter_context(job.folder.claimed())
    missing = job.begin("", prompter.sent)
    for one in job.sets:
        _respond_to(job, one, missing[one.name], prompter, key)


def _respond_to(
    job: EvaluationJob, one: EvaluationSet, missing: Sequence[str], prompter: EndpointPrompter, api_key: str
) -> None:
    advance, too_long, arrived = job.counter("sampling", one), list[str](), SimpleQueue[Outcome | None]()
    advance(len(one.problems) - len(missing))
    with _in_background(_sample(job, one, missing, prompter, api_key, arrived.put)) as work:
        work.add_done_callback(lambda _: arrived.put(None))
        for outcomes in _batches(arrived, job.judge.attend):
            too_long += (outcome for outcome in outcomes if isinstance(outcome, str))
            if records := [outcome for outcome in outcomes if not isinstance(outcome, str)]:
                job.folder.add_responses(one.name, records)
            for record in records:
                begin_grading(job, one, record)
            advance(len(outcomes))
        work.result()
    if len(too_long) == len(one.problems):
        raise SelfcastError(f"the endpoint finds every prompt of {one.name} too long, such as {too_long[0]}")
    if too_long:
        log.warning(f"Left out {len(too_long):,} of the problems of {one.name} as too long, such as {too_long[0]}.")


async def _sample(
    job: EvaluationJob,
    one: EvaluationSet,
    missing: Sequence[str],
    prompter: EndpointPrompter,
    api_key: str,
    deliver: Callable[[Outcome], None],
) -> None:
    config, connection = job.config, Connection(job.config.endpoint, api_key)
    asker, waiting = EndpointAsker(config, connection), product(missing, range(config.samples))
    begun: dict[str, dict[int, Outcome]] = {}

    async def work() -> None:
        for key, number in waiting:
            problem = one.asked(key)
            seed = (zlib.crc32(f"{config.seed} {key}".encode()) + number) % 2**31
            try:
                rollout: Outcome = await asker.rollout(*prompter.request(problem), seed)
            except PromptTooLongError as error:
                rollout = f"{problem.source} ({error})"
            except SelfcastError as error:
                raise SelfcastError(f"at {problem.source}: {error}") from None
            begun.setdefault(key, {})[number] = rollout
            if len(begun[key]) == config.samples:
                rollouts = [rollout for _, rollout in sorted(begun.pop(key).items())]
                record: Record = {"id": key, "source": problem.source, "prompt": prompter.sent(problem)}
                record |= {"opening": prompter.opening(problem), "responses": rollouts}
                deliver(next((rollout for rollout in rollouts if isinstance(rollout, str)), record))

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(config.endpoint.concurrency):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        await connection.close()


def _batches(arrived: SimpleQueue[Outcome | None], meanwhile: Callable[[], None]) -> Iterator[list[Outcome]]:
    """Yields all that has arrived since the last time, until None does."""
    while True:
        meanwhile()
        try:
            outcomes = [arrived.get(timeout=ATTEND_SECONDS), *(arrived.get() for _ in range(arrived.qsize()))]
        except Empty:
            continue
        yield [outcome for outcome in outcomes if outcome is not None]
        if outcomes[-1] is None:
            return


@contextmanager
def _in_background(work: Coroutine[Any, Any, None]) -> Iterator[Future[None]]:
    """The caller's thread may run an event loop already, and must stay free for Ctrl-C. Leaving cancels the work."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with closing(loop), ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(loop.run_until_complete, task)
        finally:
            loop.call_soon_threadsafe(task.cancel)
