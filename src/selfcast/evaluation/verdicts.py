"""Grading stored rollouts. A verdict is kept for as long as its rollouts and all that judged them are unchanged."""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import batched, islice
from typing import Any

from selfcast.config.reward import GRADER, RewardConfig
from selfcast.errors import SelfcastError
from selfcast.evaluation.job import EvaluationJob
from selfcast.evaluation.sets import EvaluationSet
from selfcast.evaluation.voting import majority_score
from selfcast.rewards.judge import Attempt, Judge, Judgement
from selfcast.runs.records import RAN_OUT, Record
from selfcast.tasks.problem import Problem
from selfcast.tasks.templated import split_templated
from selfcast.tasks.thinking import open_thinking, thinking_opened_by
from selfcast.tools.turns import Turn, tool_use

_GRADERS_VERSION = 2  # A release raises it if its graders may decide otherwise, so that older verdicts are renewed.
_GRADED_TOGETHER = 512  # rollouts


def grade(job: EvaluationJob, one: EvaluationSet, earlier: Mapping[str, Record]) -> list[Record]:
    """A verdict for each problem that has rollouts, in the set's order. `earlier` has verdicts to reuse, by id."""
    reward, advance = job.config.reward, job.counter("grading", one)
    verdicts = {}

    def ungraded() -> Iterator[tuple[Problem, Record, Record]]:
        for record in job.folder.responses(one.name):
            if (index := one.index_of.get(key := record["id"])) is None:
                continue
            digests = {
                "judged_by": judged_by(job, one, key),
                "prompt": _digest(record["prompt"]),
                "rollouts": _digest([(rollout["text"], rollout["stop"]) for rollout in record["responses"]]),
            }
            if record.get("judged_by", digests["judged_by"]) != digests["judged_by"]:
                raise SelfcastError(
                    f"{job.folder.path} holds rollouts that were rewarded otherwise, in environments that are gone: "
                    "choose another --out"
                )
            old = earlier.get(key, {})
            if old.get("digests") == digests and not any(old["faults"]):  # A fault, such as a timeout, may pass.
                verdicts[key] = old
                advance(1)
            else:
                yield one.problems[index], record, digests

    for batch in batched(ungraded(), max(1, _GRADED_TOGETHER // job.config.samples)):
        attempts = [attempt for problem, record, _ in batch for attempt in _attempts(one, problem, record)]
        stored = (Judgement(**rollout["judgement"]) for _, record, _ in batch for rollout in record["responses"])
        judged = stored if job.config.tools.environment else iter(job.judge(attempts))
        for problem, record, digests in batch:
            judgements = list(islice(judged, len(record["responses"])))
            verdicts[record["id"]] = _verdict(problem, record, judgements, reward) | {"digests": digests}
        advance(len(batch))
    return [verdicts[key] for key in one.index_of if key in verdicts]


def begin_grading(job: EvaluationJob, one: EvaluationSet, record: Record, with_functions: bool = True) -> None:
    """Give the judge a head start on a problem that `grade` will come to."""
    job.judge.begin(_attempts(one, one.problems[one.index_of[record["id"]]], record), with_functions)


def judged_by(job: EvaluationJob, one: EvaluationSet, key: str) -> str:
    """A digest of all that judges a problem's rollouts."""
    return _digest([_judging(job.config.reward, job.judge), int(one.problems.entries["grading"][one.index_of[key]])])


def _attempts(one: EvaluationSet, problem: Problem, record: Record) -> list[Attempt]:
    group, opening = hash((one.name, record["id"])), _opening(record)
    return [
        Attempt(
            problem,
            rollout["text"],
            rollout["ids"],
            rollout["stop"] != "end",
            group,
            rollout.get("opening", opening),
            rollout.get("messages", ()),
        )
        for rollout in record["responses"]
    ]


def _verdict(problem: Problem, record: Record, judgements: Sequence[Judgement], reward: RewardConfig) -> Record:
    rubric, talks = problem.rubric, [rollout["turns"] for rollout in record["responses"] if "turns" in rollout]
    return {
        "id": record["id"],
        "source": problem.source,
        "gold": problem.answer,
        "grader": rubric.grader if rubric else f"function {reward.function}",
        "answers": [judgement.answer for judgement in judgements],
        "correct": [judgement.correct for judgement in judgements],
        "graded": [judgement.reward is not None for judgement in judgements],
        "rewards": [judgement.reward for judgement in judgements],
        "parts": [dict(judgement.parts) for judgement in judgements],
        "extras": [dict(judgement.extras) for judgement in judgements],
        "faults": [judgement.fault for judgement in judgements],
        "reasons": [judgement.reason for judgement in judgements],
        "majority": majority_score(judgements, rubric) if rubric and not rubric.tests else None,
        "tokens": [rollout["tokens"] for rollout in record["responses"]],
        "cut_off": [rollout["stop"] in RAN_OUT for rollout in record["responses"]],
        "refused": sum(rollout["stop"] == "refused" for rollout in record["responses"]),
    } | ({"tool_use": [tool_use(Turn(**turn) for turn in turns) for turns in talks]} if talks else {})


def _opening(record: Record) -> str:
    """Format 1 did not store what the prompt wrote of the reply."""
    if "opening" in record:
        return record["opening"]
    parts = split_templated(record["prompt"])
    opened = thinking_opened_by(record["prompt"]) or (open_thinking(parts.after + parts.opening) if parts else None)
    return opened.written if opened else ""


def _judging(reward: RewardConfig, judge: Judge) -> list[Any]:
    """What decides the verdicts of all problems. Where a function's file lies is not part of it."""
    weights = reward.weights or [1.0] * len(reward.references)
    terms = [(one == GRADER, float(weight)) for one, weight in zip(reward.references, weights, strict=True)]
    functions = [judge.fingerprint, reward.judge, reward.correct_at] if reward.uses_functions else []
    return [_GRADERS_VERSION, terms, *functions]


def _digest(value: Any) -> str:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
