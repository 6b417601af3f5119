"""Writing a policy as a folder that transformers opens."""

import copy
from collections.abc import Callable, Set
from pathlib import Path

import torch

from selfcast.distributed import ranks
from selfcast.models.hardware import trim_heap
from selfcast.models.loading import skeleton
from selfcast.models.policy import Policy


def model_writer(policy: Policy, end_tokens: Set[int]) -> Callable[[Path], None]:
    """Every rank helps to gather the weights, which only the leader's function can write.

    They are fp32, since bf16 would round small updates away. LoRA is merged in, and also saved in `adapter/`.
    """
    trim_heap()
    weights = {name: weight.cpu() for name, weight in policy.weights(torch.float32) if ranks.is_leader()}
    adapters = {name: policy.whole(name, torch.float32).cpu() for name in policy.masters} if policy.adapters else {}

    def write(folder: Path) -> None:
        description, model = policy.description, skeleton(policy.description)
        stored = model.state_dict()
        buffers = {name: buffer.cpu() for name, buffer in policy.model.named_buffers() if name in stored}
        model.save_pretrained(folder, state_dict=weights | buffers)
        generation_config = copy.deepcopy(description.generation_config)
        generation_config.eos_token_id = sorted(end_tokens)  # so that it stops where it was trained to
        generation_config.to_json_file(folder / "generation_config.json")
        description.tokenizer.save_pretrained(folder)
        if policy.adapters:
            policy.adapters.save(folder / "adapter", adapters)

    return write
