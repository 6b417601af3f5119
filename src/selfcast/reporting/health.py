"""What looks wrong in a run: why nothing is learnt, a result that does not rise, and milder signs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from statistics import fmean

from selfcast.reporting.answers import Answer
from selfcast.reporting.gains import fall_from_best, gain
from selfcast.reporting.pools import Pool, Run
from selfcast.reporting.wording import counted
from selfcast.runs.diagnosis import LOOP_REMEDY, NO_CUTOFF, PATIENCE, are_loops, diagnose, forecast_remedy
from selfcast.runs.measures import Line, Measure

_LITTLE_SIGNAL, _MANY_CUT_OFF, _MANY_UNGRADED, _MANY_LOST = 0.2, 0.2, 0.02, 0.1
_MOST_GATED, _FEW_VALID, _MANY_TOOL_ERRORS = 0.75, 0.5, 0.2
_COLLAPSE = 1 / 3  # Length or entropy has collapsed below this share of its early value.
_LARGE_GAP = 0.1  # Rounding in bf16 makes about 0.03.
_CHECKS = {
    "signal_share": "signal",
    "cut_off_share": "rollouts cut off",
    "ungraded_share": "ungraded rollouts",
    "step_tool_calls": "tool calls",
    "length": "length",
    "entropy": "entropy",
    "forecast_valid": "valid forecasts",
    "logprob_gap": "the sampler's gap to the learner",
}
_FALL_REMEDY = "Lower --lr or set loss.kl, and check in the rollouts that the reward favours what you want."


def health(pool: Pool) -> Answer:
    """The answer is good only if the run has measurably improved and no check fails."""
    measure = pool.measure
    if not gain(pool, measure):  # Training shows a trend before there is a second evaluation.
        measure = Measure(measure.name, held_out=False)
    overall = gain(pool, measure)
    found = defaultdict(list)
    for run in pool.runs:
        own = dict(_lack_of_gain(run, measure, bool(overall and overall.direction > 0)))
        for name, finding in (own | _concerns(run)).items():
            found[name].append((run.name, finding))
    details = [
        own[0][1] + (f" ({own[0][0]}; {len(own)} of {len(pool.runs)} seeds)" if len(pool.runs) > 1 else "")
        for own in found.values()
    ]
    if details:
        return Answer(f"{counted(len(details), 'thing')} to check", details, "bad")
    if pool.step < min(PATIENCE, pool.config.steps):
        return Answer("Too early to tell", [f"The checks need {PATIENCE} steps."])
    made = ", ".join(words for name, words in _CHECKS.items() if any(name in line for line in pool.runs[0].metrics))
    if not overall:
        return Answer("Too early to tell", [f"Too few steps show whether {measure.name} rises.", f"Checked: {made}."])
    return Answer("Nothing found", [f"Checked: {measure.title.lower()}, {made}."], "good")


def _lack_of_gain(run: Run, measure: Measure, seeds_rose: bool) -> Iterator[tuple[str, str]]:
    """A seed's gain may be too small to measure alone, which is no fault if the seeds rose together."""
    if not (own := gain(Pool(run.name, [run], run.step), measure)):
        return
    figures = measure.span(own.start, own.end)
    caveat = "" if measure.held_out else " Each step has other problems, and a selector may choose harder ones."
    if own.direction < 0:
        yield "worse", f"{measure.title} got worse, from {figures}.{caveat} {_FALL_REMEDY}"
    elif measure.held_out and (best := fall_from_best(run, measure)):
        peak, last = measure.texts(best[measure.metric], own.end)
        yield "fell", f"{measure.title} fell from {peak} at step {best['step']} to {last}. {_FALL_REMEDY}"
    elif not (own.direction or seeds_rose):
        remedy = "Train for more steps or raise --lr" + "; more held-out problems show smaller gains" * measure.held_out
        if measure.is_share and own.start == 1:
            remedy = "It cannot rise: use harder problems"
        yield "flat", f"{measure.title} has not measurably risen: {figures}.{caveat} {remedy}."


def _concerns(run: Run) -> dict[str, str]:
    """`diagnose`, and milder signs from the last quarter of the steps."""
    config, steps = run.config, [line for line in run.metrics if line["step"]]
    findings = diagnose(steps, config)
    if skipped := sum(line.get("skipped_updates", 0) for line in steps):
        findings["not finite"] = f"Updates were skipped as the gradient was not finite ({skipped} in all). Lower --lr."
    if len(steps) < min(PATIENCE, config.steps):
        return findings
    for name, finding in _signs(steps, run):
        findings.setdefault(name, finding)
    return findings


def _signs(steps: Sequence[Line], run: Run) -> Iterator[tuple[str, str]]:
    def lately(name: str, default: float) -> float:
        values = [line[name] for line in steps if name in line]
        return fmean(values[-max(PATIENCE, len(values) // 4) :]) if values else default

    if (gated := lately("gated_share", 0)) > _MOST_GATED:
        remedy = "Train with a higher steering.after_step, or with --method selfcast."
        yield "gated", f"Of late, forecasts gate {gated:.0%} of problems, so little is trained on. {remedy}"
    if (valid := lately("forecast_valid", 1)) < _FEW_VALID:
        share = f"only {valid:.0%} of written forecasts are" if valid else "no written forecast is"
        yield "forecasts", f"Of late, {share} valid. {forecast_remedy(run.config)}"
    if 0 < (signal := lately("signal_share", 0)) < _LITTLE_SIGNAL:
        remedy = "Raise --samples, or use problems on which the model's rewards vary."
        yield "little signal", f"Of late, only {signal:.0%} of groups have signal; the rest teach nothing. {remedy}"
    if (cut_off := lately("cut_off_share", 0)) > _MANY_CUT_OFF and are_loops(lately("loop_share", 0), cut_off):
        yield "cut off", f"Of late, {cut_off:.0%} of rollouts are cut off. {LOOP_REMEDY}"
    elif cut_off > _MANY_CUT_OFF:
        limit, remedy = f"{run.config.max_new_tokens} tokens", "Raise --max-new-tokens"
        if run.config.tools.enabled:
            limit, remedy = f"{limit} or {counted(run.config.tools.max_turns, 'turn')}", f"{remedy} or tools.max_turns"
        yield "cut off", f"Of late, {cut_off:.0%} of rollouts hit the limit of {limit}. {remedy}."
    if (ungraded := lately("ungraded_share", 0)) > _MANY_UNGRADED:
        remedy = "The filter “ungraded” under Rollouts shows why."
        yield "ungraded", f"Of late, {ungraded:.0%} of rollouts could not be graded. {remedy}"
    if not lately("step_tool_calls", 1):
        yield "no calls", "Of late, no tool is called. Ask for one in the prompt, or use problems that need it."
    elif (failed := lately("tool_error_share", 0)) > _MANY_TOOL_ERRORS:
        remedy = "The filter “tool error” under Rollouts shows why."
        yield "tool errors", f"Of late, {failed:.0%} of tool calls end in an error. {remedy}"
    for name, form, remedy in (
        ("length", ",.0f", "Check that the rollouts still reason."),
        ("entropy", ".2f", "The model explores little: lower --lr or set loss.kl."),
    ):
        early = fmean([line[name] for line in steps if name in line][:PATIENCE] or [0])
        if (late := lately(name, inf)) < _COLLAPSE * early:
            yield name, f"The {name} has collapsed, from {early:{form}} to {late:{form}}. {remedy}"
    if (gap := lately("logprob_gap", 0)) > _LARGE_GAP:
        remedy = "Try compute.precision=fp32 or the embedded sampler."
        yield "gap", f"The sampler and the learner disagree, by {gap:.2f} in log-probability a token. {remedy}"
    lost = next((line["cutoff_lost_share"] for line in reversed(steps) if "cutoff_lost_share" in line), 0)
    if run.has_accuracy and lost > _MANY_LOST and any(line.get("stopped_early_share") for line in steps):
        yield "cutoff", f"The forecast's cutoff would have lost {lost:.0%} of the audited right rollouts. {NO_CUTOFF}"
