"""The samplers' contract, on vLLM in process and on a server."""

import pytest
from test_sampler_contract import *  # noqa: F403

from selfcast.config.sampler import SamplerConfig


@pytest.fixture(scope="module")
def model(vllm_model):
    return vllm_model


@pytest.fixture(scope="module", params=["vllm", "vllm-server"])
def engine(request, shared_server):
    if request.param == "vllm-server":
        shared_server.start()
    return SamplerConfig(engine=request.param, url=shared_server.url)
