"""Steering a run: its learning rate, its sampling, stopping it, and what it keeps and says on the way."""

import gzip
import json
import logging
import shutil
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from statistics import stdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made_up_runs import charts_of, make_run, make_scored_run, words_of
from processes import run as run_process
from tiny import CHAT_TEMPLATE, make_config, make_tokenizer, read_jsonl, without_times
from transformers import GenerationConfig, get_scheduler
from typer.testing import CliRunner

import selfcast
from selfcast import SelfcastError, progress
from selfcast.api import TrainResult
from selfcast.cli import training_display
from selfcast.cli.app import app
from selfcast.config.loading import load_config
from selfcast.learning.optimizer import learning_rate
from selfcast.models.description import ModelDescription
from selfcast.rollouts.values import Group, Plan, Trajectory
from selfcast.runs.checkpoints import saved_steps
from selfcast.runs.folder import RunFolder
from selfcast.runs.measures import best_step, meaningful
from selfcast.training import loop, saving
from selfcast.training.defaults import adapted, usual_rate
from selfcast.training.recording import evaluation_metrics

ANY = {"model": "-", "data": "-"}


def coin(response, gold):
    return len(response) % 2


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def rates(result):
    return [line["lr"] for line in result.metrics if line["step"]]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (10, 0), (10, 3), (4, 3), (3, 3), (2, 5)])
def test_a_schedule_is_that_of_transformers_after_the_warm_up_and_never_zero(schedule, steps, warmup):
    config = load_config(ANY | {"lr": 0.5, "steps": steps, "optimizer": {"schedule": schedule, "warmup_steps": warmup}})
    theirs = get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)]), warmup, steps).lr_lambdas[0]
    expected = [0.5 * ((at + 1) / warmup if at < warmup else theirs(at)) for at in range(steps)]
    assert [learning_rate(config, step + 1) for step in range(steps)] == pytest.approx(expected) and all(expected)


def test_a_changed_learning_rate_is_recorded_and_needs_steps_to_go(settings, caplog):
    settings |= {"eval": {"every": 0}, "optimizer": {"schedule": "linear"}}
    folder = selfcast.train(settings, coin).folder
    with pytest.raises(SelfcastError, match=r"lr was 0.001 and is now 0.002.*raise --steps"):
        selfcast.train(settings | {"lr": 2e-3}, coin)
    assert "learning rate changes" not in caplog.text
    settings |= {"lr": 2e-3, "steps": 4}
    assert rates(selfcast.train(settings, coin)) == pytest.approx([1e-3, 5e-4, 1e-3, 5e-4])
    del settings["lr"], settings["max_new_tokens"]  # The stored values stand in.
    selfcast.train(settings, coin)
    assert json.loads((folder / "run.json").read_text())["edits"] == [
        {"after_step": 2, "changed": "steps", "from": 2, "to": 4},
        {"after_step": 2, "changed": "lr", "from": 1e-3, "to": 2e-3},
    ]
    assert caplog.text.count("learning rate changes after step 2") == 1


def test_a_run_of_format_1_resumes_under_its_stored_values(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", tmp_path / "stored"))
    stored = load_config("run/config.toml")
    command = stored.model_dump(exclude={"lr", "max_new_tokens"}, exclude_unset=True) | {"steps": stored.steps + 1}
    assert rates(selfcast.train(command))[-1] == stored.lr
    assert load_config("run/config.toml").max_new_tokens == stored.max_new_tokens
    assert json.loads(Path("run/run.json").read_text())["edits"] == []


def test_the_learner_scores_what_top_k_and_stop_strings_left(settings):
    sampling = {"top_k": 30, "top_p": 0.9, "stop": list("aeiou")}
    result = selfcast.train(settings | {"steps": 1, "max_new_tokens": 60, "sampling": sampling}, coin)
    lines = gzip.decompress((result.folder / "rollouts/step-000001.jsonl.gz").read_bytes()).splitlines()
    groups = list(map(json.loads, lines))
    rollouts = [one for group in groups for one in group["solutions"]]
    assert all(one["stop"] == "end" and set("aeiou").isdisjoint(one["text"][:-1]) for one in rollouts)
    last = result.metrics[-1]
    assert last["trained_tokens"] == sum(one["tokens"] for own in groups if own["signal"] for one in own["solutions"])
    assert last["logprob_gap"] < 1e-4 and last["entropy"] < np.log(30)
    assert last["eval_cut_off_share"] == last["cut_off_share"] == 0 and last["eval_length"] < 20


@pytest.mark.parametrize(("step", "reply"), [(0, True), (1, np.True_), (2, torch.tensor(True))])
def test_a_callback_stops_the_run_and_the_same_call_resumes_it(settings, tmp_path, step, reply):
    settings |= {"steps": 3}
    unbroken = selfcast.train(settings | {"out": str(tmp_path / "unbroken")}, coin)
    stopped = selfcast.train(settings, coin, lambda metrics: metrics["step"] == step and reply)
    folder = RunFolder(stopped.folder)
    assert [stopped.metrics[-1]["step"], folder.final_step, *saved_steps(folder.checkpoints)] == [step] * 3
    assert weights(stopped.model) == weights(selfcast.export(folder.path, tmp_path / "export"))
    accidents = [1, "True", torch.ones(2, dtype=torch.bool), {"step": 1}]
    resumed = selfcast.train(settings, coin, lambda metrics: accidents[metrics["step"]])
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)
    assert weights(resumed.model) == weights(unbroken.model)


@pytest.mark.parametrize(("step", "error"), [(0, KeyError), (1, KeyError), (1, SystemExit), (1, KeyboardInterrupt)])
def test_an_exception_in_a_callback_saves_what_was_trained_and_propagates(settings, step, error):
    def fail(metrics):
        if metrics["step"] == step:
            raise error("mine")

    with pytest.raises(error, match="mine"):
        selfcast.train(settings, coin, fail)
    assert saved_steps(Path(settings["out"], "checkpoints")) == [1] * step


ON_TWO_RANKS = """
import json, sys, selfcast
from selfcast.distributed.environment import process_index
from selfcast.distributed.spawning import run_processes

def work():
    settings, coin = json.loads(sys.argv[1]), lambda response, gold: len(response) % 2
    result = selfcast.train(settings, coin, lambda metrics: metrics["step"] == 2)
    print(f"rank {process_index()} stopped at {result.metrics[-1]['step']}", flush=True)
    try:
        selfcast.train(settings, coin, lambda metrics: 1 / 0)
    except Exception as error:
        print(f"rank {process_index()} got {type(error).__name__}", flush=True)

if __name__ == "__main__":
    run_processes(work, 2)
"""


def test_two_ranks_stop_and_save_together(settings, tmp_path):
    (tmp_path / "script.py").write_text(ON_TWO_RANKS)
    settings |= {"steps": 9, "eval": {"every": 1}, "checkpoint": {"minutes": 1e-9, "keep": 9}}
    printed = run_process([sys.executable, tmp_path / "script.py", json.dumps(settings)])
    for words in ("0 stopped at 2", "1 stopped at 2", "0 got ZeroDivisionError", "1 got SelfcastError"):
        assert f"rank {words}" in printed
    folder = RunFolder(Path(settings["out"]))
    assert (folder.final_step, saved_steps(folder.checkpoints), len(saved_steps(folder.best))) == (2, [1, 2, 3], 1)


class Killed(BaseException):
    """Nothing is saved on its way out."""


def kill(*_):
    raise Killed


@pytest.fixture
def scores(settings, monkeypatch):
    """The held-out accuracy of each step, which a test may change."""
    scores, evaluate = [0.1, 0.2, 0.5, 0.3, 0.5, 0.0], loop.Trainer.evaluate
    settings |= {"steps": 5, "eval": {"every": 1}, "checkpoint": {"every": 0, "keep": 1}}

    def scripted(self, **options):
        score = scores[self.recorder.step]
        return evaluate(self, **options) | {"eval_accuracy": kill() if score is None else score, "eval_reward": 0}

    monkeypatch.setattr(loop.Trainer, "evaluate", scripted)
    return scores


def test_the_peak_of_a_run_that_collapsed_is_exported(settings, scores, tmp_path, caplog):
    peak = selfcast.train(settings | {"steps": 2, "out": str(tmp_path / "short")}, coin).model
    run = selfcast.train(settings, coin)
    assert saved_steps(run.folder / "best") == [2] and weights(run.model) != weights(peak)
    for name, flags in {"best": ["--best"], "step": ["--step", "2"]}.items():
        assert (
            CliRunner().invoke(app, ["export", str(run.folder), "--out", str(tmp_path / name), *flags]).exit_code == 0
        )
        assert weights(tmp_path / name) == weights(peak)
    with pytest.raises(SelfcastError, match="not both"):
        selfcast.export(run.folder, tmp_path / "both", 2, best=True)
    shutil.rmtree(run.folder / "best")
    assert weights(selfcast.export(run.folder, tmp_path / "rest", best=True)) == weights(run.model)
    assert "Step 2 was the best, but its weights were not kept" in caplog.text


def test_the_best_step_outlasts_a_better_one_that_a_kill_takes_back(settings, scores):
    settings["checkpoint"]["every"], scores[:] = 2, [0.1, 0.6, 0.2, 0.9, None, 0.2]
    with pytest.raises(Killed):
        selfcast.train(settings, coin)
    assert saved_steps(Path(settings["out"], "best")) == [1, 3]
    scores[3:5] = 0.2, 0.2
    assert saved_steps(selfcast.train(settings, coin).folder / "best") == [1]


def test_a_kill_between_a_checkpoint_and_its_best_weights_loses_nothing(settings, scores, monkeypatch):
    settings["checkpoint"]["every"], only_weights = 2, saving.only_weights
    with monkeypatch.context() as patch, pytest.raises(Killed):
        saved = Path(settings["out"], "checkpoints")
        patch.setattr(saving, "only_weights", lambda state: kill() if saved.exists() else only_weights(state))
        selfcast.train(settings, coin)
    assert saved_steps(selfcast.train(settings, coin).folder / "best") == [2]


@pytest.mark.parametrize(
    ("changes", "message"), [({"eval": {"every": 0}}, "no graded evaluation"), ({"checkpoint": {"best": False}}, None)]
)
def test_without_evaluations_or_when_told_so_no_best_weights_are_kept(settings, tmp_path, changes, message):
    folder = selfcast.train(settings | changes, coin).folder
    assert not (folder / "best").exists()
    if message:
        with pytest.raises(SelfcastError, match=message):
            selfcast.export(folder, tmp_path / "out", best=True)


@pytest.mark.parametrize(
    ("figures", "best"),
    [
        ([(0.1, 9), (0.5, 1), (0.4, 5)], 1),
        ([(0, -3), (0, -1), (0, -2)], 1),
        ([(0.9, 1), (None, 2), (None, 3)], 2),
        ([(0.5, 1), (0.5, 1), (0.5, 1)], 0),
    ],
)
def test_accuracy_decides_where_it_is_known_and_then_reward(figures, best):
    history = [
        {"step": step, "eval_reward": reward} | ({} if accuracy is None else {"eval_accuracy": accuracy})
        for step, (accuracy, reward) in enumerate(figures)
    ]
    assert best_step(history, load_config(ANY)) == best


@pytest.mark.parametrize(("minutes", "expected"), [(1, [7]), (12, [2, 4, 6, 7]), (45, [1, 2, 3, 4, 5, 6, 7])])
def test_no_more_than_half_an_hour_goes_unsaved_unless_one_step_takes_longer(settings, monkeypatch, minutes, expected):
    now = [0.0]
    monkeypatch.setattr(saving, "monotonic", lambda: now[0])

    def slow(completions):
        now[0] += 60 * minutes
        return [0] * len(completions)

    folder = selfcast.train(settings | {"steps": 7, "eval": {"every": 0}, "checkpoint": {"keep": 9}}, slow).folder
    assert saved_steps(folder / "checkpoints") == expected


def test_a_slow_phase_is_logged_only_for_a_caller_who_asks(settings, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LONGEST_SILENCE", 0.01)

    def slow(completions):
        time.sleep(0.1)
        return [0] * len(completions)

    selfcast.train(settings | {"steps": 1}, slow)
    assert "rewarding" not in caplog.text
    threads = set(threading.enumerate())
    with caplog.at_level(logging.INFO, "selfcast"):
        selfcast.train(settings, slow)
    assert "... rewarding (1 of 2 steps done, 0m00s left)" in caplog.text
    assert "... evaluating, rewarding" in caplog.text and set(threading.enumerate()) <= threads


def test_the_time_left_follows_the_share_done_or_the_last_such_phase(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    with progress.watching("idle", look=lambda _: None) as watch, caplog.at_level(logging.INFO, "selfcast"):
        with progress.phase("update"):
            for item in progress.counted(range(4)):
                assert item != 1 or watch.activity() == "update: 25% in 0m10s, about 0m30s to go"
                now[0] += 10
        with progress.phase("update"):
            now[0] += 15
            assert watch.activity() == "update: 0m15s so far, about 0m25s to go"
            for _ in range(3600):
                now[0] += 1
                watch.log_if_silent()
    assert 60 < len(caplog.records) < 90


def describe(template=CHAT_TEMPLATE, **sizes):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = template
    config = make_config("llama", **{"max_position_embeddings": 32768} | sizes)
    return ModelDescription("model", config, tokenizer, GenerationConfig())


def adapt(description, **settings):
    config = load_config(ANY | settings)
    return adapted(config, description)


def test_an_unset_learning_rate_follows_the_size_and_lora_and_a_set_one_stays(caplog):
    assert [usual_rate(size, False) for size in (1e5, 135e6, 6e8, 4e9, 7e10)] == [2e-5, 1e-5, 4e-6, 1e-6, 1e-6]
    large = describe(hidden_size=8192, intermediate_size=262144)
    assert [adapt(large).lr, adapt(large, lora={"rank": 8}).lr, adapt(large, lr=3e-6).lr] == [1e-6, 1e-5, 3e-6]
    assert not caplog.text
    assert adapt(large, lr=1e-6, lora={"rank": 8}).lr == 1e-6 and "1e-05 is usual for LoRA" in caplog.text
    assert adapt(large, lr=2e-5).lr == 2e-5 and "may collapse" in caplog.text


TURNS = "{% for one in messages %}{{ one.role }}: {{ one.content.split('</think>')[-1] }}<end>{% endfor %}assistant:"
SWITCHED = TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


@pytest.mark.parametrize(
    ("template", "prompt", "limit"),
    [
        (CHAT_TEMPLATE, {}, 512),
        (TURNS, {}, 512),
        (TURNS + "<think>\n", {}, 4096),
        (TURNS + "<|start|>assistant", {}, 4096),
        ("Reason between [THINK] and [/THINK]. " + TURNS, {}, 4096),
        (SWITCHED, {}, 4096),
        (SWITCHED, {"template_options": {"enable_thinking": False}}, 512),
        (SWITCHED, {"chat": False}, 512),
    ],
)
def test_a_model_that_thinks_gets_longer_rollouts(template, prompt, limit):
    assert adapt(describe(template), prompt=prompt).max_new_tokens == limit
    assert adapt(describe(template), prompt=prompt, max_new_tokens=512).max_new_tokens == 512
    short = describe(template, max_position_embeddings=2048)
    assert adapt(short, prompt=prompt).max_new_tokens == min(limit, 1024)


def test_the_first_rollouts_are_checked_before_more_time_is_spent(settings, caplog):
    said = {}
    settings |= {"data": "arithmetic", "steps": 3, "problems_per_step": 8, "samples": 2, "eval": {"problems": 8}}
    selfcast.train(settings, on_step=lambda metrics: said.update({metrics["step"] - 1: caplog.text}))
    assert "of the first rollouts are cut off at 6 tokens" in said[0] and "Nothing is being learnt" in said[1]
    assert caplog.text.count("Nothing is being learnt") == 1


def test_each_set_has_its_own_figures_and_accuracy_only_where_it_is_known():
    def group(dataset, *rewards):
        rollouts = [Trajectory(0, [], [], "", "end", reward=reward, correct=reward == 1) for reward in rewards]
        return Group(Plan(0, SimpleNamespace(dataset=dataset), len(rewards)), rollouts)

    groups = [group("org/a", 1, 0), group("b", 0, 0), group("org/a", 1, 1), group("failed", None)]
    metrics = evaluation_metrics(groups) | {"step": 1}
    assert metrics["eval_reward_std"] == stdev([0.5, 0, 1])
    rewards = {"data/b/eval_reward": 0, "data/org/a/eval_reward": 0.75}
    accuracies = {"data/b/eval_accuracy": 0, "data/org/a/eval_accuracy": 0.75}
    for known, expected in ((True, rewards | accuracies), (False, rewards)):
        [line] = meaningful([metrics], known)
        assert {name: value for name, value in line.items() if name.startswith("data/")} == expected
    unnamed = [replace(one, plan=group("").plan) for one in groups]
    assert not any(name.startswith("data/") for name in evaluation_metrics(unnamed))


def test_the_report_and_the_summary_show_each_set(tmp_path):
    def by_set(step):
        same = dict.fromkeys(["data/org/<a>/eval_accuracy", "data/org/<a>/eval_reward"], step / 10)
        return same | {"eval_cut_off_share": 0} | ({"data/b/reward": step} if step else {})

    path = make_run(tmp_path / "run", accuracies=(0.1, 0.6, 0.5, 0.3), metrics=by_set)
    titles = [title for title in charts_of(selfcast.report(path)) if title.endswith(("<a>", ": b"))]
    assert titles == ["Held-out accuracy: org/<a>", "Training reward: b"]
    result = TrainResult(path, path, read_jsonl(path / "metrics.jsonl"), None)
    summary = dict(training_display._summary(result, RunFolder(path).read_settings()[0]))
    assert summary["  org/<a>"] == "held-out accuracy 0.0% at step 0, 30.0% at step 3"
    assert summary["  b"] == "training reward 1.00 in the first step, 3.00 in the last"
    assert summary["Best held-out step"].startswith("1; ")


def test_the_reports_interval_rests_on_the_held_out_spread(tmp_path):
    path = make_scored_run(tmp_path / "run", (0, 5), metrics=lambda step: {"eval_reward_std": (6, 8)[step]}, spread=99)
    # The margin is 1.972 * hypot(6, 8) / sqrt(200).
    assert "(95% interval: +3.61 to +6.39)" in words_of(selfcast.report(path))


def test_the_command_has_a_version_and_takes_rewards(monkeypatch):
    assert CliRunner().invoke(app, ["--version"]).stdout.startswith("selfcast 0.")
    given = []
    monkeypatch.setattr(training_display, "show_training", lambda config: given.append(config.reward))
    for flags in (["--reward=a.py:f"], ["--reward=a.py:f", "--reward=grader", "--set=reward.weights=[1,0.5]"]):
        CliRunner().invoke(app, ["train", "--model=m", "--data=d", *flags], catch_exceptions=False)
    assert [(one.function, one.weights) for one in given] == [("a.py:f", None), (["a.py:f", "grader"], [1, 0.5])]
