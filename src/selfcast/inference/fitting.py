"""`selfcast.fit_forecaster`: an instant head for any model, from graded rollouts and no training."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from selfcast.config.forecasts import InstantConfig
from selfcast.config.inference import Conditions, FitConfig
from selfcast.config.loading import validate
from selfcast.config.presets import merge
from selfcast.errors import SelfcastError
from selfcast.evaluation.sets import as_trained
from selfcast.forecasts.file import SavedForecaster, decided, read_forecaster, write_forecaster
from selfcast.forecasts.head import LEAST_OUTCOMES, fit_head
from selfcast.forecasts.outcomes import outcomes_of
from selfcast.inference.asked import OnProgress
from selfcast.inference.forecasting import group_of
from selfcast.inference.locating import find_forecaster, forecaster_home
from selfcast.models.description import ModelDescription, describe_model
from selfcast.models.files import model_digest
from selfcast.models.hardware import reusing_memory
from selfcast.models.prompt_states import prompt_states, usual_depth
from selfcast.rewards.judge import Judge, Rewards, make_judge, reward_settings
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.rollouts.runner import Purpose, Sampling
from selfcast.rollouts.values import Group, Plan
from selfcast.runs.atomic import require_writable
from selfcast.runs.folder import model_location
from selfcast.runs.records import Record
from selfcast.tasks.data.checks import checked, report, without_overlong, without_repeats
from selfcast.tasks.data.sources import Source
from selfcast.tasks.data.splits import require_graders
from selfcast.tasks.problem import Problem
from selfcast.tools.inheriting import GivenTools
from selfcast.tools.listing import Environments, Tools
from selfcast.tools.toolbox import Toolbox, rewarded_by
from selfcast.user_code import UserFiles

_ROUND = {"cpu": 128, "cuda": 2048}  # solutions between reports of progress


def fit_forecaster(
    model: str | Path,
    data: Any,
    reward: Rewards | Record | None = None,
    on_progress: OnProgress = lambda *_: None,
    *,
    tools: Tools | Record | None = None,
    environment_factory: Environments | None = None,
    **settings: Any,
) -> Record:
    """Fit and save a head, if it beats chance. `reward` and `tools` are as for `train`, or sections of settings."""
    function = None if isinstance(reward, Mapping) else reward
    section = reward_settings(function) if function else reward or {}
    settings, given = (
        {"model": model, "data": data, "reward": section, **settings},
        GivenTools.of(tools, environment_factory),
    )
    config = validate(FitConfig, settings)
    source, description = Source.of(config.data), describe_model(model_location(config.model))
    before = _earlier(description.name, config)
    settings["tools"] = given.over(before.conditions.tools.model_dump() if before else {}, config.model)
    with UserFiles(), given.opened(settings["tools"]) as toolbox:
        config = validate(FitConfig, merge(settings, rewarded_by(toolbox, config.reward)))
        return _fit(config, description, before, source, make_judge(config.reward, function), toolbox, on_progress)


def _fit(
    config: FitConfig,
    description: ModelDescription,
    before: SavedForecaster | None,
    source: Source,
    judge: Judge,
    toolbox: Toolbox | None,
    on_progress: OnProgress,
) -> Record:
    home = forecaster_home(description.name, config.forecaster)
    changes = config.model_dump(include={"max_new_tokens", "prompt", "sampling"}, exclude_unset=True, exclude_none=True)
    conditions = validate(Conditions, merge(before.conditions.model_dump() if before else {}, changes))
    conditions = conditions.model_copy(update={"tools": config.tools.without_paths()})
    frozen, digest = (
        FrozenModel(description, conditions.prompt, config.compute, toolbox=toolbox),
        model_digest(description),
    )
    problems = _draw(source, config, frozen, conditions)
    conditions = decided(conditions, frozen.prompter, problems)
    # Written forecasts were trained for the earlier conditions alone.
    written_steps = (
        before.written_steps if before and (before.model_digest, before.conditions) == (digest, conditions) else 0
    )
    if before and before.written_steps > written_steps and home.exists() and not config.overwrite:
        raise _taken(home)
    require_writable(home)

    groups: list[Group] = []
    size = max(1, _ROUND[frozen.device.type] // config.samples)
    sampling = Sampling.of(conditions.sampling, config.seed, Purpose.FITTING, conditions.max_new_tokens)
    with reusing_memory(frozen.device):
        for start in range(0, len(problems), size):
            on_progress("sampling", start, len(problems))
            plans = [Plan(group_of(problem), problem, config.samples) for problem in problems[start : start + size]]
            groups += (group for group in frozen.runner.run(plans, sampling, judge) if group.graded)
        if len(groups) < LEAST_OUTCOMES:
            raise SelfcastError(
                f"only {len(groups)} problems of {config.data} could be graded: too few to fit a forecaster"
            )
        depth, outcomes = usual_depth(frozen.policy), outcomes_of(groups)
        states = prompt_states(frozen.policy, [group.graded[0].prompt for group in groups], depth)
    head = fit_head(states.astype(float), outcomes, depth)
    fitted = SavedForecaster(conditions, head, digest, written_steps, InstantConfig().trust_at)
    result: Record = {
        "forecaster": str(home),
        "problems": len(groups),
        "rollouts": int(outcomes["rollouts"].sum()),
        "reward": float(outcomes["reward"].mean()),
        "pass_rate": fmean(outcomes["right"] / outcomes["rollouts"]) if frozen.runner.knows_correctness else None,
        "signal_share": fmean(group.has_signal for group in groups),
        "mean_length": float(outcomes["length"].mean()),
        "max_new_tokens": conditions.max_new_tokens,
        "grader": conditions.grader,
        "evidence": float(head.evidence),
    }
    if not fitted.trusted:
        raise SelfcastError(
            "the forecaster does not beat chance, and was not saved: the mean reward was {reward:.2f}, "
            "{signal_share:.0%} of {problems} problems had signal, and rollouts took "
            "{mean_length:.0f} of {max_new_tokens} tokens. Raise --problems or --max-new-tokens, or use problems that "
            "the model sometimes solves".format(**result)
        )
    _earlier(description.name, config)  # another process may have fitted one meanwhile
    write_forecaster(fitted, home)
    return result


def _earlier(model: str, config: FitConfig) -> SavedForecaster | None:
    """The forecaster whose conditions carry over. One that would be replaced has to be asked for."""
    own = find_forecaster(model, config.forecaster)
    if not (path := own or find_forecaster(model)):
        return None
    try:
        before = read_forecaster(path)
    except SelfcastError:
        before = None
    if own and (own.is_dir() or (not config.overwrite and (not before or before.head))):
        raise _taken(own)
    if own and config.forecaster and not before and own.suffix != ".head":  # a slip must not cost another file
        raise SelfcastError(f"{own} is not a forecaster: choose another --forecaster")
    return before


def _taken(path: Path) -> SelfcastError:
    return SelfcastError(
        f"{path} exists: pass --overwrite to replace it, or --forecaster FILE to save the new one there"
    )


def _draw(source: Source, config: FitConfig, model: FrozenModel, conditions: Conditions) -> list[Problem]:
    """Distinct problems: a repeat would give away its twin's outcome, and look like skill."""
    grader = None if config.reward.grader else conditions.grader
    read = source.problems("training", config.dataset, config.reward, None, bool(config.tools.environment))
    stream = (as_trained(problem, grader) for problem in read)
    problems = checked(stream, config.reward)
    distinct = without_repeats(problems)
    limit = model.room_after(conditions.max_new_tokens, conditions.prompt.max_tokens)
    reason = f"prompt longer than {limit} tokens, which prompt.max_tokens and max_new_tokens leave it"
    fitting = without_overlong(distinct, lambda problem: len(model.prompter.solution_prompt(problem)), limit, reason)
    require_graders(report(fitting, source.name, known=["duplicate"] if source.generated else []))
    return list(fitting[np.random.default_rng(config.seed).permutation(len(fitting))[: config.problems]])
