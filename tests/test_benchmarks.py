"""The benchmarks reach inside the package, so a change there can break them unseen."""

import sys

import pytest

from benchmarks.measure import run_process
from benchmarks.scripted_model import write_scripted_model
from benchmarks.workers import selfcast_sampling, selfcast_step
from benchmarks.workloads import Workload
from selfcast.learning.learner import Learner
from selfcast.sampling.embedded import EmbeddedSampler


@pytest.fixture(autouse=True)
def unwrapped(monkeypatch):
    for owner, method in ((EmbeddedSampler, "poll"), (Learner, "reinforce"), (Learner, "imitate")):
        monkeypatch.setattr(owner, method, getattr(owner, method))  # the worker wraps these


def test_the_step_worker_counts_each_timed_token(llama, tmp_path):
    job = Workload(llama, problems=2, samples=3, max_new_tokens=5).job(tmp_path)
    result = selfcast_step.work(job | {"unsaved": True})
    assert not [*(tmp_path / "run").glob("checkpoints/*"), *(tmp_path / "run").glob("final")]
    assert len(job["rows"]) == 4
    assert [len(lengths) for lengths in result["lengths"]] == [6, 6]
    assert list(map(sum, result["lengths"])) == result["tokens"] == result["trained_tokens"]


def test_the_scripted_model_calls_its_tool_twice_also_after_an_update(tmp_path):
    template = "{% for one in messages %}{{ one.content }}<|im_end|>{% endfor %}<|im_start|>"
    model = write_scripted_model(tmp_path / "model", 1, template, ["<tool_response>\nNot there yet."])
    settings = {"lr": 1e-9, "tools": {"environment": "benchmarks.environments:Async"}}
    job = Workload(model, problems=1, samples=2, max_new_tokens=256, settings=settings).job(tmp_path)
    result = selfcast_step.work(job | {"unsaved": True})
    assert (result["tool_calls"], result["tool_errors"], result["signal_share"]) == ([4, 4], [0, 0], [1, 1])


def test_the_sampling_worker_fills_each_budget(llama):
    job = {"model": llama, "rounds": [[([5, 6], 3, 2), ([7, 8], 3, 4)]]}
    assert selfcast_sampling.work(job)["tokens"] == [18]


def test_a_contender_that_left_a_fast_path_says_so(capsys):
    run_process([sys.executable, "-c", "print('Loading'); print('Going on without CUDA graphs, which is slower.')"])
    assert capsys.readouterr().out == "  Going on without CUDA graphs, which is slower.\n"
