"""One pool's forecasts against what happened: the plots and tables of the paper's analyses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from random import Random

import numpy as np

from selfcast.reporting.charts import Chart, Series, rounded
from selfcast.reporting.forecasts import (
    KINDS,
    WINDOW,
    Kind,
    Pair,
    by_window,
    calibration,
    pairs,
    share_of,
    squared_errors,
    tallies,
)
from selfcast.reporting.pools import Pool
from selfcast.reporting.shapley import split_r_squared
from selfcast.reporting.tables import Table
from selfcast.reporting.wording import counted, with_interval

_MOST_DOTS, _MOST_WINDOWS = 600, 40
_ENOUGH_PROBLEMS, _ENOUGH_STEPS = 30, 12
_PREDICTORS = {
    "difficulty_reward": "Difficulty reward",
    "length_reward": "Length reward",
    "notion_reward": "Notion reward",
    "step": "Step number",
}


@dataclass(frozen=True)
class Analysis:
    charts: dict[Kind, list[Chart]]
    tables: list[Table]


def analyse(pool: Pool) -> Analysis | None:
    rates = {kind: pairs(pool.problems, kind, "pass_rate") for kind in KINDS}
    charts = {kind: list(_charts(own, pairs(pool.problems, kind, "length"))) for kind, own in rates.items() if own}
    if not charts:
        return None
    errors = Table(
        "Squared error of the forecast pass rate",
        ["", *(kind.capitalize() for kind in charts)],
        _rows(
            ["Problems", "Error", "A constant's", "Difference", "So it is"], [_errors(rates[kind]) for kind in charts]
        ),
        f"The constant is the best for each {WINDOW} steps, chosen in hindsight. Only problems that were sampled "
        "count, so most are those that a forecast chose or let through.",
    )
    return Analysis(charts, [errors, *_advice(pool), *_shapley(pool)])


def _charts(rates: Sequence[Pair], lengths: Sequence[Pair]) -> Iterator[Chart]:
    bins = rounded((forecast, actual.value, actual.low, actual.high) for forecast, actual in calibration(rates))
    note = "Problems with like forecasts, and a 95% band. A calibrated forecast lies on the diagonal."
    yield Chart("Calibration", "Forecast pass rate", [Series("Actual", 0, bins)], True, "Actual", True, note)
    for name, own, share in (("Pass rate", rates, True), ("Length of a right solution", lengths, False)):
        if own:
            yield _scatter(name, own, share)
            steps = ceil(max(pair.step for pair in own) / _MOST_WINDOWS)
            means = np.array([np.mean(window, axis=0) for window in by_window(own, steps)])
            series = [Series("Forecast", 1, rounded(means[:, [0, 1]])), Series("Actual", 0, rounded(means[:, [0, 2]]))]
            yield Chart(f"{name} over training", "Step", series, share)


def _scatter(name: str, own: Sequence[Pair], share: bool) -> Chart:
    shown = Random(0).sample(own, min(len(own), _MOST_DOTS))
    middle = (min(pair.step for pair in own) + max(pair.step for pair in own)) // 2
    halves = (f"Up to step {middle}", 1, False), ("Later", 0, True)
    series = [
        Series(label, colour, dots, "dots")
        for label, colour, late in halves
        if (dots := rounded(pair[1:] for pair in shown if (pair.step > middle) == late))
    ]
    note = f"A random {len(shown)} of {len(own):,} problems." if len(shown) < len(own) else "A dot for each problem."
    return Chart(f"{name}, problem by problem", "Forecast", series, share, "Actual", True, note)


def _rows(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[list[str]]:
    return list(map(list, zip(names, *columns, strict=True)))


def _errors(rates: Sequence[Pair]) -> list[str]:
    errors = squared_errors(rates)
    cells, difference = [f"{len(rates):,}", f"{errors.own:.3f}", f"{errors.constant:.3f}"], errors.own - errors.constant
    if len(rates) < _ENOUGH_PROBLEMS:
        return [*cells, f"{difference:+.3f}", "too few to tell"]
    verdict = "no different" if abs(difference) <= errors.margin else "better" if difference < 0 else "worse"
    return [*cells, f"{difference:+.3f} ± {errors.margin:.3f}", verdict]


def _advice(pool: Pool) -> Iterator[Table]:
    def cell(figure: str, count: int, total: int) -> str:
        if not total:
            return "–"
        return f"{count / total:.2f}" if figure == "f1" else f"{with_interval(share_of(count, total))}\nof {total:,}"

    columns = {
        name: [cell(figure, *share) for figure, share in tally.shares.items()]
        for name, tally in zip(("Gate", "Cutoff"), tallies(pool.problems), strict=True)
        if any(total for _, total in tally.shares.values())
    }
    if columns:
        rows = _rows(["Precision", "Recall", "F1", "Useful ones lost"], list(columns.values()))
        note = (
            "Advice that was recorded and not followed. The gate is right to drop a problem without signal, and the "
            "cutoff a wrong solution. The intervals treat a problem's solutions as independent."
        )
        yield Table("Advice on audited problems", ["", *columns], rows, note)


def _shapley(pool: Pool) -> Iterator[Table]:
    lines = [line for run in pool.runs for line in run.metrics if _PREDICTORS.keys() <= line.keys()]
    if not lines:
        return
    held_out = [line for line in lines if "eval_accuracy" in line]
    lines, metric = (held_out, "eval_accuracy") if len(held_out) >= _ENOUGH_STEPS else (lines, "accuracy")
    title = f"What {'held-out' if metric == 'eval_accuracy' else 'training'} accuracy goes with: a Shapley split"
    accuracy = np.array([line[metric] for line in lines], float)
    if len(lines) < _ENOUGH_STEPS or not np.ptp(accuracy):
        note = f"It needs {_ENOUGH_STEPS} steps with written forecasts, and accuracy that varies. "
        yield Table(title, [], [], note + f"So far: {counted(len(lines), 'step')}.")
        return
    parts = split_r_squared(np.array([[line[name] for name in _PREDICTORS] for line in lines], float), accuracy)
    rows = [[name, f"{abs(part):.2f}"] for name, part in zip(_PREDICTORS.values(), parts, strict=True)]
    note = (
        f"R² is {sum(parts):.2f} over {len(lines):,} steps; unrelated noise would give about "
        f"{len(parts) / (len(lines) - 1):.2f}. This is a correlation, not a cause: all of these drift with training, "
        "and the length and notion rewards are 0 wherever no solution is right."
    )
    yield Table(title, ["Predictor", "Part of R²"], rows, note)
