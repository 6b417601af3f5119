"""A model that is only asked, never trained. Its weights are loaded when they are first needed."""

from functools import cached_property

import torch

from selfcast.checkup.self_check import self_check
from selfcast.config.data import PromptConfig
from selfcast.config.schema import ComputeConfig
from selfcast.errors import explained
from selfcast.models.description import ModelDescription
from selfcast.models.hardware import pick_device, pick_dtype
from selfcast.models.policy import Policy
from selfcast.rollouts.runner import Runner
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.tools.prompting import make_prompter
from selfcast.tools.toolbox import Toolbox


class FrozenModel:
    def __init__(
        self,
        description: ModelDescription,
        prompt: PromptConfig,
        compute: ComputeConfig,
        embedded: bool = True,
        toolbox: Toolbox | None = None,
    ) -> None:
        """If the sampler is not the `embedded` one, the policy only hands its weights over, and stays on the CPU."""
        self.description, self.device, self._compute = description, pick_device(compute.device), compute
        self._home = self.device if embedded else torch.device("cpu")
        self.toolbox, self.prompter = (
            toolbox,
            make_prompter(description.tokenizer, description.end_tokens, prompt, toolbox),
        )

    def room_after(self, prompt_tokens: int, wanted: int) -> int:
        """How many of the wanted tokens the context holds."""
        context = self.description.context_length
        return min(wanted, context - prompt_tokens) if context else wanted

    @cached_property
    def policy(self) -> Policy:
        dtype = pick_dtype(self._compute.precision, self.device)
        with explained(f"{self.description.name} does not fit on {self._home}", torch.OutOfMemoryError):
            policy = Policy(self.description, self._home, dtype, trainable=False)
        self_check(policy, samples=True)
        return policy

    @cached_property
    def runner(self) -> Runner:
        sampler = EmbeddedSampler(self.policy, self.prompter.end_tokens, self._compute.cache_tokens)
        return Runner(self.prompter, sampler, self.description.context_length)
