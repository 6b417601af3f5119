"""Run folders with chosen contents, written as training writes them."""

import html
import json
import re
from statistics import fmean, median

from selfcast.config.loading import load_config
from selfcast.forecasts.format import Forecast, stated_numbers
from selfcast.runs.folder import RunFolder

HEALTHY = {
    "reward": 0.5,
    "accuracy": 0.5,
    "signal_share": 0.6,
    "length": 90,
    "entropy": 0.9,
    "cut_off_share": 0,
    "ungraded_share": 0,
    "logprob_gap": 0.01,
}


def solution(right, text="So 2.", tokens=10, stop="end", answer="2"):
    reward = None if right is None else float(right)
    return {"text": text, "tokens": tokens, "stop": stop, "reward": reward, "correct": bool(right), "answer": answer}


def scored(reward, **changes):
    """A rollout that is neither right nor wrong."""
    return solution(False, answer=None) | {"reward": reward, "correct": None, "rewards": {"judge": reward}} | changes


def conversation(*turns, right=True):
    """A turn is the model's text, or a tool's name, its text and whether it failed."""
    stored = [
        {"role": "assistant", "text": turn}
        if isinstance(turn, str)
        else {"role": "tool"} | dict(zip(("name", "text", "error"), turn, strict=True))
        for turn in turns
    ]
    return solution(right, stored[-1]["text"]) | {"turns": stored}


def forecast(pass_rate=4, notions=("addition",), text="<meta></meta>"):
    parsed = {"notions": list(notions), "pass_rate": pass_rate, "length": 10}
    return {"text": text, "forecast": parsed, "reward": {"total": 0.5}}


def advice(skip=False, cutoff=None, hints=()):
    return {"skip": skip, "cutoff": cutoff, "hints": list(hints)}


def problem(text="What is 1 + 1?", verdicts=(True, False), **changes):
    record = {
        "problem": text,
        "gold": "2",
        "source": "row 1",
        "kept": True,
        "gated": False,
        "audited": False,
        "advice": None,
        "instant": None,
        "forecast_tokens": 0,
        "forecasts": [],
        "solutions": list(map(solution, verdicts)),
    } | changes
    rates, lengths = stated_numbers([Forecast(**one["forecast"]) for one in record["forecasts"]])
    written = {"pass_rate": fmean(rates) / 8 if rates else None, "length": median(lengths) if lengths else None}
    rewards = {one["reward"] for one in record["solutions"]} - {None}
    return record | {"written": written, "signal": len(rewards) > 1}


def make_run(path, accuracies=(0.1, 0.3, 0.5, 0.6), problems=None, metrics=lambda step: {}, prints=(), **settings):
    """A step for each held-out accuracy, from step 0; None is no evaluation. A step takes 1,000 tokens and 10 s.

    `metrics` changes a step's line, where None removes a figure. `prints` adds to the fingerprints.
    """
    folder = RunFolder(path)
    config = load_config({"model": "m", "data": "d", "steps": max(1, len(accuracies) - 1)} | settings)
    folder.begin(config, {"held-out": "a", **dict(prints)}, 0)
    for step, accuracy in enumerate(accuracies):
        if step:
            folder.write_rollouts(step, [problem()] if problems is None else problems, config.records.rollouts_share)
        evaluation = {} if accuracy is None else {"eval_accuracy": accuracy, "eval_problems": 200}
        totals = {"problems_seen": step, "generated_tokens": 1000 * step, "seconds": 10 * step}
        if step or evaluation:
            line = {"step": step, **HEALTHY, **evaluation, **totals, **metrics(step)}
            folder.append_metrics({name: value for name, value in line.items() if value is not None})
    return path


def make_scored_run(path, rewards, problems=None, metrics=lambda step: {}, spread=0.2, **settings):
    """A run without correctness, with a step for each held-out reward."""

    def line(step):
        figures = dict.fromkeys(("reward", "reward/judge", "eval_reward", "eval_reward/judge"), rewards[step])
        return figures | {"accuracy": None, "eval_accuracy": None, "eval_cut_off_share": 0} | metrics(step)

    problems = problems or [problem(solutions=[scored(rewards[0] - spread), scored(rewards[0] + spread)])]
    return make_run(path, [0] * len(rewards), problems, line, **settings)


def words_of(page):
    """What a reader sees without JavaScript."""
    markup = re.sub(r"<(script|style).*?</\1>", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def charts_of(page):
    found = re.findall(r'<script type="application/json">(.*?)</script>', page.read_text(encoding="utf-8"))
    return {chart["title"]: chart for chart in map(json.loads, found)}
