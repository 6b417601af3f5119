"""Tools in the command line, in `eval` and in `solve`."""

import json

import pytest
from calling_model import add, make_calling_model, parity
from tiny import read_jsonl, write_jsonl
from transformers import AutoTokenizer

import selfcast
from selfcast import SelfcastError

CPU = {"device": "cpu", "precision": "fp32"}
GAME = f"""
class Game:
    def reset(self, **row):
        self.total = 0
        return " Go."

    def add(self, a: int, b: int):
        {add.__doc__!r}
        self.total += a
        return self.total

    def get_reward(self):
        return self.total % 2

def total(environments, **_):
    return [environment.total for environment in environments]
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return make_calling_model(tmp_path_factory.mktemp("caller"))


def test_a_model_trained_in_an_environment_is_evaluated_in_it(caller, command, tmp_path):
    (file := tmp_path / "game.py").write_text(GAME)
    run, small = tmp_path / "run", ["--max-new-tokens", 120, "--set", "compute.device=cpu"]
    game = ["--environment", f"{file}:Game"]
    train = ["train", "--model", caller, "--out", run, "--steps", 1, "--method", "grpo", "--samples", 2, *small, *game]
    status, printed = command(*train, "--tool", "calculator", "--set", "eval.every=0", "--set", "tools.max_turns=2")
    last = read_jsonl(run / "metrics.jsonl")[-1]
    assert status == 0 and f"{last['tool_calls']}, of which {last['tool_errors']} ended in an error" in printed
    assert str(tmp_path).encode() not in (run / "final/forecaster.head").read_bytes()

    evaluate = ["eval", run, "--data", "seeds", "--limit", 8, "--temperature", 1, "--out", tmp_path / "e", *small]
    assert "had an environment: give it again" in command(*evaluate)[0]
    status, printed = command(*evaluate, *game, "--reward", f"{file}:total", "--json")
    summary = json.loads(printed)["datasets"]["seeds"]
    records = read_jsonl(tmp_path / "e/responses/seeds.jsonl")
    assert "Tools: calculator add" in records[0]["prompt"]
    rollouts = [record["responses"][0] for record in records]
    totals = [max([0] + [int(turn["text"]) for turn in one["turns"] if turn.get("name") == "add"]) for one in rollouts]
    assert (status, summary["trained_on"], summary["reward/total"]["value"]) == (0, 0, sum(totals) / 8)
    assert summary["reward/environment"]["value"] == sum(total % 2 for total in totals) / 8
    assert 1 < summary["mean_turns"] <= 2
    assert command(*evaluate, *game, "--reward", f"{file}:total", "--json") == (0, printed)
    assert "rewarded otherwise" in command(*evaluate, *game)[0]
    assert "environments that are gone" in command("regrade", tmp_path / "e")[0]


def test_conversations_are_stored_and_graded_again(caller, settings, tmp_path):
    def evaluate(**more):
        given = {"tools": [add], "max_new_tokens": 200, "temperature": 1.0, "compute": CPU} | more
        return selfcast.evaluate(caller, settings["data"], tmp_path / "e", **given)["datasets"]["data"]

    def results(completions, **_):
        return [sum(message["role"] == "tool" for message in messages) for messages in completions]

    first = evaluate()
    assert first["mean_tool_calls"] > 1
    again = selfcast.regrade(tmp_path / "e", reward=results)["datasets"]["data"]
    assert 0 < again["eval_reward"]["value"] <= first["mean_tool_calls"]
    with pytest.raises(SelfcastError, match=r"tools\.functions was"):
        evaluate(tools=["calculator"])
    with pytest.raises(SelfcastError, match="which an --endpoint does not give"):
        selfcast.evaluate("served", settings["data"], tmp_path / "other", tools=[add], endpoint="http://127.0.0.1:1/v1")


def test_solve_calls_the_tools_of_training(caller, settings):
    forecast = {"reasoning_tokens": 2, "max_notions": 1, "samples": 2}
    more = {"model": caller, "method": "mapr", "steps": 1, "max_new_tokens": 200, "forecast": forecast}
    trained = selfcast.train(settings | more | {"eval": {"every": 0}, "tools": {"max_turns": 3}}, parity, tools=[add])
    with pytest.raises(SelfcastError, match="had the tool add: give all tools again"):
        selfcast.Model(trained.model)
    model = selfcast.Model(trained.model, tools=[add], compute=CPU)
    solutions = list(model.solve_all([f"What is {n} + 2?" for n in range(4)], votes=3, doubtful_from=0, doubtful_to=1))
    results = {turn["text"] for one in solutions for turn in one["turns"] if turn.get("name") == "add"}
    assert results
    assert results <= {"3", "60", "900"}


def test_a_tools_column_reaches_the_template_but_not_in_a_run_that_began_without(caller, settings, tmp_path, batches):
    tools = [{"type": "function", "function": {"name": "weather<end>", "description": "Tell it."}}]
    rows = [{"problem": f"Rain on day {day}?", "answer": "1", "tools": json.dumps(tools)} for day in range(3)]
    settings |= {"model": caller, "data": write_jsonl(tmp_path / "rain.jsonl", rows), "eval": {"every": 0}, "steps": 1}
    selfcast.train(settings | {"out": tmp_path / "new"})
    selfcast.train(settings | {"prompt": {"tools_column": False}})
    stored = tmp_path / "run/config.toml"
    stored.write_text(stored.read_text().replace("tools_column = false\n", ""))
    selfcast.train(settings | {"steps": 2})
    tokenizer = AutoTokenizer.from_pretrained(caller)
    assert ["Tools: weather<end>" in tokenizer.decode(batch[0].prompt) for batch in batches] == [True, False, False]
    assert batches[0][0].prompt.count(tokenizer.convert_tokens_to_ids("<end>")) == 2
