"""The model being trained: one copy in compute precision, which samples and learns, and its fp32 master weights."""

import copy
import logging
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from selfcast.errors import SelfcastError, explained
from selfcast.models.description import ModelDescription, why_not_tuned
from selfcast.models.flash import has_flash
from selfcast.models.geometry import Geometry
from selfcast.models.hardware import set_up
from selfcast.models.rms_norm import replace_rms_norms

log = logging.getLogger(__name__)

# (layer, query, key, value, scale) -> output. Each tensor is [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _plugged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (part.transpose(1, 2).squeeze(0) for part in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register("selfcast", _plugged_attention)


def hidden_states(model: PreTrainedModel, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Run a tuned model's body over a flat list of tokens; `attend` decides which tokens see which."""
    output = model.base_model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state.squeeze(0)


class Policy:
    def __init__(
        self, description: ModelDescription, device: torch.device, dtype: torch.dtype, trainable: bool = True
    ) -> None:
        self.description, self.device, self.dtype = description, device, dtype
        reason = why_not_tuned(description.config)
        if reason:
            log.warning(f"{description.name} runs on the general path, which is slower, because {reason}.")
        self.tuned = reason is None
        self.model = _load_weights(description, self.tuned, torch.float32 if trainable else dtype).to(device)
        self.model.generation_config = GenerationConfig()  # the checkpoint's sampling settings must not leak in
        self.vocabulary = len(self.model.get_output_embeddings().weight)
        self.geometry = Geometry.of(description.config)
        self.flash = self.tuned and has_flash(device, dtype, self.geometry.head_size)
        if self.tuned:
            replace_rms_norms(self.model)
            self.model.get_input_embeddings().sparse = device.type == "cpu"  # saves a vocabulary-sized gradient
        self.parameters: dict[str, nn.Parameter] = dict(self.model.named_parameters())
        self.masters = {name: parameter.data for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():  # not model.to(): rotary frequencies have to stay fp32
            parameter.data = self.masters[name].to(dtype)
        self.version = 0  # rises whenever the weights change
        set_up(device)

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the compute copy up to date with the master weights."""
        self.version += 1
        if self.dtype != torch.float32:  # in fp32 they are the same memory
            torch._foreach_copy_(list(self.parameters.values()), list(self.masters.values()))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole model in compute precision, for another engine. Every rank must take all, one at a time."""
        return ((name, parameter.detach()) for name, parameter in self.parameters.items())

    def frozen_copy(self) -> PreTrainedModel:
        return copy.deepcopy(self.model).requires_grad_(False)

    def save(self, folder: Path, end_tokens: Set[int]) -> None:
        """Write the master weights, since bf16 would round small updates away."""
        compute = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.masters[name]
            self.model.save_pretrained(folder)
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = compute[name]
        generation_config = copy.deepcopy(self.description.generation_config)
        generation_config.eos_token_id = sorted(end_tokens)  # so that it stops where it was trained to
        generation_config.to_json_file(folder / "generation_config.json")
        self.description.tokenizer.save_pretrained(folder)


def _load_weights(description: ModelDescription, tuned: bool, dtype: torch.dtype) -> PreTrainedModel:
    with explained(f"cannot load the weights of {description.name}", Exception):
        model, report = AutoModelForCausalLM.from_pretrained(
            description.name,
            dtype=dtype,
            attn_implementation="selfcast" if tuned else None,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise SelfcastError(f"{description.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval()  # dropout would make the learner score another policy than the one that sampled
