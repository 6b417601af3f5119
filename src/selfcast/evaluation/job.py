"""An evaluation whose settings and data have passed, and the rollouts that its folder still lacks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from selfcast.config.evaluation import EvaluationConfig
from selfcast.errors import SelfcastError
from selfcast.evaluation.sets import EvaluationSet
from selfcast.rewards.judge import Judge
from selfcast.runs.evaluation_folder import Defaults, EvaluationFolder
from selfcast.tasks.problem import Problem
from selfcast.tools.toolbox import Toolbox

log = logging.getLogger(__name__)

OnProgress = Callable[[str, int, int], None]  # It gets what is being done, and how many problems of how many.


@dataclass(frozen=True)
class EvaluationJob:
    config: EvaluationConfig
    defaults: Defaults
    sets: Sequence[EvaluationSet]
    folder: EvaluationFolder
    on_progress: OnProgress
    judge: Judge
    toolbox: Toolbox | None = None

    def begin(self, weights: str, prompt_of: Callable[[Problem], Any]) -> dict[str, list[str]]:
        """The ids of each set's problems that have no rollouts yet. A refusal changes no stored setting."""
        weights += f" {self.toolbox.fingerprint}" if self.toolbox else ""
        self.folder.require_same(self.config, weights)
        missing = {one.name: self._missing(one, prompt_of) for one in self.sets}
        self.folder.save_settings(self.config, self.defaults, weights)
        return missing

    def counter(self, activity: str, one: EvaluationSet) -> Callable[[int], None]:
        """The function that it returns reports so many more problems as done."""
        done = 0

        def advance(problems: int) -> None:
            nonlocal done
            done += problems
            self.on_progress(f"{activity} {one.name}", done, len(one.problems))

        return advance

    def _missing(self, one: EvaluationSet, prompt_of: Callable[[Problem], Any]) -> list[str]:
        folder, done, reworded = self.folder, set(), 0
        folder.drop_half_response(one.name)
        for record in folder.responses(one.name):
            done.add(key := record["id"])
            if key in one.index_of and record["prompt"] != prompt_of(one.asked(key)):
                is_format_1 = "opening" not in record
                if not (is_format_1 and (reworded or _answer_format(folder.config()) == _answer_format(self.config))):
                    raise SelfcastError(
                        f"{folder.path} holds rollouts of another prompt for {record['source']}: choose another --out, "
                        "or use `selfcast regrade` to change only the grader"
                    )
                reworded += 1
        if reworded:
            log.warning(
                f"An earlier selfcast worded {reworded:,} of the prompts of {one.name} differently. Their rollouts are "
                "kept: to sample them with today's prompts, choose another --out."
            )
        return [key for key in one.index_of if key not in done]


def _answer_format(config: EvaluationConfig) -> tuple[Any, ...]:
    """Besides the `prompt` section, these settings decide how a prompt asks for the answer."""
    return config.reward.uses_grader, config.reward.grader, config.default_grader
