"""A problem's outcome without its text: small enough to keep, and to read, for every problem of a run."""

from collections.abc import Mapping
from functools import cached_property
from math import sqrt
from statistics import fmean, median
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from selfcast.runs.records import RAN_OUT


class Expectation(NamedTuple):
    """It is stored as a list, so new fields go last."""

    pass_rate: float | None = None  # It is from 0 to 1.
    length: float | None = None  # It is that of a right rollout.
    reward: float | None = None  # It is the mean.
    spread: float | None = None  # It is the reward's standard deviation.


class Advised(BaseModel):
    """What a forecast advised, without its hints."""

    skip: bool
    cutoff: int | None


class TextSpan(NamedTuple):
    """Where a problem's record lies in its step's file of rollouts, in bytes."""

    start: int
    size: int
    unpacked: int


class Figures(BaseModel):
    step: int
    # Each graded rollout has its length, and whether it is right if that is known.
    graded: list[tuple[int, bool | None]]
    rewards: list[float] = []  # They are the graded rollouts'. Format 1 has none.
    ungraded: int
    cut_off: int  # So many rollouts hit the limit.
    stopped_early: int  # A forecast's cutoff stopped so many.
    tool_errors: int = 0
    signal: bool
    solution_tokens: int
    forecast_tokens: int
    written: Expectation  # It has the written forecasts' mean pass rate and median length.
    instant: Expectation
    advice: Advised | None
    audited: bool
    gated: bool
    text: TextSpan | None = None

    @classmethod
    def of(cls, step: int, record: Mapping[str, Any]) -> Self:
        rollouts = record["solutions"]
        graded = [one for one in rollouts if one["reward"] is not None]
        return cls(
            step=step,
            graded=[(one["tokens"], one["correct"]) for one in graded],
            rewards=[one["reward"] for one in graded],
            ungraded=len(rollouts) - len(graded),
            cut_off=sum(one["stop"] in RAN_OUT for one in rollouts),
            stopped_early=sum(one["stop"] == "cutoff" for one in rollouts),
            tool_errors=sum(turn.get("error", False) for one in rollouts for turn in one.get("turns", ())),
            signal=record["signal"],
            solution_tokens=sum(one["tokens"] for one in rollouts),
            forecast_tokens=record["forecast_tokens"],
            written=Expectation(**record["written"]),
            instant=Expectation(**record["instant"] or {}),
            advice=record["advice"],
            audited=record["audited"],
            gated=record["gated"],
        )

    @property
    def rollouts(self) -> int:
        return len(self.graded) + self.ungraded

    @property
    def verdicts(self) -> list[tuple[int, bool]]:
        """The length of each rollout that is known to be right or wrong, and which it is."""
        return [(length, correct) for length, correct in self.graded if correct is not None]

    @cached_property
    def actual(self) -> Expectation:
        verdicts, rewards = self.verdicts, self.rewards
        right = [length for length, correct in verdicts if correct]
        mean = fmean(rewards) if rewards else None
        return Expectation(
            len(right) / len(verdicts) if verdicts else None,
            median(right) if right else None,
            mean,
            sqrt(fmean([(reward - mean) ** 2 for reward in rewards])) if mean is not None and rewards[1:] else None,
        )

    def without_verdicts(self) -> Self:
        return self.model_validate(dict(self) | {"graded": [(length, None) for length, _ in self.graded]})
