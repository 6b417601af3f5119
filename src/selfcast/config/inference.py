"""The settings of `forecast`, `solve` and `curate`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from selfcast.config.data import DatasetConfig, PromptConfig
from selfcast.config.forecasts import ForecastConfig
from selfcast.config.in_memory import DataLocation
from selfcast.config.reward import Grader, RewardConfig
from selfcast.config.sampler import SamplingConfig
from selfcast.config.schema import ComputeConfig, Config
from selfcast.config.section import GroupSize, Location, Section, Share
from selfcast.config.tools import ToolsConfig

Rate = Annotated[float, Field(ge=0, le=1)]


class Conditions(Section):
    """What forecasts were trained or fitted under. They hold for nothing else, so these are saved with them."""

    max_new_tokens: PositiveInt = Config.model_fields["max_new_tokens"].default
    samples: GroupSize = Config.model_fields["samples"].default
    grader: Grader | None = None
    """The commonest among its problems. Unset: a reward function judged them."""
    prompt: PromptConfig = PromptConfig()
    sampling: SamplingConfig = SamplingConfig()
    forecast: ForecastConfig = ForecastConfig()
    tools: ToolsConfig = ToolsConfig()

    @classmethod
    def of(cls, config: Config) -> Self:
        same = {name: getattr(config, name) for name in cls.model_fields if name != "grader"}
        return cls.model_validate(same | {"tools": config.tools.without_paths()})

    @property
    def forecast_samples(self) -> int:
        return self.forecast.samples or self.samples

    @property
    def reasoning_tokens(self) -> int:
        if self.forecast.reasoning_tokens is not None:
            return self.forecast.reasoning_tokens
        return self.max_new_tokens // 3 if self.forecast.format == "guided" else self.max_new_tokens


class LoadConfig(Section):
    model: Location
    """A hub name, a model's folder, or a run's folder."""
    forecaster: Location | None = None
    """The forecaster's file. Unset: the one that is in the model's folder, or was fitted for it."""
    compute: ComputeConfig = ComputeConfig()
    tools: ToolsConfig = ToolsConfig()


class AskConfig(Section):
    written: bool | None = None
    """Whether the model writes its forecasts. Unset: only if it has no instant head."""
    group_size: Annotated[int, Field(ge=2, le=1024)] | None = None
    """The solutions per problem that the chance of signal is for. Unset: as in training."""
    seed: NonNegativeInt = 0
    """Fixes all sampling."""
    dataset: DatasetConfig = DatasetConfig()


class CurateConfig(AskConfig):
    keep: Share = 1 / 3
    """The share of usable rows to write."""
    overwrite: bool = False
    """Replace the output file if it exists."""


class SolveConfig(AskConfig):
    votes: Annotated[int, Field(ge=1, le=1024)] = 1
    """Solutions to a doubtful problem: the greedy one, and the rest sampled as in training."""
    doubtful_from: Rate = 0.1
    """A problem is doubtful if its forecast pass rate is at least this,"""
    doubtful_to: Rate = 0.9
    """and at most this."""
    hints: bool = False
    """Add the notions that most written forecasts name to the prompt."""
    budget: bool = True
    """Stop solutions at the forecast's budget, and finish only those that could change the answer."""
    max_new_tokens: PositiveInt | None = None
    """The limit on a solution. Unset: each model's in training, or at least 4,096 for a model without one."""
    escalate_to: Location | None = None
    """A stronger model."""
    escalate_below: Rate = 0.5
    """It gets the problems whose forecast pass rate is below this,"""
    escalate_from: Rate = 0.0
    """and at least this: it may fail on the very hardest too."""
    grader: Grader | None = None
    """How answers are found and compared; the prompt stays as it is. Unset: as in training."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if (given := {"escalate_below", "escalate_from"} & self.model_fields_set) and not self.escalate_to:
            raise ValueError(f"{min(given)} needs escalate_to")
        if self.escalate_from > self.escalate_below:
            raise ValueError("escalate_from cannot exceed escalate_below")
        if self.doubtful_from > self.doubtful_to:
            raise ValueError("doubtful_from cannot exceed doubtful_to")
        return self


class FitConfig(LoadConfig):
    data: DataLocation
    """Problems with answers, like those that will be forecast."""
    problems: Annotated[int, Field(ge=8, le=4096)] = 128
    """How many to draw from `data`."""
    samples: GroupSize = 4
    """Solutions per problem."""
    max_new_tokens: PositiveInt | None = None
    """The limit on a solution. Unset, as with `prompt` and `sampling`: the model's in training, or the default."""
    seed: NonNegativeInt = 0
    """Fixes the problems drawn and all sampling."""
    overwrite: bool = False
    """Replace the model's forecaster if it has one."""
    dataset: DatasetConfig = DatasetConfig()
    prompt: PromptConfig = PromptConfig()
    sampling: SamplingConfig = SamplingConfig()
    reward: RewardConfig = RewardConfig()
