"""From runs' curves to a table and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lab.comparisons import BASELINE, Comparison
from lab.running import Curve, curves
from selfcast.evaluation.estimates import student

_POINTS = 97


def on_grid(runs: Sequence[Curve], name: str, budget: int) -> np.ndarray:
    """Each run's figure at evenly spaced counts of tokens."""
    grid = np.linspace(0, budget, _POINTS)
    return np.array(
        [np.interp(grid, *zip(*((one["generated_tokens"], one[name]) for one in run), strict=True)) for run in runs]
    )


def margins_of(values: np.ndarray) -> np.ndarray:
    """Half of the 95% interval of the mean over seeds. One seed gives none."""
    if len(values) == 1:
        return np.full_like(values[0], np.nan)
    return student(len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values))


def table(title: str, comparison: Comparison) -> str:
    """A method's cost is where its mean curve first reaches the baseline's mean at the end."""
    budget, found = comparison[BASELINE][0].tokens, {name: curves(runs) for name, runs in comparison.items()}
    target = on_grid(found[BASELINE], "eval_reward", budget).mean(0)[-1]
    whole = on_grid(found[BASELINE], "cpu_seconds", budget)[:, -1].mean()
    rows = [
        f"| {title} | Seeds | Start | End | pass@8 | Tokens, thousands | Times fewer | Seconds | Times as fast |",
        "| --- " * 9 + "|",
    ]
    for name, runs in found.items():
        scores, seconds = (on_grid(runs, figure, budget) for figure in ("eval_reward", "cpu_seconds"))
        reached, cost = np.flatnonzero(scores.mean(0) >= target), "not reached | | |"
        if scores[:, 0].mean() >= target:
            cost = "GRPO gained nothing | | |"
        elif len(reached):
            at = _POINTS - 1 if name == BASELINE else reached[0]
            share, time = at / (_POINTS - 1), seconds[:, at].mean()
            cost = f"{share * budget / 1000:.0f} | {1 / share:.1f} | {time:.0f} | {whole / time:.1f}"
        start, end, margin = 100 * scores[:, 0].mean(), 100 * scores[:, -1].mean(), 100 * margins_of(scores)[-1]
        interval = "" if np.isnan(margin) else f" ± {margin:.1f}"
        solved = f"{100 * np.mean([run[-1]['pass@8'] for run in runs]):.1f}" if "pass@8" in runs[0][-1] else ""
        rows.append(f"| {name} | {len(runs)} | {start:.1f} | {end:.1f}{interval} | {solved} | {cost} |")
    return "\n".join(rows) + "\n"


def plot(comparisons: Mapping[str, Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((4.4 * len(comparisons), 3.6), layout="constrained")
    for place, (title, comparison) in enumerate(comparisons.items(), 1):
        axes = figure.add_subplot(1, len(comparisons), place)
        for name, runs in comparison.items():
            scores = 100 * on_grid(curves(runs), "eval_reward", runs[0].tokens)
            tokens, mean, margins = np.linspace(0, runs[0].tokens / 1000, _POINTS), scores.mean(0), margins_of(scores)
            axes.plot(tokens, mean, label=name)
            axes.fill_between(tokens, mean - margins, mean + margins, alpha=0.15)
        axes.set(title=title, xlabel="Generated tokens, thousands", ylabel="Held-out accuracy, %")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right", fontsize="small")
    figure.savefig(path, dpi=110)
