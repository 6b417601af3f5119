import os
import signal
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # tests use local models only
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
import torch
from tiny import make_model, write_jsonl

torch.set_num_threads(1)  # tiny models only lose from more
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def settings(llama, tmp_path):
    """A run of a few tiny steps."""
    rows = [{"problem": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(10)]
    return {
        "model": llama,
        "data": write_jsonl(tmp_path / "data.jsonl", rows),
        "out": str(tmp_path / "run"),
        "method": "grpo",
        "steps": 2,
        "problems_per_step": 3,
        "samples": 4,
        "max_new_tokens": 6,
        "lr": 1e-3,
        "compute": {"device": "cpu", "precision": "fp32"},
    }


@pytest.fixture(scope="session")
def real_data():
    """A folder of public benchmark files, which are not part of the project."""
    folder = os.environ.get("SELFCAST_TEST_DATA")
    if not folder:
        pytest.skip("SELFCAST_TEST_DATA is not set")
    return Path(folder)
