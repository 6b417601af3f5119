import json
import random
import weakref
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tiny import CPU, EOS, TURN_END, complete, drain, load_plain, load_policy, make_model, plain_logprobs, random_tokens
from torch.nn.functional import linear

from selfcast import SelfcastError, parse_forecast
from selfcast.forecasts.format import CLOSING, forecast_schema, longest_ending
from selfcast.models.distribution import Distribution
from selfcast.models.prompt_states import prompt_states
from selfcast.models.saving import model_writer
from selfcast.sampling import tuned
from selfcast.sampling.draft import Draft
from selfcast.sampling.drawing import draw
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.sampling.guide import Guides
from selfcast.sampling.protocol import Form, Request

GREEDY = Distribution(temperature=0)
GENERAL = [("gpt2", {}), ("gemma2", {"sliding_window": 8}), ("mamba", {})]
MODELS = [*((name, {}) for name in ("llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")), *GENERAL]
FORM = Form(5, CLOSING, forecast_schema(300, 2), EOS)
GUIDED_BUDGET = 5 + longest_ending(300, 2)


def uneven_requests(samples=2):
    rng = random.Random(0)
    start = random_tokens(rng, 7)
    shapes = [([], 1, 5), (start, 1, 40), (start, 25, 1), (start, 26, 70), ([], 150, 33)]
    return [
        Request([*shared, *random_tokens(rng, length)], samples, budget, (seed,))
        for seed, (shared, length, budget) in enumerate(shapes)
    ]


def tokens_of(groups):
    return [[list(completion.tokens) for completion in group] for group in groups]


def assert_plain_logprobs(folder, requests, groups, tolerance=2e-4, **distribution):
    plain = load_plain(folder)
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = plain_logprobs(plain, request.prompt, completion, **distribution)
            assert completion.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("architecture", "overrides"), MODELS)
def test_greedy_output_and_logprobs_equal_transformers(tmp_path, caplog, architecture, overrides):
    folder = make_model(tmp_path, architecture, **overrides)
    requests = uneven_requests()
    groups = complete(EmbeddedSampler(load_policy(folder), {EOS, TURN_END}), requests, GREEDY)
    assert ("general path" in caplog.text) == ((architecture, overrides) in GENERAL)
    plain = load_plain(folder)
    for request, group in zip(requests, tokens_of(groups), strict=True):
        expected = plain.generate(torch.tensor([request.prompt]), max_new_tokens=request.max_tokens, do_sample=False)
        assert group == [expected[0, len(request.prompt) :].tolist()] * 2
    assert_plain_logprobs(folder, requests, groups)


@pytest.mark.parametrize("distribution", [{"temperature": 0.7}, {"temperature": 1.3, "top_p": 0.8}])
def test_logprobs_are_those_of_the_distribution_drawn_from(llama, distribution):
    requests = uneven_requests()
    groups = complete(EmbeddedSampler(load_policy(llama), {EOS}), requests, Distribution(**distribution))
    assert_plain_logprobs(llama, requests, groups, **distribution)


def test_bf16_stays_close_and_follows_new_weights(tmp_path):
    folder = make_model(tmp_path, "qwen2", initializer_range=0.05)
    policy, requests = load_policy(folder, torch.bfloat16), uneven_requests()
    sampler = EmbeddedSampler(policy, {EOS})
    before = complete(sampler, requests, Distribution())
    assert_plain_logprobs(folder, requests, before, tolerance=0.03)
    policy.masters["lm_head.weight"].mul_(-3)
    policy.refresh()
    model_writer(policy, {EOS})(tmp_path / "changed")
    assert_plain_logprobs(tmp_path / "changed", requests, complete(sampler, requests, Distribution()), tolerance=0.1)


@pytest.mark.parametrize("cache_tokens", [1, 250, 400])
def test_samples_do_not_depend_on_batch_mates_or_cache_size(llama, cache_tokens):
    policy, requests, ends = load_policy(llama), uneven_requests(5), set(range(1, 12))
    alone = [complete(EmbeddedSampler(policy, ends), [request], Distribution())[0] for request in requests]
    together = complete(EmbeddedSampler(policy, ends, cache_tokens), requests, Distribution())
    assert tokens_of(together) == tokens_of(alone)
    assert len({tuple(tokens) for tokens in tokens_of(together)[3]}) == 5
    assert_plain_logprobs(llama, requests, together)


def test_prompts_run_once_and_the_batch_refills_within_a_bounded_cache(llama, monkeypatch):
    policy, widths, capacities = load_policy(llama), [], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].numel()))
    make_cache = tuned.KernelCache
    monkeypatch.setattr(tuned, "KernelCache", lambda *given: capacities.append(given[1]) or make_cache(*given))
    request = Request(random_tokens(random.Random(0), 60), 50, 32, (0,))
    [group] = complete(EmbeddedSampler(policy, set(range(40)), cache_tokens=64 + 4 * 32), [request], Distribution())
    generated = sum(len(completion.tokens) for completion in group)
    assert capacities == [6]
    assert widths[0] == 59
    assert sum(widths[1:]) == generated
    assert widths[1:] == sorted(widths[1:], reverse=True)  # full until nothing waits
    assert widths[1] == 4


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_every_end_token_and_each_budget_is_honoured(tmp_path, architecture):
    ends = set(range(10, 40))
    requests = [Request([5, 6], 30, budget, (budget,)) for budget in (3, 20)]
    groups = complete(EmbeddedSampler(load_policy(make_model(tmp_path, architecture)), ends), requests, Distribution())
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            assert ends.isdisjoint(completion.tokens[:-1])
            assert (completion.stop == "end") == (completion.tokens[-1] in ends)
            assert completion.stop == "end" or len(completion.tokens) == request.max_tokens
    assert len({completion.tokens[-1] for completion in groups[1] if completion.stop == "end"}) > 1


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_checkpoints_generation_config_is_ignored(tmp_path, architecture):
    folder, requests = make_model(tmp_path, architecture), uneven_requests()
    expected = complete(EmbeddedSampler(load_policy(folder), {EOS}), requests, Distribution())
    settings = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 9.0, "max_new_tokens": 2}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    assert complete(EmbeddedSampler(load_policy(folder), {EOS}), requests, Distribution()) == expected


def test_weights_are_packed_and_the_cache_is_made_once_for_all_polls_and_neither_outlasts_them(llama, monkeypatch):
    made, make_cache, pack = [], tuned.KernelCache, tuned.packed_forwards

    def watched_cache(*arguments):
        made.append(weakref.ref(cache := make_cache(*arguments)))
        return cache

    monkeypatch.setattr(tuned, "KernelCache", watched_cache)
    monkeypatch.setattr(tuned, "packed_forwards", packing := Mock(wraps=pack))
    sampler = EmbeddedSampler(load_policy(llama), set())
    sampler.submit(uneven_requests(), Distribution())
    assert not made
    assert [list(finished) for finished in iter(sampler.poll, {})] == [[0, 2], [1, 4], [3]]
    assert (len(made), packing.call_count, made[0]()) == (1, 1, None)
    for give_back in (sampler.release, sampler.cancel):
        sampler.submit(uneven_requests(), Distribution())
        sampler.poll()
        assert made[-1]()
        give_back()
        assert not made[-1]()


def test_the_model_is_the_callers_between_polls(llama, monkeypatch):
    policy = load_policy(llama)
    head = policy.model.lm_head
    monkeypatch.setattr(tuned, "packed_forwards", lambda *_: {head: partial(linear, weight=head.weight)})
    sampler, requests = EmbeddedSampler(policy, set()), uneven_requests()
    expected = complete(sampler, requests, Distribution())
    tickets, finished = sampler.submit(requests, Distribution()), {}
    for polled in iter(sampler.poll, {}):
        finished |= polled
        assert "forward" not in vars(head) and not torch.is_inference_mode_enabled()
        prompt_states(policy, [[5, 6, 7]], 2)
    assert [finished[ticket] for ticket in tickets] == expected


def assert_any_schedule_gives_the_same(folder, policy, cache_tokens, tolerance=2e-4):
    """Requests arrive one by one, while polls of random lengths and releases alternate."""
    rng, ends = random.Random(0), {EOS}
    requests = [*uneven_requests(), Request([5, 6], 2, GUIDED_BUDGET, (9,), Form(9, "e", FORM.schema, EOS))]
    temperatures = [0.7, 1.0, 0.7, 1.0, 1.0, 0.7]
    sampler, tickets, finished = EmbeddedSampler(policy, ends, cache_tokens), [], {}
    while len(finished) < len(requests):
        if (at := len(tickets)) < len(requests):
            tickets += sampler.submit([requests[at]], Distribution(temperatures[at]))
        finished |= sampler.poll(max_steps=rng.choice([1, 3, 20]))
        if rng.random() < 0.3:
            sampler.release()
    for ticket, request, temperature in zip(tickets, requests, temperatures, strict=True):
        assert_plain_logprobs(folder, [request], [finished[ticket]], tolerance, temperature=temperature)
        if policy.device == CPU:
            alone = complete(sampler, [request], Distribution(temperature))
            assert tokens_of([finished[ticket]]) == tokens_of(alone)


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"), [("llama", None), ("llama", 1), ("qwen3", 300), ("gpt2", None), ("mamba", 1)]
)
def test_rollouts_do_not_depend_on_when_they_are_submitted_polled_or_released(tmp_path, architecture, cache_tokens):
    folder = make_model(tmp_path, architecture)
    assert_any_schedule_gives_the_same(folder, load_policy(folder), cache_tokens)


def test_a_cache_that_requests_outgrow_one_by_one_is_rarely_made_again(llama, monkeypatch):
    monkeypatch.setattr(tuned, "KernelCache", making := Mock(wraps=tuned.KernelCache))
    sampler = EmbeddedSampler(load_policy(llama), set(), cache_tokens=1500)
    for seed in range(30):
        sampler.submit([Request([5, 6], 1, 64, (seed,))], Distribution())
        sampler.poll(max_steps=1)
    assert [call.args[1] for call in making.call_args_list] == [3, 6, 12, 24, 47]


def test_drain_refuses_to_lose_other_requests_or_to_wait_for_ever(llama):
    sampler = EmbeddedSampler(load_policy(llama), set())
    tickets = sampler.submit(uneven_requests(), Distribution())
    with pytest.raises(ValueError, match="in flight"):
        drain(sampler, tickets[:1])
    with pytest.raises(ValueError, match="in flight"):
        drain(sampler, tickets)


@pytest.mark.parametrize("on_a_kernel", [True, False])
def test_draws_follow_the_probabilities_exactly(monkeypatch, on_a_kernel):
    monkeypatch.setattr("selfcast.sampling.drawing.CAN_COMPILE", on_a_kernel)
    probabilities = {0: 0.1, 127: 0.25, 128: 0.05, 299: 0.6}
    logits = torch.full((1000, 300), -torch.inf)
    logits[:, list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    tokens, _ = draw(logits.clone(), Distribution(), [None] * 1000, (torch.arange(1000) + 0.5) / 1000)
    assert Counter(tokens.tolist()) == {token: round(1000 * share) for token, share in probabilities.items()}
    extremes, _ = draw(logits[:2], Distribution(), [None] * 2, torch.tensor([0, 1 - 2**-24]))
    assert extremes.tolist() == [0, 299]


def test_damaged_weights_are_named(llama):
    policy = load_policy(llama)
    policy.masters["model.norm.weight"].fill_(torch.nan)
    with pytest.raises(SelfcastError, match="not finite"):
        complete(EmbeddedSampler(policy, {EOS}), uneven_requests(), Distribution())


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_random_model_writes_valid_guided_forecasts(tmp_path, architecture):
    folder = make_model(tmp_path, architecture)
    policy, requests = (
        load_policy(folder),
        [Request([5, 6, 7], 12, GUIDED_BUDGET, (0,), FORM), Request([5], 2, 9, (1,))],
    )
    groups = complete(EmbeddedSampler(policy, {EOS, TURN_END}), requests, Distribution())
    decode = policy.description.tokenizer.decode
    for completion in groups[0]:
        assert completion.stop == "end"
        assert parse_forecast("<meta>" + decode(completion.tokens), max_length=300).valid
        assert decode([completion.tokens[at] for at in sorted(completion.inserted)]).startswith(
            '\n</meta>\n{"pass_rate'
        )
        assert min(completion.inserted) == FORM.free_tokens
        assert completion.allowed.keys() == set(range(len(completion.tokens))) - completion.inserted
    assert_plain_logprobs(folder, requests, groups)


def test_a_model_may_close_its_reasoning_early(llama):
    tokenizer = load_policy(llama).description.tokenizer
    guide = Guides(tokenizer, 430, {EOS}).start(Form(50, CLOSING, FORM.schema, EOS))
    for token in tokenizer.encode("easy </meta>", add_special_tokens=False):
        assert guide.insertions() == []
        guide.accept(token)
    assert tokenizer.decode(guide.insertions()).startswith('\n{"pass_rate')


def test_tokens_that_were_drawn_ahead_as_free_text_stay_out_of_the_object(llama, monkeypatch):
    """Nothing is inserted if the closing tag brings its line break, and the object can begin in several ways."""
    tokenizer = load_policy(llama).description.tokenizer
    monkeypatch.setattr("selfcast.sampling.guide._object_grammar", lambda _form: 'start: "true" | "false"')
    form = Form(50, CLOSING + "\n", FORM.schema, EOS)
    guide = Guides(tokenizer, 430, {EOS}).start(form)
    draft = Draft(0, Request([5], 1, 99, (0,), form), Distribution(), 0, {EOS}, guide, None, 0)
    drawn = tokenizer.encode(f"easy {CLOSING}\nso easy", add_special_tokens=False)
    draft.choose_all(drawn, [-1.0] * len(drawn), 0)
    assert tokenizer.decode(draft.tokens) == f"easy {CLOSING}\n" and draft.choosing


def test_a_pass_rate_is_one_digit_without_a_sign(llama):
    tokenizer = load_policy(llama).description.tokenizer
    guide = Guides(tokenizer, 430, {EOS}).start(Form(0, CLOSING, FORM.schema, EOS))
    written = tokenizer.decode(guide.insertions())
    bits = int.from_bytes(guide.allowed, "little")
    starts = {written + tokenizer.decode([token]) for token in range(len(tokenizer)) if bits >> token & 1}
    assert {start.partition('"pass_rate":')[2].strip() for start in starts} - {""} <= set("012345678")
    assert len(starts) > 1
