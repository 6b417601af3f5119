"""The model being trained: one copy in compute precision, which samples and learns, and its fp32 master weights."""

import copy
import logging
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfcast.config.schema import LoraConfig
from selfcast.kernels.launching import CAN_COMPILE
from selfcast.models.allocator import returning_freed_memory
from selfcast.models.compiling import compile_layers
from selfcast.models.description import ModelDescription
from selfcast.models.distribution import fp32_blocks
from selfcast.models.files import model_digest
from selfcast.models.flash import has_flash, has_grouped_products
from selfcast.models.geometry import Geometry
from selfcast.models.loading import load_model, unused_by_text
from selfcast.models.lora import Adapters
from selfcast.models.parity import why_not_tuned

log = logging.getLogger(__name__)


class Policy:
    """The whole model on one device. Where ranks share it, all must make the same calls: see ShardedPolicy."""

    lockstep = False  # In lockstep, every pass waits for the other ranks.
    model: PreTrainedModel  # It runs without a gradient, after `gather`.
    trained_model: PreTrainedModel  # Its backward passes add to the masters' `grad`.
    parameters: dict[str, nn.Parameter]  # They are those of `model`.
    masters: dict[str, Tensor]  # These fp32 weights are the ones that are trained.

    @returning_freed_memory()
    def __init__(
        self,
        description: ModelDescription,
        device: torch.device,
        dtype: torch.dtype,
        trainable: bool = True,
        lora: LoraConfig | None = None,
        seed: int = 0,
    ) -> None:
        self.description, self.device, self.dtype = description, device, dtype
        reason = why_not_tuned(description.config)
        if reason:
            log.warning(f"{description.name} runs on the general path, which is slower, because {reason}.")
        self.tuned, adapted = reason is None, bool(lora and lora.rank)
        model = self._load(torch.float32 if trainable and not adapted else dtype).requires_grad_(trainable)
        self.adapters = Adapters(model, lora, seed) if lora and adapted else None
        self.start_digest = model_digest(description) if adapted else None  # Adapters fit only these weights.
        self.vocabulary = len(model.get_output_embeddings().weight)
        self.geometry = Geometry.of(description.config)
        self.flash = self.tuned and has_flash(device, dtype, self.geometry.head_size)
        # These are CUDA's other fast paths: our decoding kernel, its replay as a graph, and compiled layers.
        self.paged = self.tuned and device.type == "cuda"
        self.graphs = self.paged and (not self.geometry.active_experts or has_grouped_products(device, dtype))
        self.compiled = False
        self.version = 0  # It rises whenever the weights change.
        self._place(model)

    @property
    def cpu_kernels(self) -> bool:
        """Whether our own are used. They give way where CUDA's paths are tried on a CPU."""
        is_plain_cpu = self.device.type == "cpu" and not (self.paged or self.compiled)
        return CAN_COMPILE and self.tuned and is_plain_cpu and self.dtype == torch.float32

    def compile(self, on: bool = True) -> None:
        self.compiled = on
        for model in (self.model, self.trained_model):
            compile_layers(model, on)

    def gather(self) -> None:
        """Make `model` whole on this rank, until `release` or the next pass of `trained_model`."""

    def release(self) -> None:
        """Give back what `gather` took, if memory is short."""

    def before_backward(self, last: bool) -> None:
        """After the `last` pass of an update, the masters have the gradient of all ranks."""

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the compute copy up to date with the master weights."""
        self.version += 1
        if self.dtype != torch.float32:  # In fp32 they are the same memory.
            torch._foreach_copy_([self.parameters[name] for name in self.masters], list(self.masters.values()))

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        source = self.parameters[name] if dtype == self.dtype else self.masters.get(name, self.parameters[name])
        return source.detach().to(dtype)

    def weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """The plain model's parameters, one at a time, with LoRA merged in. By default in compute precision."""
        dtype, adapters = dtype or self.dtype, self.adapters
        adapted = {name: layer for layer, name in adapters.targets.items()} if adapters else {}
        for name in self.parameters:
            plain = adapters.plain_name(name) if adapters else name
            if adapters and plain and name in adapted:
                yield plain, adapters.merged(adapted[name], partial(self.whole, dtype=torch.float32)).to(dtype)
            elif plain:
                yield plain, self.whole(name, dtype)

    def frozen_copy(self) -> PreTrainedModel:
        """The model as it is now. What is not trained is not copied."""
        shared = {id(parameter): parameter for name, parameter in self.parameters.items() if name not in self.masters}
        return copy.deepcopy(self.model, shared).requires_grad_(False)

    def _load(self, dtype: torch.dtype) -> PreTrainedModel:
        return load_model(self.description, dtype)

    def _place(self, model: PreTrainedModel) -> None:
        self.model = self.trained_model = model.to(self.device)
        if self.tuned:
            # This saves a gradient of the vocabulary's size.
            model.get_input_embeddings().sparse = self.device.type == "cpu"
        self.parameters = dict(model.named_parameters())
        self.masters = {name: parameter.data for name, parameter in self.parameters.items() if parameter.requires_grad}
        # model.to() would also round the rotary frequencies, which must stay fp32.
        for parameter in self.parameters.values():
            parameter.data = parameter.data.to(self.dtype)
        for name, gradient in self._allocate_gradients().items():
            self.parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, gradient))

    def _allocate_gradients(self) -> dict[str, Tensor]:
        """A vision tower gets none, so that AdamW skips it. With a gradient of zero, weight decay would shrink it."""
        unused = unused_by_text(self.model)
        gradients = {name: torch.zeros_like(master) for name, master in self.masters.items() if name not in unused}
        for name, gradient in gradients.items():
            self.masters[name].grad = gradient
        return gradients


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Accumulate in fp32: a bf16 sum would depend on the micro-batch split."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        total.add_(parameter.grad.float())
    elif total.is_cpu and total.ndim > 1:  # On CPU, adding across precisions would make a whole converted copy.
        for rows, block in fp32_blocks(parameter.grad):
            total[rows].add_(block)
    else:
        total.add_(parameter.grad)
    parameter.grad = None
