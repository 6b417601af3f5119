"""Opening the sampler that the settings name."""

from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from selfcast.config.evaluation import EvaluationConfig
from selfcast.config.sampler import SamplerConfig
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.models.policy import Policy
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.sampling.protocol import Sampler
from selfcast.sampling.spread import SpreadSampler
from selfcast.sampling.vllm.client import Client
from selfcast.sampling.vllm.local import local_engine
from selfcast.sampling.vllm.sampler import VllmSampler
from selfcast.sampling.vllm.server import ServerEngine
from selfcast.sampling.vllm.server_checks import read_settings


def require_engine(config: SamplerConfig) -> None:
    """Fail before any weights are loaded if the engine is not there."""
    if config.engine == "vllm" and not find_spec("vllm"):
        raise SelfcastError("sampler.engine is vllm, which is not installed: install selfcast with its `vllm` extra")
    if config.engine == "vllm-server":
        with closing(Client(config)) as client:
            read_settings(client)


@contextmanager
def open_sampler(
    policy: Policy, end_tokens: Set[int], config: Config | EvaluationConfig, longest: int, folder: Path
) -> Iterator[Sampler]:
    """The ranks' engines as one sampler. All call it together, once the optimiser has its memory.

    No prompt and its budget have more than `longest` tokens. A server's weights go by way of `folder`.
    """
    settings, cache_tokens = config.sampler, config.compute.cache_tokens
    longest = min(longest, policy.description.context_length or longest)
    if settings.engine == "embedded":
        yield SpreadSampler(EmbeddedSampler(policy, end_tokens, cache_tokens))
    elif settings.engine == "vllm":
        with local_engine(policy, settings, cache_tokens, longest) as engine:
            yield SpreadSampler(VllmSampler(engine, policy, end_tokens, longest))
    else:
        with closing(Client(settings)) as client:
            server = ServerEngine(client, policy, longest, settings.weights_folder, folder / ".handover")
            yield SpreadSampler(VllmSampler(server, policy, end_tokens, longest))
