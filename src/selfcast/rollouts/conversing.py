"""One rank's groups of conversations, from their environments' `reset` to their rewards."""

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from itertools import islice

from selfcast import progress
from selfcast.rewards.head_start import ATTEND_SECONDS
from selfcast.rewards.judge import Attempt, Judge, Judgement, Judging
from selfcast.rollouts.conversation import conversations
from selfcast.rollouts.requests import Requests
from selfcast.rollouts.turn_taking import take_turns
from selfcast.rollouts.values import Plan, Trajectory
from selfcast.sampling.interludes import between_steps, interlude
from selfcast.sampling.protocol import Sampler
from selfcast.tools.prompting import ToolPrompter


def converse(
    sampler: Sampler, prompter: ToolPrompter, requests: Requests, judge: Judging, plans: Sequence[Plan]
) -> list[tuple[tuple[Trajectory, ...], list[Judgement]]]:
    """Each plan's rollouts and their judgements. The rewards of a group that has ended overlap the others' sampling."""
    ended: list[list[tuple[Trajectory, Attempt]]] = [[] for _ in plans]

    def conclude() -> None:
        for group, own in zip(groups, ended, strict=True):
            if not own and all(one.is_concluded for one in group):
                own += (one.concluded() for one in group)
                if isinstance(judge, Judge):
                    judge.begin([attempt for _, attempt in own])
        interlude()

    with conversations(plans, prompter, requests) as groups, ExitStack() as held:
        if isinstance(judge, Judge):
            held.enter_context(judge.expecting())
            held.enter_context(between_steps(judge.attend))
        with progress.phase("sampling"):
            begun = [one for group in groups for place, one in enumerate(group) if one.begin(place)]
            for _ in take_turns(sampler, begun, requests.sampling.distribution):
                conclude()
        with progress.phase("rewarding"):
            while wait([one.pending for group in groups for one in group], ATTEND_SECONDS).not_done:
                conclude()
            conclude()
            judgements = iter(judge([attempt for own in ended for _, attempt in own]))
    return [(tuple(trajectory for trajectory, _ in own), list(islice(judgements, len(own)))) for own in ended]
