import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
from test_sampler_contract import make_contract_model

from selfcast.config.sampler import SamplerConfig
from selfcast.sampling.vllm.client import Client

SERVER_OPTIONS = "--enable-scale-out --logprobs-mode processed_logprobs --structured-outputs-config.backend guidance"
SERVER_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer to start
    "OMP_NUM_THREADS": "1",
}


class VllmServer:
    """A real server on a free loopback port."""

    def __init__(self, model, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model, self.log, self.url, self.process = model, log, f"http://127.0.0.1:{self.port}", None

    def start(self):
        if self.process and self.process.poll() is None:
            return
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", self.model]
        command += f"--host 127.0.0.1 --port {self.port} {SERVER_OPTIONS} --dtype float32 --enforce-eager".split()
        command += ["--no-enable-chunked-prefill"]
        command += ["--max-model-len", "4096", "--kv-cache-memory-bytes", str(64 << 20)]
        command += ["--distributed-executor-backend", "uni", "--hf-overrides", '{"tie_word_embeddings": false}']
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | SERVER_VARIABLES, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + 600
        while "Application startup complete" not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-5000:]
            time.sleep(0.2)
        with closing(Client(SamplerConfig(url=self.url))) as client:
            self.first_label = client.call("/weight_info")["weight_version"]

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process and self.process.returncode is None:
            self.send(signal.SIGKILL)
            self.process.wait()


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
