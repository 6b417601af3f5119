"""A vLLM server on one CPU thread, for benchmarks and tests."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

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

    def __init__(self, model: str, log: Path, python: Sequence[str] = (sys.executable,), cache_mb: int = 64) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model, self.log, self.url = model, log, f"http://127.0.0.1:{self.port}"
        self._python, self._cache_bytes = python, cache_mb << 20
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self.process and self.process.poll() is None:
            return
        command = [*self._python, "-m", "vllm.entrypoints.openai.api_server", "--model", self.model]
        command += f"--host 127.0.0.1 --port {self.port} {SERVER_OPTIONS} --dtype float32 --enforce-eager".split()
        command += ["--no-enable-chunked-prefill"]
        command += ["--max-model-len", "4096", "--kv-cache-memory-bytes", str(self._cache_bytes)]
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

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        if self.process and self.process.returncode is None:
            self.send(signal.SIGKILL)
            self.process.wait()
