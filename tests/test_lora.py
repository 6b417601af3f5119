import pytest
import torch
from peft import PeftModel
from test_learner import make_examples, make_learner, naive_gradient, relative_error
from test_training import SHORT_FORECASTS, coin
from tiny import EOS, complete, load_plain, load_policy, make_model, plain_logprobs, without_times

import selfcast
from selfcast import SelfcastError
from selfcast.config.schema import LoraConfig
from selfcast.models.distribution import Distribution
from selfcast.models.saving import model_writer
from selfcast.sampling import packed_weights
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.sampling.protocol import Request

TOKENS = torch.tensor([[5, 6, 7, 8]])
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def trained_policy(folder, dtype=torch.float32, **lora):
    policy = load_policy(folder, dtype, lora=LoraConfig(rank=4, **lora))
    make_learner(policy)[0].reinforce(make_examples(), lr=0.01)
    return policy


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("gpt2", {}), ("qwen3_moe", SMALL_EXPERTS)],
)
def test_the_adapter_and_the_merged_model_are_the_policy(tmp_path, architecture, overrides):
    base = make_model(tmp_path / "base", architecture, **overrides)
    policy = trained_policy(base)
    model_writer(policy, {EOS})(tmp_path / "final")
    merged = load_plain(tmp_path / "final")
    adapted = PeftModel.from_pretrained(load_plain(base), tmp_path / "final/adapter", is_trainable=True)
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4)
    assert not torch.allclose(merged(TOKENS).logits, load_plain(base)(TOKENS).logits, atol=0.1)

    [[completion]] = complete(EmbeddedSampler(policy, {EOS}), [Request([5, 6], 1, 8, (0,))], Distribution())
    assert completion.logprobs == pytest.approx(plain_logprobs(merged, [5, 6], completion), abs=1e-3)

    learner, config, gradients = make_learner(policy)
    learner.reinforce(make_examples(), lr=0)
    assert relative_error(gradients[0], naive_gradient(adapted.eval(), make_examples(), config)) < 1e-3


def test_bf16_sampling_includes_the_adapters(tmp_path):
    base = make_model(tmp_path / "base", initializer_range=0.05)
    policy = trained_policy(base, torch.bfloat16)
    model_writer(policy, {EOS})(tmp_path / "final")
    [[completion]] = complete(EmbeddedSampler(policy, set()), [Request([5, 6], 1, 32, (0,))], Distribution())
    own, stale = (plain_logprobs(load_plain(folder), [5, 6], completion) for folder in (tmp_path / "final", base))
    assert completion.logprobs == pytest.approx(own, abs=0.03) and completion.logprobs != pytest.approx(stale, abs=0.1)


def test_only_adapters_have_masters_and_the_reference_shares_the_rest(llama):
    policy = load_policy(llama, torch.bfloat16, lora=LoraConfig(rank=4, targets=["q_proj"]))
    assert len(policy.masters) == 4 and all("q_proj.lora_" in name for name in policy.masters)
    copied = [name for name, one in policy.frozen_copy().named_parameters() if one is not policy.parameters[name]]
    assert copied == list(policy.masters)


@pytest.mark.parametrize("target", ["nothing", "embed_tokens", "lm_head"])
def test_targets_that_cannot_be_adapted_are_refused(llama, target):
    with pytest.raises(SelfcastError, match=target):
        load_policy(llama, lora=LoraConfig(rank=4, targets=[target]))


def test_a_lora_run_resumes_exactly(settings, tmp_path):
    settings |= {"method": "selfcast", "forecast": SHORT_FORECASTS, "lora": {"rank": 4}, "loss": {"kl": 0.1}}
    settings |= {"compute": {"precision": "bf16"}, "eval": {"every": 0}}
    unbroken = selfcast.train(settings | {"steps": 4, "out": str(tmp_path / "unbroken")}, reward=coin)
    selfcast.train(settings, reward=coin)
    resumed = selfcast.train(settings | {"steps": 4}, reward=coin)
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)
    for name in ("model.safetensors", "adapter/adapter_model.safetensors"):
        assert (resumed.model / name).read_bytes() == (unbroken.model / name).read_bytes()


@pytest.mark.parametrize("merged", [True, False])
def test_the_sampler_merges_lora_on_cpu_only_where_the_copy_fits(settings, monkeypatch, merged):
    decoders, make = [], packed_weights.LlamaDecoder
    monkeypatch.setattr(packed_weights, "device_memory", lambda *_: 1 << 40 if merged else 1)
    monkeypatch.setattr(packed_weights, "LlamaDecoder", lambda *parts: decoders.append(parts) or make(*parts))
    changes = {"steps": 3, "lr": 0.02, "lora": {"rank": 3}, "eval": {"every": 0}}
    metrics = selfcast.train(settings | changes, lambda response, gold: len(response) % 2).metrics
    assert bool(decoders) is merged
    assert all(line["grad_norm"] and line["logprob_gap"] < 1e-4 for line in metrics)
