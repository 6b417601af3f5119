"""What to save with a forecaster, so that it is later used as it was trained."""

from collections import Counter
from collections.abc import Iterable

from selfcast.config.inference import Conditions
from selfcast.config.schema import Config
from selfcast.tasks.problem import Problem
from selfcast.tasks.prompts import FORECAST_PROMPT, Prompter


def conditions_of(config: Config, prompter: Prompter, problems: Iterable[Problem]) -> Conditions:
    """Whatever the config left to be decided is spelt out."""
    [(grader, _)] = Counter(problem.rubric.grader if problem.rubric else None for problem in problems).most_common(1)
    decided = {"chat": prompter.chat, "forecast": config.prompt.forecast or FORECAST_PROMPT}
    if grader is None:  # a reward function's prompts ask for no answer format
        decided["solution"] = config.prompt.solution or "{problem}"
    return Conditions.of(config.model_copy(update={"prompt": config.prompt.model_copy(update=decided)}), grader)
