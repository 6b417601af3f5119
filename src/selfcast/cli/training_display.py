"""What `selfcast train` shows: a line per step with the time left, then the result."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean

from selfcast.cli.console import output, progress_bar
from selfcast.config.schema import Config
from selfcast.distributed.environment import process_index
from selfcast.runs.folder import Metrics
from selfcast.training.api import TrainResult, train


def show_training(config: Config) -> None:
    step_ends: deque[float] = deque(maxlen=20)
    with progress_bar() as bar:
        task = bar.add_task("starting", total=config.steps)

        def on_step(metrics: Metrics) -> None:
            step_ends.append(time.monotonic())
            if len(step_ends) > 1:
                pace = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
            else:
                pace = metrics["seconds"] / max(1, metrics["step"])
            left = f"{_clock(pace * (config.steps - metrics['step']))} left" if metrics["step"] else ""
            bar.update(task, completed=metrics["step"], description=left)
            print("  ".join([f"step {metrics['step']}/{config.steps}", *_figures(metrics), left]).rstrip(), flush=True)

        result = train(config, on_step=on_step)
    if not process_index():
        output.print("\n" + "\n".join(f"{name:<20}{value}" for name, value in _summary(result)))


def _figures(metrics: Metrics) -> Iterator[str]:
    formats = {
        "reward": "reward {:.2f}",
        "signal_share": "signal {:4.0%}",
        "length": "length {:.0f}",
        "grad_norm": "grad {:.2f}",
        "meta_reward": "forecast {:.2f}",
    }
    if metrics["step"]:
        yield from (text.format(metrics[name]) for name, text in formats.items() if name in metrics)
    if "eval_accuracy" in metrics:
        yield f"held-out {metrics['eval_accuracy']:.1%}"


def _summary(result: TrainResult) -> Iterator[tuple[str, str]]:
    evaluations = [metrics for metrics in result.metrics if "eval_accuracy" in metrics]
    steps = [metrics for metrics in result.metrics if metrics["step"]]
    forecasts = [metrics for metrics in steps if "meta_reward" in metrics]
    if evaluations:
        first, last = evaluations[0], evaluations[-1]
        when = f"at step {first['step']}" if first["step"] else "before"
        gain = 100 * (last["eval_accuracy"] - first["eval_accuracy"])
        yield (
            "Held-out accuracy",
            f"{first['eval_accuracy']:.1%} {when}, {last['eval_accuracy']:.1%} after ({gain:+.1f} points)",
        )
        yield "Held-out cut off", f"{first['eval_cut_off_share']:.1%} {when}, {last['eval_cut_off_share']:.1%} after"
    yield "Reward", _change(steps, "reward")
    yield "Groups with signal", _change(steps, "signal_share")
    if len(forecasts) > len(steps) / 2:  # rationed ones are too few to show a trend
        yield "Forecast reward", _change(forecasts, "meta_reward")
        yield "Valid forecasts", f"{fmean(metrics['forecast_valid'] for metrics in forecasts):.1%}"
        if rated := [metrics for metrics in forecasts if "pass_rate_error" in metrics]:
            constant = fmean(metrics["constant_pass_rate_error"] for metrics in rated[-_fifth(rated) :])
            yield (
                "Pass-rate error",
                f"{_change(rated, 'pass_rate_error')} (the best constant in hindsight: {constant:.2f})",
            )
    if "trusted" in steps[-1]:
        yield (
            "Instant forecast",
            f"chose the problems of {sum(line['trusted'] for line in steps)} of {len(steps)} steps",
        )
    yield "Cost", f"{_clock(steps[-1]['seconds'])} of training, {steps[-1]['generated_tokens']:,} tokens generated"
    yield "Model", str(result.model)
    if result.report:
        yield "Report", str(result.report)


def _change(steps: Sequence[Metrics], name: str) -> str:
    count = _fifth(steps)
    early, late = (fmean(metrics[name] for metrics in part) for part in (steps[:count], steps[-count:]))
    return f"{early:.2f} in the first {f'{count} steps' if count > 1 else 'step'}, {late:.2f} in the last"


def _fifth(steps: Sequence[Metrics]) -> int:
    return max(1, len(steps) // 5)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{seconds:02d}s"
