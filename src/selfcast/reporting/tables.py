"""The tables that set pools side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from selfcast.reporting.pools import Pool
from selfcast.reporting.seeds import ACCURACY, SECONDS, TOKENS, Curves, curves, goals, reaching
from selfcast.reporting.wording import count, duration, percent

_EVALUATED_BY = "eval.samples", "eval.temperature", "max_new_tokens", "reward.grader", "reward.function"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def comparison(pools: Sequence[Pool], accuracy: float | None) -> Iterator[Table]:
    """Without an `accuracy`, the first pool is the baseline."""
    evaluated = {pool.name: own for pool in pools if (own := curves(pool)).size}
    if not evaluated:
        return
    unlike = _unlike([pool for pool in pools if pool.name in evaluated])
    if len(pools) > 1:
        rows = [
            [name, percent(*own[:, -1, ACCURACY]), count(*own[:, -1, TOKENS]), duration(*own[:, -1, SECONDS])]
            for name, own in evaluated.items()
        ]
        yield Table("At the last evaluation", ["Run", "Accuracy", "Tokens", "Time"], rows, unlike)
    name, baseline = next(iter(evaluated.items()))
    final, most = goals(baseline)
    targets = {f"{most:.1%}, 90% of {name}'s gain": most} if final > most else {}
    if targets and len(pools) > 1:
        targets[f"{final:.1%}, {name}'s last accuracy"] = final
    for label, goal in (targets if accuracy is None else {f"{accuracy:.1%}": accuracy}).items():
        rows = [[name, *_cost_cells(own, goal)] for name, own in evaluated.items()]
        note = unlike or "Interpolated between evaluations. There is a mean only where every seed got there."
        yield Table(f"To reach {label}", ["Run", "Seeds that did", "Tokens", "Time"], rows, note)


def settings(pools: Sequence[Pool]) -> Table:
    """Of several pools, only the settings in which they differ."""
    own = [pool.runs[0].settings for pool in pools]
    rows = [
        [key, *("unset" if one.get(key) is None else str(one[key]) for one in own)]
        for key in dict.fromkeys(key for one in own for key in one)
    ]
    if len(pools) == 1:
        return Table("Settings", ["Setting", "Value"], [row for row in rows if row[1] != "unset"])
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return Table("Settings that differ", ["Setting", *(pool.name for pool in pools)], differing)


def _cost_cells(own: Curves, goal: float) -> list[str]:
    reached = reaching(own, goal)
    seeds = f"{sum(map(bool, reached.by_seed))} of {len(own)}"
    if not (costs := reached.by_all):
        return [seeds, "–", "–"]
    return [seeds, count(*(cost.tokens for cost in costs)), duration(*(cost.seconds for cost in costs))]


def _unlike(pools: Sequence[Pool]) -> str:
    tests = [
        [pool.runs[0].fingerprints.get("held-out"), *map(pool.runs[0].settings.get, _EVALUATED_BY)] for pool in pools
    ]
    if all(test == tests[0] for test in tests):
        return ""
    return "Not comparable: these runs differ in their held-out problems or in how they are evaluated."
