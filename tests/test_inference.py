import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from forecasting_model import FIT, coin_for_sums, make_forecasting_model, question, write_questions
from safetensors.torch import load_file, save_file
from tiny import load_plain, make_model, write_jsonl

import selfcast
from selfcast import Plan, SelfcastError
from selfcast.cli.app import main
from selfcast.forecasts.file import read_forecaster, write_forecaster
from selfcast.inference import locating
from selfcast.inference.solving import Solver
from selfcast.models import policy
from selfcast.models.distribution import Distribution
from selfcast.rollouts.runner import Purpose, Runner, Sampling
from selfcast.sampling.protocol import Completion
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

SUM, PROOF = question(66), question(67)  # neither was fitted on
COMPUTE = FIT["compute"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(make_forecasting_model(tmp_path_factory.mktemp("forecasting")))


@pytest.fixture(scope="module")
def model(folder):
    return selfcast.Model(folder, compute=COMPUTE)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "moved")


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["selfcast", *map(str, arguments), "--set", "compute.precision=fp32"])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run


def test_a_fitted_head_forecasts_unseen_problems(model):
    easy, hard = model.forecast(SUM), model.forecast(PROOF)
    assert easy["low"] < 0.5 < easy["high"] and easy["signal_chance"] > 0.7
    assert hard["pass_rate"] < 0.1 and hard["signal_chance"] < 0.4 and hard["familiar"]
    assert model.forecast(SUM, group_size=2)["signal_chance"] < 0.5


def test_a_problem_unlike_the_fitted_ones_gets_no_interval(tmp_path):
    folder = make_model(tmp_path / "model")
    rows = [{"problem": f"{'Some words. ' * 9}{question(number)}", "answer": "1"} for number in range(64)]
    selfcast.fit_forecaster(folder, write_jsonl(tmp_path / "data.jsonl", rows), coin_for_sums, **FIT)
    forecast = selfcast.Model(folder).forecast("Я" * 200)
    assert (forecast["familiar"], forecast["low"], forecast["high"], forecast["budget"]) == (False, 0, 1, None)


def test_a_moved_resharded_bf16_copy_keeps_its_forecaster(model, copy):
    weights = load_plain(copy).bfloat16()
    (copy / "model.safetensors").unlink()
    weights.save_pretrained(copy, max_shard_size="40KB")
    assert selfcast.Model(copy).forecast(SUM)["pass_rate"] == pytest.approx(model.forecast(SUM)["pass_rate"], abs=0.05)


def other_weights(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"] = weights["model.layers.0.mlp.up_proj.weight"] + 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def untrusted(folder):
    path = folder / "forecaster.head"
    write_forecaster(replace(read_forecaster(path), trust_at=99), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (other_weights, "other weights.*--overwrite"),
        (lambda folder: make_model(folder, hidden_size=64), "other weights"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"), "another chat template"),
        (lambda folder: (folder / "forecaster.head").write_text("junk"), "cannot read the forecaster"),
        (lambda folder: save_file({"lines": torch.ones(3)}, folder / "forecaster.head"), "which prompts"),
        (lambda folder: (folder / "forecaster.head").unlink(), "no forecaster.*--fit --data FILE$"),
        (untrusted, "does not beat chance"),
    ],
)
def test_a_forecaster_that_cannot_be_relied_on_gives_no_numbers(copy, damage, message):
    damage(copy)
    with pytest.raises(SelfcastError, match=message):
        selfcast.Model(copy).forecast(SUM)


def test_fitting_replaces_nothing_unasked_and_saves_no_head_without_skill(copy, tmp_path):
    data, before = copy / "questions.jsonl", (copy / "forecaster.head").read_bytes()
    with pytest.raises(SelfcastError, match="--overwrite"):
        selfcast.fit_forecaster(copy, data, coin_for_sums, **FIT)
    with pytest.raises(SelfcastError, match="does not beat chance"):
        selfcast.fit_forecaster(copy, data, lambda response, gold: 0, overwrite=True, **FIT)
    with pytest.raises(SelfcastError, match="is not a forecaster"):
        selfcast.fit_forecaster(copy, data, coin_for_sums, forecaster=data, overwrite=True, **FIT)
    elsewhere = tmp_path / "other.head"
    selfcast.fit_forecaster(copy, data, coin_for_sums, forecaster=elsewhere, problems=64, samples=5)
    assert (copy / "forecaster.head").read_bytes() == before
    assert selfcast.Model(copy, forecaster=elsewhere).conditions.max_new_tokens == 6  # carried over


def test_a_hub_model_brings_its_forecaster_and_a_fitted_one_stays_out_of_the_cache(folder, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    snapshot = shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(locating, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert selfcast.Model("someone/tiny").forecast(SUM)["signal_chance"] > 0.7
    (snapshot / "forecaster.head").unlink()
    for name in ("someone/tiny", snapshot):
        result = selfcast.fit_forecaster(name, write_questions(tmp_path / "data.jsonl"), coin_for_sums, **FIT)
        assert Path(result["forecaster"]).is_relative_to(tmp_path / "data")
        assert selfcast.Model(name).forecast(SUM)["signal_chance"] > 0.7
    assert not (snapshot / "forecaster.head").exists()


def test_a_run_is_asked_as_it_was_trained(settings):
    prompt = {"system": "Be brief.", "solution": "Q: {problem}"}
    forecast = {"samples": 3, "reasoning_tokens": 0, "max_notions": 1}
    run = selfcast.train(settings | {"method": "mapr", "steps": 1, "prompt": prompt, "forecast": forecast})
    model = selfcast.Model(run.folder)
    assert (model.conditions.prompt.system, model.conditions.grader, model.conditions.samples) == (
        "Be brief.",
        "math",
        4,
    )
    written = model.forecast(SUM)
    stated = [selfcast.parse_forecast(text, 6).pass_rate for text in written["texts"]]
    assert (written["kind"], len(stated), written["pass_rate"]) == ("written", 3, pytest.approx(sum(stated) / 24))
    tokenizer = model._model.description.tokenizer
    asked = f"<s>system: Be brief.<end>user: Q: {SUM}<end>assistant:"
    solved = model.solve(SUM, hints=False, budget=False)
    assert solved["tokens_read"] == len(tokenizer.encode(asked, add_special_tokens=False))
    with pytest.raises(SelfcastError, match="no instant forecaster"):
        model.forecast(SUM, written=False)


def test_a_model_that_never_wrote_forecasts_is_not_asked_to(model):
    for ask in (lambda: model.forecast(SUM, written=True), lambda: model.solve(SUM, hints=True)):
        with pytest.raises(SelfcastError, match="not trained to write forecasts"):
            ask()


def test_every_row_comes_back_in_order_with_its_identity(model, folder, cli, tmp_path):
    problems = [SUM, "", {"a": 1}, "word " * 3000, "\ud83d", PROOF, SUM]
    data = write_jsonl(tmp_path / "data.jsonl", [{"id": f"p{at}", "problem": one} for at, one in enumerate(problems)])
    for command in ("forecast", "solve"):
        status, printed = cli(command, folder, "--data", data, "--json")
        result = json.loads(printed)
        assert (status, result["rows"], result["unusable"], "accuracy" in result) == (0, 7, 4, False)
        assert [(row["row"], row["id"]) for row in result["results"]] == [(at + 1, f"p{at}") for at in range(7)]
        assert [bool(row["error"]) for row in result["results"]] == [False, True, True, True, True, False, False]
    assert result["results"][5]["forecast"]["pass_rate"] == pytest.approx(model.forecast(PROOF)["pass_rate"], abs=1e-3)


def test_options_are_shown_without_an_answer_column(model):
    rows = [
        {"question": "Which?", "A": "red", "B": "blue", "C": "tan"},
        {"question": "1 + 2 + 3", "A": 1, "B": 2, "C": 3},
    ]
    assert [row["problem"] for row in model.forecast_all(rows)] == ["Which?\n\nA) red\nB) blue\nC) tan", "1 + 2 + 3"]


def test_solve_grades_the_rows_that_have_a_usable_answer(folder, cli, tmp_path):
    rows = [{"problem": SUM, "answer": answer} for answer in ("69", "", ["1", "2"], "#REF!")]
    result = json.loads(cli("solve", folder, "--data", write_jsonl(tmp_path / "data.jsonl", rows), "--json")[1])
    assert [row["correct"] for row in result["results"]] == [False, None, None, None]
    assert (result["graded"], result["ungraded"], result["unusable"], result["accuracy"]["value"]) == (1, 2, 0, 0)


def test_the_stronger_model_is_loaded_only_for_hard_problems(folder, llama, monkeypatch):
    loaded, load = [], policy.load_model
    monkeypatch.setattr(policy, "load_model", lambda model, *rest: loaded.append(model.name) or load(model, *rest))
    model, settings = selfcast.Model(folder), {"escalate_to": llama, "escalate_below": 0.2, "max_new_tokens": 4}
    assert model.solve(SUM, votes=3, **settings)["votes"] == 3 and loaded == [str(folder)]
    assert model.solve(PROOF, votes=3)["votes"] == 1
    assert not model.solve(PROOF, escalate_from=0.15, **settings)["escalated"]
    solved = model.solve_all([PROOF, SUM, PROOF], **settings)
    assert [one["model"] for one in solved] == [llama, str(folder), llama] and loaded == [str(folder), llama]


def solver(frozen, limit):
    return Solver(frozen, Sampling(0, Purpose.SOLUTIONS, Distribution(), limit))


def test_a_solution_that_the_budget_stopped_is_finished(model):
    problem, prompt = Problem(SUM, "", "test", rubric=Rubric()), model._model.prompter.encode(SUM)
    whole, resumed = solver(model._model, 12).solve([Plan(0, problem, 1, budget, prompt=prompt) for budget in (12, 3)])
    assert resumed["text"] == whole["text"] and resumed["tokens_written"] > 3


@pytest.mark.parametrize(
    ("texts", "answer", "correct"),
    [
        (["3", "0.5", "\\frac{1}{2}", "4"], "0.5", True),  # equal answers vote together
        (["3", "0.5"], "3", False),  # a tie goes to the greedy one
        (["3", "3", "3", None, None], "3", False),  # those cut cannot change it, and stay cut
        (["3", "3", "0.5", None, None], "0.5", True),  # they can, and do
    ],
)
def test_votes(model, monkeypatch, texts, answer, correct):
    frozen, waiting = model._model, list(texts)

    def ended(text):
        return Completion((*frozen.prompter.encode(f"\\boxed{{{text}}}"), frozen.prompter.end_token), (), "end")

    def next_completion():
        text = waiting.pop(0) if waiting else "0.5"
        return Completion(tuple(frozen.prompter.encode("so")), (), "length") if text is None else ended(text)

    class Scripted:
        def submit(self, requests, distribution):
            self.finished = {at: [next_completion() for _ in range(one.samples)] for at, one in enumerate(requests)}
            asked.extend(requests)
            return list(self.finished)

        def poll(self, *_):
            return self.finished

    asked = []
    monkeypatch.setattr(frozen, "runner", Runner(frozen.prompter, Scripted(), None))
    [solved] = solver(frozen, 40).solve(
        [Plan(0, Problem(SUM, "1/2", "test", rubric=Rubric()), len(texts), 20, prompt=[5])]
    )
    assert (solved["answer"], solved["correct"]) == (answer, correct)
    continued = sum(request.prompt != [5] for request in asked)
    assert continued == (0 if texts[:3] == ["3"] * 3 else texts.count(None))


@pytest.mark.parametrize(("stop", "advice"), [("length", "raise --max-new-tokens"), ("loop", "in a loop")])
def test_a_higher_limit_is_advised_only_if_it_was_reached(folder, cli, monkeypatch, stop, advice):
    monkeypatch.setattr("selfcast.sampling.draft.Draft.completion", lambda _: Completion((5,), (0.0,), stop))
    status, printed = cli("solve", folder, SUM)
    assert status == 0 and printed.rstrip().partition("cut off")[2].splitlines()[0].lstrip(": ") == advice


def test_no_control_sequence_reaches_the_terminal(folder, cli, monkeypatch):
    monkeypatch.setattr("selfcast.tasks.prompts.Prompter.decode", lambda *_: "\x1b]0;title\x07\x9b2J\rhidden\nnext")
    status, printed = cli("solve", folder, SUM)
    assert status == 0 and printed.startswith("\\x1b]0;title\\x07\\x9b2J\\rhidden\nnext")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["forecast"], "PROBLEM or --data"),
        (["forecast", " "], "empty"),
        (["forecast", SUM, "--max-new-tokens", 9], "only with --fit"),
        (["forecast", SUM, "--fit"], "--fit needs --data"),
        (["solve", __file__], "is a file"),
        (["solve", SUM, "--escalate-below", 0.2], "needs escalate_to"),
        (["solve", SUM, "--escalate-to", "./absent"], "does not exist"),
        (["solve", SUM, "--set", "vote=3"], "did you mean votes"),
    ],
)
def test_mistakes_are_named(folder, cli, arguments, message):
    assert message in cli(arguments[0], folder, *arguments[1:])[0]


def test_the_advice_to_fit_names_the_reward_function_that_training_had(settings):
    folder = selfcast.train(settings, reward=lambda response, gold: 1).folder
    with pytest.raises(SelfcastError, match=r"--fit --data FILE --set reward\.function="):
        selfcast.Model(folder).forecast(SUM)
