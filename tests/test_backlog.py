"""Rollouts that go on in later steps, and steps that are sampled ahead."""

import pytest
import torch
from safetensors.torch import load_file
from test_training import coin
from tiny import load_plain, make_model, plain_logprobs, read_jsonl, without_times, write_jsonl

import selfcast
from selfcast import SelfcastError
from selfcast.sampling.protocol import Completion

LAGS = [{"carry_steps": 3}, {"ahead": True}, {"carry_steps": 2, "ahead": True}]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """One token in seven ends a response, so lengths are very uneven."""
    return make_model(tmp_path_factory.mktemp("brief"), ends=range(370, 430))


@pytest.fixture
def settings(settings, brief):
    write_jsonl(settings["data"], [{"problem": f"What is {number} + 1?", "answer": "1"} for number in range(60)])
    return settings | {"model": brief, "steps": 5, "max_new_tokens": 32, "eval": {"every": 0}}


def train(settings, name, on_step=None, **changes):
    return selfcast.train(settings | {"out": f"{settings['out']}-{name}"} | changes, coin, on_step)


def responses(batches):
    return sorted((one.group, tuple(one.response)) for batch in batches for one in batch)


@pytest.mark.parametrize("lag", LAGS)
def test_with_fixed_weights_the_same_rollouts_are_trained_on_in_time(settings, batches, lag):
    settings |= {"lr": 1e-30, "sampling": {"stop": ["e"]}}
    plain, expected = train(settings, "plain"), responses(batches)
    batches.clear()
    lagging = train(settings, "lagging", sampler=lag)
    assert responses(batches) == expected
    assert lagging.metrics[-1]["generated_tokens"] == plain.metrics[-1]["generated_tokens"]
    delays = {step - one.group // settings["problems_per_step"] for step, batch in enumerate(batches) for one in batch}
    assert min(delays) == 0 and bool(lag.get("carry_steps")) <= max(delays) <= lag.get("carry_steps", 0)


def test_a_carried_rollout_keeps_the_logprobs_that_each_token_was_drawn_with(settings, batches):
    first = train(settings, "first", steps=1, lr=0.02)
    batches.clear()
    train(settings, "carrying", steps=3, lr=0.02, sampler={"carry_steps": 3})
    carried = max((one for one in batches[2] if one.group // 3 == 1), key=lambda one: len(one.response))
    before = plain_logprobs(load_plain(first.model), carried.prompt, Completion(carried.response, (), "end"))
    same = [abs(ours - theirs) < 1e-3 for ours, theirs in zip(carried.sampler_logprobs, before, strict=True)]
    assert all(same[:8]) and not same[-1]


def test_a_step_that_is_sampled_ahead_has_the_weights_from_before_the_last_update(settings, batches):
    run = train(settings, "ahead", steps=2, lr=0.02, sampler={"ahead": True})
    for one in batches[1]:
        expected = plain_logprobs(load_plain(settings["model"]), one.prompt, Completion(one.response, (), "end"))
        assert one.sampler_logprobs == pytest.approx(expected, abs=1e-3)
    assert run.metrics[0]["logprob_gap"] < 1e-3 < run.metrics[1]["logprob_gap"]


@pytest.mark.parametrize(("method", "lag"), [("selfcast", LAGS[2]), ("mapr", LAGS[0])])
def test_unfinished_groups_survive_a_kill_after_every_step(settings, method, lag):
    def kill(metrics):
        raise SystemExit

    settings |= {"method": method, "sampler": lag, "checkpoint": {"every": 1}, "steps": 6}
    settings |= {"forecast": {"reasoning_tokens": 0, "max_notions": 1, "samples": 2}}
    whole = train(settings, "whole")
    for _ in range(settings["steps"]):
        with pytest.raises(SystemExit):
            train(settings, "killed", kill)
    resumed = train(settings, "killed")
    assert any(line["carried_groups"] for line in whole.metrics)
    assert without_times(resumed.metrics) == without_times(whole.metrics)
    ours, theirs = (load_file(run.model / "model.safetensors") for run in (resumed, whole))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_resume_that_turns_the_settings_off_loses_no_group(settings, batches):
    def kill(metrics):
        if metrics["step"] == 3:
            raise SystemExit

    with pytest.raises(SystemExit):
        train(settings, "run", kill, sampler=LAGS[2], checkpoint={"every": 1})
    run = train(settings, "run", sampler={"carry_steps": 0, "ahead": False})
    assert [group for group, _ in responses(batches)] == sorted([*range(15)] * 4)
    assert read_jsonl(run.folder / "metrics.jsonl")[-1]["problems_seen"] == 15


@pytest.mark.parametrize("method", ["dapo", "mapr-efficient"])
def test_methods_whose_plans_depend_on_sampling_are_refused(settings, method):
    with pytest.raises(SelfcastError, match="do not work with"):
        train(settings, "run", method=method, sampler={"carry_steps": 1})
