"""Prints the tables of docs/results.md from the runs: `python -m experiments.summary [FOLDER]`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from experiments.run import CANDIDATES, CONTROLS, USELESS, is_finished, tuning_folder, tuning_score
from selfcast.evaluation.estimates import mean_score
from selfcast.method.advantages import has_signal
from selfcast.method.forecast import PASS_RATE_SCALE
from selfcast.method.steering import Tally
from selfcast.runs.folder import Metrics, RunFolder

Runs = dict[str, list[RunFolder]]
_T_95 = dict(
    enumerate([12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262], 2)
)  # Student's, by the number of seeds
_WINDOW = 6  # steps that share a constant forecast


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))


def over_seeds(values: Sequence[float], scale: float = 1, digits: int = 1) -> str:
    interval = f" ± {scale * _T_95[len(values)] * stdev(values) / len(values) ** 0.5:.{digits}f}" if values[1:] else ""
    return f"{scale * fmean(values):.{digits}f}{interval}"


def share(count: int, total: int) -> str:
    if not total:
        return "none"
    estimate = mean_score([1] * count + [0] * (total - count))
    return f"{count}/{total} = {estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def curve(run: RunFolder) -> np.ndarray:
    """A row of tokens, seconds and accuracy for each evaluation."""
    lines = [line for line in run.read_metrics() if "eval_accuracy" in line]
    return np.array([[line[name] for name in ("generated_tokens", "seconds", "eval_accuracy")] for line in lines])


def first_reaching(points: np.ndarray, accuracy: float) -> np.ndarray | None:
    """Interpolated between evaluations."""
    if points[0, 2] >= accuracy:
        return points[0]
    for before, after in pairwise(points):
        if before[2] < accuracy <= after[2] + 1e-9:
            return before + (after - before) * (accuracy - before[2]) / (after[2] - before[2])
    return None


def cost(point: np.ndarray | None) -> str:
    return "never" if point is None else f"{point[0] / 1000:.1f}k, {point[1]:.0f} s"


def cost_cells(curves: np.ndarray, goal: float) -> list[str]:
    """A mean over seeds only if every seed got there."""
    points = [first_reaching(one, goal) for one in curves]
    reached = np.array([point for point in points if point is not None])
    means = (
        [over_seeds(list(reached[:, 0]), 0.001), over_seeds(list(reached[:, 1]), digits=0)]
        if len(reached) == len(points)
        else ["", ""]
    )
    return [cost(first_reaching(curves.mean(0), goal)), "; ".join(map(cost, points)), *means]


def learning_tables(runs: Runs) -> None:
    curves = {name: np.array([curve(run) for run in own]) for name, own in runs.items()}
    table(
        "At the end",
        ["Method", "Accuracy, %", "By seed", "Tokens, thousands", "Seconds"],
        (
            [
                name,
                over_seeds(list(own[:, -1, 2]), 100),
                ", ".join(f"{100 * value:.1f}" for value in own[:, -1, 2]),
                over_seeds(list(own[:, -1, 0]), 0.001),
                over_seeds(list(own[:, -1, 1]), digits=0),
            ]
            for name, own in curves.items()
        ),
    )
    start, final = curves["grpo"][:, [0, -1], 2].mean(0)
    for label, goal in {"GRPO's final accuracy": final, "90% of GRPO's gain": start + 0.9 * (final - start)}.items():
        table(
            f"Tokens and seconds to {label} ({goal:.1%}, from {start:.1%})",
            ["Method", "Mean curve", "By seed", "Tokens, thousands", "Seconds"],
            ([name, *cost_cells(own, goal)] for name, own in curves.items()),
        )
    most = min(own[:, -1, 0].min() for name, own in curves.items()) // 1000 * 1000
    budgets = [3 * most / 4, most]

    def at(own: np.ndarray, budget: float) -> str:
        values = [float(np.interp(budget, one[:, 0], one[:, 2])) for one in own]
        return over_seeds(values, 100) if own[:, -1, 0].min() >= budget else ""

    table(
        "Accuracy at equal tokens, %",
        ["Method", *(f"{budget / 1000:g}k" for budget in budgets)],
        ([name, *(at(own, budget) for budget in budgets)] for name, own in curves.items()),
    )
    table(
        "Accuracy at each evaluation, %",
        ["Method", "Mean of seeds"],
        ([name, ", ".join(f"{100 * value:.1f}" for value in own.mean(0)[:, 2])] for name, own in curves.items()),
    )


def groups_of(runs: Sequence[RunFolder]) -> Iterator[tuple[int, dict[str, Any]]]:
    for run in runs:
        for line in run.read_metrics():
            yield from ((line["step"], group) for group in run.read_rollouts(line["step"]) if group["solutions"])


def calibration_row(name: str, runs: Sequence[RunFolder], kind: str) -> list[object]:
    by_window = defaultdict(list)
    for step, group in groups_of(runs):
        written = [rate for one in group["forecasts"] if (rate := one["forecast"]["pass_rate"]) is not None]
        actual = fmean(solution["correct"] for solution in group["solutions"])
        if kind == "written" and written:
            by_window[(step - 1) // _WINDOW].append((fmean(written) / PASS_RATE_SCALE, actual))
        elif kind != "written" and group["instant"] and group["audited"] == kind.endswith("audited"):
            by_window[(step - 1) // _WINDOW].append((group["instant"]["pass_rate"], actual))
    windows = [np.array(pairs).T for pairs in by_window.values()]
    own = np.concatenate([(forecast - actual) ** 2 for forecast, actual in windows])
    constant = np.concatenate([(actual.mean() - actual) ** 2 for _, actual in windows])
    half = 1.96 * (own - constant).std() / len(own) ** 0.5
    return [
        name,
        kind,
        len(own),
        f"{own.mean():.3f}",
        f"{constant.mean():.3f}",
        f"{(own - constant).mean():+.3f} ± {half:.3f}",
    ]


def advice_row(name: str, runs: Sequence[RunFolder]) -> list[object]:
    gate, cutoff = Tally(), Tally()
    for _, group in groups_of(runs):
        if group["audited"]:
            gate.add(group["advice"]["skip"], signal(group))
            for solution in group["solutions"] if (limit := group["advice"]["cutoff"]) else ():
                cutoff.add(solution["tokens"] > limit, solution["correct"])
    return [name, share(*gate.shares["precision"]), share(*gate.shares["recall"]), share(*cutoff.shares["lost_share"])]


def signal(group: dict[str, Any]) -> bool:
    return has_signal([solution["reward"] for solution in group["solutions"]])


def forecast_tables(runs: Runs) -> None:
    kinds = [("mapr", "written"), ("selfcast", "instant, audited"), ("selfcast", "instant, others")]
    table(
        "Squared error of the forecast pass rate",
        ["Method", "Forecast", "Problems", "Error", "Constant's", "Difference"],
        (calibration_row(name, runs[name], kind) for name, kind in kinds if name in runs),
    )
    table(
        "Advice on audited problems",
        ["Method", "Gate precision", "Gate recall", "Right solutions lost to the cutoff"],
        (advice_row(name, runs[name]) for name in ("mapr", "mapr-efficient", "selfcast") if name in runs),
    )
    advised = [group for _, group in groups_of(runs["selfcast"]) if group["advice"]]
    for label, audited in {"audited": True, "chosen": False}.items():
        signals = [signal(group) for group in advised if group["audited"] == audited]
        print(f"\nselfcast's {label} groups with signal: {share(sum(signals), len(signals))}")
    lines: list[list[Metrics]] = [run.read_metrics() for run in runs["selfcast"]]
    shares = [sum(line.get("instant_seconds", 0) for line in own) / own[-1]["seconds"] for own in lines]
    print(f"\nScoring the pool and fitting the head, % of training time: {over_seeds(shares, 100)}")
    print(
        f"First trusted at step: {[next((line['step'] for line in own if line.get('trusted')), None) for own in lines]}"
    )


def svamp_accuracy(run: RunFolder) -> float:
    [figures] = json.loads((run.path / "svamp/results.json").read_text())["datasets"].values()
    return figures["pass@1"]["value"]


def main(out: Path) -> None:
    candidates = [(method, candidate) for method, own in CANDIDATES.items() for candidate in own]
    scores = [(*pair, *tuning_score(tuning_folder(out, *pair))) for pair in candidates]
    rows = ([method, candidate, f"{score:.1%}", f"{tokens / 1000:.0f}k"] for method, candidate, score, tokens in scores)
    table("Tuning", ["Method", "Setting", "Accuracy", "Tokens"], rows)
    for stage in ("arithmetic", "words"):
        found = {
            name: sorted(filter(is_finished, (out / stage).glob(f"{name}-[0-9]*"))) for name in (*CANDIDATES, *CONTROLS)
        }
        if runs := {name: list(map(RunFolder, paths)) for name, paths in found.items() if paths}:
            print(f"\n## {stage}")
            learning_tables(runs)
            forecast_tables(runs)
        if runs and stage == "words":
            rows = ([name, over_seeds(list(map(svamp_accuracy, own)), 100)] for name, own in runs.items())
            table("SVAMP", ["Method", "Accuracy, %"], rows)
    if (out / "overhead").exists():
        seconds = {path.name: RunFolder(path).read_metrics()[-1]["seconds"] for path in (out / "overhead").iterdir()}
        pairs = {reward: (seconds[f"grpo-{reward}"], seconds[f"selfcast-{reward}"]) for reward in USELESS}
        rows = ([name, f"{grpo:.1f}", f"{ours:.1f}", f"{ours / grpo - 1:+.1%}"] for name, (grpo, ours) in pairs.items())
        table("Where forecasts cannot help", ["Data", "GRPO, s", "selfcast, s", "Change"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/experiments"))
