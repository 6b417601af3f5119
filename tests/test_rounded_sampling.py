"""Sampling in 16 bits: close to the exact distribution, for training only, and the same under any schedule."""

import random

import pytest
import torch
from families import make_family
from tiny import EOS, complete, load_plain, load_policy, make_model, plain_logprobs, random_tokens, threads

import selfcast
from selfcast.config.schema import LoraConfig
from selfcast.models.distribution import Distribution
from selfcast.sampling import tuned
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.sampling.protocol import Request

ROUNDED = Distribution(rounded=True)
pytestmark = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")


def requests():
    rng = random.Random(0)
    return [Request(random_tokens(rng, size), 3, 90 - size, (size,)) for size in (1, 40, 9, 33)]


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_rollouts_are_the_same_to_the_last_bit_in_any_batch_and_when_read_again(tmp_path, family, rounded):
    policy, distribution = load_policy(make_family(tmp_path, family)), Distribution(rounded=rounded)
    alone = [complete(EmbeddedSampler(policy, {EOS}), [request], distribution)[0] for request in requests()]
    sampler, finished = EmbeddedSampler(policy, {EOS}, cache_tokens=400), {}
    tickets = sampler.submit(requests(), distribution)
    while len(finished) < len(tickets):
        finished |= sampler.poll(max_steps=23)
        sampler.release()
    assert [finished[ticket] for ticket in tickets] == alone


def test_rollouts_do_not_depend_on_the_number_of_threads(llama):
    sampler, asked = EmbeddedSampler(load_policy(llama), {EOS}), [Request(range(3, 60), 20, 3, (0,))]
    with threads(2):
        on_two = complete(sampler, asked, ROUNDED)
    assert complete(sampler, asked, ROUNDED) == on_two


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_rounded_logprobs_are_near_the_exact_ones(tmp_path, lora):
    folder = make_model(tmp_path, "qwen2", hidden_size=70, num_attention_heads=7, num_key_value_heads=1)
    policy = load_policy(folder, lora=lora)
    torch.manual_seed(0)
    for master in policy.masters.values():
        master.add_(0.05 * torch.randn_like(master))
    plain = load_plain(folder)
    plain.load_state_dict(dict(policy.weights()))
    groups = complete(EmbeddedSampler(policy, {EOS}), requests(), ROUNDED)
    gaps = [
        abs(ours - exact)
        for request, [one, *_] in zip(requests(), groups, strict=True)
        for ours, exact in zip(one.logprobs, plain_logprobs(plain, request.prompt, one), strict=True)
    ]
    assert 5e-5 < sum(gaps) / len(gaps) < 3e-3


def test_an_exact_request_is_never_rounded(llama):
    sampler = EmbeddedSampler(load_policy(llama), {EOS})
    exact = complete(sampler, requests(), Distribution())
    assert complete(sampler, requests(), ROUNDED) != exact
    assert complete(sampler, requests(), Distribution()) == exact
    sampler.submit(requests(), ROUNDED)
    with pytest.raises(ValueError, match="cannot be in flight together"):
        sampler.submit(requests(), Distribution())


def test_training_rounds_its_solutions_but_not_its_evaluations(settings, monkeypatch):
    kinds, pack = [], tuned.packed_forwards
    monkeypatch.setattr(tuned, "packed_forwards", lambda policy, kind: kinds.append(kind) or pack(policy, kind))
    selfcast.train(settings | {"sampler": {"rounded": True}, "eval": {"every": 2}})
    assert kinds == [False, True, True, False]
