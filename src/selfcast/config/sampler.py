"""What rollouts are drawn from, and which engine draws them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from selfcast.config.section import Location, Section, Share

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(
        lambda given: [given] if isinstance(given, str) else list(given) if isinstance(given, tuple) else given
    ),
]


class SamplingConfig(Section):
    temperature: PositiveFloat = 1.0
    """Used by the sampler and the learner alike."""
    top_p: Share = 1.0
    """Nucleus sampling; the learner renormalises in the same way."""
    top_k: NonNegativeInt = 0
    """Draw from only so many of the likeliest tokens, before `top_p`; the learner does likewise. 0 is off."""
    stop: StopStrings = []
    """A rollout ends once it has written one of these strings, which stays in its text. In evaluation too."""
    stop_loops: bool = True
    """Cut a rollout off once it has repeated one passage for 2,048 tokens. In evaluation too."""


class SamplerConfig(Section):
    engine: Literal["auto", "embedded", "vllm", "vllm-server"] = "auto"
    """The built-in sampler, vLLM in each training process, or your vLLM server. `auto` [chooses](vllm.md)."""
    carry_steps: NonNegativeInt = 0
    """The longest rollouts [go on](long-responses.md) in up to so many later steps, rather than keep one waiting."""
    ahead: bool = False
    """Sample each step with the weights from before the last update, so that a `vllm-server` works during it."""
    rounded: bool = False
    """`embedded`, on CPU in fp32: sample training's solutions [in 16 bits](performance.md#cpu-kernels)."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.8
    """`vllm`: the share that it takes, while it samples, of the GPU memory that the training state leaves."""
    eager: bool = False
    """`vllm`: skip compilation and CUDA graphs, to start sooner and sample more slowly. Always so on CPU."""
    url: Annotated[str, Field(pattern=r"^https?://[^/?#\s]+(/[^?#\s]*)?$")] = "http://127.0.0.1:8000"
    """`vllm-server`: its address, without `/v1`."""
    weights_folder: Location | None = None
    """`vllm-server`: where weights are handed over; it must see the same path. Unset: in the run folder."""
    concurrency: PositiveInt = 256
    """`vllm-server`: rollouts that each rank has open at once."""
    timeout_seconds: PositiveFloat = 600.0
    """`vllm-server`: the run stops after this many seconds without an answer."""
    retries: NonNegativeInt = 3
    """`vllm-server`: how often a request is repeated after a lost connection, with pauses of 1, 2, 4, ... s."""

    @property
    def is_embedded(self) -> bool:
        """`auto` is replaced by `vllm` where that is chosen."""
        return self.engine in ("auto", "embedded")
