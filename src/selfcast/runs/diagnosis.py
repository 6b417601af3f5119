"""Saying why a run learns nothing, and what to change."""

from collections.abc import Sequence
from statistics import fmean

from selfcast.config.schema import Config
from selfcast.runs.measures import Line, knows_correctness, meaningful

PATIENCE = 3  # A fault must last so many steps to be reported.
LOOP_REMEDY = (
    "Many fall into a loop, so a higher limit would not help. Raise the temperature, or if the task needs long "
    "repetitions, set sampling.stop_loops=false."
)
_TOOLS_REMEDY = "Raise --max-new-tokens, which counts the tools' results too, or tools.max_turns."
_ENOUGH_PROBLEMS = 8  # Fewer may all be alike by chance.
_NEARLY_ALL = 0.95
NO_CUTOFF = "Turn it off with steering.cutoff=false or instant.cutoff_loss=0."


def diagnose(history: Sequence[Line], config: Config) -> dict[str, str]:
    """What is wrong in the latest steps, by a name that stays the same while the fault lasts."""
    steps = [line for line in history if line["step"]]
    if len(steps) < min(PATIENCE, config.steps):
        return {}
    findings = {}
    if _is_stuck(recent := steps[-PATIENCE:]):
        name, cause = _cause(meaningful(recent, knows_correctness(history, config)), config)
        findings[name] = f"Nothing is being learnt from rollouts: {cause}"
    # A method may write forecasts in only some steps, so these are the latest steps that have them.
    written = [line for line in steps if "forecast_valid" in line][-PATIENCE:]
    if written and not any(line["forecast_valid"] or line.get("meta_reward") for line in written):
        findings["forecasts"] = f"Nothing is being learnt from forecasts: none is valid. {forecast_remedy(config)}"
    return findings


def first_look(history: Sequence[Line], config: Config) -> dict[str, str]:
    """What the first evaluation or steps show, before `diagnose` has enough steps. A fault has one name in both."""
    last, steps = history[-1], [line for line in history[: PATIENCE + 1] if line["step"]]
    if last["step"] >= PATIENCE or last["problems_seen" if steps else "eval_problems"] < _ENOUGH_PROBLEMS:
        return {}
    anew = "To change a setting, stop the run and choose another --out."
    if steps and _is_stuck(steps):
        name, cause = _cause(meaningful(steps, knows_correctness(history, config)), config)
        return {name: f"Nothing is being learnt from the first rollouts: {cause} {anew}"}
    findings = {}
    if (share := last["cut_off_share"]) > 0.5 and config.tools.enabled:
        findings["first cut off"] = f"{share:.0%} of the first rollouts are cut off. {_TOOLS_REMEDY} {anew}"
    elif share > 0.5 and are_loops(last.get("loop_share", 0), share):
        findings["first cut off"] = f"{share:.0%} of the first rollouts are cut off. {LOOP_REMEDY} {anew}"
    elif share > 0.5:
        fact = f"{share:.0%} of the first rollouts are cut off at {config.max_new_tokens} tokens"
        findings["first cut off"] = (
            f"{fact}. Raise --max-new-tokens, or set sampling.stop if the model goes on after its answer. {anew}"
            if share >= _NEARLY_ALL
            else f"{fact}, so the run may mostly teach brevity. If the problems need more, raise --max-new-tokens."
        )
    if last["ungraded_share"] > 0.5:
        name, cause = _cause([last], config)
        findings[name] = f"Little will be learnt from rollouts like the first: {cause}"
    return findings


def forecast_remedy(config: Config) -> str:
    if config.forecast.format == "guided":
        return "Read them in the report, and raise --max-new-tokens if they are cut off."
    return "Set forecast.format=guided, or raise forecast.reasoning_tokens."


def _is_stuck(recent: Sequence[Line]) -> bool:
    """Against a forecast baseline, rollouts have advantages even when all are wrong or all are right."""
    all_alike = any(all(line.get("accuracy") == line.get("reward") == end for line in recent) for end in (0, 1))
    return all_alike or not any(line.get("signal_share") for line in recent)


def are_loops(loop_share: float, cut_off_share: float) -> bool:
    """Whether most of the rollouts that were cut off had fallen into a loop."""
    return loop_share > cut_off_share / 2


def _cause(recent: Sequence[Line], config: Config) -> tuple[str, str]:
    sampled = [line for line in recent if line.get("gated_share") != 1]
    if not sampled:
        return "gated", (
            "the forecasts gate every problem, which an earlier selfcast allowed. A share of each batch is now always "
            "sampled, so resume the run with more --steps, or train anew."
        )

    def share(name: str) -> float:
        return fmean(line.get(name, 0) for line in sampled)

    if share("ungraded_share") > 0.5:
        return "ungraded", (
            "most could not be graded. The report gives each one's reason; check the gold answers, and that a reward "
            "function returns numbers."
        )
    accuracies = {line["accuracy"] for line in sampled if "accuracy" in line}
    if accuracies == {1}:
        return "all right", "every one is right. Use harder problems."
    if not any(accuracies):
        outcome = "none is right" if accuracies else "their rewards do not differ"
        if share("cut_off_share") > 0.5 and config.tools.enabled:
            return "cut off", f"{share('cut_off_share'):.0%} are cut off and {outcome}. {_TOOLS_REMEDY}"
        if share("cut_off_share") > 0.5 and are_loops(share("loop_share"), share("cut_off_share")):
            return "cut off", f"{share('cut_off_share'):.0%} are cut off and {outcome}. {LOOP_REMEDY}"
        if share("cut_off_share") > 0.5:
            return "cut off", (
                f"{share('cut_off_share'):.0%} are cut off at {config.max_new_tokens} tokens and {outcome}. Raise "
                "--max-new-tokens; if a base model never stops, set prompt.chat=false."
            )
        if share("stopped_early_share") > 0.5:
            return "stopped early", f"the forecast's cutoff stops most of them and {outcome}. {NO_CUTOFF}"
    if accuracies == {0}:
        return "all wrong", (
            "every one is wrong. Use easier problems, a stronger model or more --samples, and check in the report "
            "that answers are found (reward.grader=last-number suits models that do not write \\boxed{})."
        )
    remedy = "Raise" if accuracies else "Check that the reward depends on the response, or raise"
    return (
        "no variety",
        f"each problem's rollouts all earn the same reward. {remedy} --samples or sampling.temperature.",
    )
