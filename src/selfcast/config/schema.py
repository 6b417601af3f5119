"""The settings of a training run, with their defaults and meanings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from selfcast.config.data import DatasetConfig, PromptConfig
from selfcast.config.forecasts import CloningConfig, ForecastConfig, InstantConfig, SteeringConfig
from selfcast.config.in_memory import ModelLocation, OneOrMoreData, bare_name, each_location
from selfcast.config.loss import LossConfig, OptimizerConfig
from selfcast.config.presets import DEFAULT_METHOD, METHODS, merge, method_preset
from selfcast.config.records import CheckpointConfig, RecordsConfig
from selfcast.config.reward import RewardConfig
from selfcast.config.sampler import SamplerConfig, SamplingConfig
from selfcast.config.section import GroupSize, Location, Section
from selfcast.config.tools import SEEDS, ToolsConfig


class DynamicSamplingConfig(Section):
    enabled: bool = False
    """Drop groups without signal and sample more problems. Set by `method`."""
    max_rounds: PositiveInt = 4
    """After this many rounds the step trains on what it has."""


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """Train adapters of this rank in place of the weights; 16 is usual. 0 is off."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha / rank`."""
    targets: list[str] = []
    """The ends of the names of the layers to adapt, such as `["q_proj", "v_proj"]`. Empty: all linear ones inside."""


class EvalConfig(Section):
    every: NonNegativeInt = 25
    """Evaluate before training, every so many steps and at the end. 0 is off, and holds nothing out."""
    data: OneOrMoreData | None = None
    """Held-out problems, or a list of sets that each get their own figures. Unset: up to a fifth of `data`."""
    problems: PositiveInt = 256
    """The most problems to hold out of each set in `data`."""
    samples: PositiveInt = 1
    """Rollouts per held-out problem."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""


class ComputeConfig(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the computation; master weights are always fp32. `auto` is bf16 where the hardware has it."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in a backward pass; it changes memory, not the gradient. Unset: what fits in memory."""
    cache_tokens: PositiveInt | None = None
    """Tokens in the sampler's key-value cache. Unset: what fits in memory."""
    reshard: bool | None = None
    """On several ranks, gather a layer only while it runs: less memory, more traffic. Unset: if the model is large."""
    timeout_seconds: PositiveFloat = 3600.0
    """How long a rank waits for another, which may be lost or still sampling, before it stops the run."""


class Config(Section):
    model: ModelLocation
    """A causal language model or a PEFT adapter, as a hub name or a folder, or [a loaded one](models.md)."""
    data: OneOrMoreData
    """A file, a folder, a hub data set, a benchmark's name, `arithmetic`, or [a list of sets](data.md#several-sets)."""
    method: str = DEFAULT_METHOD
    """A preset over the settings below: `grpo`, `dapo`, `mapr`, `mapr-efficient` or `selfcast`."""
    steps: PositiveInt = 100
    """Training steps in all. Raise it to extend a run."""
    epochs: PositiveFloat | None = None
    """In place of `steps`: as many steps as this many passes over the training problems would fill."""
    problems_per_step: PositiveInt = 8
    """Problems in a step."""
    samples: GroupSize = 8
    """Rollouts per problem (G)."""
    max_new_tokens: PositiveInt = 512
    """The limit on a rollout, where the built-in graders call it wrong. Unset: 4096 for a model that thinks."""
    lr: PositiveFloat = 1e-6
    """AdamW's learning rate. Unset: this from 4B parameters up, [more](runs.md#defaults) below that or with LoRA."""
    seed: NonNegativeInt = 0
    """Fixes the order of problems and all sampling."""
    out: Location | None = None
    """The run folder. Unset: `runs/MODEL-DATA-METHOD`."""
    selector: Location | None = None
    """What chooses a step's problems: `in-order`, or [your own](plugins.md) as `file.py:name`. Unset: the method's."""

    dataset: DatasetConfig = DatasetConfig()
    prompt: PromptConfig = PromptConfig()
    sampling: SamplingConfig = SamplingConfig()
    reward: RewardConfig = RewardConfig()
    tools: ToolsConfig = ToolsConfig()
    forecast: ForecastConfig = ForecastConfig()
    steering: SteeringConfig = SteeringConfig()
    instant: InstantConfig = InstantConfig()
    cloning: CloningConfig = CloningConfig()
    dynamic_sampling: DynamicSamplingConfig = DynamicSamplingConfig()
    loss: LossConfig = LossConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    records: RecordsConfig = RecordsConfig()
    sampler: SamplerConfig = SamplerConfig()
    compute: ComputeConfig = ComputeConfig()

    @property
    def folder(self) -> Path:
        first, *others = (Path(bare_name(location)).stem for location in each_location(self.data))
        data = f"{first}-and-{len(others)}-more" if others else first
        name = f"{Path(bare_name(self.model)).name}-{data}-{self.method}"
        return Path(self.out or Path("runs") / re.sub(r"[^\w.-]", "_", name)).expanduser()

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        tools = settings.get("tools")
        environment = tools.get("environment") if isinstance(tools, Mapping) else getattr(tools, "environment", None)
        return merge(method_preset(settings), {"data": SEEDS} if environment else {}, settings)

    @field_validator("method")
    @classmethod
    def _is_known(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"must be one of {', '.join(METHODS)}")
        return method

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("steps and epochs both give the run's length: set only one")
        if (weights := self.dataset.weights) is not None and len(weights) != (sets := len(each_location(self.data))):
            raise ValueError(f"dataset.weights needs one weight for each set in data: {sets}, not {len(weights)}")
        if self.reward.overlong_tokens > self.max_new_tokens:
            raise ValueError(f"reward.overlong_tokens cannot exceed max_new_tokens, which is {self.max_new_tokens}")
        if self.reward.overlong_tokens and self.loss.advantage == "maxrl":
            raise ValueError("maxrl takes no negative reward, which reward.overlong_tokens can give")
        if self.steering.enabled and (self.instant.enabled or not self.forecast.enabled):
            raise ValueError("steering needs forecast.enabled and not instant.enabled, as in method mapr-efficient")
        if (self.sampler.carry_steps or self.sampler.ahead) and (
            self.tools.enabled or self.steering.enabled or self.dynamic_sampling.enabled
        ):
            raise ValueError(
                "sampler.carry_steps and sampler.ahead do not work with tools, steering or dynamic sampling"
            )
        return self
