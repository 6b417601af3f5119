import asyncio
import json
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from processes import SELFCAST, started, write_config

from selfcast import SelfcastError, interruption
from selfcast.config.reward import RewardConfig
from selfcast.rewards.calls import MAX_STALLED_PROBLEMS
from selfcast.rewards.faults import MAX_FAILED_BATCHES
from selfcast.rewards.judge import Attempt, make_judge
from selfcast.tasks.problem import Problem


def batch(*groups):
    """A problem for each string, and a rollout for each of its characters."""
    problem = Problem("?", "1", "test")
    return [Attempt(problem, text, [], False, at) for at, group in enumerate(groups) for text in group]


def judge_of(function, seconds=300, **config):
    judge = make_judge(RewardConfig(timeout_seconds=seconds, **config), function)
    return lambda *groups: [one.fault or one.reward for one in judge(batch(*groups))]


def test_a_fault_costs_its_rollout_alone_and_each_kind_is_reported_once(caplog):
    def reward(response, gold):
        if response == "x":
            sys.exit(3)
        return json.loads({"n": "NaN", "i": "1" + "0" * 400, "-": "null"}.get(response, response))

    judge = judge_of(reward)
    for _ in range(2):
        assert judge("1a0", "bnx", "i-") == [1, "raised", 0, "raised", "nan", "raised", "nan", None]
    raised, nan, exited = caplog.messages
    assert "JSONDecodeError: Expecting value" in raised and "returned nan" in nan and "SystemExit: 3" in exited
    assert f"at {__file__}:{reward.__code__.co_firstlineno + 3}." in raised  # not the line inside `json`


def test_a_batch_function_still_compares_the_sound_rollouts_of_a_problem():
    def above_least(completions):
        return [int(text) - min(map(int, completions)) for text in completions]

    assert judge_of(above_least)("13", "5x9", "x") == [0, 2, 0, "raised", 4, "raised"]


def test_a_batch_function_that_needs_whole_groups_loses_only_the_bad_one():
    def pairwise(completions):
        pairs = zip(completions[::2], completions[1::2], strict=True)
        return [reward for first, second in pairs for reward in (int(first) > int(second), int(second) > int(first))]

    assert judge_of(pairwise)("12", "x1") == [0, 1, "raised", "raised"]


def test_a_batch_function_that_skips_a_rollout_shifts_no_reward():
    assert judge_of(lambda completions: [int(one) for one in completions if one != "x"])("1x2") == [1, "raised", 2]


@pytest.mark.parametrize(
    "function",
    [lambda response, gold: response.typo, lambda completions: completions.typo, lambda response, gold: float("nan")],
)
def test_a_function_that_never_worked_stops_at_once(function):
    with pytest.raises(SelfcastError, match=r"^the reward function .*(typo|nan).* every rollout of its first batch"):
        judge_of(function)("12", "34")


def test_an_outage_stops_the_run_only_if_it_lasts():
    judge = judge_of(lambda response, gold: None if response == "-" else int(response))
    for _ in range(2):
        assert judge("-x") == [None, "raised"]
        for _ in range(MAX_FAILED_BATCHES - 1):
            assert judge("xx") == ["raised"] * 2
    with pytest.raises(SelfcastError, match=rf"ValueError.*{MAX_FAILED_BATCHES} batches in a row"):
        judge("xx")


def spin():
    while True:
        with suppress(Exception):
            sum(range(1000))


def read_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)


def hang_in_cleanup():
    try:
        time.sleep(1000)
    finally:
        time.sleep(1000)


def swallow():
    with suppress(BaseException):
        time.sleep(1000)


HANGS = {
    "loop": spin,
    "sleep": lambda: time.sleep(1000),
    "socket": read_socket,
    "regex": lambda: re.match(r"(a+)+$", "a" * 99 + "b"),
    "tower": lambda nine=9: nine**nine**nine**nine,
    "cleanup": hang_in_cleanup,
    "bare except": swallow,
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_hang_is_ended_and_not_scored(hang, caplog):
    def reward(response, gold):
        try:
            return 1 if response == "1" else HANGS[hang]() or 0
        except Exception:
            return 0

    assert judge_of(reward, 0.2)("1x1") == [1, "timeout", 1]
    assert f"within 0.2 s (reward.timeout_seconds), at {__file__}:" in caplog.text


def test_a_function_may_use_alarms_of_its_own():
    def reward(response, gold):
        before = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01 if response == "1" else 0)  # the second cancels any alarm
            time.sleep(1000)
        except ZeroDivisionError:
            return 1
        finally:
            signal.signal(signal.SIGALRM, before)

    assert judge_of(reward, 0.5)("1x") == [1, "timeout"]


def test_the_limit_is_for_each_call():
    assert judge_of(lambda response, gold: time.sleep(0.03) or 1, 0.5)("1" * 25) == [1] * 25


def test_a_function_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(judge_of(lambda response, gold: int(response)), "1x").result() == [1, "raised"]


@pytest.mark.parametrize("batched", [False, True])
def test_a_silent_service_is_not_waited_for_on_every_rollout(batched):
    waits = []

    def one(response, gold):
        if response == "x":
            waits.append(response)
            time.sleep(1000)
        return 1

    function = (lambda completions: [one(text, "") for text in completions]) if batched else one
    judge = judge_of(function, 0.1, concurrency=1)
    assert judge("1", *["xxxx"] * 20) == [1] + ["timeout"] * 80
    assert len(waits) == MAX_STALLED_PROBLEMS + batched


def test_one_problem_that_always_hangs_costs_no_other():
    judge = judge_of(lambda response, gold: time.sleep(1000) if response == "x" else 1, 0.1)
    assert judge("x" * (MAX_STALLED_PROBLEMS + 1) + "1", "11") == ["timeout"] * (MAX_STALLED_PROBLEMS + 1) + [1] * 3


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_an_interruption_passes_through(swallowed):
    calls = []

    def reward(response, gold):
        calls.append(response)
        with suppress(swallowed):
            signal.raise_signal(signal.SIGTERM)
        return 0

    with pytest.raises(interruption.Interrupted), interruption.deferred_signals(), interruption.interruptible():
        judge_of(reward)("12")
    assert calls == ["1"]


def as_async(function):
    async def reward(response, gold):
        await asyncio.sleep(0)
        return function(response, gold)

    return reward


def in_each_way(function, seconds=300):
    """One judge for each way of calling: here, in threads, and as a coroutine."""
    return [
        judge_of(function, seconds, concurrency=1),
        judge_of(function, seconds, threaded=[function.__name__]),
        judge_of(as_async(function), seconds),
    ]


@pytest.mark.parametrize("error", [ValueError, SystemExit, StopIteration, asyncio.CancelledError, TimeoutError])
def test_overlapping_calls_have_the_same_faults(error):
    def reward(response, gold):
        if response == "x":
            raise error
        return float("nan") if response == "n" else int(response)

    for judge in in_each_way(reward):
        assert judge("1x", "n0") == [1, "raised", "nan", 0]


@pytest.mark.parametrize("hang", HANGS)
def test_a_coroutine_that_blocks_the_loop_costs_no_other_rollout(hang):
    async def reward(response, gold):
        await asyncio.sleep(0.001 if response == "x" else 0.02)
        return 1 if response == "1" else HANGS[hang]() or 0

    assert judge_of(reward, 0.3)("1x1") == [1, "timeout", 1]


def test_a_coroutine_that_waits_for_ever_is_not_scored_on_its_fallback():
    async def reward(response, gold):
        with suppress(BaseException):
            await asyncio.sleep(1000 * (response == "x"))
        return 1

    assert judge_of(reward, 0.2)("1x1") == [1, "timeout", 1]


def test_a_thread_that_spins_is_ended(caplog):
    threads = []

    def reward(response, gold):
        threads.append(threading.current_thread())
        return 1 if response == "1" else spin()

    assert judge_of(reward, 0.2, threaded=["reward"])("1x1") == [1, "timeout", 1]
    assert f"(reward.timeout_seconds), at {__file__}:" in caplog.text
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


def test_the_wait_for_a_turn_is_not_part_of_the_limit():
    async def reward(response, gold):
        await asyncio.sleep(0.05)
        return 1

    assert judge_of(reward, 0.4, concurrency=1)("1" * 12) == [1] * 12


def test_an_outage_ends_overlapping_calls_as_it_ends_single_ones():
    calls = []

    async def reward(response, gold):
        calls.append(response)
        await asyncio.sleep(1000 * (response == "x"))
        return 1

    assert judge_of(reward, 0.1)("1", *["xx"] * 100, "1") == [1] + ["timeout"] * 201
    assert len(calls) < 60


def test_an_async_batch_function_is_repeated_by_problem():
    async def above_least(completions):
        return [int(text) - min(map(int, completions)) for text in completions]

    assert judge_of(above_least)("13", "5x9", "x") == [0, 2, 0, "raised", 4, "raised"]


def test_a_fault_in_one_function_leaves_the_rollout_ungraded():
    assert judge_of([lambda response, gold: 1, lambda response, gold: int(response)])("1x") == [2, "raised"]


def test_one_function_that_always_fails_among_several_stops_the_run():
    def broken(response, gold):
        return int(response)

    for function in (broken, as_async(broken)):
        with pytest.raises(SelfcastError, match=f"function {function.__name__} raised.*its first batch"):
            judge_of(["grader", lambda response, gold: 1, function])("xx")
    judge = judge_of([lambda response, gold: 1, broken])
    assert judge("1") == [2]
    for _ in range(MAX_FAILED_BATCHES - 1):
        judge("x")
    with pytest.raises(SelfcastError, match="batches in a row"):
        judge("x")


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_an_interruption_cancels_overlapping_calls(swallowed, caplog):
    cleaned = []

    async def reward(response, gold):
        try:
            await asyncio.sleep(1000 if response == "x" else 0.01)
            with suppress(swallowed):
                signal.raise_signal(signal.SIGTERM)
        finally:
            cleaned.append(response)

    with pytest.raises(interruption.Interrupted), interruption.deferred_signals(), interruption.interruptible():
        judge_of(reward)("1xx")
    assert cleaned == ["1", "x", "x"] and not caplog.messages
    assert judge_of(as_async(lambda response, gold: 1))("1") == [1]


@pytest.mark.parametrize("handler", [signal.SIG_DFL, lambda *_: None])
def test_the_signal_is_left_as_it_was_found(handler):
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        with pytest.raises(SelfcastError):
            judge_of(lambda response, gold: spin(), 0.05)("x")
        assert signal.getsignal(signal.SIGVTALRM) is handler
        assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    finally:
        signal.signal(signal.SIGVTALRM, before)


FLAKY = """
import itertools
calls = itertools.count()
def reward(response, gold):
    call = next(calls)
    if call in (1, 2) or call >= 24:
        raise ConnectionError(f"call {call}")
    while call == 3:
        pass
    return float("nan") if call in (4, 5) else call % 2
"""


def test_a_run_outlives_faults_and_is_saved_when_they_persist(settings):
    settings |= {"steps": 20, "eval": {"every": 0}, "reward": {"timeout_seconds": 0.5}}
    with started([*SELFCAST, "train", write_config(settings, FLAKY)]) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 1 and "Traceback" not in output
    assert len(re.findall(r"Warning: .*ConnectionError: call \d+, at .*reward.py:7", output)) == 1
    assert output.count("did not return within 0.5 s") == output.count("returned nan") == 1
    assert "Saving step 6" in output and "every rollout of 5 batches in a row" in output
    lines = Path(settings["out"], "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["ungraded_share"] for line in lines] == pytest.approx([5 / 12, 0, 1, 1, 1, 1])
