"""From a plan to the sampler's request, and from its completion to a trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

from selfcast.rollouts.settings import Sampling
from selfcast.rollouts.values import Plan, Trajectory
from selfcast.sampling.protocol import Completion, Request
from selfcast.tasks.prompts import Prompter


@dataclass(frozen=True)
class Requests:
    prompter: Prompter
    sampling: Sampling
    context: int | None  # A prompt and its rollout together have at most so many tokens.

    def request(self, plan: Plan) -> Request:
        sampling = self.sampling
        prompt = plan.prompt or self.prompter.solution_prompt(plan.problem, plan.hints)
        if plan.hints and self._room(prompt, sampling.limit) < sampling.limit:  # Hints must not shorten a rollout.
            prompt = self.prompter.solution_prompt(plan.problem)
        budget = self._room(prompt, min(sampling.limit, plan.budget or sampling.limit))
        seed = sampling.seed, int(sampling.purpose), plan.group
        return Request(prompt, plan.rollouts, budget, seed, sampling.form, sampling.stop, sampling.stop_loops)

    def _room(self, prompt: Sequence[int], wanted: int) -> int:
        return min(wanted, self.context - len(prompt)) if self.context else wanted

    def trajectory(self, plan: Plan, request: Request, completion: Completion) -> Trajectory:
        sampling = self.sampling
        cut_early = completion.stop == "length" and request.max_tokens < self._room(request.prompt, sampling.limit)
        return Trajectory(
            plan.group,
            request.prompt,
            completion.tokens,
            sampling.up_to_stop(self.prompter.decode(list(completion.tokens))),
            "cutoff" if cut_early else completion.stop,
            completion.logprobs,
            completion.inserted,
            completion.allowed,
            completion.versions,
        )
