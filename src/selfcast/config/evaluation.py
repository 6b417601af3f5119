"""The settings of the commands that evaluate and check."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from selfcast.config.data import DatasetConfig, PromptConfig
from selfcast.config.in_memory import DataLocation, DataLocations, ModelLocation
from selfcast.config.reward import Grader, RewardConfig
from selfcast.config.sampler import SamplerConfig, StopStrings
from selfcast.config.schema import ComputeConfig
from selfcast.config.section import Location, Section, Share
from selfcast.config.tools import ToolsConfig

NOTHING = "none"  # As `like`, it stands for no model and no evaluation.
_OWN_FIELDS = {"model", "messages", "prompt", "n", "stream", "max_tokens", "max_completion_tokens"}
_OWN_FIELDS |= {"temperature", "top_p", "top_k", "stop", "seed"}


class EvaluationPromptConfig(PromptConfig):
    max_tokens: PositiveInt | None = None  # type: ignore[assignment]
    """Problems with a longer prompt are left out and reported. Unset: only those that fill the model's context."""


class EndpointConfig(Section):
    url: str | None = None
    """The base address of an OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`. Unset: none is used."""
    key_variable: str | None = None
    """The environment variable that holds the key. Unset: `SELFCAST_API_KEY`, or for OpenAI `OPENAI_API_KEY`."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 16
    """How many requests are open at once. Each is for one rollout."""
    retries: NonNegativeInt = 8
    """How often a request that fails for a passing cause is repeated."""
    timeout_seconds: PositiveFloat = 1800.0
    """How long one request may take."""
    options: dict[str, JsonValue] = {}
    """Further fields of each request, such as `{reasoning_effort = "low"}`."""

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        """No message quotes the address, since it may hold a secret."""
        if taken := self.options.keys() & _OWN_FIELDS:
            raise ValueError(f"options cannot hold {min(taken)}, which the evaluation's own settings decide")
        if self.url is None:
            return self
        if any(mark in self.url for mark in "@?#"):
            raise ValueError(
                "the address is stored, so it may hold no user name, password or query: put the key in SELFCAST_API_KEY"
            )
        try:
            parts = urlsplit(self.url)
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address or len(self.url.split()) > 1:
            raise ValueError("the address must be like http://127.0.0.1:8000/v1")
        return self


class EvaluationConfig(Section):
    """The settings of `selfcast eval`."""

    model: ModelLocation
    """A hub name or a folder, or the name that `endpoint` serves it under."""
    data: DataLocations
    """Files, folders, hub data sets, benchmarks and suites. `NAME=PATH` puts a local copy in a benchmark's place."""
    out: Location
    """The evaluation's folder."""
    samples: PositiveInt = 1
    """Rollouts per problem."""
    temperature: NonNegativeFloat = 0.6
    """0 is greedy."""
    top_p: Share = 1.0
    """Nucleus sampling."""
    top_k: NonNegativeInt = 0
    """Draw from only so many likeliest tokens. 0 is off."""
    stop: StopStrings = []
    """A rollout ends once it has written one of these. Unset: as in training."""
    stop_loops: bool = True
    """Cut a rollout off once it has repeated one passage for 2,048 tokens. Unset: as in training, or else on."""
    max_new_tokens: PositiveInt = 16384
    """The limit on a rollout, or less where the model's context ends sooner."""
    limit: PositiveInt | None = None
    """Take only the first so many problems of each data set."""
    seed: NonNegativeInt = 0
    """Fixes all sampling."""
    like: Location | None = None
    """A trained model or an evaluation whose settings are the defaults, or `none`. Unset: the model itself."""
    default_grader: Grader | None = None
    """The grader of the problems that need no other, while `reward.grader` is unset. Unset: as in training."""

    dataset: DatasetConfig = DatasetConfig()
    prompt: EvaluationPromptConfig = EvaluationPromptConfig()
    reward: RewardConfig = RewardConfig()
    tools: ToolsConfig = ToolsConfig()
    sampler: SamplerConfig = SamplerConfig()
    compute: ComputeConfig = ComputeConfig()
    endpoint: EndpointConfig = EndpointConfig()


class DataCheckConfig(Section):
    """The settings of `selfcast data check`."""

    data: DataLocation
    against: DataLocations = []
    model: ModelLocation | None = None
    dataset: DatasetConfig = DatasetConfig()
    prompt: PromptConfig = PromptConfig()
    reward: RewardConfig = RewardConfig()
