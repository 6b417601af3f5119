"""Running selfcast as a user does, in processes of its own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import tomli_w

SELFCAST = [sys.executable, "-m", "selfcast"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
COIN = "def reward(response, gold):\n    return len(response) % 2\n"


def write_config(settings, reward=COIN):
    """A config file beside the run folder, with a reward function from source text."""
    out = Path(settings["out"])
    function = out.with_name("reward.py")
    function.write_text(reward)
    settings = settings | {"reward": settings.get("reward", {}) | {"function": f"{function}:reward"}}
    out.with_suffix(".toml").write_text(tomli_w.dumps(settings))
    return str(out.with_suffix(".toml"))


@contextmanager
def started(command, **options):
    """The process, with both streams in `stdout`. It and its descendants end with the block."""
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


def kill_tree(process):
    for one in [psutil.Process(process.pid), *descendants(process)]:
        try:
            one.kill()
        except psutil.NoSuchProcess:
            continue


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def run(command, **options):
    with started(command, **options) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def wait_for(condition, *processes, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def have_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))
