import json
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from calling_model import make_calling_model
from processes import ENVIRONMENT, SELFCAST, descendants, have_ended, run, started, wait_for, write_config
from safetensors.torch import load_file
from sharded_updates import updates
from test_learner import make_examples, relative_error
from test_tools_commands import GAME
from test_training import SHORT_FORECASTS
from tiny import make_model, read_jsonl, without_times

import selfcast
from selfcast.config.loading import load_config

EXAMPLES = [replace(one, sampler_logprobs=[-6.0] * len(one.response)) for one in make_examples()]
GROUPED = [replace(one, group=len(one.prompt)) for one in EXAMPLES]
CASES = {
    "plain": ("llama", {}, EXAMPLES, torch.float32),
    "one rank is empty": ("llama", {}, [EXAMPLES[0], replace(EXAMPLES[1], advantage=0.0)], torch.float32),
    "kl and two updates": ("qwen3", {"loss": {"kl": 0.3, "updates": 2}}, EXAMPLES, torch.float32),
    "kl with an empty rank": ("qwen3", {"loss": {"kl": 0.3, "updates": 2}}, EXAMPLES[:1], torch.float32),
    "gspo on mini-batches": ("llama", {"loss": {"function": "gspo", "mini_batches": 2}}, GROUPED, torch.float32),
    "cispo on mini-batches with kl": (
        "qwen3",
        {"loss": {"function": "cispo", "mini_batches": 2, "updates": 2, "kl": 0.3}},
        GROUPED,
        torch.float32,
    ),
    "mini-batches with an empty rank": ("gpt2", {"loss": {"mini_batches": 5}}, EXAMPLES[:2], torch.float32),
    "a user's loss with lora": (
        "llama",
        {"lora": {"rank": 3}, "loss": {"function": "drawn_to_the_mean", "mini_batches": 2}},
        GROUPED,
        torch.float32,
    ),
    "general path": ("gpt2", {}, EXAMPLES, torch.float32),
    "lora": ("llama", {"lora": {"rank": 3}}, EXAMPLES, torch.float32),
    "bf16": ("llama", {}, EXAMPLES, torch.bfloat16),
    "lora in bf16": ("qwen3", {"lora": {"rank": 3}, "loss": {"kl": 0.1}}, EXAMPLES, torch.bfloat16),
}


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    models = {
        name: make_model(folder / name, name, initializer_range=0.05, tie_word_embeddings=name != "qwen3")
        for name in ("llama", "qwen3", "gpt2")
    }
    cases = {
        # 140 tokens give the ranks different numbers of passes, and the longest example has its layers recomputed.
        (name, reshard): (
            settings | {"model": models[model], "compute": {"reshard": reshard, "micro_batch_tokens": 140}},
            *rest,
        )
        for name, (model, settings, *rest) in CASES.items()
        for reshard in (False, True)
    }
    torch.save(cases, folder / "cases")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(
        [
            *torchrun,
            "--nproc-per-node=2",
            Path(__file__).with_name("sharded_updates.py"),
            folder / "cases",
            folder / "out",
        ]
    )
    return cases, torch.load(folder / "out")


@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_make_the_update_of_one(on_two_ranks, name, reshard):
    case, two = (part[name, reshard] for part in on_two_ranks)
    one, tolerance = updates(*case), 1e-5 if case[-1] == torch.float32 else 0.02
    errors = [relative_error(*pair) for pair in zip(two["gradients"], one["gradients"], strict=True)]
    print(f"{name}: first gradient {errors[0]:.1e}, weights {relative_error(two['change'], one['change']):.1e}")
    assert errors[0] < tolerance and max(errors) < 10 * tolerance
    assert relative_error(two["change"], one["change"]) < max(1e-3, 5 * tolerance)
    assert two["updates"][0] == pytest.approx(one["updates"][0], rel=tolerance)


def test_a_loss_that_fails_on_one_rank_stops_both(on_two_ranks):
    told = [message.split(",")[0] for message in on_two_ranks[1]["errors"]]
    assert told == ["on rank 1: the loss function fails_on_rank_one returned None"] * 4


@pytest.fixture
def forecasting(settings):
    """Choosing, forecasts, cloning and evaluation, all within a few steps."""
    return settings | {
        "method": "selfcast",
        "steps": 6,
        "problems_per_step": 4,
        "forecast": SHORT_FORECASTS | {"every": 1, "share": 1.0},
        "instant": {"trust_at": -100.0},
        "cloning": {"buffer": 5, "updates": 1, "numbers_alone": True},
        "eval": {"every": 3},
        "checkpoint": {"every": 3},
        "lr": 1e-4,
    }


def assert_same_run(first, second):
    lines, others = (without_times(read_jsonl(Path(folder, "metrics.jsonl"))) for folder in (first, second))
    assert any(line.get("trusted") for line in lines) and any(line.get("cloned") for line in lines)
    assert lines == [pytest.approx(line, rel=1e-2, abs=1e-4) for line in others]
    weights, expected = (load_file(Path(folder, "final/model.safetensors")) for folder in (first, second))
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_three(forecasting, tmp_path):
    config, out = write_config(forecasting), Path(forecasting["out"])
    output = run([*SELFCAST, "train", config, "--nproc", 2])
    assert output.count("step 6/6") == 1 and "on 2 ranks" in output
    run([*SELFCAST, "train", config, "--out", tmp_path / "alone"])
    assert_same_run(out, tmp_path / "alone")
    for count in (1, 3):
        copy = shutil.copytree(out, tmp_path / f"on-{count}", ignore=shutil.ignore_patterns("step-000006", "final"))
        resharding = ["--set", "compute.reshard=true"]
        assert "Resuming after step 3" in run(
            [*SELFCAST, "train", config, "--out", copy, "--nproc", count, *resharding]
        )
        assert_same_run(copy, out)


def test_a_run_in_an_environment_on_two_ranks_is_that_of_one(settings, tmp_path):
    (game := tmp_path / "game.py").write_text(GAME)
    settings |= {"model": make_calling_model(tmp_path / "caller"), "max_new_tokens": 120, "method": "selfcast"}
    settings |= {"tools": {"environment": f"{game}:Game", "max_turns": 3}, "reward": {"judge": "environment"}}
    config = write_config(settings | {"forecast": {"reasoning_tokens": 2, "max_notions": 1}, "lr": 1e-5})
    run([*SELFCAST, "train", config, "--nproc", 2])
    alone = selfcast.train(load_config(config, {"out": tmp_path / "alone"})).metrics
    lines = without_times(read_jsonl(Path(settings["out"], "metrics.jsonl")))
    assert lines == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in without_times(alone)]
    assert lines[-1]["tool_calls"] > 10 and any("meta_reward" in line for line in lines)


def test_ranks_listen_on_loopback_only_and_save_when_told_to_stop(settings):
    out, endless = Path(settings["out"]), settings | {"steps": 100_000, "checkpoint": {"every": 0}}
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "GLOO_SOCKET_IFNAME"}
    with started([*SELFCAST, "train", write_config(endless), "--nproc", 2], env=environment) as process:
        wait_for((out / "rollouts/step-000003.jsonl.gz").exists, process)
        workers = descendants(process)
        sockets = [one for worker in workers for one in worker.net_connections() if one.status == psutil.CONN_LISTEN]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        process.terminate()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in output
    [checkpoint] = (out / "checkpoints").iterdir()
    assert checkpoint.name == f"step-{read_jsonl(out / 'metrics.jsonl')[-1]['step']:06d}"
    wait_for(lambda: have_ended(workers), seconds=10)


def test_an_error_on_one_rank_is_told_once(settings):
    reward = "import os\ndef reward(response, gold):\n    return 'text' if os.environ['RANK'] == '1' else 0"
    with started([*SELFCAST, "train", write_config(settings, reward), "--nproc", 2]) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and output.count("Error: on rank 1: the reward function") == 1
    assert "Traceback" not in output


NOTICING = """
import traceback
async def reward(response, gold, log_metric):
    log_metric("early", any(frame.name == "interlude" for frame in traceback.extract_stack()))
    return len(response) % 3
"""


def test_each_rank_rewards_while_it_samples_and_the_run_stays_the_same(settings, tmp_path):
    brief = make_model(tmp_path / "brief", ends=range(410, 430))
    settings |= {"model": brief, "problems_per_step": 6, "samples": 2, "max_new_tokens": 96}
    command = [*SELFCAST, "train", write_config(settings, NOTICING), "--nproc", 2]
    run([*command, "--out", tmp_path / "early", "--set", 'reward.threaded=["reward"]'])
    run([*command, "--out", tmp_path / "late", "--set", "reward.concurrency=1"])
    early, late = (without_times(read_jsonl(tmp_path / name / "metrics.jsonl")) for name in ("early", "late"))
    assert all(line.pop("early") > 0 == other.pop("early") for line, other in zip(early[1:], late[1:], strict=True))
    assert early == late
    weights = [(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("early", "late")]
    assert weights[0] == weights[1]


def test_an_evaluation_on_two_ranks_is_that_of_one(settings, tmp_path):
    command = ["eval", settings["model"], "--data", settings["data"], "--samples", 3, "--max-new-tokens", 5, "--json"]
    printed = run([*SELFCAST, *command, "--set", "compute.precision=fp32", "--nproc", 2, "--out", tmp_path / "two"])
    alone = selfcast.evaluate(
        settings["model"],
        settings["data"],
        tmp_path / "one",
        samples=3,
        max_new_tokens=5,
        compute={"precision": "fp32"},
    )
    assert json.loads(printed) == alone
    assert read_jsonl(tmp_path / "two/responses/data.jsonl") == read_jsonl(tmp_path / "one/responses/data.jsonl")
