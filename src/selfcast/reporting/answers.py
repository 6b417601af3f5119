"""The plain words that the page opens with: did it learn, and what did it cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from selfcast.reporting.gains import Gain, gain
from selfcast.reporting.pools import Pool
from selfcast.reporting.seeds import SCORE, curves
from selfcast.reporting.wording import count, counted, duration
from selfcast.runs.measures import Measure


@dataclass(frozen=True)
class Answer:
    headline: str
    details: list[str] = field(default_factory=list)
    tone: Literal["good", "bad", "plain"] = "plain"


def learning(pool: Pool) -> Answer:
    measure = pool.measure
    if not (own := gain(pool, measure)):
        return _too_early(pool)
    details, figures = list(_evidence(pool, own)), measure.span(own.start, own.end)
    if not pool.is_evaluated:
        advice = "Each step has other problems, perhaps chosen or seen before. Set eval.every to measure learning."
        return Answer("Unknown: nothing was held out", [f"{measure.title} went from {figures}.", *details, advice])
    if not measure.held_out:
        details.append(f"The run recorded no held-out {measure.name}, so this rests on the problems it trained on.")
    if not (measure.held_out and measure.is_share):
        figures = f"{measure.name if measure.held_out else measure.title.lower()} {figures}"
    if own.change is None:
        return Answer(f"Unknown: {figures}", details)
    if own.direction:
        is_rise = own.direction > 0
        return Answer(f"{'Yes' if is_rise else 'It got worse'}: {figures}", details, "good" if is_rise else "bad")
    rose, fell, seeds = own.directions.count(1), own.directions.count(-1), len(pool.runs)
    if rose and fell:
        return Answer(f"The seeds disagree: {figures}", details, "bad")
    if rose or fell:
        words = f"In {rose}" if rose else f"It got worse in {fell}"
        return Answer(f"{words} of {seeds} seeds: {figures}", details, "plain" if rose else "bad")
    return Answer(f"Not measurably: {figures}", details)


def _too_early(pool: Pool) -> Answer:
    measure = pool.measure
    if measure.held_out and (scores := curves(pool)[:, :, SCORE]).size:
        [score] = measure.texts(scores.mean())
        return Answer("Too early to tell", [f"There is one evaluation so far: {score} held-out {measure.name}."])
    if pool.step > 1 and not pool.is_evaluated:
        return Answer("Unknown: nothing was held out", ["Set eval.every to measure learning."])
    return Answer("Too early to tell", ["There are too few graded evaluations and steps to show a trend."])


def _evidence(pool: Pool, own: Gain) -> Iterator[str]:
    measure, problems = pool.measure, pool.runs[0].held_out_problems
    if own.change is None:
        needs = "" if measure.is_share else " and stored training rewards that vary"
        yield f"This has no interval, which needs several held-out problems{needs}."
        return
    subject = measure.title
    if measure.held_out:
        subject = f"{measure.name.capitalize()} on {counted(problems, 'held-out problem')}"
    change, low, high = measure.changes(own.change.value, own.change.low, own.change.high)
    yield f"{subject} changed by {change}{measure.unit} {own.when} (95% interval: {low} to {high})."
    if len(pool.runs) == 1:
        yield "With one seed, the interval leaves out the luck of training."
    else:
        changes = ", ".join(measure.changes(*(seed.value for seed in own.by_seed)))
        yield f"By seed: {changes}{measure.unit}. The interval is for these seeds; others may differ."
    reward = Measure("reward", held_out=True)
    if measure.is_share and (rewards := curves(pool, reward)[:, :, SCORE]).shape[1] > 1:
        start, end = rewards[:, [0, -1]].mean(0)
        if (start, end) != (own.start, own.end):
            yield f"Held-out reward went from {reward.span(start, end)}."


def cost(pool: Pool) -> Answer:
    if not pool.step:
        return Answer("Nothing yet", ["No step has been trained."])
    tokens, seconds, problems = (
        [run.metrics[-1][name] for run in pool.runs] for name in ("generated_tokens", "seconds", "problems_seen")
    )
    details = [f"For {counted(pool.step, 'step')} on {counted(round(fmean(problems)), 'problem')}."]
    if "tool_calls" in pool.runs[0].metrics[-1]:
        calls, errors = (
            round(fmean(run.metrics[-1].get(name, 0) for run in pool.runs)) for name in ("tool_calls", "tool_errors")
        )
        details.append(f"It made {counted(calls, 'tool call')}, with {counted(errors, 'error')}.")
    if len(pool.runs) > 1:
        details.append(f"Over seeds, tokens were {count(*tokens)} and the time {duration(*seconds)}.")
    return Answer(f"{count(fmean(tokens))} tokens, {duration(fmean(seconds))}", details)
