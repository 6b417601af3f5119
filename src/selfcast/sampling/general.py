"""The general path: transformers' own `generate` runs the model and its cache, and we choose every token."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig

from selfcast.models.geometry import position_encodings
from selfcast.models.hardware import working_memory
from selfcast.models.policy import Policy
from selfcast.sampling.base import Advance
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw_mixed
from selfcast.sampling.interludes import interlude

log = logging.getLogger(__name__)

_MAX_ROWS = {"cpu": 128, "cuda": 256}
_STRETCH = 256  # A batch has room for so many new tokens, or to double its length.
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.04}  # Logits that differ by less than this share count as equal.


class Batching(Enum):
    ANY = "all prompts share a batch"
    EQUAL = "only prompts of equal length share a batch"
    NONE = "it writes one response at a time"

    def allows(self, equal_lengths: bool) -> bool:
        return self is Batching.ANY or (self is Batching.EQUAL and equal_lengths)


_batching: WeakKeyDictionary[Policy, Batching] = WeakKeyDictionary()


class GeneralPath:
    """Runs one batch at a time. A batch that was cut short has its text read again, since `generate` cannot pause."""

    def __init__(self, policy: Policy, cache_tokens: int | None) -> None:
        self._policy, self._cache_tokens, self._memory = policy, cache_tokens, working_memory(policy.device)
        self._drafts: list[Draft] = []
        # LongRoPE encodes a whole batch anew once one row passes its switch, so no batch reaches across that.
        config = policy.description.config
        longrope = (one for one in position_encodings(config) if one.get("rope_type") == "longrope")
        self._borders = [one["original_max_position_embeddings"] for one in longrope]
        self._borders.append(policy.description.context_length or 0)

    def add(self, drafts: Sequence[Draft]) -> None:
        self._drafts += drafts

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def advance(self, max_steps: int) -> Advance:
        batch, steps = self._next_batch(max_steps)
        steps = _write(self._policy, batch, steps)
        self._drafts = [draft for draft in self._drafts if not draft.finished]
        return Advance(steps, batch)

    def _next_batch(self, max_steps: int) -> tuple[list[Draft], int]:
        """The oldest draft and those nearest to it in length, and how many steps they have room for."""
        first, border = _length(self._drafts[0]), self._border(self._drafts[0])
        batch: list[Draft] = []
        width = tokens = budget = steps = 0
        for draft in sorted(self._drafts, key=lambda draft: abs(_length(draft) - first)):
            length, rows = _length(draft), len(batch) + 1
            width, tokens, budget = (
                max(width, length),
                tokens + length,
                max(budget, draft.request.max_tokens - draft.fed),
            )
            # A finished row is still fed, and must not pass the end of the context either.
            room = int(min(max_steps, budget, max(_STRETCH, width), border - width + 1))
            mostly_padding = rows * width > 2 * tokens + rows * _STRETCH
            if batch and (mostly_padding or self._border(draft) != border or not self._fits(rows, width, room)):
                break
            if batch and not batching_of(self._policy).allows(length == first):
                break
            batch.append(draft)
            steps = room
        return batch, steps

    def _border(self, draft: Draft) -> float:
        return min((border for border in self._borders if border >= _length(draft)), default=math.inf)

    def _fits(self, rows: int, width: int, steps: int) -> bool:
        policy, geometry = self._policy, self._policy.geometry
        if rows > _MAX_ROWS[policy.device.type]:
            return False
        if self._cache_tokens:
            return rows * (width + steps) <= self._cache_tokens
        # Reading holds one layer's activations and its scores, which a fused kernel needs only as a mask.
        scores = 8 * (geometry.heads if policy.model.config._attn_implementation == "eager" else 1)
        reading = width * (2 * geometry.activation_bytes(policy.dtype) // geometry.layers + width * scores)
        each_row = 32 * policy.vocabulary + 2 * geometry.recurrence.row_bytes(policy.dtype)
        return rows * ((width + steps) * geometry.cache_bytes(policy.dtype) + reading + each_row) <= self._memory


def batching_of(policy: Policy) -> Batching:
    """Which rows can share a batch and keep their output. Not every architecture masks padding, or keeps rows apart."""
    if policy in _batching:
        return _batching[policy]
    tokens = policy.description.tokenizer.encode("What is 17 + 25?", add_special_tokens=False)[:6]

    def logits(*others: list[int]) -> Tensor:
        inputs, seen = [*others, tokens], []

        def record(_tokens: Tensor, logits: Tensor) -> Tensor:
            seen.append(logits[-1] - logits[-1].mean())
            return _certain([row[0] for row in inputs], logits)

        _generate(policy, inputs, 3, record)
        return torch.cat(seen)

    alone = logits()
    trials = {Batching.ANY: tokens[::-1] * 3, Batching.EQUAL: tokens[::-1]}
    limit = _ROUNDING[policy.dtype] * alone.norm()
    kind = next((kind for kind, other in trials.items() if (logits(other) - alone).norm() <= limit), Batching.NONE)
    if kind is not Batching.ANY:
        log.warning(f"Other batches change the output of {policy.description.name}, so {kind.value}.")
    _batching[policy] = kind
    return kind


def _length(draft: Draft) -> int:
    """How many tokens the draft has to read."""
    return len(draft.request.prompt) + draft.fed


def _write(policy: Policy, drafts: Sequence[Draft], max_steps: int) -> int:
    """Returns how many steps it took."""
    distributions, width = [draft.distribution for draft in drafts], max(map(_length, drafts))

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        interlude()
        uniforms = torch.tensor([draft.uniforms(1)[0] for draft in drafts], device=logits.device)
        tokens, logprobs = draw_mixed(logits, distributions, [draft.allowed for draft in drafts], uniforms)
        for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
            if draft.choosing:
                draft.choose(token, logprob, policy.version)
            draft.fed += not draft.finished
        return _certain([draft.next_input for draft in drafts], logits)

    def stop(tokens: Tensor, _logits: Tensor, **_: object) -> Tensor:
        """Finished rows are still computed, so a batch of mostly those ends, unless it was only just read."""
        running = sum(not draft.finished for draft in drafts)
        wasteful = running <= len(drafts) / 4 and tokens.shape[1] >= 1.25 * width
        return torch.full([len(drafts)], wasteful or not running, device=tokens.device)

    return _generate(policy, [draft.inputs for draft in drafts], max_steps, choose, stop)


def _certain(tokens: Sequence[int], like: Tensor) -> Tensor:
    """Logits from which `generate` takes these tokens."""
    return torch.zeros_like(like).scatter_(1, torch.tensor(tokens, device=like.device)[:, None], 1)


def _generate(
    policy: Policy,
    inputs: Sequence[Sequence[int]],
    max_steps: int,
    choose: Callable[[Tensor, Tensor], Tensor],
    *stops: Callable[..., Tensor],
) -> int:
    width = max(map(len, inputs))
    padded = [[row[0]] * (width - len(row)) + list(row) for row in inputs]
    mask = torch.arange(width) >= torch.tensor([width - len(row) for row in inputs])[:, None]
    outputs = policy.model.generate(
        torch.tensor(padded, device=policy.device),
        attention_mask=mask.long().to(policy.device),
        generation_config=GenerationConfig(
            max_new_tokens=max_steps, do_sample=False, use_cache=True, return_dict_in_generate=True
        ),
        logits_processor=[choose],
        stopping_criteria=list(stops),
    )
    return len(outputs.sequences[0]) - width
