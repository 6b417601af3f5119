"""Which engine samples."""

from typing import Literal

from selfcast.config.section import Section


class SamplerConfig(Section):
    engine: Literal["embedded", "vllm", "vllm-server"] = "embedded"
    """The built-in sampler, vLLM in each training process, or a vLLM server that you run."""
