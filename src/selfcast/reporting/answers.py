"""The plain words that the page opens with: did it learn, what did it cost, and what looks wrong."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import hypot
from statistics import fmean
from typing import Literal

from selfcast.evaluation.estimates import Estimate
from selfcast.reporting.diagnosis import PATIENCE, concerns, has_solutions
from selfcast.reporting.forecasts import share_of
from selfcast.reporting.pools import Pool
from selfcast.reporting.seeds import ACCURACY, STEP, curves, over_seeds
from selfcast.reporting.wording import count, counted, duration


@dataclass(frozen=True)
class Answer:
    headline: str
    details: list[str] = field(default_factory=list)
    tone: Literal["good", "bad", "plain"] = "plain"


def learning(pool: Pool) -> Answer:
    evaluations = curves(pool)
    accuracies = evaluations[:, :, ACCURACY]
    if not accuracies.size:
        return _without_evaluation(pool)
    start, end = accuracies[:, [0, -1]].mean(0)
    if accuracies.shape[1] == 1:
        return Answer("Too early to tell", [f"There is one evaluation so far: {start:.1%} on held-out problems."])
    first_step, last_step = evaluations[0, [0, -1], STEP]
    last = next(line for line in pool.runs[0].metrics if line["step"] == last_step)
    figures = f"{start:.1%} to {end:.1%}"
    if "eval_problems" not in last:
        return Answer(figures, ["This is held-out accuracy. Without the number of problems it has no interval."])
    gain = _gain(start, end, last["eval_problems"], list(accuracies[:, -1] - accuracies[:, 0]))
    detail = (
        f"Accuracy on {counted(last['eval_problems'], 'held-out problem')} changed by {100 * gain.value:+.1f} points "
        f"from step {first_step:.0f} to {last_step:.0f} "
        f"(95% interval: {100 * gain.low:+.1f} to {100 * gain.high:+.1f})."
    )
    details = [detail, *(["With one seed, the interval leaves out the luck of training."] * (len(pool.runs) == 1))]
    if gain.low > 0:
        return Answer(f"Yes: {figures}", details, "good")
    if gain.high < 0:
        return Answer(f"It got worse: {figures}", details, "bad")
    return Answer(f"Not measurably: {figures}", details)


def _gain(start: float, end: float, problems: int, by_seed: list[float]) -> Estimate:
    """Newcombe's interval over problems, widened to that over seeds: seeds share their problems, so neither will do."""
    before, after = (share_of(round(accuracy * problems), problems) for accuracy in (start, end))
    below = hypot(after.value - after.low, before.high - before.value)
    above = hypot(after.high - after.value, before.value - before.low)
    seeds = over_seeds(by_seed)
    low, high = min(seeds.low, seeds.value - below), max(seeds.high, seeds.value + above)
    return Estimate(seeds.value, max(-1, low), min(1, high))


def _without_evaluation(pool: Pool) -> Answer:
    seeds = [[line["accuracy"] for line in run.metrics if has_solutions(line)] for run in pool.runs]
    if (steps := min(map(len, seeds))) < 2:
        return Answer("Too early to tell", ["There is no evaluation, and too little training to show a trend."])
    span = max(1, steps // 4)
    early, late = fmean(fmean(own[:span]) for own in seeds), fmean(fmean(own[-span:]) for own in seeds)
    return Answer(
        "Unknown: nothing was held out",
        [
            f"Training accuracy was {early:.1%} in the first {counted(span, 'step')} and {late:.1%} in the last. Those "
            "are different problems, which may have been chosen or seen before. Set eval.every to measure learning."
        ],
    )


def cost(pool: Pool) -> Answer:
    if not pool.step:
        return Answer("Nothing yet", ["No step has been trained."])
    tokens, seconds, problems = (
        [run.metrics[-1][name] for run in pool.runs] for name in ("generated_tokens", "seconds", "problems_seen")
    )
    details = [f"For {counted(pool.step, 'step')} on {counted(round(fmean(problems)), 'problem')}."]
    if len(pool.runs) > 1:
        details.append(f"Over seeds: {count(*tokens)} tokens and {duration(*seconds)}.")
    return Answer(f"{count(fmean(tokens))} tokens, {duration(fmean(seconds))}", details)


def health(pool: Pool) -> Answer:
    found = defaultdict(list)
    for run in pool.runs:
        for name, finding in concerns(run.metrics, run.config).items():
            found[name].append((run.name, finding))
    details = [
        own[0][1] + (f" ({own[0][0]}; {len(own)} of {len(pool.runs)} seeds)" if len(pool.runs) > 1 else "")
        for own in found.values()
    ]
    if details:
        return Answer(f"{counted(len(details), 'thing')} to check", details, "bad")
    if pool.step < min(PATIENCE, pool.config.steps):
        return Answer("Too early to tell", [f"The checks need {PATIENCE} steps."])
    checks = {
        "signal_share": "signal",
        "cut_off_share": "solutions cut off",
        "ungraded_share": "ungraded answers",
        "length": "length",
        "entropy": "entropy",
        "logprob_gap": "the sampler's gap to the learner",
    }
    made = [words for name, words in checks.items() if any(name in line for line in pool.runs[0].metrics)]
    return Answer("Nothing found", [f"Checked: {', '.join(made)}."], "good")
