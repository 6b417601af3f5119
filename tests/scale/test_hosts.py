"""Two hosts, as network namespaces joined by a virtual cable, each with a torchrun of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from processes import ENVIRONMENT, kill_tree, started, wait_for, write_config
from test_training import SHORT_FORECASTS
from tiny import load_plain, read_jsonl

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation; the namespaces have no other route


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    names = [f"selfcast-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextmanager
def training(hosts, *arguments):
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started(
                    [
                        *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
                        *("--nnodes=2", f"--node-rank={index}", f"--master-addr={ADDRESSES[0]}"),
                        *(f"--local-addr={ADDRESSES[index]}", "-m", "selfcast", "train", *arguments),
                    ],
                    env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "cable"},
                )
            )
            for index, host in enumerate(hosts)
        ]


@pytest.mark.parametrize(
    ("method", "fault", "survivor"),
    [("selfcast", "killed", 0), ("mapr-efficient", "killed", 1), ("selfcast", "unplugged", 0)],
)
def test_a_lost_host_stops_the_other_and_a_restart_resumes(settings, hosts, method, fault, survivor):
    out = Path(settings["out"])
    config = write_config(
        settings
        | {
            "method": method,
            "forecast": SHORT_FORECASTS,
            "steering": {"after_step": 1},
            "instant": {"trust_at": -100.0},
            "checkpoint": {"every": 3},
            "compute": {"precision": "bf16", "timeout_seconds": 20, "reshard": method != "selfcast"},
        }
    )
    with training(hosts, config, "--steps", 100_000) as processes:
        wait_for((out / "checkpoints/step-000003").exists, *processes)
        if fault == "killed":
            kill_tree(processes[1 - survivor])
        else:
            ip("-n", hosts[1], "link", "set", "cable", "down")
        output = processes[survivor].communicate(timeout=120)[0]
    assert processes[survivor].returncode and f"Error: rank {survivor} lost contact with another rank" in output, output
    ip("-n", hosts[1], "link", "set", "cable", "up")

    steps = read_jsonl(out / "metrics.jsonl")[-1]["step"] + 2
    with training(hosts, config, "--steps", steps) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert "Resuming after step" in outputs[0]
    metrics = read_jsonl(out / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(steps + 1))
    assert metrics[-1]["trusted"] if method == "selfcast" else "gated_share" in metrics[-1]
    assert any(line.get("grad_norm") for line in metrics) and load_plain(out / "final")
