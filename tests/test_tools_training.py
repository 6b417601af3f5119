"""Training on conversations of several turns."""

import random
import threading
import time
from contextlib import nullcontext

import pytest
import torch
from calling_model import add, make_calling_model, parity, watch_rollouts
from families import make_family
from plain_kernels import plain_kernels
from safetensors.torch import load_file
from test_sampler_contract import assert_turns_go_on_from_what_was_added
from tiny import TURN_END, load_plain, load_policy, make_model, without_times
from transformers import AutoTokenizer

import selfcast
from selfcast.learning.optimizer import Optimizer
from selfcast.rollouts import turn_taking
from selfcast.runs.folder import RunFolder
from selfcast.sampling import tuned
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.tasks.grading import graders
from selfcast.tools.turns import as_messages

SPLICES = {  # What lies between a call and the next turn, written out by hand.
    "qwen": lambda results: f"\n<s>user{_tagged(results)}<end>\n<s>assistant\n",
    "forgetful": lambda results: f"\n<s>user{_tagged(results)}<end>\n<s>assistant\n<think>\n",
    "llama": lambda results: "".join(f'[ipython]"{one}"<end>' for one in results) + "[assistant]",
    "unaware": lambda results: f"user: {_tagged(results)[1:]}<end>assistant:",
    "base": lambda results: f"{_tagged(results)}\n",
}


def _tagged(results):
    return "".join(f"\n<tool_response>\n{one}\n</tool_response>" for one in results)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return make_calling_model(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def talks(settings, caller):
    return settings | {"model": caller, "max_new_tokens": 400, "eval": {"every": 0}, "tools": {"max_turns": 4}}


def weights(result):
    return load_file(result.model / "model.safetensors")


def sampled_places(rollout, tokenizer, style):
    """Walk through the tokens turn by turn, and require each splice to be the one above."""
    places, at, turns, tokens = [], 0, list(rollout.turns), list(rollout.tokens)
    ends = {TURN_END, tokenizer.eos_token_id, *(range(420, len(tokenizer)) if style == "base" else ())}
    while turns:
        start, text = at, turns.pop(0).text
        at = next((place + 1 for place in range(start, len(tokens)) if tokens[place] in ends), len(tokens))
        assert tokenizer.decode(tokens[start:at]).startswith(text)
        places += range(start, at)
        results = []
        while turns and turns[0].role == "tool":
            results.append(turns.pop(0).text)
        if turns:
            splice = tokenizer.encode(SPLICES[style](results), add_special_tokens=False)
            assert tokens[at : at + len(splice)] == splice
            at += len(splice)
    assert at == len(tokens)
    return places


@pytest.mark.parametrize(
    ("style", "architecture", "overrides"),
    [
        ("qwen", "qwen2", {}),
        ("forgetful", "qwen3", {"head_dim": 12}),
        ("llama", "llama", {}),
        ("unaware", "mistral", {"sliding_window": 20}),
        ("base", "llama", {}),
    ],
)
def test_the_gradient_is_a_naive_one(talks, tmp_path, monkeypatch, style, architecture, overrides):
    folder = make_calling_model(tmp_path / "model", style, architecture, **overrides)
    batches, gradient, step = watch_rollouts(monkeypatch), {}, Optimizer.step

    def stepped(self, *arguments):
        gradient.update({name: weight.grad.clone() for name, weight in self._policy.masters.items()})
        return step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", stepped)
    selfcast.train(talks | {"model": folder, "steps": 1, "samples": 6}, parity, tools=[add])

    [rollouts], model, tokenizer = batches, load_plain(folder), AutoTokenizer.from_pretrained(folder)
    assert sum(sum(turn.role == "assistant" for turn in one.turns) >= 3 for one in rollouts) >= 2
    losses = []
    for one in rollouts:
        rewards = torch.tensor([other.reward for other in rollouts if other.group == one.group])
        advantage = (one.reward - rewards.mean()) / (rewards.std() + 1e-6)
        logits = model(torch.tensor([[*one.prompt, *one.tokens]])).logits[0, len(one.prompt) - 1 :].log_softmax(-1)
        places = sampled_places(one, tokenizer, style)
        logprobs = logits[places, [one.tokens[at] for at in places]]
        assert logprobs.tolist() == pytest.approx([one.logprobs[at] for at in places], abs=1e-4)
        losses.append(-advantage * logprobs)
    torch.cat(losses).mean().backward()
    for name, weight in model.named_parameters():
        assert weight.grad.norm() > 0
        assert (gradient[name] - weight.grad).norm() <= 1e-3 * weight.grad.norm(), name


def test_a_rollout_keeps_its_cache_unless_the_pages_run_out(talks, tmp_path, monkeypatch):
    batches, read_again, fills = watch_rollouts(monkeypatch), [], tuned._fills
    monkeypatch.setattr(
        tuned, "_fills", lambda new, rows: read_again.extend(row for row in rows if row.draft.fed) or fills(new, rows)
    )
    selfcast.train(talks | {"steps": 1}, parity, tools=[add])
    assert not read_again
    small = {"steps": 1, "out": tmp_path / "small", "compute": talks["compute"] | {"cache_tokens": 500}}
    selfcast.train(talks | small, parity, tools=[add])
    assert read_again
    for one, other in zip(*batches, strict=True):
        assert (one.tokens, one.logprobs) == (other.tokens, other.logprobs)


@pytest.mark.parametrize(
    "more",
    [
        {"method": "selfcast", "forecast": {"reasoning_tokens": 4, "max_notions": 1}},
        {
            "method": "mapr-efficient",
            "forecast": {"reasoning_tokens": 4, "max_notions": 1},
            "steering": {"after_step": 1},
        },
        {"method": "dapo", "lora": {"rank": 2}, "dynamic_sampling": {"max_rounds": 2}},
    ],
    ids=lambda more: more["method"],
)
def test_a_resumed_run_is_the_same_whenever_the_tools_return(talks, tmp_path, monkeypatch, more):
    def late(a: int, b: int) -> int:
        time.sleep(random.random() / 50)
        return a + b

    late.__name__, late.__doc__ = "add", add.__doc__
    monkeypatch.setattr(turn_taking, "_PATIENCE", 600)  # A busy machine must not decide this test.
    settings = talks | more | {"steps": 3, "max_new_tokens": 100, "eval": {"every": 3}}
    whole = selfcast.train(settings, parity, tools=[late])
    settings["out"] = tmp_path / "resumed"
    selfcast.train(settings, parity, lambda line: line["step"] == 2, tools=[late])
    resumed = selfcast.train(settings, parity, tools=[late])
    assert without_times(resumed.metrics) == without_times(whole.metrics)
    assert all(map(torch.equal, weights(whole).values(), weights(resumed).values()))
    assert whole.metrics[-1]["tool_calls"] > whole.metrics[1]["tool_calls"] > 0
    assert whole.metrics[-1]["eval_turns"] >= 1


def test_the_records_and_metrics_count_turns_calls_and_errors(talks, monkeypatch):
    def choosy(a: int, b: int) -> int:
        return 1 // (a - 20)

    choosy.__name__, choosy.__doc__ = "add", add.__doc__
    batches = watch_rollouts(monkeypatch)
    result = selfcast.train(talks, parity, tools=[choosy])
    rollouts = [one for record in RunFolder(result.folder).stored_rollouts() for one in record["solutions"]]
    results = [turn for one in rollouts for turn in one["turns"] if turn["role"] == "tool"]
    assert {(turn["name"], turn["text"][:24], turn["error"]) for turn in results if turn["name"] == "add"} == {
        ("add", "-1", False),
        ("add", "0", False),
        ("add", "Error: ZeroDivisionError", True),
    }
    last, turns = result.metrics[-1], [sum(turn["role"] == "assistant" for turn in one["turns"]) for one in rollouts]
    assert (last["tool_calls"], last["tool_errors"]) == (len(results), sum(turn["error"] for turn in results))
    assert (last["turns"], max(turns)) == (pytest.approx(sum(turns[12:]) / 12), 4)
    assert last["generated_tokens"] == sum(sum(map(bool, one.logprobs)) for batch in batches for one in batch)
    assert all(one["stop"] == "length" for one in rollouts if "<tool_call>" in one["text"])
    assert all(one["tokens"] <= 400 for one in rollouts)


def test_the_others_go_on_to_their_ends_while_one_waits(talks, monkeypatch):
    first, others_ended, ended = threading.Lock(), threading.Event(), []

    class Waiting:
        def reset(self):
            self.waited = False

        def add(self, a: int, b: int) -> int:
            if first.acquire(blocking=False):
                self.waited = others_ended.wait(60)
            return a + b

        add.__doc__ = globals()["add"].__doc__

        def get_reward(self):
            ended.append(self)
            if len(ended) == 11:
                others_ended.set()
            return self.waited

    monkeypatch.setattr(turn_taking, "_PATIENCE", 0.01)
    [line] = selfcast.train(talks | {"steps": 1}, environment_factory=Waiting).metrics
    assert line["reward"] == pytest.approx(1 / 12)
    assert line["turns"] > 1.5


def test_edited_tools_do_not_resume_unasked(talks, tmp_path):
    source = f"def add(a: int, b: int):\n    {add.__doc__!r}\n    return a + b\n"
    (file := tmp_path / "mine.py").write_text(source)
    settings = talks | {"steps": 1, "tools": {"functions": [f"{file}:add", "calculator"], "max_turns": 2}}
    selfcast.train(settings)
    for edited in (source.replace("a + b", "a - b"), source.replace("Add two", "Sum two")):
        file.write_text(edited)
        with pytest.raises(selfcast.SelfcastError, match="a tool's or the environment's code has changed"):
            selfcast.train(settings | {"steps": 2})


@pytest.mark.parametrize("kind", ["async", "threaded", "by group", "grader"])
def test_a_group_is_rewarded_while_others_are_sampled(talks, monkeypatch, kind):
    first, rewarded, waited = threading.Lock(), threading.Event(), []

    def waiting(a: int, b: int) -> int:
        if first.acquire(blocking=False):
            waited.append(rewarded.wait(20))
        return a + b

    def judge(response, gold):
        rewarded.set()
        return len(response) % 2

    async def async_judge(response, gold):
        return judge(response, gold)

    def group_judge(completions):
        return [judge(messages[-1]["content"], "") for messages in completions]

    waiting.__name__, waiting.__doc__ = "add", add.__doc__
    reward = {"async": async_judge, "threaded": judge, "by group": group_judge, "grader": None}[kind]
    grade, batches = graders._judge, watch_rollouts(monkeypatch)
    monkeypatch.setattr(graders, "_judge", lambda *given, **how: rewarded.set() or grade(*given, **how))
    monkeypatch.setattr(turn_taking, "_PATIENCE", 0.01)
    section = {"threaded": [reward.__name__]} if kind in ("threaded", "by group") else {}
    selfcast.train(talks | {"steps": 1, "reward": section, "problems_per_step": 2}, reward, tools=[waiting])
    assert waited == [True]
    for one in batches[0]:
        said = as_messages(one.turns)[-1]["content"] if kind == "by group" else one.text
        assert one.reward == (len(said) % 2 if reward else 0)


@pytest.mark.parametrize(
    ("family", "paged"), [("gpt-oss", False), ("gpt-oss", True), ("gemma3", False), ("qwen3.5", False), ("gpt2", False)]
)
def test_turns_go_on_with_sinks_windows_recurrence_and_on_the_general_path(tmp_path, family, paged):
    folder = make_model(tmp_path, family) if family == "gpt2" else make_family(tmp_path, family)
    policy = load_policy(folder)
    with plain_kernels(policy) if paged else nullcontext():
        assert_turns_go_on_from_what_was_added(EmbeddedSampler(policy, set(range(400, 430))), load_plain(folder))
