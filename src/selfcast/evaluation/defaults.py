"""The settings that an evaluation takes from a trained model or another evaluation, below those that the user gives."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from shlex import quote
from typing import Any

from selfcast.config.evaluation import NOTHING, EvaluationConfig
from selfcast.config.loading import flatten
from selfcast.config.presets import Settings, merge
from selfcast.config.reward import ENVIRONMENT, GRADER, RewardConfig
from selfcast.errors import SelfcastError
from selfcast.evaluation.trained_on import Training, find_training
from selfcast.runs.evaluation_folder import Defaults, EvaluationFolder
from selfcast.runs.folder import model_location
from selfcast.runs.records import recorded_model

log = logging.getLogger(__name__)

# They say where the other evaluation's model ran, and not what it was asked. Only the user names an endpoint.
_NOT_TAKEN = {"model", "out", "like", "sampler", "compute", "endpoint"}
_OF_THE_FUNCTIONS = ("weights", "judge", "correct_at", "threaded")


def defaults_like(like: str) -> Defaults:
    """`like` is an evaluation's folder, a trained model or its run, or `none`."""
    if like == NOTHING:
        return Defaults()
    if (folder := EvaluationFolder(Path(like).expanduser())).exists:
        return Defaults(recorded_model(like), folder.config().model_dump(exclude=_NOT_TAKEN, exclude_defaults=True))
    training = find_training(model_location(like))
    if not training or not (defaults := as_in(training)).settings:
        raise SelfcastError(f"--like {like} is neither an evaluation's folder nor a model that selfcast trained")
    return defaults


def as_in(training: Training | None) -> Defaults:
    try:
        conditions = training and training.conditions()
    except SelfcastError as error:
        raise SelfcastError(f"{error}. To evaluate without the prompt that it holds, add --like {NOTHING}") from error
    if not (training and conditions):
        return Defaults()
    prompt = conditions.prompt.model_dump(exclude={"forecast", "max_tokens"}, exclude_defaults=True)
    stop = conditions.sampling.model_dump(include={"stop", "stop_loops"}, exclude_defaults=True)
    settings = {"prompt": prompt, "default_grader": conditions.grader, **stop}
    settings |= {"tools": conditions.tools.model_dump(exclude_defaults=True)} if conditions.tools.enabled else {}
    return Defaults(recorded_model(training.model), settings)


def over(defaults: Defaults, given: Mapping[str, Any]) -> Settings:
    """The user's settings on top of the defaults. A folder may be anyone's, so the code that it names is not run."""
    below = defaults.settings
    reward, prompt = dict(below.get("reward", {})), dict(below.get("prompt", {}))
    own_reward, own_prompt = (
        one if isinstance(one := given.get(name), Mapping) else {} for name in ("reward", "prompt")
    )
    named, own = reward.get("function"), own_reward.get("function")
    if set(RewardConfig(function=named).references) - {GRADER, ENVIRONMENT} and not own:
        if "grader" not in own_reward:
            raise SelfcastError(
                f"{defaults.like} was graded by a function: give {function_option(named)} again, or a --grader"
            )
        reward["function"] = None
    if _names(named) != _names(own or reward.get("function")):
        reward = {key: value for key, value in reward.items() if key not in _OF_THE_FUNCTIONS}
    if own_prompt.get("chat") is False or own_prompt.get("template_options") == {}:
        prompt.pop("template_options", None)
    return merge(below | {"reward": reward, "prompt": prompt}, given)


def function_option(function: Any) -> str:
    """How the user names these reward functions."""
    if "<python>" in str(function):
        return "reward= in Python"
    return "--set " + quote(f"reward.function={function if isinstance(function, str) else json.dumps(function)}")


def taken(defaults: Defaults, config: EvaluationConfig) -> Settings:
    """The defaults that the user has not overridden."""
    now = dict(flatten(config.model_dump()))
    if config.reward.grader:
        now["default_grader"] = None
    return {key: value for key, value in flatten(defaults.settings) if value is not None and now.get(key) == value}


def announce(defaults: Defaults, config: EvaluationConfig, training: Training | None) -> None:
    is_own = training and defaults.like == recorded_model(training.model)
    if settings := taken(defaults, config):
        listed = ", ".join(f"{key} = {value!r:.200}" for key, value in settings.items() if key != "data")
        origin = "was trained" if is_own else "has it"
        log.info(
            f"Asking and grading as {defaults.like} {origin}{f': {listed}' if listed else ''}. "
            f"--set and --grader override these, and --like {NOTHING} drops them."
        )
    if not training or config.reward.uses_functions:
        return
    run = training.run_config()
    by_function_alone = is_own and not defaults.settings.get("default_grader")
    if by_function_alone or (run and run.reward.uses_functions):
        option = function_option(run.reward.function if run and run.reward.function else "FILE.py:NAME")
        is_bare = config.prompt.solution == "{problem}"
        log.warning(
            f"{config.model} was trained with a reward function, which is not run unless you name it: give {option}. "
            f"The built-in grader is used now{', though the prompt asks for no answer format' if is_bare else ''}."
        )


def _names(function: Any) -> list[str]:
    """A function keeps its name when its file moves, or when Python passes it."""
    references = function if isinstance(function, list | tuple) else [function or GRADER]
    return [str(reference).rpartition(":")[2] for reference in references if reference != ENVIRONMENT]
