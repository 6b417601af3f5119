"""What `selfcast train` shows: a line per step with the time left, then the result."""

import time
from collections.abc import Callable, Iterator, Sequence
from shlex import quote
from statistics import fmean

from selfcast.api import TrainResult, dry_run, train
from selfcast.cli.console import output, printable, shown_phases
from selfcast.config.schema import Config
from selfcast.distributed.environment import process_index
from selfcast.progress import clock
from selfcast.runs.folder import Metrics
from selfcast.runs.measures import (
    Line,
    Measure,
    best_step,
    knows_correctness,
    meaningful,
    reward_texts,
    set_measures,
    set_metric,
)

_PREPARING = "importing libraries and reading the data"


def show_dry_run(config: Config, processes: int, gpu_gigabytes: float | None) -> None:
    with shown_phases(_PREPARING):
        text = dry_run(config, processes, gpu_gigabytes)
    print(printable(text))


def show_training(config: Config) -> None:
    with shown_phases(_PREPARING) as watch:

        def on_step(metrics: Metrics) -> None:
            parts = [f"step {metrics['step']}/{watch.steps}", *_figures(metrics), watch.time_left]
            print("  ".join(parts).rstrip(), flush=True)
            watch.last_heard = time.monotonic()

        result = train(config, on_step=on_step)
    if not process_index():
        output.print("\n" + "\n".join(printable(f"{name:<19} {value}") for name, value in _summary(result, config)))


def _figures(metrics: Metrics) -> Iterator[str]:
    formats = {
        "signal_share": "signal {:4.0%}",
        "length": "length {:.0f}",
        "grad_norm": "grad {:.2f}",
        "meta_reward": "forecast {:.2f}",
    }
    if metrics["step"]:
        [line] = meaningful([metrics], has_accuracy=True)
        if "reward" in line:
            yield f"reward {reward_texts(line['reward'])[0]}"
        yield from (text.format(line[name]) for name, text in formats.items() if name in line)
    if "eval_accuracy" in metrics:
        yield f"held-out {metrics['eval_accuracy']:.1%}"
    if "eval_reward" in metrics and metrics["eval_reward"] != metrics.get("eval_accuracy"):
        yield f"held-out reward {reward_texts(metrics['eval_reward'])[0]}"


def _summary(result: TrainResult, config: Config) -> Iterator[tuple[str, str]]:
    lines = meaningful(result.metrics, knows_correctness(result.metrics, config))
    steps = [line for line in lines if line["step"]]
    forecasts = [line for line in steps if "meta_reward" in line]
    yield from _held_out(lines)
    yield from _by_set(lines, held_out=True)
    if len(evaluations := [line for line in lines if "eval_cut_off_share" in line]) > 1:
        first, last = evaluations[0], evaluations[-1]
        shares = f"{first['eval_cut_off_share']:.1%} {_when(first)}, {last['eval_cut_off_share']:.1%} after"
        yield "Held-out cut off", shares
    functions = dict.fromkeys(name for line in steps for name in line if name.startswith("reward/"))
    parts = {name: f"  {name.removeprefix('reward/')}" for name in functions} if len(functions) > 1 else {}
    for name, title in {"reward": "Reward", **parts}.items():
        if having := [line for line in steps if name in line]:
            yield title, _change(having, name)
    yield from _by_set(lines, held_out=False)
    if having := [line for line in steps if "signal_share" in line]:
        yield "Groups with signal", _change(having, "signal_share", lambda *shares: [f"{one:.0%}" for one in shares])
    if len(forecasts) > len(steps) / 2:  # Occasional forecasts are too few to show a trend.
        yield "Forecast reward", _change(forecasts, "meta_reward")
        yield "Valid forecasts", f"{fmean(metrics['forecast_valid'] for metrics in forecasts):.1%}"
        if rated := [metrics for metrics in forecasts if "pass_rate_error" in metrics]:
            constant = fmean(metrics["constant_pass_rate_error"] for metrics in rated[-_fifth(rated) :])
            yield (
                "Pass-rate error",
                f"{_change(rated, 'pass_rate_error')} (the best constant in hindsight: {constant:.2f})",
            )
    if "trusted" in steps[-1]:
        chosen = sum(line["trusted"] for line in steps)
        caveat = ", so training rewards reflect its choice as well as learning" if chosen else ""
        yield "Instant forecast", f"chose the problems of {chosen} of {len(steps)} steps{caveat}"
    if "tool_calls" in steps[-1]:
        yield "Tool calls", f"{steps[-1]['tool_calls']:,}, of which {steps[-1]['tool_errors']:,} ended in an error"
    yield "Cost", f"{clock(steps[-1]['seconds'])} of training, {steps[-1]['generated_tokens']:,} tokens generated"
    yield "Model", str(result.model)
    if (best := best_step(result.metrics, config)) and best != steps[-1]["step"] and config.checkpoint.best:
        yield "Best held-out step", f"{best}; to get it: selfcast export {quote(str(result.folder))} --best --out DIR"
    if result.report:
        yield "Report", str(result.report)


def _held_out(lines: Sequence[Line]) -> Iterator[tuple[str, str]]:
    shown = []
    for measure in (Measure("accuracy", held_out=True), Measure("reward", held_out=True)):
        evaluations = [line for line in lines if measure.metric in line]
        if len(evaluations) < 2:
            continue
        ends = evaluations[0][measure.metric], evaluations[-1][measure.metric]
        if ends not in shown:  # A reward of 0 or 1 repeats the accuracy.
            (before, after), [gain] = measure.texts(*ends), measure.changes(ends[1] - ends[0])
            yield measure.title, f"{before} {_when(evaluations[0])}, {after} after ({gain}{measure.unit})"
        shown.append(ends)


def _when(first: Line) -> str:
    return f"at step {first['step']}" if first["step"] else "before"


def _by_set(lines: Sequence[Line], held_out: bool) -> Iterator[tuple[str, str]]:
    for dataset, measure in set_measures(lines):
        if measure.held_out != held_out:
            continue
        name = set_metric(dataset, measure.metric)
        having = [line for line in lines if name in line]
        if held_out:
            ends = {line["step"]: line[name] for line in (having[0], having[-1])}
            texts = zip(measure.texts(*ends.values()), ends, strict=True)
            change = ", ".join(f"{text} at step {step}" for text, step in texts)
        else:
            change = _change(having, name, measure.texts)
        yield f"  {dataset}", f"{measure.title.lower()} {change}"


def _change(steps: Sequence[Line], name: str, texts: Callable[..., list[str]] = reward_texts) -> str:
    count = _fifth(steps)
    early, late = texts(*(fmean(line[name] for line in part) for part in (steps[:count], steps[-count:])))
    return f"{early} in the first {f'{count} steps' if count > 1 else 'step'}, {late} in the last"


def _fifth(steps: Sequence[Line]) -> int:
    return max(1, len(steps) // 5)
