"""Rewarding rollouts: the weighted sum of the built-in grader and the user's functions, and what counts as right."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from selfcast.config.reward import ENVIRONMENT, GRADER, RewardConfig
from selfcast.rewards.ahead import Ahead
from selfcast.rewards.calls import Batch
from selfcast.rewards.conventions import Adapted, Attempt, TrainerState
from selfcast.rewards.faults import Fault, FaultKind, FaultLog
from selfcast.rewards.listing import RewardFunction, Rewards, listed_rewards, reward_settings
from selfcast.rewards.overlap import overlapping
from selfcast.rewards.rewarder import Rewarder
from selfcast.rewards.scores import Extra, Score
from selfcast.rewards.time_limit import time_limit
from selfcast.tasks.grading.children import Children
from selfcast.tasks.grading.graders import grade_all
from selfcast.tasks.grading.verdict import Rubric, Verdict
from selfcast.user_code import UserFiles, code_fingerprint

__all__ = ["Attempt", "Judge", "Judgement", "RewardFunction", "Rewards", "make_judge", "reward_settings"]

_CUT_OFF = Verdict(False, reason="it was cut off")
_GRADED = {False: Score(0.0), True: Score(1.0)}


class Judgement(NamedTuple):
    reward: float | None  # the weighted sum; None if the rollout is ungraded
    correct: bool | None  # None if nothing says what is right
    answer: str | None = None  # what the grader took to be the final answer
    fault: FaultKind | None = None  # what failed, if that is why it is ungraded
    reason: str | None = None  # why it is ungraded, or wrong without a comparison
    parts: Mapping[str, float | None] = {}  # unweighted, as NAME and a dict's as NAME/KEY
    extras: Mapping[str, Extra] = {}  # a dict's texts, and what went to `log_extra`


Judging = Callable[[Sequence[Attempt]], list[Judgement]]


class Judge:
    def __init__(self, config: RewardConfig, reward: Rewards | None) -> None:
        self._config, self._files = config, UserFiles.current()
        with self._files:
            listed = listed_rewards(config, reward)
            functions = {one.name: one.function for one in listed if one.function is not None}
            self._rewarders = {name: Rewarder(Adapted(name, function), config) for name, function in functions.items()}
            self.fingerprint = code_fingerprint(functions.values()) if functions else None
        self._weights = {one.name: one.weight for one in listed}
        self._graders = [name for name in self._weights if name not in functions and name.startswith(GRADER)]
        self._grader_faults, self._environment_faults, self._state = FaultLog(), FaultLog(), TrainerState()
        self._logged: dict[str, list[float]] = {}
        self._ahead: Ahead | None = None

    def __call__(self, attempts: Sequence[Attempt]) -> list[Judgement]:
        """A rollout whose environment broke is ungraded, and no function sees it."""
        faults = [attempt.outcome.fault for attempt in attempts]
        for fault in filter(None, faults):
            self._environment_faults.report(fault)
        if attempts:
            self._environment_faults.require_working(faults)
        sound = iter(self._judge([attempt for attempt in attempts if not attempt.outcome.fault]))
        return [self._judgement(None, [Score(fault=fault)]) if fault else next(sound) for fault in faults]

    def _judge(self, attempts: Sequence[Attempt]) -> list[Judgement]:
        verdicts = self._grade(attempts) if self._graders else [None] * len(attempts)
        scores = self._call_functions(attempts) if self._rewarders and attempts else {}
        if self._graders:
            graded = [self._graders_score(verdict) for verdict in verdicts if verdict]
            scores |= dict.fromkeys(self._graders, graded)
        scores[ENVIRONMENT] = [attempt.outcome for attempt in attempts]
        by_rollout = zip(*(scores.get(name, ()) for name in self._weights), strict=True)
        return list(map(self._judgement, verdicts, by_rollout))

    @contextmanager
    def working_ahead(self) -> Iterator[None]:
        """Within this block, a batch's groups may be given to `begin` before the batch is judged."""
        try:
            with self._files, closing(Ahead(self._config)) as self._ahead:
                yield
        finally:
            self._ahead = None

    def begin(self, group: Sequence[Attempt]) -> None:
        """Start what can be done for one group alone, in other threads."""
        assert self._ahead
        if group := [attempt for attempt in group if not attempt.outcome.fault]:
            if self._graders:
                self._ahead.grade(group, _grade)
            for rewarder in self._rewarders.values() if self._config.concurrency > 1 else ():
                rewarder.begin(group, self._state, self._ahead)

    def at_step(self, step: int, steps: int) -> None:
        """Sets `trainer_state`. TRL's `global_step` counts the updates made so far, so it is 0 in the first step."""
        self._state = TrainerState(step, steps)

    def take_logged(self) -> dict[str, list[float]]:
        """What the functions have given to `log_metric` since this was last called."""
        logged, self._logged = self._logged, {}
        return logged

    def _grade(self, attempts: Sequence[Attempt]) -> Sequence[Verdict | None]:
        known = self._ahead.verdicts() if self._ahead else {}
        others = iter(_grade([attempt for attempt in attempts if id(attempt) not in known]))
        return [known[id(attempt)] if id(attempt) in known else next(others) for attempt in attempts]

    def _call_functions(self, attempts: Sequence[Attempt]) -> dict[str, list[Score]]:
        """Those that keep this thread go first, so that they use up no other call's time."""
        config, rewarders = self._config, self._rewarders
        with (
            self._files,
            time_limit(config.timeout_seconds) as clock,
            overlapping(clock, config.concurrency) as overlap,
        ):
            batches = {
                name: Batch(rewarder, attempts, self._state, overlap, self._ahead)
                for name, rewarder in rewarders.items()
            }
            scores = {name: batch.scores() for name, batch in batches.items() if not rewarders[name].overlaps}
            rest = {name: batch for name, batch in batches.items() if name not in scores}
            for batch in rest.values():
                batch.start()
            scores |= {name: batch.scores() for name, batch in rest.items()}
        for name, value in (metric for batch in batches.values() for metric in batch.metrics):
            if math.isfinite(value):
                self._logged.setdefault(name, []).append(value)
        return scores

    def _judgement(self, verdict: Verdict | None, scores: Sequence[Score]) -> Judgement:
        """The scores are in the order of the weights."""
        parts: dict[str, float | None] = {}
        extras: dict[str, Extra] = {}
        terms, fault = [], None
        for (name, weight), score in zip(self._weights.items(), scores, strict=False):
            parts[name], fault = score.value, fault or score.fault
            if score.value is not None:
                terms.append(score.value * weight)
            if score.numbers or score.extras:
                parts |= {f"{name}/{key}": value for key, value in score.numbers.items()}
                extras |= score.extras
        answer, reason = (verdict.answer, verdict.reason) if verdict else (None, None)
        if fault:
            reason = fault.message
        elif verdict and not verdict.graded:  # The other rewards alone would score it as wrong.
            reason = reason or "the grader could not decide"
        elif not terms:
            reason = f"{', '.join(self._weights)} returned None"
        else:
            reward = math.fsum(terms)
            return Judgement(reward, self._is_right(reward, verdict, scores), answer, None, reason, parts, extras)
        is_declared = self._graders or self._config.judge or self._config.correct_at is not None
        kind = fault.kind if fault else None
        return Judgement(None, False if is_declared else None, answer, kind, reason, parts, extras)

    def _graders_score(self, verdict: Verdict) -> Score:
        if not verdict.fault:
            return _GRADED[verdict.correct] if verdict.graded else Score()
        self._grader_faults.report(fault := Fault("died", verdict.fault, verdict.fault))
        return Score(fault=fault)

    def _is_right(self, reward: float, verdict: Verdict | None, scores: Sequence[Score]) -> bool | None:
        judge, least = self._config.judge, self._config.correct_at
        if verdict and (
            len(scores) == len(self._graders) or judge in self._graders or (judge is None and least is None)
        ):
            return verdict.correct
        asked = [scores[list(self._weights).index(judge)]] if judge else scores
        if least is not None:
            value = asked[0].value if judge else reward
            return None if value is None else value >= least
        for score in asked:
            if (said := score.numbers.get("acc")) is not None:
                return said >= 1
        value = asked[0].value
        return value >= 1 if value is not None and (judge or (len(asked) == 1 and value in (0, 1))) else None


def _grade(attempts: Sequence[Attempt], children: Children | None = None) -> list[Verdict]:
    """A rollout that was cut off is wrong, whatever it has said so far."""
    ended = [(one.reply, one.problem.answer, one.problem.rubric or Rubric()) for one in attempts if not one.cut_off]
    verdicts = iter(grade_all(ended, children))
    return [_CUT_OFF if attempt.cut_off else next(verdicts) for attempt in attempts]


def make_judge(config: RewardConfig, reward: Rewards | None = None) -> Judge:
    """`reward` is what Python passed, and takes the place of `config.function`."""
    return Judge(config, reward)
