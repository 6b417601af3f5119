"""Whole runs with vLLM, and what happens when its server fails."""

import os
import signal
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
from calling_model import add, make_calling_model, parity
from processes import SELFCAST, descendants, started, wait_for, write_config
from test_sampler_contract import ENDS, FLOOR, gaps, make_contract_model, sample, uneven_requests
from test_training import SHORT_FORECASTS, coin
from tiny import load_plain, load_policy, make_model, plain_logprobs, read_jsonl, without_times

import selfcast
from selfcast import SelfcastError
from selfcast.config.presets import METHODS
from selfcast.config.sampler import SamplerConfig
from selfcast.learning.learner import Learner
from selfcast.models.distribution import Distribution
from selfcast.sampling.engines import open_sampler
from selfcast.sampling.protocol import Completion, Request
from selfcast.sampling.vllm import local, weights
from selfcast.sampling.vllm import server as server_module
from selfcast.sampling.vllm.client import Client


@pytest.fixture
def settings(settings, tmp_path):
    model = make_model(tmp_path / "model", head_dim=32, tie_word_embeddings=True)
    return settings | {"model": model, "forecast": SHORT_FORECASTS, "eval": {"every": 0}, "lr": 1e-2}


@pytest.fixture(params=["vllm", "vllm-server"])
def engine(request):
    address = {"url": request.getfixturevalue("server").url} if request.param == "vllm-server" else {}
    return {"engine": request.param} | address


@contextmanager
def served(server, tmp_path, model=None, longest=256, **settings):
    config, policy = SamplerConfig(engine="vllm-server", url=server.url, **settings), load_policy(model or server.model)
    with open_sampler(policy, ENDS, config, None, longest, tmp_path) as sampler:
        yield sampler


def without_the_check_before_sampling():
    """As if the server's weights were replaced just after a poll had checked them."""
    return mock.patch.object(server_module.ServerEngine, "load", return_value=False)


def assert_on_policy(metrics, floor=FLOOR):
    updates = [line for line in metrics if line.get("grad_norm")]
    assert len(updates) > 1
    assert max(line["logprob_gap"] for line in updates) < floor


def test_conversations_are_sampled_on_policy(settings, engine, tmp_path):
    settings |= {"model": make_calling_model(tmp_path / "caller", head_dim=32), "sampler": engine, "lr": 1e-3}
    metrics = selfcast.train(settings | {"max_new_tokens": 150, "tools": {"max_turns": 3}}, parity, tools=[add]).metrics
    assert_on_policy(metrics)
    assert metrics[-1]["turns"] > 1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains(settings, engine, method):
    before = dict(os.environ)
    result = selfcast.train(settings | {"method": method, "steps": 3, "sampler": engine}, reward=coin)
    assert_on_policy(result.metrics)
    assert all(line.get("forecast_valid", 1) == 1 for line in result.metrics)
    assert not (result.folder / ".handover").exists()
    assert all(os.environ.get(name) == before.get(name) for name in ("LD_PRELOAD", "RANK", "GLOO_SOCKET_IFNAME"))


def test_lora_trains(settings, engine):
    changes = {"steps": 3, "sampler": engine, "lora": {"rank": 3}}
    assert_on_policy(selfcast.train(settings | changes, reward=coin).metrics)


def test_greedy_evaluation_is_the_embedded_samplers(settings, engine, tmp_path):
    for name, sampler in (("embedded", {}), ("vllm", engine)):
        options = {"temperature": 0.0, "max_new_tokens": 5, "compute": settings["compute"], "sampler": sampler}
        selfcast.evaluate(settings["model"], settings["data"], tmp_path / name, **options)
    assert read_jsonl(tmp_path / "vllm/responses/data.jsonl") == read_jsonl(tmp_path / "embedded/responses/data.jsonl")


def test_two_ranks_train_and_listen_on_loopback_only(settings, engine):
    """With one problem a step, a rank has nothing to sample."""
    changes = {"method": "mapr", "steps": 3, "problems_per_step": 1, "samples": 8, "sampler": engine}
    metrics = Path(settings["out"], "metrics.jsonl")
    with started([*SELFCAST, "train", write_config(settings | changes), "--nproc", 2]) as process:
        wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
        sockets = [one for child in descendants(process) for one in child.net_connections()]
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert_on_policy(read_jsonl(metrics))
    assert load_plain(Path(settings["out"], "final"))


def test_ctrl_c_ends_sampling_in_process_and_the_run_resumes(settings, monkeypatch):
    settings |= {"steps": 3, "sampler": {"engine": "vllm"}}
    steps = []

    def interrupt_in_vllm(metrics):
        from vllm.v1.core.sched.scheduler import Scheduler

        steps.append(metrics)
        patch.setattr(Scheduler, "update_from_output", lambda *_: signal.raise_signal(signal.SIGINT))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        selfcast.train(settings, reward=coin, on_step=interrupt_in_vllm)
    resumed = selfcast.train(settings, reward=coin, on_step=steps.append)
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert_on_policy(resumed.metrics)


def test_the_engine_in_process_refuses_to_sample_without_all_weights(settings, monkeypatch):
    monkeypatch.setattr(local, "weights_for", lambda *arguments: list(weights.weights_for(*arguments))[1:])
    with pytest.raises(SelfcastError, match=r"cannot take this model's weights.*embed_tokens"):
        selfcast.train(settings | {"sampler": {"engine": "vllm"}}, reward=coin)


def test_requests_that_vllm_would_alter_are_refused(server, tmp_path):
    with served(server, tmp_path, longest=20) as sampler:
        with pytest.raises(SelfcastError, match="21 tokens"):
            sample(sampler, [Request([5], 1, 20, (0,))])
        with pytest.raises(SelfcastError, match="temperature"):
            sample(sampler, [], temperature=0.001)


def test_a_server_with_another_model_or_a_short_context_is_refused(server, tmp_path):
    other = make_contract_model(tmp_path / "other", num_hidden_layers=3)
    longer = make_contract_model(tmp_path / "longer", max_position_embeddings=8192)
    with pytest.raises(SelfcastError, match="num_hidden_layers is 2, not 3"), served(server, tmp_path, other):
        pass
    with pytest.raises(SelfcastError, match="--max-model-len 5000"), served(server, tmp_path, longer, longest=5000):
        pass


def test_a_folder_that_the_server_cannot_see_is_named_and_does_no_lasting_harm(server, tmp_path, monkeypatch):
    shared, requests = tmp_path / "shared", uneven_requests()
    shared.mkdir()
    (shared / "notes.txt").write_text("mine")
    monkeypatch.setattr(weights, "_SHARD_BYTES", 50_000)
    with served(server, tmp_path, weights_folder=str(shared)) as sampler:
        with monkeypatch.context() as patch, pytest.raises(SelfcastError, match="must see that folder"):
            patch.setattr(server_module, "write_weights", lambda *_: None)
            sample(sampler, requests)
        assert max(gaps(load_plain(server.model), requests, sample(sampler, requests))) < FLOOR
    assert [path.name for path in shared.iterdir()] == ["notes.txt"]


def test_a_run_never_samples_from_another_runs_weights(server, tmp_path):
    with served(server, tmp_path / "first") as first, served(server, tmp_path / "second") as second:
        sample(first, uneven_requests())
        sample(second, uneven_requests())
        with without_the_check_before_sampling(), pytest.raises(SelfcastError, match="no longer has this run's"):
            sample(first, uneven_requests())
        with pytest.raises(SelfcastError, match="another run"):
            sample(first, uneven_requests())


def test_a_rollout_goes_on_when_its_stream_breaks(server, tmp_path, monkeypatch):
    stream, requests = Client._stream, [Request([5, 6], 3, 4, (0,))]

    async def first_event_only(client, path, response, deliver):
        events = []
        await stream(client, path, response, events.append)
        deliver(events[0])

    monkeypatch.setattr(Client, "_stream", first_event_only)
    with served(server, tmp_path) as sampler:
        groups = sample(sampler, requests)
    assert all(one.stop == "end" or len(one.tokens) == 4 for one in groups[0])
    assert max(gaps(load_plain(server.model), requests, groups)) < FLOOR


def test_a_frozen_server_times_out_and_ctrl_c_does_not_wait_for_it(server, tmp_path):
    with served(server, tmp_path) as sampler:
        sample(sampler, uneven_requests())
        server.send(signal.SIGSTOP)
        try:
            hasty = Client(SamplerConfig(url=server.url, timeout_seconds=0.3))
            with closing(hasty), pytest.raises(SelfcastError, match=r"no answer for 0\.3 s"):
                hasty.call("/weight_info")
            threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                sample(sampler, uneven_requests())
        finally:
            server.send(signal.SIGCONT)


def test_a_server_that_dies_mid_step_loses_no_checkpoint(settings, server, tmp_path):
    engine = {"engine": "vllm-server", "url": server.url, "retries": 1}
    settings |= {"steps": 4, "sampler": engine, "checkpoint": {"every": 1}}
    whole = selfcast.train(settings | {"out": str(tmp_path / "whole")}, reward=coin)
    add, steps, killer = server_module.ServerEngine.add, [], threading.Timer(0.3, server.kill)

    def dying(*arguments):
        if len(steps) == 2 and not killer.ident:
            server.send(signal.SIGSTOP)  # so that the requests are open when it dies
            killer.start()
        add(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SelfcastError, match=r"lost the vLLM server.*resumes"):
        patch.setattr(server_module.ServerEngine, "add", dying)
        selfcast.train(settings, reward=coin, on_step=steps.append)
    assert max(Path(settings["out"], "checkpoints").glob("step-*")).name.startswith("step-000002")
    with pytest.raises(SelfcastError, match="cannot reach"):
        selfcast.train(settings, reward=coin)

    server.start()
    resumed = selfcast.train(settings, reward=coin)
    assert_on_policy(resumed.metrics)
    assert without_times(resumed.metrics) == [pytest.approx(line, abs=1e-4) for line in without_times(whole.metrics)]


def test_a_server_that_is_back_on_its_first_weights_gets_ours_again(server, tmp_path):
    """Puts it in the state that a restart leaves, without the wait."""
    other, requests = make_contract_model(tmp_path / "other", initializer_range=0.1), uneven_requests()
    with served(server, tmp_path, other) as sampler, closing(Client(SamplerConfig(url=server.url))) as client:

        def restart():
            client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": server.model}})
            client.call("/update_weight_version", {"new_version": server.first_label})

        sample(sampler, requests)
        restart()
        with without_the_check_before_sampling(), pytest.raises(SelfcastError, match="restarted"):
            sample(sampler, requests)
        assert max(gaps(load_plain(other), requests, sample(sampler, requests))) < FLOOR
        sampler.submit(requests, Distribution())
        sampler.poll(max_steps=1)
        restart()
        with pytest.raises(SelfcastError, match="restarted"):  # the label of its tokens so far is unknown
            sampler.poll()


def test_a_server_samples_the_next_step_during_the_update(settings, server, monkeypatch, batches):
    engines, open_jobs = [], []
    begin, reinforce = server_module.ServerEngine.__init__, Learner.reinforce
    monkeypatch.setattr(server_module.ServerEngine, "__init__", lambda *own: engines.append(own[0]) or begin(*own))

    def update(*arguments):
        jobs = engines[0]._jobs.values()
        open_jobs.append(len(jobs))
        wait_for(lambda: all(job.exchange.task.done() for job in jobs))
        return reinforce(*arguments)

    monkeypatch.setattr(Learner, "reinforce", update)
    sampler = {"engine": "vllm-server", "url": server.url, "ahead": True}
    metrics = selfcast.train(settings | {"steps": 3, "sampler": sampler}, reward=coin).metrics
    assert open_jobs == [12, 12, 0]
    assert metrics[0]["logprob_gap"] < FLOOR < metrics[1]["logprob_gap"]
    start = load_plain(settings["model"])
    for one in batches[1]:
        expected = plain_logprobs(start, one.prompt, Completion(one.response, (), "end"))
        assert one.sampler_logprobs == pytest.approx(expected, abs=FLOOR)
