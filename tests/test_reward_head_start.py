"""Finished groups are judged while others are sampled. No test here reads a clock to tell that."""

import asyncio
import signal
import threading
import time
from collections import Counter

import aiohttp
import pytest
import torch
from endpoint_server import Endpoint, gold, solve
from safetensors.torch import load_file
from test_reward_faults import HANGS, as_async, batch
from tiny import make_model, read_jsonl, without_times, write_jsonl

import selfcast
from selfcast import interruption
from selfcast.config.reward import RewardConfig
from selfcast.rewards import overlap
from selfcast.rewards.conventions import Adapted
from selfcast.rewards.judge import Attempt, Judge, make_judge
from selfcast.rewards.rewarder import Rewarder
from selfcast.sampling import general
from selfcast.sampling.base import BaseSampler
from selfcast.tasks.grading.verdict import Rubric, Verdict
from selfcast.tasks.problem import Problem


def judged(judge, attempts, order, attend=3):
    """The groups in `order` finish early."""
    with judge.expecting():
        for group in order:
            judge.begin([one for one in attempts if one.group == group])
            for _ in range(attend):
                judge.attend()
        return [one.fault or one.reward for one in judge(attempts)], judge.take_logged()


def named(function, **config):
    return make_judge(RewardConfig(threaded=[function.__name__], **config), function)


@pytest.mark.parametrize("concurrency", [2, 16])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("order", [[], [2], [3, 2, 1, 0]])
def test_each_rollout_gets_one_call_and_the_same_outcome(order, is_async, concurrency):
    calls, attempts = [], batch("11x", "21", "3333", "n")

    def reward(response, gold, log_metric):
        calls.append(response)
        log_metric("seen", ord(response))
        return float("nan") if response == "n" else int(response)

    async def waits(response, gold, log_metric):
        return reward(response, gold, log_metric)

    rewards, logged = judged(named(waits if is_async else reward, concurrency=concurrency), attempts, order, attend=1)
    assert rewards == [1, 1, "raised", 2, 1, 3, 3, 3, 3, "nan"]
    assert logged == {"seen": list(map(ord, "11213333n"))} and Counter(calls) == Counter("11x213333n")


@pytest.mark.parametrize(("threaded", "expected"), [(None, ["123"]), (["reward"], ["3", "12"])])
def test_a_batch_function_gets_the_whole_batch_unless_it_is_named(threaded, expected):
    calls = []

    async def reward(completions):
        calls.append("".join(completions))
        await asyncio.sleep(0)
        return list(map(int, completions))

    assert judged(make_judge(RewardConfig(threaded=threaded), reward), batch("12", "3"), [1])[0] == [1, 2, 3]
    assert calls == expected


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_with_state_still_sees_the_batch_in_order(is_async):
    seen = []

    def reward(response, gold):
        time.sleep(0)
        assert threading.current_thread() is threading.main_thread()
        seen.append(response)
        return len(seen)

    judge = make_judge(RewardConfig(), as_async(reward) if is_async else reward)
    assert judged(judge, batch("ab", "cd"), [1, 0])[0] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("setup", "body", "starts_early"),
    [
        ("", "await asyncio.sleep(1)", True),
        ("slots = asyncio.Semaphore(4)", "async with slots: await asyncio.sleep(1)", True),
        ("import aiohttp", "async with aiohttp.ClientSession() as client: await client.get('x')", True),
        ("import httpx; client = httpx.AsyncClient()", "return (await client.post('x')).json()", True),
        ("import random", "await asyncio.sleep(1); return random.random()", False),
        ("import torch", "await asyncio.sleep(1); return torch.ones(1)", False),
        ("n = 0", "global n; n += 1; await asyncio.sleep(1)", False),
    ],
)
def test_which_coroutines_start_early(setup, body, starts_early):
    names = {}
    exec(f"import asyncio\n{setup}\nasync def reward(response, gold):\n    {body}", names)
    assert Rewarder(Adapted("reward", names["reward"]), RewardConfig()).starts_early == starts_early


@pytest.mark.parametrize("hang", ["sleep", "regex"])
def test_an_early_coroutine_that_blocks_is_ended(hang):
    reward = as_async(lambda response, gold: 1 if response == "1" else HANGS[hang]())
    assert judged(named(reward, timeout_seconds=0.2), batch("1x", "1"), [0])[0] == [1, "timeout", 1]


@pytest.mark.parametrize("in_notebook", [False, True])
def test_one_client_serves_early_calls_and_late_ones(in_notebook):
    clients, answered = [], []

    async def reward(response, gold):
        clients.append(clients[0] if clients else aiohttp.ClientSession())
        async with clients[0].post(server.url, json=f"What is {response}") as answer:
            answered.append(await answer.text())
        if len(answered) == 3:
            await clients[0].close()
        return answer.status

    def step():
        judge, attempts = named(reward, timeout_seconds=20), batch("12", "3")
        with judge.expecting():
            judge.begin(attempts[:2])
            judge.attend()
            while len(answered) < 2 and judge._head_start.overlap.unfinished:
                judge.attend()
            return len(answered), [one.reward for one in judge(attempts)]

    async def cell():
        return step()

    with Endpoint() as server:
        assert (asyncio.run(cell()) if in_notebook else step()) == (2, [200] * 3)


def test_no_limit_counts_the_time_in_which_the_sampler_kept_the_thread(monkeypatch):
    """An hour passes, during which the call could not go on."""
    answered, monotonic = asyncio.Event(), time.monotonic

    async def reward(response, gold):
        async with asyncio.timeout(60):
            await answered.wait()
        return 1

    judge, loop = named(reward), overlap._loop()
    monkeypatch.setattr(loop, "missed", loop.missed)
    with judge.expecting():
        judge.begin(batch("1"))
        judge.attend()
        assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
        judge.attend()
        answered.set()
        assert judge(batch("1"))[0].reward == 1


def test_an_outage_is_found_as_soon_after_a_head_start():
    calls = []

    async def reward(response, gold):
        calls.append(response)
        await asyncio.sleep(1000 * (response == "x"))
        return 1

    judge, attempts = named(reward, timeout_seconds=0.1), batch("1", *["xx"] * 100)
    assert judged(judge, attempts, range(100, 0, -1), attend=0)[0] == [1] + ["timeout"] * 200
    assert len(calls) < 60


def test_an_interruption_of_the_sampler_cancels_early_calls(caplog):
    cleaned = []

    async def reward(response, gold):
        try:
            await asyncio.sleep(1000)
        finally:
            cleaned.append(response)

    judge = named(reward)
    with pytest.raises(interruption.Interrupted), interruption.deferred_signals(), judge.expecting():
        judge.begin(batch("12"))
        judge.attend()
        with interruption.interruptible():
            signal.raise_signal(signal.SIGTERM)
    assert cleaned == ["1", "2"] and not caplog.messages and signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL


def test_a_program_is_tested_before_its_batch_and_only_then():
    tested = []

    class Tests:
        ran = threading.Event()

        def grade(self, response):
            tested.append(response)
            self.ran.set()
            return Verdict(response == "good")

    problem = Problem("?", "", "test", rubric=Rubric("code", tests=Tests()))
    attempts = [Attempt(problem, text, [], False, group) for group, text in enumerate(["bad", "good"])]
    judge = make_judge(RewardConfig())
    with judge.expecting():
        judge.begin(attempts[1:])
        assert Tests.ran.wait(20)
        assert [one.reward for one in judge(attempts)] == [0, 1] and tested == ["good", "bad"]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """One token in twenty ends a response, so lengths are very uneven."""
    return make_model(tmp_path_factory.mktemp("brief"), ends=range(410, 430))


@pytest.fixture
def settings(settings, brief):
    write_jsonl(settings["data"], [{"problem": f"What is {number} + 1?", "answer": "1"} for number in range(40)])
    return settings | {"model": brief, "problems_per_step": 6, "samples": 2, "max_new_tokens": 96}


@pytest.fixture
def events(monkeypatch):
    """It has a P for the end of each poll, and a J for each batch. A reward adds an r."""
    events, poll, judge = [], BaseSampler.poll, Judge.__call__
    monkeypatch.setattr(BaseSampler, "poll", lambda *arguments: (poll(*arguments), events.append("P"))[0])
    monkeypatch.setattr(Judge, "__call__", lambda *arguments: (judge(*arguments), events.append("J"))[0])
    return events


def noting(events):
    async def reward(response, gold, trainer_state):
        await asyncio.sleep(0)
        events.append("r")
        return (len(response) + trainer_state.global_step) % 3

    return reward


@pytest.mark.parametrize("sampler", [{}, {"carry_steps": 2}])
def test_training_overlaps_and_stays_the_same(settings, events, sampler):
    evaluation = {"problems": 6, "temperature": 1.0}

    def train(name, **reward):
        events.clear()
        changes = {"out": settings["out"] + name, "sampler": sampler, "reward": reward, "eval": evaluation}
        run = selfcast.train(settings | changes, noting(events))
        return without_times(run.metrics), load_file(run.model / "model.safetensors"), "".join(events)

    metrics, weights, early = train("early")
    expected_metrics, expected_weights, late = train("late", concurrency=1)
    assert ["rP" in one for one in early.split("J")[:-1]] == [True] * 4  # Two are evaluations.
    assert "rP" not in late and Counter(early) == Counter(late)
    assert metrics == expected_metrics and all(torch.equal(weights[name], expected_weights[name]) for name in weights)


def test_an_evaluation_overlaps_and_stays_the_same(settings, events, tmp_path):
    def evaluate(name, **reward):
        events.clear()
        reward["function"] = ["grader", noting(events)]
        selfcast.evaluate(settings["model"], settings["data"], tmp_path / name, reward=reward, max_new_tokens=96)
        return read_jsonl(tmp_path / name / "verdicts/data.jsonl"), "".join(events)

    (verdicts, early), (expected, late) = evaluate("early"), evaluate("late", concurrency=1)
    assert "rP" in early and "rP" not in late and Counter(early) == Counter(late)
    assert [one | {"digests": 0} for one in verdicts] == [one | {"digests": 0} for one in expected]


def test_calls_go_on_within_a_batch_of_the_general_path(settings, tmp_path, monkeypatch):
    events, draw = [], general.draw_mixed
    monkeypatch.setattr(Judge, "attend", lambda _: events.append("a"))
    monkeypatch.setattr(general, "draw_mixed", lambda *arguments: events.append("d") or draw(*arguments))
    selfcast.evaluate(make_model(tmp_path / "gpt2", "gpt2"), settings["data"], tmp_path / "out", max_new_tokens=4)
    assert "".join(events).count("ad") == events.count("d") > 1


def test_an_endpoint_answers_its_last_problem_only_after_a_reward(settings, tmp_path):
    rewarded, calls = threading.Event(), []

    def reward(response, gold):
        calls.append(response)
        rewarded.set()
        return 1

    def answer(body):
        waits.append(gold(body) != 40 or rewarded.wait(20))
        return solve(body)

    with Endpoint() as server:
        server.answer, waits = answer, []
        section = {"function": reward, "threaded": ["reward"]}
        selfcast.evaluate("m", settings["data"], tmp_path / "out", endpoint=server.url, reward=section, samples=2)
    assert waits == [True] * 80 and len(calls) == 80
