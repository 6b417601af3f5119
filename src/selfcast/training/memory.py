"""The memory that training takes on one device, from the model's config alone."""

from dataclasses import dataclass
from typing import Self

import torch

from selfcast.config.schema import Config, LoraConfig
from selfcast.learning.micro_batch import BEST_SIZE, chunk_logits
from selfcast.models.description import ModelDescription
from selfcast.models.distribution import BLOCK_ELEMENTS
from selfcast.models.geometry import Geometry
from selfcast.models.hardware import CPU_WORKING_MEMORY, GPU_WORKING_SHARE, device_memory
from selfcast.models.loading import decoder_layers, skeleton
from selfcast.models.lora import Adapters
from selfcast.sampling.decoding_model import copies_weights
from selfcast.sampling.vllm.local import CPU_CACHE_BYTES

# These bytes are for Python and its libraries, or on a GPU for the CUDA context, NCCL and graphs.
_RUNTIME = {"cpu": 0.8e9, "cuda": 2e9}


@dataclass(frozen=True)
class Machine:
    kind: str  # It is "cpu" or "cuda".
    capacity: float  # One rank has so many bytes.
    dtype: torch.dtype
    ranks: int

    @classmethod
    def here(cls, device: torch.device, dtype: torch.dtype, ranks: int, local_ranks: int) -> Self:
        return cls(device.type, device_memory(device, local_ranks), dtype, ranks)

    @property
    def description(self) -> str:
        unit = "GPU" if self.kind == "cuda" else "CPU rank"
        devices = f"{self.ranks} {unit}s, each" if self.ranks > 1 else f"one {unit}"
        return f"{devices} with {self.capacity / 1e9:.0f} GB, in {str(self.dtype).removeprefix('torch.')}"


@dataclass(frozen=True)
class Sizes:
    """Counts of parameters."""

    total: int
    trained: int
    layer: int  # The largest layer has so many.
    outside_layers: int
    output_layer: int
    geometry: Geometry

    @classmethod
    def of(cls, description: ModelDescription, lora: LoraConfig) -> Self:
        model = skeleton(description)
        if lora.rank:
            Adapters(model, lora, seed=0)
        layers = [sum(map(torch.numel, layer.parameters())) for layer in decoder_layers(model)]
        total, head = model.num_parameters(), model.get_output_embeddings().weight.numel()
        trained, geometry = model.num_parameters(only_trainable=True), Geometry.of(description.config)
        return cls(total, trained, max(layers, default=0), total - sum(layers), head, geometry)


@dataclass(frozen=True)
class MemoryNeed:
    """In bytes."""

    lasting: float  # The runtime, the weights, their gradients and AdamW's moments stay throughout.
    sampling: float
    learning: float
    peak: float
    least: float  # This is the peak if only one sequence runs at a time.


def reshards(config: Config, sizes: Sizes, machine: Machine) -> bool:
    """Whether gathered weights and their gradient are too large to keep through an update."""
    if config.compute.reshard is not None:
        return config.compute.reshard
    return machine.dtype.itemsize * sizes.total + 4 * sizes.trained > machine.capacity / 4


def beside_activations(config: Config, sizes: Sizes, machine: Machine) -> float:
    """The bytes that come and go with a pass: gathered weights, their gradients, and a chunk of logits."""
    chunk = chunk_logits(machine.kind, machine.capacity, machine.dtype)
    logits = chunk * machine.dtype.itemsize + 8 * min(chunk, BLOCK_ELEMENTS[machine.kind])
    return _weights(config, sizes, machine)[2] + logits


def estimate(config: Config, sizes: Sizes, machine: Machine, prompt: int, longest_prompt: int) -> MemoryNeed:
    """It assumes that rollouts run to their limit. Prompt lengths are in tokens."""
    geometry, dtype, compute = sizes.geometry, machine.dtype, config.compute
    lasting, for_sampling, _ = _weights(config, sizes, machine)
    for_learning = beside_activations(config, sizes, machine)
    longest, per_token = longest_prompt + config.max_new_tokens, geometry.activation_bytes(dtype)
    group = prompt + config.samples * config.max_new_tokens
    groups = -(-config.problems_per_step // machine.ranks)
    step = groups * group

    def room(fixed: float) -> float:
        free = machine.capacity - lasting - fixed
        return CPU_WORKING_MEMORY if machine.kind == "cpu" else GPU_WORKING_SHARE * free

    engine = config.sampler.engine
    vllm_on_gpu = engine == "vllm" and machine.kind == "cuda"
    cached = geometry.cache_bytes(dtype) if config.sampler.is_embedded or vllm_on_gpu else 0
    state = geometry.recurrence.row_bytes(dtype) if cached else 0
    least_cache = longest * cached + state
    states = min(groups * config.samples * state, room(for_sampling) / 2)
    most_cached = compute.cache_tokens * cached if compute.cache_tokens else room(for_sampling) - states
    cache = states + min(step * cached, most_cached)
    if vllm_on_gpu and not compute.cache_tokens:
        cache = config.sampler.memory_share * (machine.capacity - lasting) - for_sampling
    # With whole layers recomputed, only their inputs are kept, and one layer's activations.
    least_activations = longest * (geometry.layers * geometry.width * dtype.itemsize + 2 * per_token / geometry.layers)
    usual = min(step, max(BEST_SIZE[machine.kind] * 5 / 4, longest))
    activations = per_token * min(usual, compute.micro_batch_tokens or room(for_learning) / per_token)
    sampling, learning = for_sampling + max(cache, least_cache), for_learning + max(activations, least_activations)
    # The two never exist together, but on CPU freed memory is kept, and one's blocks seldom fit the other's.
    both = sum if machine.kind == "cpu" else max
    least = both([for_sampling + least_cache, for_learning + least_activations])
    return MemoryNeed(lasting, sampling, learning, lasting + both([sampling, learning]), lasting + least)


def _weights(config: Config, sizes: Sizes, machine: Machine) -> tuple[float, float, float]:
    """Bytes of weights and their gradients: always, while sampling, and while learning."""
    size, engine = machine.dtype.itemsize, config.sampler.engine
    copy, frozen = size * sizes.total, size * (sizes.total - sizes.trained)
    trained_share, sharded = sizes.trained / sizes.total, machine.ranks > 1
    lasting = _RUNTIME[machine.kind] + (16 * sizes.trained + frozen) / machine.ranks
    copies, sampling = copies_weights(copy, machine.capacity, bool(config.lora.rank)), 0.0
    if config.sampler.is_embedded and machine.kind == "cpu":
        is_halved = config.sampler.rounded and size == 4
        sampling = copy / 2 if is_halved else copy * (size == 2 or (copies and bool(config.lora.rank)))
    elif config.sampler.is_embedded and copies:
        lasting += size * (sizes.total - sizes.outside_layers)
    if engine == "vllm" and machine.kind == "cpu":  # On CPU, vLLM cannot give memory back.
        lasting += _RUNTIME["cpu"] + copy + size * sizes.output_layer + CPU_CACHE_BYTES
    elif engine == "vllm":
        sampling = copy
    # The output layer and the embedding table each have a gradient.
    learning = 0.0 if config.lora.rank else 2.0 * size * sizes.output_layer
    if not sharded:
        lasting += size * sizes.trained * ((size < 4) + bool(config.loss.kl))
    elif reshards(config, sizes, machine):
        lasting += copy * bool(config.loss.kl) / machine.ranks
        sampling = max(sampling + copy * (config.sampler.is_embedded), copy * config.instant.enabled)
        learning += (sizes.outside_layers + 2 * sizes.layer) * (size + 4 * trained_share)
    else:
        lasting += copy * (1 + bool(config.loss.kl) * (1 + 1 / machine.ranks))
        learning += 4 * sizes.trained + 4 * sizes.outside_layers * trained_share
    return lasting, sampling, learning
