"""A rollout that repeats one passage is cut off, and no other is."""

import random

import pytest
from safetensors.torch import load_file, save_file
from tiny import make_model, read_jsonl

import selfcast
from benchmarks.grading import MATHS, outputs
from selfcast.config.loading import load_config
from selfcast.models.distribution import Distribution
from selfcast.runs.diagnosis import first_look
from selfcast.runs.folder import RunFolder
from selfcast.sampling import loops
from selfcast.sampling.draft import Draft
from selfcast.sampling.loops import CHECK_EVERY, is_looping
from selfcast.sampling.protocol import Request


def noise(count, seed=0):
    return random.Random(seed).choices(range(2, 150_000), k=count)


def stopped_at(tokens):
    return next((end for end in range(0, len(tokens) + 1, CHECK_EVERY) if is_looping(tokens[:end])), None)


@pytest.mark.parametrize(
    ("period", "stop"), [(1, 2176), (7, 2176), (512, 2176), (513, 8320), (2048, 8320), (2049, None)]
)
def test_a_loop_is_found_once_it_fills_a_span(period, stop):
    assert stopped_at((noise(100, seed=1) + noise(period) * 12_000)[:12_000]) == stop


def test_a_table_or_a_loop_that_was_left_is_none():
    assert stopped_at([token for row in range(200) for token in (*noise(40), row)]) is None
    assert stopped_at(noise(5) * 400 + noise(1, seed=1) + noise(5) * 400) is None


@pytest.mark.parametrize("at_once", [1, 8, 50, 64])
@pytest.mark.parametrize(("limit", "length", "stop"), [(5000, 2176, "loop"), (2150, 2150, "length")])
def test_it_stops_at_one_place_however_many_tokens_come_at_once(at_once, limit, length, stop):
    tokens = noise(100, seed=1) + noise(3) * 2000
    draft = Draft(0, Request([5], 1, limit, (0,), stop_loops=True), Distribution(), 0, {1}, None, None, 0)
    while not draft.finished:
        ahead = tokens[draft.fed : draft.fed + at_once]
        draft.choose_all(ahead, [-1 / token for token in ahead], 0)
    completion = draft.completion()
    assert (completion.tokens, completion.stop) == (tuple(tokens[:length]), stop)
    assert completion.logprobs == tuple(-1 / token for token in tokens[:length])


@pytest.fixture
def stuck(tmp_path, monkeypatch):
    """It writes one token for ever, which is soon taken for a loop."""
    monkeypatch.setattr(loops, "_SPANS", (128,))
    folder = make_model(tmp_path / "stuck", num_hidden_layers=1)
    weights = load_file(f"{folder}/model.safetensors")
    weights = {name: one.fill_("embed" in name or "norm" in name) for name, one in weights.items()}
    weights["lm_head.weight"][77] = 1
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def test_in_training_a_loop_counts_as_reaching_the_limit(stuck, settings, tmp_path):
    sizes = {"steps": 1, "problems_per_step": 1, "samples": 2, "max_new_tokens": 300, "eval": {"every": 0}}
    run = selfcast.train(settings | sizes | {"model": stuck, "reward": {"overlong_tokens": 100}})
    [record] = RunFolder(tmp_path / "run").stored_rollouts()
    assert [(one["stop"], one["tokens"], one["reward"]) for one in record["solutions"]] == [("loop", 128, -1)] * 2
    assert run.metrics[-1]["cut_off_share"] == run.metrics[-1]["loop_share"] == 1


@pytest.mark.parametrize(("changes", "expected"), [({}, ("loop", 128)), ({"stop_loops": False}, ("length", 140))])
def test_an_evaluation_stops_loops_unless_told_not_to(stuck, settings, tmp_path, changes, expected):
    results = selfcast.evaluate(
        stuck, settings["data"], out=str(tmp_path / "eval"), limit=1, max_new_tokens=140, **changes
    )
    [record] = read_jsonl(tmp_path / "eval/responses/data.jsonl")
    assert [(one["stop"], one["tokens"]) for one in record["responses"]] == [expected]
    assert results["datasets"]["data"]["cut_off_share"] == 1


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize(("looped", "advice"), [(0.6, "fall into a loop"), (0.4, "Raise --max-new-tokens")])
def test_the_diagnosis_tells_loops_from_a_limit_that_is_too_low(settings, step, looped, advice):
    line = {"step": step, "problems_seen": 500, "eval_problems": 500, "accuracy": 0, "reward": 0, "ungraded_share": 0}
    config = load_config(settings | {"max_new_tokens": 8000})
    [finding] = first_look([line | {"cut_off_share": 1, "loop_share": looped}], config).values()
    assert advice in finding


def test_no_right_published_solution_would_be_lost(real_data):
    """A character is less than a token, so this cuts sooner than any tokenizer would."""
    published = [one for source in MATHS for one in outputs(real_data, source)]
    stopped = [one for one in published if stopped_at(list(map(ord, one.response)))]
    assert len(stopped) > 30
    assert [one.name for one in stopped if one.label] == []
