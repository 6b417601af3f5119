"""Requests as vLLM's jobs, and its outputs as completions, wherever it runs."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from selfcast.errors import SelfcastError
from selfcast.models.distribution import Distribution
from selfcast.models.policy import Policy
from selfcast.sampling.draft import Draft, Drafter
from selfcast.sampling.protocol import Completion, Request

_COLDEST = 0.01  # vLLM raises a lower temperature to this

Output = list[tuple[int, float]]  # each token and its log-probability


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    settings: dict[str, Any]  # vLLM's SamplingParams, as JSON


class Engine(Protocol):
    def run(self, jobs: Sequence[Job]) -> list[Output]: ...

    def load(self, changed: bool) -> None:
        """Take the policy's weights if they have changed or the engine has lost them. All ranks call it together."""
        ...

    def release(self) -> None: ...


class VllmSampler:
    """Each sample is a job with a seed of its own; vLLM's prefix cache shares the prompts.

    A guided sample is a job for each stage. Its draft reads what comes back, and so knows each token's restriction.
    """

    def __init__(self, engine: Engine, policy: Policy, end_tokens: Set[int], longest: int) -> None:
        self._engine, self._policy, self._end_tokens = engine, policy, sorted(end_tokens)
        self._drafter, self._longest = Drafter(policy, end_tokens), longest
        self._version: int | None = None
        self._ready = False

    def sync(self) -> None:
        self._ready = False
        self._engine.load(changed=self._version != self._policy.version)
        self._version, self._ready = self._policy.version, True

    def release(self) -> None:
        self._ready = False
        self._engine.release()

    def generate(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Completion]]:
        if not self._ready or self._version != self._policy.version:
            raise RuntimeError("vLLM does not have the current weights: call sync() before generate()")
        if 0 < distribution.temperature < _COLDEST:
            raise SelfcastError(f"vLLM cannot sample at a temperature between 0 and {_COLDEST}")
        if not distribution.temperature and distribution.top_p < 1:
            raise SelfcastError("vLLM cannot apply top_p at temperature 0")
        needed = max((len(request.prompt) + request.max_tokens for request in requests), default=0)
        if needed > self._longest:  # vLLM would cut the response short
            raise SelfcastError(
                f"a prompt and its budget have {needed} tokens, but vLLM was set up for {self._longest}"
            )
        groups = self._drafter.start(requests)
        drafts = [draft for group in groups for draft in group]
        while drafts := [draft for draft in drafts if not draft.finished]:
            outputs = self._engine.run([self._job(draft, distribution) for draft in drafts])
            for draft, output in zip(drafts, outputs, strict=True):
                _read(draft, output)
        return [[draft.completion for draft in group] for group in groups]

    def _job(self, draft: Draft, distribution: Distribution) -> Job:
        start, stage = _start(draft), draft.stage
        budget = draft.request.max_tokens - start
        settings: dict[str, Any] = {
            "max_tokens": budget,
            "temperature": distribution.temperature,
            "top_p": distribution.top_p,
            "seed": int(np.random.default_rng([len(draft.seed), *draft.seed, start]).integers(1 << 63)),
            "stop_token_ids": self._end_tokens,
            "ignore_eos": True,  # or the ends that the checkpoint names would count too
            "logprobs": 0,
            "detokenize": False,
        }
        if stage:
            settings |= {
                "structured_outputs": {"grammar": stage.grammar},
                "max_tokens": min(budget, stage.most or budget),
            }
            if (eos := self._policy.description.tokenizer.eos_token_id) is not None:
                settings["stop_token_ids"] = [*self._end_tokens, eos]  # all that a completed grammar allows
            if stage.stop:
                settings |= {"stop": [stage.stop], "detokenize": True}
        return Job([*draft.request.prompt, *draft.completion.tokens[:start]], settings)


def _start(draft: Draft) -> int:
    """Where in the response a job starts. vLLM cannot enter a grammar midway, so it repeats the forced opening."""
    return len(draft.completion.tokens) - (stage.written if (stage := draft.stage) else 0)


def _read(draft: Draft, output: Output) -> None:
    start, completion = _start(draft), draft.completion
    before, stop = len(completion.tokens), draft.stage and draft.stage.stop
    for position, (token, logprob) in enumerate(output, start):
        if draft.finished or (stop and completion.inserted):  # what follows the free text's end is dropped
            break
        if position < len(completion.tokens):
            obeyed = token == completion.tokens[position]
        else:
            allowed = draft.allowed
            draft.choose(token, logprob)
            obeyed = allowed is None or bool(allowed[token // 8] >> token % 8 & 1)
        if not obeyed:
            raise SelfcastError(
                "vLLM left a forecast's grammar: give it this model's tokenizer, or set forecast.format=free"
            )
    if len(completion.tokens) == before:
        raise SelfcastError("vLLM dropped a sample without finishing it")
