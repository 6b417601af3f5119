"""Environments in TRL's convention, sound and broken."""

import asyncio
import signal
import sqlite3
import threading

import pytest
from calling_model import add, make_calling_model, watch_rollouts
from transformers import AutoTokenizer

import selfcast
from selfcast import SelfcastError
from selfcast.config.loading import load_config
from selfcast.runs.folder import RunFolder
from selfcast.tasks.data.splits import load_splits


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return make_calling_model(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def games(settings, caller):
    rows = [{"prompt": [{"role": "user", "content": "Play."}], "secret": number} for number in range(10)]
    return settings | {"model": caller, "data": rows, "max_new_tokens": 200, "steps": 1, "tools": {"max_turns": 3}}


@pytest.fixture
def game():
    class Game:
        made, closed = [], []

        def __init__(self):
            self.made.append(self)
            self._notes = sqlite3.connect(":memory:")  # It refuses any other thread.

        def reset(self, secret, **row):
            self.secret, self.row, self.total = secret, row, 0
            return f" The secret is {secret}.<end>"

        def add(self, a: int, b: int) -> int:
            self.total += self._notes.execute("select ? + ?", (a, b)).fetchone()[0]
            return self.total

        add.__doc__ = globals()["add"].__doc__

        @property
        def untouched(self):
            raise AssertionError

        def get_reward(self):
            return self.total % 2

        def close(self):
            self._notes.close()
            self.closed.append(self)

    return Game


def test_an_environment_written_for_trl_runs_unchanged(games, game, monkeypatch):
    def totals(prompts, completions, environments, secret, **_):
        for prompt, messages, environment, own in zip(prompts, completions, environments, secret, strict=True):
            assert prompt == [{"role": "user", "content": f"Play. The secret is {own}.<end>"}]
            assert (environment.secret, environment.row) == (own, {"prompt": games["data"][0]["prompt"]})
            calls = [call["function"] for message in messages[:-1] for call in message.get("tool_calls", ())]
            results = [message for message in messages if message["role"] == "tool"]
            assert [call["name"] for call in calls] == [result["name"] for result in results]
            assert messages[-1]["role"] == "assistant"
        return [environment.total for environment in environments]

    batches = watch_rollouts(monkeypatch)
    result = selfcast.train(games | {"steps": 2}, [(totals, 0.5)], environment_factory=game)
    for one in batches[1]:
        total = ([0] + [int(turn.text) for turn in one.turns if turn.role == "tool"])[-1]
        assert (one.rewards, one.reward) == ({"totals": total, "environment": total % 2}, total / 2 + total % 2)
    assert {
        turn.text for batch in batches for one in batch for turn in one.turns if turn.error and turn.name == "add"
    } == set()
    assert result.metrics[-1]["eval_problems"] == 2
    assert result.metrics[-1]["tool_calls"] > 10
    tokenizer, first = AutoTokenizer.from_pretrained(games["model"]), batches[1][0]
    assert tokenizer.decode(first.prompt) == (
        f"<s>system\nTools: add<end>\n<s>user\nPlay.{first.observation}<end>\n<s>assistant\n"
    )
    assert first.prompt.count(tokenizer.convert_tokens_to_ids("<end>")) == 2
    assert len(game.made) == 12
    assert sorted(map(id, game.closed)) == sorted(map(id, game.made))


def test_an_async_environment_may_make_its_own_problems(games):
    seeds = []

    class Counting:
        async def reset(self, seed):
            seeds.append(seed)
            return f"Count to {seed}."

        async def add(self, a: int, b: int) -> int:
            await asyncio.sleep(0)
            return a + b

        add.__doc__ = globals()["add"].__doc__

        async def get_reward(self):
            return 1

    settings = {name: value for name, value in games.items() if name != "data"} | {"method": "selfcast"}
    settings |= {"eval": {"problems": 2}, "forecast": {"enabled": False}}
    result = selfcast.train(settings, environment_factory=Counting)
    last = result.metrics[-1]
    assert (last["accuracy"], last["tool_errors"], last["tool_calls"] > 0, last["eval_problems"]) == (1, 0, True, 2)
    [rollout, *_] = next(RunFolder(result.folder).stored_rollouts())["solutions"]
    assert rollout["observation"] in {f"Count to {seed}." for seed in seeds[2:-2]}
    assert min(seeds[:2]) > max(seeds[2:-2])


@pytest.mark.parametrize("prompt", [[{"role": "user", "content": ""}], "", "Play."])
def test_rows_that_only_the_environment_tells_apart_are_held_out_one_by_one(games, prompt):
    rows = [{"prompt": prompt, "secret": number} for number in (*range(10), 3)]
    config = load_config(games | {"data": rows, "tools": {"environment": "-"}, "reward": {"function": "environment"}})
    splits = load_splits(config)
    assert sorted(problem.columns["secret"] for problem in (*splits.training, *splits.held_out)) == list(range(10))
    assert len(splits.held_out) == 2


def test_seeds_need_a_reward(games, game):
    del game.get_reward
    with pytest.raises(SelfcastError, match="give the environment a get_reward, or name a reward"):
        selfcast.train(games | {"data": "seeds"}, environment_factory=game)


def test_a_column_picks_among_environments(games, game, monkeypatch):
    class Quiet:
        def reset(self, **row):
            assert "environment" not in row

        def get_reward(self):
            return 7

    rows = [row | {"environment": "loud" if row["secret"] % 2 else "quiet"} for row in games["data"]]
    settings, batches = games | {"data": rows, "problems_per_step": 8, "samples": 2}, watch_rollouts(monkeypatch)
    selfcast.train(settings, environment_factory={"loud": game, "quiet": Quiet})
    tokenizer = AutoTokenizer.from_pretrained(games["model"])
    assert {("Tools: add" in tokenizer.decode(one.prompt), one.reward == 7) for one in batches[1]} == {
        (True, False),
        (False, True),
    }
    with pytest.raises(SelfcastError, match="has 'quiet' in the column environment, but there are loud"):
        selfcast.train(settings, environment_factory={"loud": game})


@pytest.mark.parametrize(
    ("part", "failure", "fault"),
    [
        ("reset", lambda: 1 / 0, "raised"),
        ("reset", threading.Event().wait, "timeout"),
        ("reset", lambda: "long " * 3000, "raised"),
        ("get_reward", lambda: 1 / 0, "raised"),
        ("get_reward", lambda: float("nan"), "nan"),
    ],
)
def test_a_broken_environment_leaves_its_rollout_ungraded(games, game, monkeypatch, part, failure, fault):
    class Broken(game):
        def reset(self, secret):
            super().reset(secret)
            return failure() if part == "reset" and secret % 2 else None

        def get_reward(self):
            return failure() if part == "get_reward" and self.secret % 2 else 1

    def sees_only_sound_ones(environments, completions):
        return [1 / (1 - environment.secret % 2) for environment in environments]

    batches = watch_rollouts(monkeypatch)
    settings = games | {"data": games["data"][:4], "problems_per_step": 4, "samples": 2, "eval": {"every": 0}}
    settings["tools"] = {"max_turns": 2, "timeout_seconds": 2 if fault == "timeout" else 60}
    [line] = selfcast.train(settings, sees_only_sound_ones, environment_factory=Broken).metrics
    assert {(one.reward, one.fault) for one in batches[0]} == {(2, None), (None, fault)}
    assert line["fault_share"] == 0.5
    assert len(game.made) == 8
    assert len(game.closed) == (4 if fault == "timeout" else 8)  # A thread that hangs takes its connection with it.


def test_an_environment_that_never_works_stops_the_run_and_is_closed(games, game):
    game.get_reward = lambda self: self.missing
    with pytest.raises(SelfcastError, match=r"environment's get_reward raised AttributeError.*its first batch"):
        selfcast.train(games, environment_factory=game)
    assert len(game.closed) == len(game.made) > 1


def test_ctrl_c_does_not_wait_for_a_tool_and_closes_the_environments(games, game):
    released, closed = threading.Event(), []

    def stuck(self, a: int, b: int):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait()

    stuck.__name__, stuck.__doc__ = "add", add.__doc__
    game.add, game.close = stuck, lambda self: closed.append(self)
    with pytest.raises(KeyboardInterrupt):
        selfcast.train(games | {"tools": {"timeout_seconds": 86_400}}, environment_factory=game)
    released.set()
    assert len(closed) == len(game.made) > 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"environment_factory": dict}, r"needs a method reset"),
        ({"environment_factory": lambda: 1 / 0}, "factory raised ZeroDivisionError"),
        ({"environment_factory": object()}, "must be a function, a class"),
        ({"tools": [lambda a: a]}, "the tool <lambda> needs a type hint"),
        ({"tools": [add, add]}, "two tools are named add"),
        ({"tools": ["calculater"]}, "a tool is calculator, python, or your own"),
        ({"tools": [add], "reward": "environment"}, "no environment with get_reward"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, tmp_path, given, message):
    with pytest.raises(SelfcastError, match=message):
        selfcast.train(settings, **given)
    assert not (tmp_path / "run").exists()
