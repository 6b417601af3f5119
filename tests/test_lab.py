"""The lab's tasks and figures. Its runs take too long for a test."""

import json
from dataclasses import astuple
from math import log
from random import Random
from statistics import fmean

import pytest
from tiny import write_jsonl

from lab import running, tuning
from lab.comparisons import BASELINE, OURS, Knobs
from lab.running import Run, curves
from lab.summary import table
from lab.tasks import TASKS, steps_right, walk_arrives


@pytest.mark.parametrize(
    ("name", "least", "most"), [("chains", 0.25, 0.45), ("mazes", 0.05, 0.12), ("remainders", 0.4, 0.55)]
)
def test_a_tasks_writer_is_flawed_and_much_longer_than_its_problems(name, least, most):
    task, random = TASKS[name], Random(0)
    problems = [task.problem(random) for _ in range(1000)]
    written = [task.write(problem, random) for problem, _ in problems]
    extra = [{"problem": problem} if name == "mazes" else {} for problem, _ in problems]
    right = [
        task.reward(text, gold, cut_off=False, **own)
        for text, (_, gold), own in zip(written, problems, extra, strict=True)
    ]
    assert least < fmean(right) < most
    assert len(" ".join(written).split()) > 5 * sum(len(problem.split()) for problem, _ in problems)


@pytest.mark.parametrize(
    ("walk", "arrives"),
    [("east Al ; south Bl", True), ("east Al", False), ("east Bl", False), ("south Al ; south Bl", False), ("", False)],
)
def test_a_walk_counts_only_if_every_move_is_open(walk, arrives):
    assert walk_arrives(f"{walk} ; answer Bl", "Bl", "from Ak to Bl", cut_off=False) is arrives


def test_the_graded_reward_counts_right_steps():
    written = TASKS["chains"].write("3 a b", Random(0))
    assert steps_right(written, "", "3 a b") == 1 and steps_right(written.partition(";")[0], "", "3 a b") == 0.5


def made_up_rows(ends, seeds):
    comparison = {name: [Run(name, {"seed": seed}, 96_000) for seed in range(seeds)] for name in ends}
    (running.HOME / "curves").mkdir()
    for runs, end in zip(comparison.values(), ends.values(), strict=True):
        line = [{"generated_tokens": 96_000 * at, "eval_reward": end * at, "cpu_seconds": 40 * at} for at in (0, 1)]
        for run in runs:
            run.path.write_text(json.dumps({"curve": line}))
    return table("made up", comparison).splitlines()


def test_a_methods_cost_is_where_it_reaches_the_baselines_end(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "HOME", tmp_path)
    rows = made_up_rows({BASELINE: 0.25, OURS: 1.0, "slow": 0.125}, seeds=2)
    assert rows[3].endswith("| 100.0 ± 0.0 |  | 24 | 4.0 | 10 | 4.0 |") and "not reached" in rows[4]


def test_one_seed_gives_no_interval_and_a_flat_baseline_no_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "HOME", tmp_path)
    assert made_up_rows({BASELINE: 0.0, OURS: 0.5}, seeds=1)[3].endswith("| 50.0 |  | GRPO gained nothing | | | |")


def always_right(response, gold):
    return True


def test_a_run_ends_at_its_budget(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "HOME", tmp_path)
    own = {name: settings[name] for name in ("model", "data", "method", "max_new_tokens", "problems_per_step")}
    held_out = write_jsonl(tmp_path / "test.jsonl", [{"problem": "Name a colour.", "answer": "red"}])
    rewarded = {"eval.data": held_out, "reward.function": "test_lab:always_right"}
    run = Run("tiny", own | {"seed": 0, "eval.every": 1} | rewarded, tokens=250, pass_at_8=True)
    running._train(run)
    [curve] = curves([run])
    assert curve[-2]["generated_tokens"] < 250 <= curve[-1]["generated_tokens"] and curve[-1]["cpu_seconds"] > 0
    assert curve[-1]["pass@8"] == 1


@pytest.mark.parametrize("best", [Knobs(), Knobs(12e-4, 16, 10), Knobs(1.5e-4, 128), Knobs(6e-4, 32)])
def test_tuning_takes_six_trials_wherever_the_best_lies(monkeypatch, best):
    tried = set()

    def score(task, method, knobs):
        tried.add(knobs)
        return -sum(
            abs(log((ours + 1e-9) / (theirs + 1e-9)))
            for ours, theirs in zip(astuple(knobs), astuple(best), strict=True)
        )

    monkeypatch.setattr(tuning, "score", score)
    assert tuning.tune("chains", OURS) == best and len(tried) == 6
