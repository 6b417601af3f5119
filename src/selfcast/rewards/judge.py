"""Rewarding rollouts: the weighted sum of the built-in grader and the user's functions, and what counts as right."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from selfcast.config.reward import ENVIRONMENT, GRADER, RewardConfig
from selfcast.rewards.calls import Batch
from selfcast.rewards.conventions import Adapted, Attempt, TrainerState
from selfcast.rewards.faults import Fault, FaultKind, FaultLog
from selfcast.rewards.head_start import HeadStart
from selfcast.rewards.listing import RewardFunction, Rewards, listed_rewards, reward_settings
from selfcast.rewards.rewarder import Rewarder
from selfcast.rewards.scores import Extra, Score
from selfcast.tasks.grading.verdict import Verdict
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
        self._head_start: HeadStart | None = None

    def __call__(self, attempts: Sequence[Attempt]) -> list[Judgement]:
        """A rollout whose environment broke is ungraded, and no function sees it."""
        faults = [attempt.outcome.fault for attempt in attempts]
        for fault in filter(None, faults):
            self._environment_faults.report(fault)
        if attempts:
            self._environment_faults.require_working(faults)
        with self.expecting() as head_start:
            sound = iter(self._judge([attempt for attempt in attempts if not attempt.outcome.fault], head_start))
        return [self._judgement(None, [Score(fault=fault)]) if fault else next(sound) for fault in faults]

    @contextmanager
    def expecting(self) -> Iterator[HeadStart]:
        """Within this block, groups may `begin` before the batch that they are judged in."""
        if self._head_start:
            yield self._head_start
            return
        with self._files, ExitStack() as held:
            held.callback(setattr, self, "_head_start", None)
            self._head_start = HeadStart(self._config, self._state, held)
            yield self._head_start

    def begin(self, group: Sequence[Attempt], with_functions: bool = True) -> None:
        """Start what needs neither the rest of the batch nor its order. Functions go on only through `attend`."""
        assert self._head_start
        group = [attempt for attempt in group if not attempt.outcome.fault]
        if self._graders:
            self._head_start.grade_early([attempt for attempt in group if not attempt.cut_off])
        for rewarder in self._rewarders.values():
            if group and with_functions and rewarder.starts_early:
                self._head_start.call_early(rewarder, group)

    def attend(self) -> None:
        """Call this often, from the thread that judges. It waits for nothing."""
        if self._head_start:
            self._head_start.attend()

    @property
    def begins_everything(self) -> bool:
        """Whether no reward depends on what else is in its batch."""
        return all(rewarder.starts_early for rewarder in self._rewarders.values())

    def _judge(self, attempts: Sequence[Attempt], head_start: HeadStart) -> list[Judgement]:
        head_start.waiting.clear()
        verdicts = self._grade(attempts, head_start) if self._graders else [None] * len(attempts)
        scores = self._call_functions(attempts, head_start) if self._rewarders and attempts else {}
        if self._graders:
            graded = [self._graders_score(verdict) for verdict in verdicts if verdict]
            scores |= dict.fromkeys(self._graders, graded)
        scores[ENVIRONMENT] = [attempt.outcome for attempt in attempts]
        by_rollout = zip(*(scores.get(name, ()) for name in self._weights), strict=True)
        return list(map(self._judgement, verdicts, by_rollout))

    def at_step(self, step: int, steps: int) -> None:
        """Sets `trainer_state`. TRL's `global_step` counts the updates made so far, so it is 0 in the first step."""
        self._state = TrainerState(step, steps)

    def take_logged(self) -> dict[str, list[float]]:
        """What the functions have given to `log_metric` since this was last called."""
        logged, self._logged = self._logged, {}
        return logged

    def _grade(self, attempts: Sequence[Attempt], head_start: HeadStart) -> Sequence[Verdict | None]:
        """A rollout that was cut off is wrong, whatever it has said so far."""
        verdicts = iter(head_start.verdicts([attempt for attempt in attempts if not attempt.cut_off]))
        return [_CUT_OFF if attempt.cut_off else next(verdicts) for attempt in attempts]

    def _call_functions(self, attempts: Sequence[Attempt], head_start: HeadStart) -> dict[str, list[Score]]:
        """Those that keep this thread go first, so that they use up no other call's time."""
        rewarders, overlap = self._rewarders, head_start.overlap
        if not all(one.overlaps for one in rewarders.values()):
            head_start.settle()
        batches = {name: Batch(one, attempts, self._state, overlap, head_start.call) for name, one in rewarders.items()}
        scores = {name: batch.scores() for name, batch in batches.items() if not rewarders[name].overlaps}
        rest = {name: batch for name, batch in batches.items() if name not in scores}
        for batch in rest.values():
            batch.start()
        scores |= {name: batch.scores() for name, batch in rest.items()}
        overlap.clock.rest()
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


def make_judge(config: RewardConfig, reward: Rewards | None = None) -> Judge:
    """`reward` is what Python passed, and takes the place of `config.function`."""
    return Judge(config, reward)
