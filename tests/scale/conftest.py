import pytest
from test_sampler_contract import make_contract_model

from benchmarks.vllm_server import VllmServer


@pytest.fixture(scope="session")
def vllm_model(tmp_path_factory):
    return make_contract_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def shared_server(vllm_model, tmp_path_factory):
    server = VllmServer(vllm_model, tmp_path_factory.mktemp("server") / "log")
    yield server
    server.kill()


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server
