"""The only code that turns plans into trajectories and rewards them.

A request's random numbers are fixed by the seed, the purpose and the plan's group id, and by nothing else. So a rollout
is the same whatever shares its batch, on any number of ranks, and after a resume.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from selfcast import progress
from selfcast.distributed import ranks
from selfcast.interruption import interruptible
from selfcast.rewards.judge import Attempt, Judge, Judgement, Judging
from selfcast.rollouts.conversing import converse
from selfcast.rollouts.flight import Flight, Underway
from selfcast.rollouts.requests import Requests
from selfcast.rollouts.settings import Purpose, Sampling
from selfcast.rollouts.values import Group, Plan, Trajectory
from selfcast.sampling.interludes import between_steps
from selfcast.sampling.protocol import Request, Sampler
from selfcast.tasks.prompts import Prompter
from selfcast.tools.prompting import ToolPrompter

__all__ = ["Judging", "Purpose", "Runner", "Sampling"]

Finished = Callable[[Group], None]
_Judged = tuple[Sequence[Trajectory], list[Judgement]]
_NOTHING = Request((), 0, 0, ())


class Runner:
    """All ranks make the same calls and get the same groups."""

    def __init__(self, prompter: Prompter, sampler: Sampler, context: int | None) -> None:
        """A prompt and its rollout together have at most `context` tokens."""
        self.prompter, self._sampler, self._context = prompter, sampler, context
        # A reward of 0 or 1 means wrong or right only as long as no other value has been seen.
        self.knows_correctness = True

    def run(self, plans: Sequence[Plan], sampling: Sampling, judge: Judge) -> list[Group]:
        if isinstance(self.prompter, ToolPrompter):
            return self._rewarded(*self.converse(plans, sampling, judge), sampling.penalty)
        if ranks.count() > 1 and judge.begins_everything:
            costs = [one.request.cost for one in self.underway(plans, sampling)]
            done = self._apart(partial(self._sampled_and_judged, sampling, judge), plans, costs)
            return self._rewarded(*done, sampling.penalty)
        with self.judging_early(judge) as finished:
            return self.reward(self.sample(plans, sampling, finished), judge, sampling.penalty)

    @contextmanager
    def judging_early(self, judge: Judge) -> Iterator[Finished]:
        """Groups that go to the function get a head start, unless several ranks have yet to share them out."""
        with judge.expecting(), between_steps(judge.attend):
            yield lambda group: judge.begin(self._attempts(group)) if ranks.count() == 1 else None

    def sample(self, plans: Sequence[Plan], sampling: Sampling, finished: Finished = lambda _: None) -> list[Group]:
        """A group for each plan, in order and without rewards. Without tools, each goes to `finished` when it is whole.

        A forecast is written without tools.
        """
        if isinstance(self.prompter, ToolPrompter) and sampling.purpose != Purpose.FORECASTS:
            return self.converse(plans, sampling, lambda _: [])[0]
        groups = [Group(plan) for plan in plans]

        def arrive(at: int, one: Underway) -> None:
            groups[at] = self.group(one, sampling)
            finished(groups[at])

        with progress.phase("sampling"):
            self.fly(self.underway(plans, sampling), sampling).land(arrive)
        return groups

    def underway(self, plans: Sequence[Plan], sampling: Sampling) -> list[Underway]:
        requests = Requests(self.prompter, sampling, self._context)
        return [Underway(plan, requests.request(plan) if plan.rollouts else _NOTHING) for plan in plans]

    def fly(self, groups: Sequence[Underway], sampling: Sampling, most: int | None = None) -> Flight:
        """Each unfinished rollout gets at most `most` more tokens."""
        return Flight(self._sampler, groups, sampling.distribution, most)

    def group(self, finished: Underway, sampling: Sampling) -> Group:
        trajectory = partial(
            Requests(self.prompter, sampling, self._context).trajectory, finished.plan, finished.request
        )
        return Group(finished.plan, tuple(map(trajectory, finished.completions)))

    @progress.phase("rewarding")
    def reward(
        self, groups: Sequence[Group], judge: Judging, penalty: Callable[[Trajectory], float] = lambda _: 0.0
    ) -> list[Group]:
        """A group stays on one rank, since a reward function may compare its rollouts."""
        judged = ranks.spread(partial(self._judged, judge), groups, [len(group.trajectories) for group in groups])
        return self._rewarded(groups, judged, penalty)

    def converse(
        self, plans: Sequence[Plan], sampling: Sampling, judge: Judging
    ) -> tuple[list[Group], list[list[Judgement]]]:
        """Sample with tools. A group is also judged on the rank that samples it, which has its environments."""
        prompter = self.prompter
        assert isinstance(prompter, ToolPrompter)
        sampling = replace(sampling, stop=(*sampling.stop, *prompter.stop))
        work = partial(converse, self._sampler, prompter, Requests(prompter, sampling, self._context), judge)
        return self._apart(work, plans, [plan.rollouts * (plan.budget or sampling.limit) for plan in plans])

    def _sampled_and_judged(self, sampling: Sampling, judge: Judge, plans: Sequence[Plan]) -> list[_Judged]:
        with ranks.alone(), self.judging_early(judge) as finished:
            groups = self.sample(plans, sampling, finished)
            with progress.phase("rewarding"):
                return list(zip((group.trajectories for group in groups), self._judged(judge, groups), strict=True))

    def _apart(
        self, work: Callable[[list[Plan]], Sequence[_Judged]], plans: Sequence[Plan], costs: Sequence[int]
    ) -> tuple[list[Group], list[list[Judgement]]]:
        with self._sampler.apart():
            done = ranks.spread(work, plans, costs)
        return [Group(plan, own) for plan, (own, _) in zip(plans, done, strict=True)], [own for _, own in done]

    def _rewarded(
        self, groups: Sequence[Group], judged: Sequence[Sequence[Judgement]], penalty: Callable[[Trajectory], float]
    ) -> list[Group]:
        if any(one.correct is None and one.reward is not None for judgements in judged for one in judgements):
            self.knows_correctness = False

        def rewarded(trajectory: Trajectory, judgement: Judgement) -> Trajectory:
            return replace(
                trajectory,
                reward=None if judgement.reward is None else judgement.reward - penalty(trajectory),
                rewards=judgement.parts,
                correct=bool(judgement.correct) if self.knows_correctness else None,
                answer=judgement.answer,
                fault=judgement.fault,
                reason=judgement.reason,
                extras=judgement.extras,
            )

        return [
            Group(group.plan, tuple(map(rewarded, group.trajectories, judgements)))
            for group, judgements in zip(groups, judged, strict=True)
        ]

    def release(self) -> None:
        """Give the sampler's memory back, for other work on the device."""
        self._sampler.release()

    def state_dict(self) -> dict[str, Any]:
        return {"knows_correctness": self.knows_correctness}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.knows_correctness = state["knows_correctness"]

    def _attempts(self, group: Group) -> list[Attempt]:
        problem, opening = group.plan.problem, self.prompter.reply_opening(group.plan.problem)
        return [one.attempt(problem, opening) for one in group.trajectories]

    def _judged(self, judge: Judging, groups: Sequence[Group]) -> list[list[Judgement]]:
        attempts = [attempt for group in groups for attempt in self._attempts(group)]
        with interruptible():
            judgements = iter(judge(attempts) if attempts else ())
        return [[next(judgements) for _ in group.trajectories] for group in groups]
