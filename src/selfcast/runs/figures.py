"""A problem's outcome without its text: small enough to keep, and to read, for every problem of a run."""

from collections.abc import Mapping
from statistics import fmean, median
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from selfcast.method.advantages import has_signal
from selfcast.method.forecast import PASS_RATE_SCALE, Forecast, stated_numbers
from selfcast.method.steering import Advice


class Expectation(NamedTuple):
    pass_rate: float | None = None  # from 0 to 1
    length: float | None = None  # of a right solution


class Span(NamedTuple):
    """Where a problem's record lies in its step's file of rollouts, in bytes."""

    start: int
    size: int
    unpacked: int


class Figures(BaseModel):
    step: int
    graded: list[tuple[int, bool]]  # each graded solution's length, and whether it is right
    ungraded: int
    cut_off: int  # solutions that hit the limit
    stopped_early: int  # solutions that a forecast's cutoff stopped
    signal: bool
    solution_tokens: int
    forecast_tokens: int
    written: Expectation  # the mean pass rate and the median length of the written forecasts
    instant: Expectation
    advice: Advice | None  # without its hints
    audited: bool
    gated: bool
    text: Span | None = None

    @classmethod
    def of(cls, step: int, record: Mapping[str, Any]) -> Self:
        solutions, advice = record["solutions"], record["advice"]
        rates, lengths = stated_numbers([Forecast(**one["forecast"]) for one in record["forecasts"]])
        return cls(
            step=step,
            graded=[(one["tokens"], one["correct"]) for one in solutions if one["reward"] is not None],
            ungraded=sum(one["reward"] is None for one in solutions),
            cut_off=sum(one["stop"] == "length" for one in solutions),
            stopped_early=sum(one["stop"] == "cutoff" for one in solutions),
            signal=has_signal([one["reward"] for one in solutions]),
            solution_tokens=sum(one["tokens"] for one in solutions),
            forecast_tokens=record["forecast_tokens"],
            written=Expectation(
                fmean(rates) / PASS_RATE_SCALE if rates else None, median(lengths) if lengths else None
            ),
            instant=Expectation(**record["instant"] or {}),
            advice=advice and Advice(advice["skip"], advice["cutoff"]),
            audited=record["audited"],
            gated=record["gated"],
        )

    @property
    def actual(self) -> Expectation:
        right = [length for length, correct in self.graded if correct]
        return Expectation(len(right) / len(self.graded) if self.graded else None, median(right) if right else None)
