"""The figures of `experiments.use`. Intervals are 95%, from resampling problems."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfcast.evaluation.estimates import mean_difference

THRESHOLDS = np.linspace(0, 1, 21)[1:-1]
_RESAMPLES = 2000


def with_interval(figure: Callable[[np.ndarray], float], count: int, form: str = ".1%") -> str:
    """`figure` takes indices of problems."""
    resampled = [figure(indices) for indices in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{figure(np.arange(count)):{form}} ({low:{form}} to {high:{form}})"


def column(records: Sequence[Any], name: str) -> np.ndarray:
    return np.array([record[name] for record in records], float)


class Routing:
    """Cost is parameters x tokens read and written. A forecast reads the prompt with half of the small model."""

    def __init__(self, small: Sequence[Any], large: Sequence[Any], parameters: Sequence[int], shared: int) -> None:
        self.right = np.stack([column(side, "correct") for side in (small, large)])
        self.prompt = column(small, "tokens_read") - shared
        tokens = [column(side, "tokens_read") - shared + column(side, "tokens_written") for side in (small, large)]
        self.cost = np.array(parameters)[:, None] * np.stack(tokens) / 1e9
        self.forecast_cost = parameters[0] / 2 * self.prompt / 1e9
        self.rate = column([one["forecast"] for one in small], "pass_rate")
        self.rate[[one["forecast"]["familiar"] is False for one in small]] = 0

    def point(self, escalated: np.ndarray, at: np.ndarray, forecast: bool) -> tuple[float, float]:
        """Cost and accuracy."""
        side = escalated[at].astype(int)
        return (self.cost[side, at] + forecast * self.forecast_cost[at]).mean(), self.right[side, at].mean()

    def by_forecast(self, threshold: float, at: np.ndarray) -> tuple[float, float]:
        return self.point(self.rate < threshold, at, forecast=True)

    def random_curve(self, at: np.ndarray) -> np.ndarray:
        """Its expectation, which is a straight line between the two models."""
        return np.stack([self.cost[:, at].mean(1), self.right[:, at].mean(1)])

    def length_curve(self, at: np.ndarray, longest_first: bool = True) -> np.ndarray:
        sign = 1 if longest_first else -1
        limits = [np.inf, *np.unique(sign * self.prompt)[::-1]]
        return np.array([self.point(sign * self.prompt >= limit, at, forecast=False) for limit in limits]).T

    def lead(self, threshold: float, curve: Callable[[np.ndarray], np.ndarray], at: np.ndarray) -> float:
        cost, accuracy = self.by_forecast(threshold, at)
        return accuracy - float(np.interp(cost, *curve(at)))


def routing(
    small: Sequence[Any], large: Sequence[Any], tested: int, plot: Path, parameters: list[int], shared: int
) -> None:
    test, tuning = np.arange(tested), np.arange(tested, len(small))
    for counted, left_out in (("the shared start of prompts is free", shared), ("whole prompts", 0)):
        routes = Routing(small, large, parameters, left_out)
        tuned = max(THRESHOLDS, key=lambda threshold: routes.lead(threshold, routes.random_curve, tuning))
        print(
            f"{counted} ({left_out} tokens); costs and accuracies alone: {routes.random_curve(test).round(3).tolist()}"
        )
        for threshold in (0.5, tuned):
            cost, accuracy = routes.by_forecast(threshold, test)
            share = (routes.rate[test] < threshold).mean()
            print(f"  below {threshold:.2f}: {share:.0%} escalated, cost {cost:.2f}, {accuracy:.1%}")
            for name, curve in {
                "random": routes.random_curve,
                "longest prompts": routes.length_curve,
                "shortest prompts": partial(routes.length_curve, longest_first=False),
            }.items():
                print(f"    over {name}: {with_interval(partial(routes.lead, threshold, curve), tested, '+.1%')}")
    routes = Routing(small, large, parameters, shared)
    by_forecast = np.array([routes.by_forecast(threshold, test) for threshold in (0, *THRESHOLDS, 1.01)]).T
    curves = {
        "random": routes.random_curve(test),
        "longest prompts": routes.length_curve(test),
        "shortest prompts": routes.length_curve(test, longest_first=False),
        "lowest forecasts": by_forecast,
    }
    plot.write_text(_svg(curves))


def curation(kept: list[int], forecasts: Sequence[Any], right: list[int], group: int) -> None:
    count, rates = len(right), np.array(right) / group
    signal, is_kept = (rates > 0) & (rates < 1), np.isin(np.arange(count), kept)
    shortest = np.isin(np.arange(count), np.argsort(column(forecasts, "tokens_read"), kind="stable")[: len(kept)])
    print(f"signal in a random third (all {count}): {with_interval(lambda at: signal[at].mean(), count)}")
    for name, chosen in (("curate's third", is_kept), ("the shortest third", shortest)):
        share = with_interval(lambda at, chosen=chosen: signal[at][chosen[at]].mean(), count)
        ratio = with_interval(lambda at, chosen=chosen: signal[at][chosen[at]].mean() / signal[at].mean(), count, ".2f")
        print(f"in {name}: {share}; {ratio} times")
    expected = column(forecasts, "signal_chance")
    print(f"forecast signal: {expected.mean():.1%} of all, {expected[is_kept].mean():.1%} of the kept")
    errors = (column(forecasts, "pass_rate") - rates) ** 2
    print(f"pass rate {rates.mean():.1%}, forecast {column(forecasts, 'pass_rate').mean():.1%}")
    print(f"squared error {with_interval(lambda at: errors[at].mean(), count, '.3f')}; best constant {rates.var():.3f}")
    print(f"unfamiliar: {sum(one['familiar'] is False for one in forecasts)}")


def change(name: str, before: Sequence[Any], after: Sequence[Any]) -> None:
    gain = mean_difference((column(after, "correct") - column(before, "correct")).tolist())
    tokens = [
        np.mean([one["tokens_written"] + one["forecast"]["tokens_written"] for one in side]) for side in (before, after)
    ]
    print(
        f"{name}: {column(before, 'correct').mean():.1%} to {column(after, 'correct').mean():.1%}, "
        f"{gain.value:+.1%} ({gain.low:+.1%} to {gain.high:+.1%}); tokens written {tokens[0]:.1f} to {tokens[1]:.1f}; "
        f"{sum(bool(one['hints']) for one in after)} hinted and {sum(one['votes'] > 1 for one in after)} voted"
    )


def _svg(curves: dict[str, np.ndarray]) -> str:
    costs, accuracies = np.concatenate(list(curves.values()), axis=1)
    xs = range(int(costs.min()), int(costs.max()) + 2)
    ys = range(int(accuracies.min() * 10) * 10, int(accuracies.max() * 10) * 10 + 11, 10)

    def x(cost: float) -> str:
        return f"{np.interp(cost, [xs[0], xs[-1]], [56, 500]):.1f}"

    def y(percent: float) -> str:
        return f"{np.interp(percent, [ys[0], ys[-1]], [270, 16]):.1f}"

    parts = ['<rect width="520" height="320" fill="white"/>']
    parts += [
        f'<path d="M56 {y(at)}H500" stroke="#ddd"/><text x="50" y="{y(at)}" dy="4" text-anchor="end">{at}%</text>'
        for at in ys
    ]
    parts += [f'<text x="{x(at)}" y="288" text-anchor="middle">{at}</text>' for at in xs]
    parts.append(
        '<text x="278" y="310" text-anchor="middle">cost per problem, in billions of parameters × tokens</text>'
    )
    parts.append('<text transform="translate(14 143) rotate(-90)" text-anchor="middle">accuracy</text>')
    for at, ((name, curve), colour) in enumerate(
        zip(curves.items(), ("#666", "#b65c00", "#00875a", "#0061c2"), strict=True)
    ):
        points = " ".join(f"{x(cost)},{y(100 * accuracy)}" for cost, accuracy in curve.T)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="64" y="{32 + 16 * at}" fill="{colour}">escalating: {name}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 520 320" width="520" {font}>'
    return "\n".join([opening, *parts, "</svg>\n"])
