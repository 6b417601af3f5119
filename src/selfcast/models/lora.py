"""Low-rank adapters on a model's linear layers, through peft."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcast.config.schema import LoraConfig
from selfcast.errors import SelfcastError, explained

_NAME = "default"


class Adapters:
    """Adds them to `model` in place, and freezes the rest of it."""

    def __init__(self, model: PreTrainedModel, config: LoraConfig, seed: int) -> None:
        import peft  # takes a second, so only when it is used

        head = model.get_output_embeddings()
        linear = [
            name for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D) and one is not head
        ]
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=config.rank, lora_alpha=config.alpha, target_modules=config.targets or linear
        )
        with explained("cannot add LoRA adapters", ValueError), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft corrects by itself
            torch.default_generator.manual_seed(seed)  # the same start on every rank
            self._wrapper = peft.get_peft_model(model, settings).eval()
        self.layers: dict[str, Any] = {
            name: module for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)
        }
        if others := [name for name, one in self.layers.items() if not one.lora_A or one.base_layer is head]:
            raise SelfcastError(f"lora.targets may name only linear layers inside the model, not {others[0]}")

    def plain_name(self, name: str) -> str | None:
        """A parameter's name in the model without adapters; None for an adapter's own."""
        return None if ".lora_" in name else name.replace(".base_layer.", ".")

    def merged(self, layer: str, fetch: Callable[[str], Tensor]) -> Tensor:
        """The layer's weight with its adapter added. `fetch` gives a parameter by its name."""
        weight, down, up = (
            fetch(f"{layer}.{part}.weight") for part in ("base_layer", f"lora_A.{_NAME}", f"lora_B.{_NAME}")
        )
        factors = (down.T, up.T) if self.layers[layer].fan_in_fan_out else (up, down)
        return torch.addmm(weight, *factors, alpha=self.layers[layer].scaling[_NAME])

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        state = {f"base_model.model.{name}": weight for name, weight in weights.items()}
        self._wrapper.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form, which would replace its owner's card
