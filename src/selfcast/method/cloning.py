"""Expert cloning: good forecasts, corrected with what really happened, become supervised examples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from selfcast.method.forecast import PASS_RATE_SCALE, Forecast, with_object
from selfcast.method.forecast_reward import ForecastReward, Outcome


@dataclass(frozen=True)
class ScoredForecast:
    text: str
    forecast: Forecast
    reward: ForecastReward


@dataclass(frozen=True)
class Expert:
    step: int
    prompt: list[int]
    response: list[int]


def expert_text(
    forecasts: Sequence[ScoredForecast], outcome: Outcome, min_notion_reward: float, numbers_alone: bool = False
) -> tuple[str, str] | None:
    """The forecast with the best notions, given the true pass rate and length, as (context, text to clone).

    If its notions are not good enough there is no expert, or with `numbers_alone` one that teaches only the numbers.
    """
    best = max(forecasts, key=lambda scored: scored.reward.notion)
    good = best.reward.notion >= min_notion_reward
    if best.forecast.notions is None or not (good or numbers_alone):
        return None
    pass_rate = round(PASS_RATE_SCALE * outcome.pass_rate)
    length = round(median(outcome.right_lengths or [solution.length for solution in outcome.solutions]))
    text = with_object(best.text, replace(best.forecast, pass_rate=pass_rate, length=length))
    start = 0 if good else text.rindex(' "pass_rate"')
    return text[:start], text[start:]


def refill(
    buffer: Iterable[Expert], new: Iterable[Expert], step: int, size: int, max_age: int
) -> tuple[list[Expert], list[Expert]]:
    """Add to the buffer and drop stale entries. Returns the experts to train on now, and the buffer that remains."""
    experts = [expert for expert in (*buffer, *new) if step - expert.step <= max_age]
    return (experts, []) if len(experts) >= size else ([], experts)
