import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from made_up_runs import advice, charts_of, forecast, make_run, problem, solution, words_of
from test_training import SHORT_FORECASTS, coin

import selfcast
from selfcast import SelfcastError
from selfcast.config.presets import METHODS
from selfcast.reporting import browser
from selfcast.reporting.api import report, report_after_training
from selfcast.reporting.forecasts import Pair, calibration, tallies
from selfcast.reporting.highlighting import highlighted
from selfcast.reporting.pools import read_pools
from selfcast.reporting.seeds import over_seeds
from selfcast.reporting.shapley import split_r_squared
from selfcast.runs.rollouts import Rollouts


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("method", METHODS)
def test_every_method_reports_what_training_recorded(settings, method):
    settings |= {"method": method, "steps": 3, "forecast": SHORT_FORECASTS, "steering": {"after_step": 1}}
    result = selfcast.train(settings, reward=coin)
    page, last = report_after_training(result.folder), result.metrics[-1]
    assert page == result.folder / "report.html"
    charts = charts_of(page)
    assert charts["Held-out accuracy by tokens generated"]["series"][0]["points"][-1] == [
        last["generated_tokens"],
        last["eval_accuracy"],
    ]
    # A random model is about uniform over its few hundred tokens.
    assert all(1 < entropy < math.log(1000) for _, entropy in charts["Entropy, nats a token"]["series"][0]["points"])
    assert ("Calibration" in charts) == (method not in ("grpo", "dapo"))
    [pool] = read_pools([result.folder])
    assert sum(one.solution_tokens + one.forecast_tokens for one in pool.problems) == last["generated_tokens"]
    for name, tally in zip(("gate", "cutoff"), tallies(pool.problems), strict=True):
        assert all(last.get(f"{name}_{key}") == (n / of if of else None) for key, (n, of) in tally.shares.items())


@pytest.mark.parametrize(
    ("accuracies", "answer"),
    [
        ((0.1, 0.6), "Yes: 10.0% to 60.0% Accuracy on 200 held-out problems changed by +50.0 points from step 0 to 1"),
        ((0.5, 0.55), "Not measurably: 50.0% to 55.0%"),
        ((0, 0), "Not measurably: 0.0% to 0.0%"),
        ((0.6, 0.7, 0.1), "It got worse: 60.0% to 10.0%"),
        ((0.1, None, None), "Too early to tell There is one evaluation so far: 10.0%"),
        ((0.1,), "Too early to tell"),
        ((), "Too early to tell"),
        ((None, None, None), "Unknown: nothing was held out"),
    ],
)
def test_learning_is_claimed_only_beyond_its_interval(run, accuracies, answer):
    assert f"Did it learn? {answer}" in words_of(report(make_run(run, accuracies)))


@pytest.mark.parametrize(
    ("start", "ends", "answer"),
    [
        (0.02, (1, 0.8), "Yes: 2.0% to 90.0%"),
        (0.02, (1, 0.3, 0.2), "Yes: 2.0% to 50.0%"),
        (0.9, (0.1, 0.5), "It got worse: 90.0% to 30.0%"),
        (0.1, (0.1, 0.1, 0.9), "In 1 of 3 seeds: 10.0% to 36.7%"),
        (0.5, (0.5, 0.1), "It got worse in 1 of 2 seeds"),
        (0.5, (0.9, 0.1), "The seeds disagree: 50.0% to 50.0%"),
        (0.5, (0.52, 0.52, 0.52), "Not measurably"),
        (0.5, (0.58, 0.65, 0.65, 0.7), "Yes: 50.0% to 64.5%"),
    ],
)
def test_seeds_are_judged_alone_and_together(tmp_path, start, ends, answer):
    runs = [make_run(tmp_path / f"a-{seed}", (start, None, None, end), seed=seed) for seed, end in enumerate(ends)]
    words = words_of(report(runs, tmp_path / "out.html"))
    assert f"Did it learn? {answer}" in words
    assert ("Nothing found" in words) == answer.startswith("Yes")


@pytest.mark.parametrize(
    ("accuracies", "finding"),
    [
        ((0.3, 0.3, 0.31, 0.3), "Held-out accuracy has not measurably risen: 30.0% to 30.0%"),
        ((0.6, 0.5, 0.3, 0.1), "Held-out accuracy got worse, from 60.0% to 10.0%"),
        ((0.1, 0.5, 0.9, 0.4), "Held-out accuracy fell from 90.0% at step 2 to 40.0%"),
        ((1, 1, 1, 1), "It cannot rise"),
        ((None,) * 9, "Training accuracy has not measurably risen: 50.0% to 50.0%"),
        ((0.1, *(None,) * 8), "Training accuracy has not measurably risen"),
        ((0.1, None, None, None), "What looks wrong? Too early to tell"),
    ],
)
def test_a_run_that_does_not_improve_is_never_called_healthy(run, accuracies, finding):
    words = words_of(report(make_run(run, accuracies)))
    assert finding in words and "Nothing found" not in words


@pytest.mark.parametrize(("slope", "finding"), [(0.02, "Nothing found"), (-0.02, "Training accuracy got worse")])
def test_without_evaluation_the_trend_in_training_is_checked(run, slope, finding):
    make_run(run, [None] * 21, metrics=lambda step: {"accuracy": 0.5 + slope * step + 0.03 * (-1) ** step})
    assert finding in words_of(report(run))


@pytest.mark.parametrize(
    ("every", "valid", "reward", "finding"),
    [
        (1, 0, 0, "none is valid"),
        (8, 0, 0, "none is valid"),
        (8, 0, 0.2, "no written forecast is valid"),
        (1, 0.1, 0.05, "only 10% of written forecasts are valid"),
        (8, 1, 0, "Nothing found"),
    ],
)
def test_invalid_forecasts_are_found_however_seldom_they_are_written(run, every, valid, reward, finding):
    def metrics(step):
        return {} if (step - 1) % every else {"forecast_valid": valid, "meta_reward": reward}

    assert finding in words_of(report(make_run(run, np.linspace(0, 1, 14), metrics=metrics)))


@pytest.mark.parametrize(
    ("late", "finding"),
    [
        ({}, "Nothing found"),
        ({"signal_share": 0.1}, "only 10% of groups have signal"),
        ({"signal_share": 0, "accuracy": 1}, "every one is right"),
        ({"signal_share": 0, "accuracy": 0, "stopped_early_share": 1}, "cutoff stops most of them"),
        ({"cut_off_share": 0.4}, "40% of rollouts hit the limit of 512"),
        ({"cut_off_share": 0.4, "loop_share": 0.3}, "fall into a loop"),
        ({"ungraded_share": 0.1}, "10% of rollouts could not be graded"),
        ({"length": 20}, "length has collapsed, from 90 to 20"),
        ({"entropy": 0.1}, "entropy has collapsed, from 0.90 to 0.10"),
        ({"logprob_gap": 0.5}, "disagree, by 0.50"),
        ({"skipped_updates": 1, "grad_norm": math.nan}, "not finite (3 in all)"),
        ({"stopped_early_share": 0.1, "cutoff_lost_share": 0.3}, "lost 30% of the audited right rollouts"),
        ({"gated_share": 0.9}, "Of late, forecasts gate 90% of problems"),
        ({"signal_share": 1, "accuracy": 0, "reward": 0}, "every one is wrong"),
        ({"gated_share": 1, "signal_share": 0, "length": 0}, "is now always sampled"),
    ],
)
def test_each_fault_is_named_alone(run, late, finding):
    words = words_of(report(make_run(run, np.linspace(0, 1, 9), metrics=lambda step: late if step > 5 else {})))
    assert finding in words and ("1 thing to check" in words) == bool(late)


@pytest.mark.parametrize(
    ("forecast_tokens", "answer"),
    [(5, "An estimated 15 to 105 tokens, net"), (50, "Unclear"), (500, "By estimate, less than it cost")],
)
def test_a_saving_is_an_estimate_net_of_the_forecasts(run, forecast_tokens, answer):
    solutions = [solution(True), solution(False, stop="cutoff")]
    problems = [
        problem(verdicts=(), gated=True, advice=advice(skip=True), forecast_tokens=forecast_tokens),
        problem(solutions=solutions, advice=advice(cutoff=10)),
    ]
    words = words_of(report(make_run(run, (0, 0), problems, method="mapr-efficient", max_new_tokens=100)))
    assert f"What did forecasting save? {answer}" in words
    assert "an estimated 20 tokens" in words and "at most 90 tokens" in words


@pytest.mark.parametrize(
    ("chosen", "audited", "answer"),
    [
        (80, 40, "An estimated 2.0 times the signal per token"),
        (45, 40, "No measurable gain"),
        (80, 3, "Too few audits"),
        (None, 40, "Nothing: no forecast was followed"),
    ],
)
def test_choosing_is_set_against_the_audit(run, chosen, audited, answer):
    problems = [
        problem(verdicts=(at < signals, False), advice=advice(), audited=is_audited)
        for signals, is_audited in ((chosen, False), (audited, True))
        for at in range(100 if signals else 0)
    ]
    assert f"What did forecasting save? {answer}" in words_of(report(make_run(run, (0, 0), problems)))


def test_seeds_are_pooled_and_costs_interpolated(tmp_path):
    runs = [
        make_run(tmp_path / "base-1", (0, 0.4, 0.8), seed=1),
        make_run(tmp_path / "fast-1", (0, 0.8, 0.8), seed=1, lr=0.1),
        make_run(tmp_path / "base-2", (0, 0.2, 0.7), seed=2),
        make_run(tmp_path / "fast-2", (0, 0.1, 0.2), seed=2, lr=0.1),
    ]
    page = report(runs, tmp_path / "out.html", accuracy=0.6)
    base, fast = charts_of(page)["Held-out accuracy by step"]["series"]
    assert (base["name"], fast["name"], base["points"][1]) == ("base", "fast", [1, 0.3, 0.2, 0.4])
    # 1,500 and 1,800 tokens; Student's interval for two seeds would reach below 0.
    assert "base 2 of 2 1.6k (seeds: 1.5k to 1.8k) 16 s (seeds: 15 s to 18 s) fast 1 of 2 – –" in words_of(page)
    assert "lr 1e-06 0.1" in words_of(page) and "Not comparable" not in words_of(page)


def test_a_column_has_one_unit(tmp_path):
    def costing(name, tokens, seconds, **settings):
        return make_run(
            tmp_path / name,
            (0, 1),
            None,
            lambda step: {"generated_tokens": tokens * step, "seconds": seconds * step},
            **settings,
        )

    runs = [costing("a", 950_000, 290), costing("b", 1_200_000, 400, lr=0.1)]
    assert "a 100.0% 950.0k 290 s b 100.0% 1,200.0k 400 s" in words_of(report(runs, tmp_path / "out.html"))


@pytest.mark.parametrize(
    ("first", "second", "explanation"),
    [
        ((0.5, 0.4), (0.5, 0.9), "a has gained nothing (its held-out accuracy went from 50.0% to 40.0%)"),
        ((None, None), (None, None), "No run has an evaluation"),
        ((0.1, 0.9), (None, None), "b (not evaluated) – – –"),
        ((None, None), (0.1, 0.9), "a has no held-out accuracy – –"),
        ((), (), "This needs evaluations"),
    ],
)
def test_a_comparison_that_cannot_be_made_says_why(tmp_path, first, second, explanation):
    runs = [make_run(tmp_path / "a", first), make_run(tmp_path / "b", second, lr=0.1)]
    assert explanation in words_of(report(runs, tmp_path / "out.html"))


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"reward": {"correct_at": 0.5}}, "reward.correct_at"),
        ({"reward": {"grader": "last-number"}}, "reward.grader"),
        ({"prints": {"reward code": "new"}}, "the code of its reward"),
        ({"prints": {"held-out grading": "new"}}, "the grader or the tests of its held-out problems"),
        ({"prints": {"training grading": "new"}}, None),
        ({"reward": {"timeout_seconds": 1.0}}, None),
        ({"prints": {}}, None),
    ],
)
def test_runs_graded_differently_are_not_compared(tmp_path, changes, difference):
    prints = dict.fromkeys(("reward code", "held-out grading", "training grading"), "old")
    runs = [make_run(tmp_path / "a", prints=prints), make_run(tmp_path / "b", lr=0.1, **changes)]
    words = words_of(report(runs, tmp_path / "out.html"))
    assert (f"Not comparable: b differs from a in {difference or ''}" in words) == bool(difference)
    assert ("b (not comparable) graded differently – –" if difference else "b 1 of 1") in words


def test_only_other_seeds_of_the_same_problems_are_pooled(tmp_path):
    first = make_run(tmp_path / "a" / "run")
    runs = [first, first / ".." / "run", shutil.copytree(first, tmp_path / "b" / "run")]
    runs.append(make_run(tmp_path / "other", seed=1, prints={"held-out": "b"}))
    assert [(pool.name, len(pool.runs)) for pool in read_pools(runs)] == [("a/run", 1), ("b/run", 1), ("other", 1)]
    assert "Not comparable" in words_of(report(runs, tmp_path / "out.html"))


def test_a_seed_that_is_behind_holds_the_others_back(tmp_path):
    runs = [make_run(tmp_path / "a-0"), make_run(tmp_path / "a-1", (0.1, 0.3), steps=3, seed=1)]
    words = words_of(report(runs, tmp_path / "out.html"))
    assert "unfinished: step 1 of 3" in words and "one is at 3" in words and "10.0% to 30.0%" in words


def test_a_run_in_progress_reports_its_whole_steps(run):
    make_run(run, steps=9)
    Rollouts(run).write(4, [problem()], 1)
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "acc')
    assert "unfinished: step 3 of 9" in words_of(report(run)) and "All 3 problems" in words_of(report(run))
    shutil.rmtree(run / "rollouts")
    assert "No text is stored" in words_of(report(run))


def test_counts_may_be_written_as_floats(run):
    make_run(run, metrics=lambda step: {"step": float(step), "eval_problems": 200.0})
    assert "on 200 held-out problems" in words_of(report(run))


def test_only_the_sample_is_read_and_it_has_the_rare_kinds(run, monkeypatch):
    problems = [*(problem(str(at)) for at in range(500)), problem("rare", (), gated=True, advice=advice(skip=True))]
    make_run(run, (0, 0), problems)
    read, record = [], Rollouts.record
    monkeypatch.setattr(Rollouts, "record", lambda *arguments: read.append(record(*arguments)) or read[-1])
    monkeypatch.setattr(browser, "MOST_BYTES", 4000)
    words = words_of(report(run))
    assert 5 < len(read) < 12 and "rare" in [one["problem"] for one in read]
    assert f"A sample of {len(read)} of 501 problems" in words


def test_forecasts_are_plotted_against_what_happened(run):
    solutions = [solution(True, tokens=30), solution(False), solution(None), solution(False), solution(False)]
    rewards = np.random.default_rng(0).random((21, 3))

    def metrics(step):
        names = "difficulty_reward", "length_reward", "notion_reward"
        return dict(zip(names, rewards[step], strict=True)) | {"eval_accuracy": rewards[step, 0]}

    problems = [problem(solutions=solutions, forecasts=[forecast(8), forecast(4), forecast(None)])]
    page = report(make_run(run, [0] * 21, problems, metrics))
    charts = charts_of(page)
    assert charts["Pass rate, problem by problem"]["series"][0]["points"][0] == [0.75, 0.25]
    assert charts["Length of a right rollout, problem by problem"]["series"][0]["points"][0] == [10, 30]
    assert "R² is 1.00 over 21 steps" in words_of(page) and "a correlation, not a cause" in words_of(page)


def test_estimates_have_their_textbook_values():
    assert over_seeds([1, 2, 3]).high == pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-4)
    assert over_seeds([-1, 1] * 15).high == pytest.approx(2.0452 / 29**0.5, abs=1e-4)
    bins = calibration([Pair(1, 0, 0), Pair(1, 0.1, 0.5), Pair(1, 1, 0.5)])
    assert [(forecast, actual.value) for forecast, actual in bins] == [(0.05, 0.25), (1, 0.5)]
    # Unrelated predictors keep their own parts, twins halve theirs, and a constant has none.
    a, b, noise = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], float)
    parts = split_r_squared(np.array([a, a, b, np.ones(4)]).T, 2 * a + b + noise)
    assert parts == pytest.approx([2 / 6, 2 / 6, 1 / 6, 0])


@pytest.mark.parametrize(
    ("text", "notions", "marked"),
    [
        ("By (Vieta's formula), the ROOTS sum.", ["vieta formulas", "root", "the"], ["Vieta's formula", "ROOTS"]),
        ("A primer on prime numbers", ["prime", "prime number"], ["prime numbers"]),
        ("😀 sum\nrule sum", ["sum rule", "rule sum"], ["sum\nrule", "sum"]),
        ("用韦达定理求", ["韦达定理"], ["韦达定理"]),
        ("Nothing here", ["", "?", "induction"], []),
    ],
)
def test_notions_are_highlighted_as_they_are_rewarded(text, notions, marked):
    parts = highlighted(text, notions)
    assert parts[1::2] == marked and "".join(parts) == text


def test_only_an_earlier_report_is_replaced(run, tmp_path):
    make_run(run)
    out = tmp_path / "new" / "page.html"
    assert report([run], out) == report(str(run), str(out)) == out
    for other in (run / "metrics.jsonl", tmp_path):
        with pytest.raises(SelfcastError, match="is not a selfcast report"):
            report(run, other)
    (run / "report.html").write_text("<!doctype html>mine")
    assert report_after_training(run) is None and (run / "report.html").read_text() == "<!doctype html>mine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 99}', "newer selfcast"),
        ("config.toml", "[", "cannot read the config"),
        ("metrics.jsonl", "{\n", "cannot read"),
        ("metrics.jsonl", "[1]\n", "line 1 of the metrics"),
        ("figures/step-000001.jsonl.gz", "x", "cannot read"),
        ("rollouts/step-000001.jsonl.gz", "", "cannot read"),
    ],
)
def test_a_damaged_run_is_explained(run, name, content, message):
    (make_run(run) / name).write_text(content)
    with pytest.raises(SelfcastError, match=message):
        report(run)
    assert not (run / "report.html").exists()


def test_the_command_needs_no_torch(run, tmp_path):
    def command(*arguments):
        start = [sys.executable, "-X", "importtime", "-m", "selfcast", "report"]
        return subprocess.run([*start, *map(str, arguments)], capture_output=True, text=True, cwd=tmp_path)

    done = command(make_run(run, problems=[problem(forecasts=[forecast()])]), "--out", "page.html")
    assert done.stdout == "page.html\n" and "Did it learn?" in words_of(tmp_path / "page.html")
    assert "jinja2" in done.stderr and "torch" not in done.stderr
    assert "is not a run folder" in command(tmp_path).stderr
    assert "from 0 to 1" in command(run, "--accuracy", 40).stderr
