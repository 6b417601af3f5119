"""What a run records of its steps: the metrics, which docs/runs.md defines, and the rollouts."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean, stdev
from typing import Any

from selfcast import progress
from selfcast.config.schema import Config
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError
from selfcast.forecasts.records import ForecastRecords
from selfcast.forecasts.training import Checked
from selfcast.learning.examples import Example
from selfcast.rewards.judge import Judge
from selfcast.rollouts.values import Group, Trajectory
from selfcast.runs.diagnosis import PATIENCE, diagnose, first_look
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.runs.measures import set_metric
from selfcast.runs.records import RAN_OUT, Record
from selfcast.tools.turns import tool_use
from selfcast.training.listeners import Listener, tell

log = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 5  # So many steps in a row with a gradient that is not finite stop the run.
_EVALUATED = "reward", "accuracy", "length", "turns", "cut_off_share", "ungraded_share"


class Recorder:
    """It writes each step's metrics and rollouts, and keeps the step count and the running totals."""

    def __init__(self, config: Config, folder: RunFolder, judge: Judge) -> None:
        self._config, self._folder, self._judge, self._forecasts = config, folder, judge, ForecastRecords(config)
        self._totals: Metrics = {"problems_seen": 0, "generated_tokens": 0, "seconds": 0.0}
        self._totals |= {"tool_calls": 0, "tool_errors": 0} if config.tools.enabled else {}
        self._listeners: Sequence[Listener] = ()
        self._reported: set[str] = set()
        self.step = 0
        self.pending: Metrics | None = None  # The metrics of the last step, while it waits for its evaluation.
        self.history: list[Metrics] = []

    def open(self, history: list[Metrics], listeners: Sequence[Listener]) -> None:
        self.history, self._listeners = history, listeners
        if history and history[-1]["step"] == self.step:
            self.pending = None
        progress.reach(self.step, self._config.steps, self._totals["seconds"])

    def begin(self, step: int) -> None:
        self._judge.at_step(step - 1, self._config.steps)
        self._judge.take_logged()  # What an evaluation has logged is not this step's.

    def finish(
        self,
        groups: Sequence[Group],
        batch: Sequence[Group],
        examples: Sequence[Example],
        checked: Sequence[Checked],
        own: Metrics,
        started: float,
    ) -> None:
        """Close the step that began at the time `started`. Its line of metrics waits for `append`."""
        self.step += 1
        kept, checked_of = {group.id for group in batch}, {one.group.id: one for one in checked}
        # A lone rollout has no sibling to differ from. It has signal if it is trained on.
        trained = {one.group for one in examples if one.advantage and one.weight}
        signals = {group.id: group.has_signal or (group.plan.rollouts == 1 and group.id in trained) for group in groups}
        records = [
            group_record(group, group.id in kept, signals[group.id])
            | self._forecasts.fields(group, checked_of.get(group.id))
            for group in groups
        ]
        ranks.lead(lambda: self._folder.write_rollouts(self.step, records, self._config.records.rollouts_share))
        metrics = self._logged() | rollout_metrics(groups) | _by_set(groups)
        metrics["signal_share"] = _mean(signals[group.id] for group in groups if group.trajectories)
        metrics |= self._forecasts.metrics(groups, checked) | own
        self.pending = {name: value for name, value in metrics.items() if value is not None}
        tokens = sum(group.tokens for group in groups) + sum(record["forecast_tokens"] for record in records)
        added = {"problems_seen": len(groups), "generated_tokens": tokens, "seconds": time.perf_counter() - started}
        added |= tool_use(turn for group in groups for one in group.trajectories for turn in one.turns or ())
        self._totals = {name: total + added[name] for name, total in self._totals.items()}

    @contextmanager
    def timing(self) -> Iterator[None]:
        """The block's time counts towards the step that was just closed."""
        started = time.perf_counter()
        yield
        self._totals["seconds"] += time.perf_counter() - started

    def append(self, evaluation: Metrics) -> None:
        self.history.append({"step": self.step, **(self.pending or {}), **evaluation, **self._totals})
        ranks.lead(lambda: self._folder.append_metrics(self.history[-1]))
        self.pending = None

    def announce(self, save: Callable[[], None]) -> bool:
        """Pass the last line on, and say what looks wrong. Returns whether a listener stops the run, after a `save`."""
        history = self.history
        progress.reach(self.step, self._config.steps, self._totals["seconds"])
        stops = tell(self._listeners, history[-1], save)
        if history[-1].get("skipped_updates"):
            log.warning(f"Step {self.step}: a gradient was not finite and was not applied.")
        if sum(bool(metrics.get("skipped_updates")) for metrics in history[-_MAX_SKIPPED_STEPS:]) == _MAX_SKIPPED_STEPS:
            raise SelfcastError("the gradient is not finite step after step: lower --lr or set compute.precision=fp32")
        findings = first_look(history, self._config) | diagnose(history, self._config)
        if self.step == PATIENCE:  # A first impression that did not last must not silence a later finding.
            self._reported &= findings.keys()
        for name, finding in findings.items():
            if name not in self._reported:
                self._reported.add(name)
                log.warning(finding)
        return stops

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "totals": self._totals, "pending": self.pending, **self._forecasts.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self._totals, self.pending = state["step"], state["totals"], state["pending"]
        self._forecasts.load_state_dict(state)

    def _logged(self) -> Metrics:
        """The means of what reward functions have logged, on all ranks."""
        logs = ranks.gather(self._judge.take_logged)
        names = dict.fromkeys(name for own in logs for name in own)
        return {name: fmean(value for own in logs for value in own.get(name, ())) for name in names}


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    """The metrics cover every sampled group, so that dynamic sampling does not flatter them."""
    groups = [group for group in groups if group.trajectories]
    rollouts = [one for group in groups for one in group.trajectories]
    metrics = {
        "reward": _mean(reward for group in groups for reward in group.rewards),
        "signal_share": _mean(group.has_signal for group in groups),
        "length": _mean(len(one.tokens) for one in rollouts),
        "cut_off_share": _mean(one.stop in RAN_OUT for one in rollouts),
        "loop_share": _mean(one.stop == "loop" for one in rollouts),
        "ungraded_share": _mean(one.reward is None for one in rollouts),
        "fault_share": _mean(one.fault is not None for one in rollouts),
    }
    if rollouts and all(one.correct is not None for one in rollouts):
        metrics["accuracy"] = fmean(bool(one.correct) for one in rollouts)
    if talks := [one.turns for one in rollouts if one.turns]:
        metrics["turns"] = fmean(tool_use(turns)["turns"] for turns in talks)
    if sampled := sum(one.generated for one in rollouts if one.logprobs):
        metrics["entropy"] = -sum(sum(one.logprobs) for one in rollouts) / sampled
    for name in dict.fromkeys(name for one in rollouts for name in one.rewards):
        if values := [value for one in rollouts if (value := one.rewards.get(name)) is not None]:
            metrics[f"reward/{name}"] = fmean(values)
    return metrics


def evaluation_metrics(groups: Sequence[Group]) -> Metrics:
    metrics = rollout_metrics(groups)
    evaluated = {f"eval_{name}": value for name, value in metrics.items() if name.partition("/")[0] in _EVALUATED}
    if len(means := [fmean(group.rewards) for group in groups if group.graded]) > 1:
        evaluated["eval_reward_std"] = stdev(means)
    return evaluated | {"eval_problems": len(groups)} | _by_set(groups, "eval_")


def _by_set(groups: Sequence[Group], prefix: str = "") -> Metrics:
    """Each named data set's reward and accuracy. A set with no graded rollout has neither."""
    sets = defaultdict(list)
    for group in groups:
        if dataset := group.plan.problem.dataset:
            sets[dataset].append(group)
    return {
        set_metric(dataset, prefix + name): value
        for dataset, own in sorted(sets.items())
        if any(group.graded for group in own)
        for name, value in rollout_metrics(own).items()
        if name in ("reward", "accuracy")
    }


def group_record(group: Group, kept: bool, signal: bool) -> Record:
    problem = group.plan.problem
    return {
        "group": group.id,
        "problem": problem.text,
        "gold": problem.answer,
        "source": problem.source,
        "kept": kept,
        "signal": signal,
        "solutions": list(map(_rollout_record, group.trajectories)),
    }


def _rollout_record(one: Trajectory) -> Record:
    verdict = {name: getattr(one, name) for name in ("reward", "correct", "answer", "fault", "reason")}
    parts: Record = {"rewards": dict(one.rewards)} | ({"extras": dict(one.extras)} if one.extras else {})
    return {"text": one.text, "tokens": len(one.tokens), "stop": one.stop, **verdict, **parts, **one.conversation}


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])
