"""What to spend on each problem, and on which model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from selfcast.config.data import PromptConfig
from selfcast.config.inference import Conditions, SolveConfig
from selfcast.config.schema import ComputeConfig
from selfcast.evaluation.sets import as_trained
from selfcast.forecasts.file import read_forecaster
from selfcast.inference.forecasting import Prediction, group_of
from selfcast.inference.locating import find_forecaster
from selfcast.inference.solving import Solver
from selfcast.models.description import describe_model
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.rollouts.runner import Purpose, Sampling
from selfcast.rollouts.values import Plan
from selfcast.runs.folder import model_location
from selfcast.runs.records import Record
from selfcast.tasks.problem import Problem
from selfcast.tools.toolbox import Toolbox

_UNTRAINED_LIMIT = 4096  # a model that was not trained to be brief needs room


@dataclass(frozen=True)
class Respondent:
    """A model, and how it is used to being asked."""

    model: FrozenModel
    conditions: Conditions

    @classmethod
    def stronger(cls, name: str, first: Conditions, compute: ComputeConfig, toolbox: Toolbox | None) -> Self:
        """It needs no forecaster. Without one it is asked in the first model's words, in its own chat format."""
        description = describe_model(model_location(name))
        if path := find_forecaster(description.name):
            conditions = read_forecaster(path).conditions
        else:
            prompt = PromptConfig(solution=first.prompt.solution, system=first.prompt.system)
            limit = max(first.max_new_tokens, _UNTRAINED_LIMIT)
            conditions = Conditions(max_new_tokens=limit, grader=first.grader, prompt=prompt)
        return cls(FrozenModel(description, conditions.prompt, compute, toolbox=toolbox), conditions)

    def plan(self, problem: Problem, config: SolveConfig, hints: Sequence[str] = ()) -> Plan:
        """One rollout. Hints are left out if they would shorten it."""
        problem, limit = as_trained(problem, self.conditions.grader), self._limit(config)
        prompt = self.model.prompter.solution_prompt(problem, hints)
        if hints and self.model.room_after(len(prompt), limit) < limit:
            return self.plan(problem, config)
        return Plan(group_of(problem), problem.graded_by(config.grader), 1, hints=tuple(hints), prompt=prompt)

    def solve(self, plans: Sequence[Plan], config: SolveConfig) -> Iterator[Record]:
        sampling = Sampling.of(self.conditions.sampling, config.seed, Purpose.SOLUTIONS, self._limit(config))
        return iter(Solver(self.model, sampling).solve(plans) if plans else [])

    def _limit(self, config: SolveConfig) -> int:
        return config.max_new_tokens or self.conditions.max_new_tokens


def route_and_solve(
    forecast: Sequence[tuple[Problem, Prediction]], first: Respondent, stronger: Respondent | None, config: SolveConfig
) -> list[Record]:
    routed = [_route(problem, prediction, first, stronger, config) for problem, prediction in forecast]
    kept = first.solve([plan for plan, escalated in routed if not escalated], config)
    passed_on = (stronger or first).solve([plan for plan, escalated in routed if escalated], config)
    return [next(passed_on if escalated else kept) | {"escalated": escalated} for _, escalated in routed]


def _route(
    problem: Problem, prediction: Prediction, first: Respondent, stronger: Respondent | None, config: SolveConfig
) -> tuple[Plan, bool]:
    """The plan, and whether it is for the stronger model. An unfamiliar problem is never taken for easy."""
    unknown, rate = prediction.familiar is False, prediction.pass_rate or 0.0
    if stronger and (unknown or config.escalate_from <= rate < config.escalate_below):
        plan = stronger.plan(problem, config)
        if stronger.model.room_after(len(plan.prompt), 1) > 0:  # Its context may be the shorter one.
            return plan, True
    plan = first.plan(problem, config, prediction.notions or () if config.hints else ())
    is_code = plan.problem.rubric and plan.problem.rubric.grader == "code"
    is_doubtful = (unknown or config.doubtful_from <= rate <= config.doubtful_to) and not is_code
    can_stop = config.budget and not first.model.toolbox  # A conversation that was stopped cannot be taken up again.
    votes, budget = config.votes if is_doubtful else 1, prediction.budget if can_stop else None
    return replace(plan, rollouts=votes, budget=budget), False
