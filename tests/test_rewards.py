import json
from functools import partial

import numpy as np
import pytest

from selfcast import SelfcastError
from selfcast.config.loading import validate
from selfcast.config.reward import RewardConfig
from selfcast.rewards.judge import Attempt, make_judge, reward_settings
from selfcast.tasks.grading import graders
from selfcast.tasks.grading.verdict import Verdict
from selfcast.tasks.problem import Problem

PLAIN = Problem("2+2?", "4", "test", columns={"answer": "4", "level": 3})
CHAT = Problem("2+2?", "4", "test", history=({"role": "system", "content": "Hi"},))


def judge(reward=None, problem=PLAIN, cut_off=False, text="\\boxed{4}", opening="", **config):
    config = validate(RewardConfig, config | reward_settings(reward))
    return make_judge(config, reward)([Attempt(problem, text, [7, 8], cut_off, 0, opening)])[0]


def gives(value, name="f"):
    def reward(response, gold):
        return value

    reward.__name__ = name
    return reward


def test_a_cut_off_rollout_is_wrong():
    assert (judge().reward, judge().parts) == (1, {"grader": 1})
    cut = judge(cut_off=True)
    assert (cut.reward, cut.correct, cut.reason) == (0, False, "it was cut off")


def test_a_plain_function_may_ask_for_the_problem_and_columns():
    assert judge(lambda text, gold, problem, level: level if (gold, problem) == ("4", "2+2?") else 0).reward == 3


def test_a_plain_function_can_tell_that_a_rollout_was_cut_off():
    assert judge(lambda response, gold, **columns: not columns["cut_off"], cut_off=True).correct is False


def test_trl_convention_with_text_and_with_messages():
    seen = []

    def reward(completions, trainer_state, log_metric, log_extra, **kwargs):
        seen.append({"completions": completions, **kwargs})
        return [0.5]

    judge(reward), judge(reward, CHAT)
    assert seen[0] == {
        "completions": ["\\boxed{4}"],
        "prompts": ["2+2?"],
        "completion_ids": [[7, 8]],
        "answer": ["4"],
        "level": [3],
        "cut_off": [False],
    }
    assert seen[1]["completions"] == [[{"role": "assistant", "content": "\\boxed{4}"}]]
    assert seen[1]["prompts"] == [[*CHAT.history, {"role": "user", "content": "2+2?"}]]


@pytest.mark.parametrize(
    "function",
    [
        lambda completion_ids, **kwargs: map(len, completion_ids),
        lambda **kwargs: np.array([len(kwargs["completion_ids"][0])]),
        lambda prompts, completion_ids, **kwargs: [2],
    ],
)
def test_trl_functions_that_do_not_name_completions(function):
    assert judge(function).reward == 2


def test_trl_functions_see_the_step_and_log_once_for_each_rollout_that_counts():
    def reward(completions, **kwargs):
        kwargs["log_metric"]("count", len(completions))
        kwargs["log_extra"]("twice", [text * 2 for text in completions])
        state = kwargs["trainer_state"]
        return [int(text) * state.global_step / state.max_steps for text in completions]

    judging = make_judge(RewardConfig(), reward)
    judging.at_step(1, 4)
    judged = judging([Attempt(PLAIN, text, [], False, at // 3) for at, text in enumerate("4x84")])
    assert [one.reward for one in judged] == [1, None, 2, 1]
    assert [one.extras.get("twice") for one in judged] == ["44", None, "88", "44"]
    assert (judging.take_logged(), judging.take_logged()) == ({"count": [2, 1]}, {})


def test_verl_convention_gets_the_stored_ground_truth_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, solution_str, extra_info) == ("countdown", "x", {"index": 1})
        return {"score": -ground_truth["numbers"][1], "acc": np.bool_(True), "pred": "42", "ratio": float("nan")}

    row = {
        "data_source": "countdown",
        "reward_model": {"ground_truth": {"numbers": [1, 2]}},
        "extra_info": {"index": 1},
    }
    judged = judge(compute_score, Problem("?", "3", "test", columns=row), text="x")
    assert (judged.reward, judged.correct, judged.extras) == (-2, True, {"compute_score/pred": "42"})
    assert judged.parts == {"compute_score": -2, "compute_score/acc": 1, "compute_score/ratio": None}
    json.dumps(judged._asdict(), allow_nan=False)


def test_verl_convention_on_other_data():
    assert judge(lambda data_source, solution_str, ground_truth, extra_info: ground_truth in solution_str).correct


def test_the_opening_goes_to_the_grader_and_our_convention_only():
    rewards = [
        "grader",
        lambda response, gold: len(response),
        lambda completions: [len(completions[0])],
        lambda data_source, solution_str, ground_truth: len(solution_str),
    ]
    assert list(judge(rewards, text="4}", opening="\\boxed{").parts.values()) == [1, 9, 2, 2]


def test_rewards_are_weighted_and_one_that_does_not_apply_is_left_out():
    judged = judge([(gives(0.5, "a"), 4), gives(None, "b"), ("grader", -1)])
    assert (judged.reward, judged.parts) == (1, {"a": 0.5, "b": None, "grader": 1})
    assert judge([gives(1), gives(2)], weights=[3, 0.5]).reward == 4
    nothing = judge([gives(None, "a"), gives(None, "b")])
    assert (nothing.reward, nothing.fault, nothing.reason) == (None, None, "a, b returned None")


def test_a_grader_that_cannot_decide_leaves_the_sum_ungraded(monkeypatch):
    monkeypatch.setattr(graders, "_judge", lambda *_, **__: Verdict(False, graded=False, reason="why"))
    judged = judge(["grader", gives(1)])
    assert (judged.reward, judged.correct, judged.reason) == (None, False, "why")


@pytest.mark.parametrize(
    ("reward", "config", "correct"),
    [
        (gives(1), {}, True),
        (gives(0), {}, False),
        ((gives(1), 0.5), {}, True),
        (gives(0.86), {}, None),
        (gives(2), {}, None),
        (gives(0.5), {"correct_at": 0.5}, True),
        (gives(0.5), {"correct_at": 1.0}, False),
        ([gives(1), gives(0)], {}, None),
        ([gives(0.5), gives(0.5)], {"correct_at": 1.0}, True),
        ([gives(2, "right"), gives(-5)], {"judge": "right"}, True),
        ([gives(0.1, "right"), gives(5), "grader"], {"judge": "right"}, False),
        ([gives(0.5, "right"), gives(-5)], {"judge": "right", "correct_at": 0.5}, True),
        ([gives(None, "right"), gives(5)], {"judge": "right"}, None),
        ([gives(-5), "grader"], {}, True),
        ([gives(-5), "grader"], {"correct_at": 0.0}, False),
        ([gives(-5), "grader"], {"judge": "grader", "correct_at": 3.0}, True),
        (None, {"correct_at": 3.0}, True),
        ([gives({"score": 1, "acc": 0}), "grader"], {}, True),
        ([gives({"score": 0, "acc": 1}), gives(3)], {}, True),
        (gives({"score": 1, "acc": False}), {}, False),
        (gives(None), {}, None),
        (gives(None), {"correct_at": 1.0}, False),
        (gives(None), {"judge": "f"}, False),
    ],
)
def test_correctness_is_known_only_where_something_says_it(reward, config, correct):
    assert judge(reward, **config).correct is correct


def test_names_are_distinct():
    f = gives(1)
    rewards = [f, f, partial(f), gives(1, "f_2"), lambda a, b: 1, lambda a, b: 1, gives(1, "grader"), "grader"]
    names = ["f", "f_2", "f_3", "f_2_2", "<lambda>", "<lambda>_2", "grader_2"]
    assert list(judge(rewards).parts) == [*names, "grader"]
    assert reward_settings(rewards) == {"function": [*(f"<python>:{name}" for name in names), "grader"]}
    assert reward_settings(f) == reward_settings([f]) == {"function": "<python>:f"}
    assert reward_settings(partial(f)) == {"function": "<python>:partial"}


@pytest.mark.parametrize(
    ("function", "grader", "functions"),
    [(None, True, False), ("grader", True, False), ("<python>:f", False, True), (["a.py:f", "grader"], True, True)],
)
def test_the_settings_tell_what_is_used(function, grader, functions):
    config = RewardConfig(function=function)
    assert (config.uses_grader, config.uses_functions) == (grader, functions)


@pytest.mark.parametrize(
    ("reward", "config", "message"),
    [
        (lambda response, gold: 1 / 0, {}, "raised ZeroDivisionError"),
        (gives("good"), {}, "f returned 'good', not a number"),
        (gives({"reward": 1}), {}, 'without "score"'),
        (lambda completions: [1, 1], {}, "2 rewards for 1"),
        (lambda response: 1, {}, "takes .response, gold."),
        ([], {}, "must be a function"),
        ([gives(1), None], {}, "not None"),
        ({"a": gives(1)}, {}, "must be a function"),
        ([(gives(1), float("nan"))], {}, "finite"),
        ([gives(1), gives(1)], {"weights": [1]}, "one number for each of f, f_2"),
        (gives(1), {"judge": "g"}, "reward.judge names 'g', but the rewards are f"),
        (gives(1), {"threaded": "g"}, "reward.threaded names 'g'"),
        (None, {"function": "<python>:f"}, "pass it as reward= again"),
        (None, {"function": gives(1)}, "pass it as reward="),
        (None, {"function": []}, "must be file.py:name"),
        ("some/model", {}, "file.py:name or module:name"),
        ("math:pi", {}, "must be a function"),
    ],
)
def test_bad_rewards_are_explained(reward, config, message):
    with pytest.raises(SelfcastError, match=message):
        judge(reward, **config)
