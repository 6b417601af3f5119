"""Solving problems as their forecasts advise: with hints, within a budget, and by a vote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from selfcast.config.reward import RewardConfig
from selfcast.evaluation.voting import tally
from selfcast.inference.forecasting import group_of
from selfcast.models.distribution import Distribution
from selfcast.rewards.judge import make_judge
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.rollouts.runner import Purpose, Sampling
from selfcast.rollouts.values import Group, Plan, Trajectory
from selfcast.runs.records import Record
from selfcast.tasks.data.checks import why_ungradable
from selfcast.tasks.grading.graders import grade, same_answer
from selfcast.tasks.grading.verdict import Rubric

_GREEDY = Distribution(0)
_PLACE_BITS = 32  # A continuation's id has its rollout's place in the group above the bits of the group's id.


@dataclass(frozen=True)
class Solver:
    """A plan's first rollout is greedy, and the others are sampled. Its problem has the rubric that reads them."""

    model: FrozenModel
    sampling: Sampling

    def solve(self, plans: Sequence[Plan]) -> list[Record]:
        begun = self._begin(plans)
        groups = self._finish(begun)
        chosen, records = zip(*map(self._choose, groups), strict=True)
        gradable = [at for at, plan in enumerate(plans) if not why_ungradable(plan.problem)]
        to_grade = [Group(plans[at], (chosen[at],)) for at in gradable]
        for at, group in zip(gradable, self.model.runner.reward(to_grade, make_judge(RewardConfig())), strict=True):
            records[at]["correct"] = group.graded[0].correct if group.graded else None
        for record, before, after in zip(records, begun, groups, strict=True):
            pairs = zip(before.trajectories, after.trajectories, strict=True)
            again = sum(len(old.prompt) + len(old.tokens) for old, new in pairs if new is not old)
            results = sum(len(one.tokens) - one.generated for one in after.trajectories)
            record["tokens_read"] = len(before.trajectories[0].prompt) * min(2, before.plan.rollouts) + again + results
        return list(records)

    def _begin(self, plans: Sequence[Plan]) -> list[Group]:
        sample = self.model.runner.sample
        greedy = sample([replace(plan, rollouts=1) for plan in plans], replace(self.sampling, distribution=_GREEDY))
        others = sample([replace(plan, rollouts=plan.rollouts - 1) for plan in plans], self.sampling)
        return [
            Group(plan, (*first.trajectories, *rest.trajectories))
            for plan, first, rest in zip(plans, greedy, others, strict=True)
        ]

    def _finish(self, groups: Sequence[Group]) -> list[Group]:
        """Go on with the rollouts that a budget stopped, where they could change the answer."""
        rollouts = [list(group.trajectories) for group in groups]
        undecided = [at for at, group in enumerate(groups) if not self._is_decided(group)]
        stopped = [(at, place) for at in undecided for place, one in enumerate(rollouts[at]) if one.stop == "cutoff"]
        for is_greedy, distribution in ((True, _GREEDY), (False, self.sampling.distribution)):
            places = [(at, place) for at, place in stopped if (place == 0) == is_greedy]
            plans = [self._continuation(groups[at].plan, rollouts[at][place], place) for at, place in places]
            sampling = replace(self.sampling, purpose=Purpose.CONTINUATIONS, distribution=distribution)
            for (at, place), group in zip(places, self.model.runner.sample(plans, sampling), strict=True):
                start, [rest] = rollouts[at][place], group.trajectories
                tokens = [*start.tokens, *rest.tokens]
                rollouts[at][place] = replace(
                    start, tokens=tokens, text=sampling.up_to_stop(self.model.prompter.decode(tokens)), stop=rest.stop
                )
        return [Group(group.plan, own) for group, own in zip(groups, rollouts, strict=True)]

    def _continuation(self, plan: Plan, start: Trajectory, place: int) -> Plan:
        group, budget = group_of(plan.problem) + (place << _PLACE_BITS), self.sampling.limit - len(start.tokens)
        return Plan(group, plan.problem, 1, budget, prompt=[*start.prompt, *start.tokens])

    def _is_decided(self, group: Group) -> bool:
        """Whether the unfinished rollouts could not change the answer, even if they all agreed."""
        if not (unfinished := sum(one.stop == "cutoff" for one in group.trajectories)):
            return True
        first, second, *_ = [*sorted(_votes(self._answers(group), group).values(), reverse=True), 0, 0]
        return first > second + unfinished

    def _answers(self, group: Group) -> list[str | None]:
        """A rollout that was cut off has none, and a program is no answer to vote on."""
        problem, rubric = group.plan.problem, _rubric(group)
        opening = self.model.prompter.reply_opening(problem)
        return [
            grade(one.attempt(problem, opening).reply, "", rubric).answer
            if one.stop == "end" and rubric.grader != "code"
            else None
            for one in group.trajectories
        ]

    def _choose(self, group: Group) -> tuple[Trajectory, Record]:
        """The first rollout with a winning answer stands for all, so a tie goes to the greedy one."""
        answers, rubric = self._answers(group), _rubric(group)
        votes = _votes(answers, group)
        most = max(votes.values(), default=0)
        winners = [answer for answer, count in votes.items() if count == most]
        winning = (
            at
            for at, answer in enumerate(answers)
            if answer and (answer in winners or any(same_answer(answer, winner, rubric) for winner in winners))
        )
        at = next(
            winning, next((at for at, one in enumerate(group.trajectories) if one.stop == "end" and not one.fault), 0)
        )
        chosen = group.trajectories[at]
        return chosen, {
            "answer": answers[at],
            "text": chosen.text,
            "cut_off": chosen.stop != "end",
            "looped": chosen.stop == "loop",
            "correct": None,
            "model": self.model.description.name,
            "votes": group.plan.rollouts,
            "agreeing": most,
            "hints": list(group.plan.hints),
            "tokens_written": group.tokens,
            **chosen.conversation,
            **({"error": chosen.reason} if chosen.fault else {}),
        }


def _rubric(group: Group) -> Rubric:
    return group.plan.problem.rubric or Rubric()


def _votes(answers: Sequence[str | None], group: Group) -> Counter[str]:
    return tally([answer for answer in answers if answer], _rubric(group))
