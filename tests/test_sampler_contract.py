"""What every sampler must do. scale/test_vllm_contract.py runs the same tests on vLLM."""

import copy
import gc
import json
import os
import random
import signal
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tiny import EOS, TURN_END, drain, load_plain, load_policy, make_model, plain_logprobs, random_tokens
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from selfcast import SelfcastError, parse_forecast
from selfcast.config.sampler import SamplerConfig
from selfcast.forecasts.format import CLOSING, forecast_schema, longest_ending
from selfcast.models.distribution import Distribution
from selfcast.sampling.draft import Draft
from selfcast.sampling.engines import open_sampler
from selfcast.sampling.protocol import Form, Request, Stretch

ENDS = {EOS, TURN_END, *range(420, 430)}  # the last are in the model, but not in its tokenizer or its files
LONGEST = 256
FLOOR = 2e-3
SCHEMA = forecast_schema(300, 2)


def make_contract_model(folder, **overrides):
    """Heads of a size that vLLM has kernels for, and sampling settings that must not be used."""
    make_model(folder, **{"head_dim": 32, "tie_word_embeddings": True} | overrides)
    settings = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 9.0, "max_new_tokens": 2, "do_sample": True}
    Path(folder, "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": [EOS, *range(100, 200)]}))
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_contract_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine():
    return SamplerConfig()


def process_state():
    return {
        "variables": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "compute threads": (torch.get_num_threads(), torch.set_num_threads),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "frozen objects": gc.get_freeze_count(),
        "process group": torch.distributed.is_initialized(),
    }


@pytest.fixture(scope="module")
def opened(model, engine, tmp_path_factory):
    """It is closed with requests in flight, and must leave the process as it found it."""
    policy = load_policy(model)
    before, threads = process_state(), set(threading.enumerate())
    with open_sampler(policy, ENDS, engine, 8192, LONGEST, tmp_path_factory.mktemp("run")) as sampler:
        yield policy, sampler
        sampler.submit(uneven_requests(), Distribution())
        sampler.poll(max_steps=1)
    assert process_state() == before
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def policy(opened):
    """Its weights are put back after each test."""
    policy, _ = opened
    saved = {name: master.clone() for name, master in policy.masters.items()}
    yield policy
    for name, master in policy.masters.items():
        master.copy_(saved[name])
    policy.refresh()


@pytest.fixture
def sampler(opened, policy):
    yield opened[1]
    opened[1].cancel()


def sample(sampler, requests, **distribution):
    groups = drain(sampler, sampler.submit(requests, Distribution(**distribution)))
    assert [len(group) for group in groups] == [request.samples for request in requests]
    return groups


def uneven_requests():
    rng = random.Random(0)
    shapes = [(1, 5), (8, 40), (32, 1), (150, 33)]  # the last prompt fills a block of vLLM's prefix cache
    return [Request(random_tokens(rng, size), 3, budget, (seed,)) for seed, (size, budget) in enumerate(shapes)]


def long_requests():
    """Several of their rollouts last for dozens of steps."""
    return [Request([5, 6, 7], 6, 100, (1,)), Request(random_tokens(random.Random(2), 140), 4, 70, (2,))]


def tokens_of(groups):
    return [[one.tokens for one in group] for group in groups]


def poll_dry(sampler):
    return {ticket: group for polled in iter(sampler.poll, {}) for ticket, group in polled.items()}


def update(policy):
    generator = torch.Generator().manual_seed(0)
    for master in policy.masters.values():
        master.add_(0.02 * torch.randn(master.shape, generator=generator))
    policy.refresh()


def gaps(plain, requests, groups, **distribution):
    return [
        abs(ours - theirs)
        for request, group in zip(requests, groups, strict=True)
        for one in group
        for ours, theirs in zip(one.logprobs, plain_logprobs(plain, request.prompt, one, **distribution), strict=True)
    ]


def assert_turns_go_on_from_what_was_added(sampler, plain):
    """Each ends its turns at its own pace, and gets from one token to more than are read in a pass."""
    rng, longest = random.Random(1), 140
    prompts = [[7], *[random_tokens(rng, 40)] * 3, random_tokens(rng, 5)]
    requests = [Request(prompt, 1, longest + 70, (seed,), has_turns=True) for seed, prompt in enumerate(prompts)]
    last, added = {}, {}
    with sampler.apart():
        tickets = sampler.submit(requests, Distribution())
        sizes = {ticket: [3, 1, longest] if ticket % 2 else [33, 2] for ticket in tickets}
        for polled in iter(sampler.poll, {}):
            additions = {}
            for ticket, [one] in polled.items():
                before = last[ticket].tokens + added[ticket] if ticket in last else ()
                assert one.tokens[: len(before)] == before
                last[ticket] = one
                if one.stop == "end" and sizes[ticket] and len(one.tokens) + sizes[ticket][-1] < longest + 70:
                    additions[ticket] = added[ticket] = tuple(random_tokens(rng, sizes[ticket].pop()))
                else:
                    sampler.let_go(ticket)
            sampler.go_on(additions)
    assert max(len(one.inserted) for one in last.values()) >= longest
    assert max(gaps(plain, requests, [[last[ticket]] for ticket in tickets])) < FLOOR


def test_turns_go_on_from_what_was_added(sampler, model):
    assert_turns_go_on_from_what_was_added(sampler, load_plain(model))


@pytest.mark.parametrize("distribution", [{}, {"temperature": 0.7}, {"temperature": 1.3, "top_p": 0.8}])
def test_logprobs_are_those_of_the_distribution_drawn_from(sampler, model, distribution):
    requests = uneven_requests()
    assert max(gaps(load_plain(model), requests, sample(sampler, requests, **distribution), **distribution)) < FLOOR


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (7, 1.0), (20, 0.7), (10_000, 1.0)])
def test_top_k_is_that_of_transformers_and_comes_before_top_p(sampler, model, top_k, top_p):
    requests, plain = uneven_requests(), load_plain(model)
    warp = LogitsProcessorList([TemperatureLogitsWarper(1.3), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)])
    for request, group in zip(
        requests, sample(sampler, requests, temperature=1.3, top_k=top_k, top_p=top_p), strict=True
    ):
        for one in group:
            logits = plain(torch.tensor([[*request.prompt, *one.tokens]])).logits[0, len(request.prompt) - 1 : -1]
            expected = warp(None, logits.detach()).log_softmax(-1)[range(len(logits)), one.tokens]
            assert one.logprobs == pytest.approx(expected.tolist(), abs=FLOOR)


def test_a_stop_string_ends_a_rollout_with_the_token_that_completes_it(sampler, policy):
    decode, request = policy.description.tokenizer.decode, Request([5, 6, 7], 30, 40, (1,))
    [whole] = sample(sampler, [request])
    # These strings cross a border between tokens, and may end within a token.
    pairs = [[decode([token]) for token in one.tokens[at : at + 2]] for at, one in enumerate(whole, 3)]
    stop = tuple(pair[0][-1] + pair[1][0] for pair in pairs if len(pair) == 2 and all(pair) and "".join(pair).isascii())
    stop = stop[:3]
    stopped, unasked = sample(sampler, [replace(request, stop=stop), request])
    ends = [
        next((end for end in range(41) if any(text in decode(one.tokens[:end]) for text in stop)), None)
        for one in whole
    ]
    assert None in ends and len(set(ends)) > 2 and tokens_of([unasked]) == tokens_of([whole])
    for one, full, end in zip(stopped, whole, ends, strict=True):
        assert (one.tokens, one.stop) == (full.tokens[:end], "end" if end else full.stop)
        assert one.logprobs == pytest.approx(full.logprobs[:end], abs=FLOOR) and not one.inserted
    place, end = next((place, end) for place, end in enumerate(ends) if end)
    for budget, reason in ((end, "end"), (end - 1, "length")):
        assert sample(sampler, [replace(request, stop=stop, max_tokens=budget)])[0][place].stop == reason


def test_greedy_takes_the_likeliest_token_and_scores_it_at_temperature_one(sampler, model):
    requests, plain = uneven_requests(), load_plain(model)
    groups = sample(sampler, requests, temperature=0)
    for request, group in zip(requests, groups, strict=True):
        logits = plain(torch.tensor([[*request.prompt, *group[0].tokens]])).logits[0, len(request.prompt) - 1 : -1]
        assert [one.tokens for one in group] == [tuple(logits.argmax(-1).tolist())] * 3
    assert max(gaps(plain, requests, groups)) < FLOOR


def test_tokens_are_drawn_as_often_as_their_logprobs_say(sampler):
    [group] = sample(sampler, [Request([5, 6], 400, 1, (0,))], temperature=0.3, top_p=0.7)
    shares = {one.tokens[0]: torch.tensor(one.logprobs[0]).exp().item() for one in group}
    assert len(shares) > 2 and sum(shares.values()) == pytest.approx(1, abs=0.02)
    for token, share in shares.items():
        assert fmean(one.tokens == (token,) for one in group) == pytest.approx(share, abs=0.08)


def test_each_budget_and_every_end_token_stops_a_sample_and_nothing_else_does(sampler):
    requests = [Request([5, 6], 30, budget, (budget,)) for budget in (3, 40)] + [Request([7] * 250, 2, 6, (0,))]
    groups = sample(sampler, requests)
    for request, group in zip(requests, groups, strict=True):
        for one in group:
            assert ENDS.isdisjoint(one.tokens[:-1]) and len(one.tokens) <= request.max_tokens
            assert (one.stop == "end") == (one.tokens[-1] in ENDS)
            assert one.stop == "end" or len(one.tokens) == request.max_tokens
            assert not one.inserted and not one.allowed
    assert len({one.tokens[-1] for one in groups[1] if one.stop == "end"}) > 3
    assert any(one.stop == "length" for one in groups[1])


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(sampler):
    def tokens(requests):
        return [tuple(one.tokens) for one in sample(sampler, requests)[0]]

    request = Request([5, 6], 6, 12, (1, 2))
    assert tokens([request]) == tokens([request, *uneven_requests()])
    assert len({*tokens([request]), *tokens([Request([5, 6], 6, 12, (1, 3))])}) == 12


def test_more_prompts_than_the_engine_takes_at_once(sampler, model):
    rng = random.Random(1)
    requests = [Request(random_tokens(rng, 243), 1, 2, (seed,)) for seed in range(45)]
    assert max(gaps(load_plain(model), requests, sample(sampler, requests))) < FLOOR


def test_nothing_in_flight_gives_nothing(sampler):
    assert sampler.submit([], Distribution()) == []
    assert sampler.poll() == {}


def test_a_request_for_nothing_finishes_at_once(sampler, policy):
    slow, empty = sampler.submit([Request([5], 2, 9, (0,)), Request([5], 0, 9, (0,))], Distribution())
    assert sampler.poll() == {empty: []}
    [no_budget] = sampler.submit([Request([5], 1, 0, (0,))], Distribution())
    [(ticket, [one])] = sampler.poll().items()
    assert (ticket, one.tokens, one.stop, one.versions) == (no_budget, (), "length", ((0, policy.version),))
    assert list(poll_dry(sampler)) == [slow]


def test_a_refused_batch_leaves_the_others_in_flight(sampler):
    good = Request([5], 1, 3, (0,))
    tickets = sampler.submit([good], Distribution())
    with pytest.raises(SelfcastError, match="no tokens"):
        sampler.submit([good, Request([], 1, 3, (0,))], Distribution())
    with pytest.raises(ValueError, match="negative"):
        sampler.submit([good, Request([5], 1, -1, (0,))], Distribution())
    assert list(poll_dry(sampler)) == tickets


def test_a_request_may_join_others_in_flight_with_its_own_distribution(sampler, model):
    early, late, cold = long_requests(), [Request([8, 9], 3, 4, (3,))], {"temperature": 0.6, "top_p": 0.9}
    expected = sample(sampler, early) + sample(sampler, late, **cold)
    tickets = sampler.submit(early, Distribution())
    assert sampler.poll(max_steps=3) == {}
    tickets += sampler.submit(late, Distribution(**cold))
    finished = sampler.poll()
    assert list(finished) == tickets[-1:]  # it does not wait for the longer ones
    finished |= poll_dry(sampler)
    groups, plain = [finished[ticket] for ticket in tickets], load_plain(model)
    assert tokens_of(groups) == tokens_of(expected)
    assert max(gaps(plain, early, groups[:2]) + gaps(plain, late, groups[2:], **cold)) < FLOOR


def test_a_rollout_takes_further_turns_while_others_run(sampler, model):
    others, plain, text = sampler.submit(long_requests(), Distribution()), load_plain(model), [5, 6]
    for turn in range(3):
        [ticket] = sampler.submit([Request(text, 1, 3, (turn,))], Distribution())
        asked = Request(tuple(text), 1, 3, (turn,))
        text.append(0)  # the caller's list is its own again
        [(finished, [one])] = sampler.poll().items()
        assert finished == ticket and max(gaps(plain, [asked], [[one]])) < FLOOR
        text[-1:] = [*one.tokens, *range(30, 70)]
    assert sorted(poll_dry(sampler)) == others


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("guided", [False, True])
def test_rollouts_outlive_updates_and_each_stretch_has_its_weights_logprobs(sampler, policy, model, released, guided):
    form = Form(9, CLOSING, SCHEMA, EOS)  # the second update comes in the object
    requests = [Request([5, 6, 7], 4, 9 + longest_ending(300, 2), (0,), form)] if guided else long_requests()
    tickets, plain, models = sampler.submit(requests, Distribution()), load_plain(model), {}
    finished = {}
    for steps in (5, 35):
        models[policy.version] = copy.deepcopy(plain)
        for _ in range(steps):
            finished |= sampler.poll(max_steps=1)
        if released:
            sampler.release()
        update(policy)
        plain.load_state_dict(policy.masters, strict=False)
    models[policy.version] = plain
    finished |= poll_dry(sampler)
    groups, first = [finished[ticket] for ticket in tickets], min(models)
    for request, group in zip(requests, groups, strict=True):
        for one in group:
            assert one.versions[0] == Stretch(0, first)
            assert [start for start, _ in one.versions[1:2]] == [5] * (len(one.tokens) > 5)
            for (start, version), (stop, later) in pairwise([*one.versions, (len(one.tokens), policy.version + 1)]):
                expected = plain_logprobs(models[version], request.prompt, one)[start:stop]
                assert start < stop and version < later
                assert one.logprobs[start:stop] == pytest.approx(expected, abs=FLOOR)
            if guided:
                assert parse_forecast("<meta>" + policy.description.tokenizer.decode(one.tokens), max_length=300).valid
    assert any(one.versions[-1].version == policy.version for group in groups for one in group)


@pytest.mark.parametrize("refreshed", [False, True])
def test_a_rollout_goes_on_with_the_same_random_numbers(sampler, policy, engine, refreshed):
    expected, version = sample(sampler, long_requests()), policy.version
    tickets = sampler.submit(long_requests(), Distribution())
    assert sampler.poll(max_steps=6) == {}
    sampler.release()
    if refreshed:
        policy.refresh()  # a new version of the same weights
    groups = drain(sampler, tickets)
    kept = 6 if refreshed and engine.engine == "vllm-server" else None  # a server cannot take up a job's generator
    for one, whole in zip(groups[0] + groups[1], expected[0] + expected[1], strict=True):
        assert one.tokens[:kept] == whole.tokens[:kept]
        assert one.versions == ((0, version), (6, version + 1))[: 1 + (refreshed and len(one.tokens) > 6)]


@pytest.mark.parametrize("when", ["submitted", "running", "released", "error", "ctrl-c"])
def test_after_a_cancel_it_is_as_good_as_new(sampler, monkeypatch, when):
    expected = sample(sampler, uneven_requests())
    old = sampler.submit(long_requests() + uneven_requests(), Distribution())
    if when != "submitted":
        sampler.poll(max_steps=2)
    if when == "released":
        sampler.release()
    if when in ("error", "ctrl-c"):
        with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
            patch.setattr(Draft, "_insert", lambda _: 1 / 0 if when == "error" else signal.raise_signal(signal.SIGINT))
            sampler.poll()
    sampler.cancel()
    assert sampler.poll() == {}
    tickets = sampler.submit(uneven_requests(), Distribution())
    assert set(tickets).isdisjoint(old)
    assert tokens_of(drain(sampler, tickets)) == tokens_of(expected)


@pytest.mark.parametrize(("free", "distribution"), [(5, {}), (0, {}), (3, {"temperature": 0.7, "top_p": 0.9})])
def test_forms_are_filled_and_scored_under_their_restrictions(sampler, policy, model, free, distribution):
    form = Form(free, CLOSING, SCHEMA, EOS)
    requests = [Request([5, 6, 7], 8, free + longest_ending(300, 2), (0,), form), Request([5], 2, 9, (1,))]
    groups = sample(sampler, requests, **distribution)
    decode = policy.description.tokenizer.decode
    for one in groups[0]:
        assert one.stop == "end" and one.tokens[-1] == EOS
        assert parse_forecast("<meta>" + decode(one.tokens), max_length=300).valid
        assert decode([one.tokens[at] for at in sorted(one.inserted)]).lstrip().startswith('</meta>\n{"pass_rate')
        assert min(one.inserted) == free
        assert one.allowed.keys() == set(range(len(one.tokens))) - one.inserted
    assert max(gaps(load_plain(model), requests, groups, **distribution)) < FLOOR


@pytest.mark.parametrize("budget", [2, 6, 45])
def test_a_budget_cuts_a_form_short_in_any_part(sampler, budget):
    [group] = sample(sampler, [Request([5, 6, 7], 3, budget, (0,), Form(4, CLOSING, SCHEMA, EOS))])
    assert [(len(one.tokens), one.stop) for one in group] == [(budget, "length")] * 3


def test_free_text_ends_where_the_model_closes_it(sampler, policy, model):
    closing, decode = "t", policy.description.tokenizer.decode  # which a random model writes soon
    requests = [Request([5, 6, 7], 6, 60 + longest_ending(300, 2), (0,), Form(60, closing, SCHEMA, EOS))]
    groups = sample(sampler, requests)
    for one in groups[0]:
        free = one.tokens[: min(one.inserted)]
        assert closing in decode(free[-1:]) and closing not in decode(free[:-1])
        assert one.stop == "end"
    assert max(gaps(load_plain(model), requests, groups)) < FLOOR


@pytest.mark.parametrize("released", [False, True])
def test_after_each_update_the_gap_is_back_at_its_floor(sampler, policy, model, released):
    requests, plain = uneven_requests(), load_plain(model)
    groups = sample(sampler, requests)
    for _ in range(2):
        if released:
            sampler.release()
        update(policy)
        plain.load_state_dict(policy.masters, strict=False)
        assert fmean(gaps(plain, requests, groups)) > 30 * FLOOR  # sampled from what are now stale weights
        groups = sample(sampler, requests)
        assert max(gaps(plain, requests, groups)) < FLOOR


def test_it_samples_the_same_after_a_release_without_an_update(sampler):
    before = sample(sampler, uneven_requests())
    sampler.release()
    sampler.release()
    assert [one.tokens for one in sample(sampler, uneven_requests())[1]] == [one.tokens for one in before[1]]


def test_damaged_weights_give_an_error(sampler, policy):
    policy.masters["model.norm.weight"].fill_(torch.nan)
    policy.refresh()
    with pytest.raises(SelfcastError, match="not finite"):
        sample(sampler, uneven_requests())


def test_a_completion_goes_on_from_tokens_that_older_weights_wrote(sampler, policy, model):
    [request, _] = long_requests()
    [group] = sample(sampler, [replace(request, max_tokens=4)])
    begun = next(one for one in group if one.stop == "length")
    update(policy)
    [[whole]] = sample(sampler, [replace(request, samples=1, max_tokens=9, first=group.index(begun), begun=begun)])
    assert whole.tokens[:4] == begun.tokens and whole.logprobs[:4] == begun.logprobs and 4 < len(whole.tokens) <= 9
    assert whole.versions == (*begun.versions, Stretch(4, policy.version))
    updated = load_plain(model)
    updated.load_state_dict(policy.masters, strict=False)
    assert whole.logprobs[4:] == pytest.approx(plain_logprobs(updated, request.prompt, whole)[4:], abs=FLOOR)
