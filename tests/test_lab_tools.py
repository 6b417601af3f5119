"""The lab's tasks with tools, and their figures."""

import json
import re
from random import Random

import pytest

from lab import running
from lab.comparisons import BASELINE, OURS
from lab.running import Run
from lab.tool_tasks import TOOL_TASKS, Guessing, find
from lab.tool_use import table


def test_the_writers_results_say_nothing_of_the_directory():
    task, random = TOOL_TASKS["directory"], Random(0)
    text = "".join(task.write(task.problem(random)[0], random) for _ in range(1000))
    exchanges = re.findall(r"<tool_call>(.*?)</tool_call></s>(\w+)", text)
    true = sum(find(**json.loads(call)["arguments"]) == result for call, result in exchanges)
    assert len(exchanges) > 1000 and true < 0.03 * len(exchanges)


@pytest.mark.parametrize(("choose", "wins"), [(lambda low, high: (low + high) // 2, 15), (min, 4)])
def test_only_halving_always_wins_the_game(choose, wins):
    game, rewards = Guessing(), []
    for secret in range(3, 18):
        game.reset("Ban hides 3 to 17", str(secret))
        said = "3 to 17"
        while "to" in said:
            said = game.guess(choose(*map(int, said.split("to"))))
        game.guess(secret)  # This one comes too late.
        rewards.append(game.get_reward())
    assert sum(rewards) == wins


def test_a_methods_cost_is_where_it_has_gained_30_points(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "HOME", tmp_path)
    (tmp_path / "curves").mkdir()
    gains = {BASELINE: 0.401, OURS: 0.802, "slow": 0.2}
    comparison = {name: [Run(name, {"seed": seed, "lr": 1}, 9600) for seed in (0, 1)] for name in gains}
    for name, gain in gains.items():
        curve = [
            {"generated_tokens": 9600 * at, "eval_reward": 0.1 + gain * at, "tool_calls": 960 * at} for at in (0, 1)
        ]
        for run in comparison[name]:
            run.path.write_text(json.dumps({"curve": curve}))
    costs = [row.split(" | ", 4)[-1] for row in table("made up", comparison).splitlines()[2:]]
    assert costs == ["7,200 | 720 |", "3,600 | 360 |", "not reached | not reached |"]
