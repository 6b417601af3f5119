"""The general path: transformers' own `generate` runs the model and its cache, and we choose every token."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from selfcast.models.distribution import Distribution
from selfcast.models.policy import Policy
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw

_CACHE_TOKENS = 16384


def run_general(policy: Policy, drafts: Sequence[Draft], distribution: Distribution, cache_tokens: int | None) -> None:
    # Only prompts of one length share a batch, since not every architecture ignores padding.
    by_shape: dict[tuple[int, int], list[Draft]] = defaultdict(list)
    for draft in drafts:
        by_shape[len(draft.request.prompt), draft.request.max_tokens].append(draft)
    for shape, alike in by_shape.items():
        rows = max(1, (cache_tokens or _CACHE_TOKENS) // sum(shape))
        for start in range(0, len(alike), rows):
            _generate(policy, alike[start : start + rows], distribution)


def _generate(policy: Policy, drafts: Sequence[Draft], distribution: Distribution) -> None:
    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        uniforms = torch.tensor([draft.uniforms(1)[0] for draft in drafts], device=logits.device)
        tokens, logprobs = draw(logits, distribution, [draft.allowed for draft in drafts], uniforms)
        certain = torch.zeros_like(logits)
        for row, (draft, token, logprob) in enumerate(zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True)):
            if draft.choosing:
                draft.choose(token, logprob)
            draft.fed += not draft.finished
            certain[row, draft.next_input] = 1
        return certain

    def finished(tokens: Tensor, _logits: Tensor, **_: object) -> Tensor:
        return torch.tensor([draft.finished for draft in drafts], device=tokens.device)

    prompts = torch.tensor([draft.request.prompt for draft in drafts], device=policy.device)
    policy.model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        generation_config=GenerationConfig(
            max_new_tokens=drafts[0].request.max_tokens, do_sample=False, use_cache=True
        ),
        logits_processor=[choose],
        stopping_criteria=[finished],
    )
