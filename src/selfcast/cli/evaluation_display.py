"""What `eval`, `compare`, `grade` and `data check` show."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from selfcast.cli.console import printable, progress_bar
from selfcast.config.reward import GRADER
from selfcast.evaluation.figures import REWARD
from selfcast.runs.records import Record
from selfcast.tasks.grading.verdict import Verdict

Format = Callable[[Any], str]


@contextmanager
def shown_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    with progress_bar() as bar:
        task = bar.add_task("loading", total=None)
        yield lambda activity, done, total: bar.update(task, description=activity, completed=done, total=total)


def show(result: Record, as_json: bool, as_text: Callable[[Record], str]) -> None:
    print(json.dumps(result, indent=1) if as_json else printable(as_text(result)))


def show_evaluation(run: Callable[..., Record], settings: Mapping[str, Any], as_json: bool) -> None:
    with shown_progress() as on_progress:
        results = run(on_progress=on_progress, **settings)
    if results:  # Only the leader has them.
        show(results, as_json, _results_text)


def _results_text(results: Record) -> str:
    rows = _with_unseen(_with_means(results))
    scores = dict.fromkeys(["pass@1", f"pass@{results['samples']}", "majority"], _percent)
    rewards = dict.fromkeys(_rewards_to_show(rows), _number)
    counts: dict[str, Format] = {
        "problems": "{:,}".format,
        "trained_on": lambda count: "unknown" if count is None else f"{count:,}",
    }
    rest: dict[str, Format] = {
        "mean_length": "{:.0f}".format,
        "mean_tool_calls": "{:.1f}".format,
        "cut_off_share": "{:.0%}".format,
        "ungraded": str,
        "refused": str,
    }
    has_scores = any("pass@1" in row for row in rows.values())
    note = (
        "Scores are in percent" if has_scores else "The reward does not tell right from wrong, so these are its means"
    )
    return f"{_table(rows, counts | scores | rewards | rest)}\n{note}, with 95% intervals."


def comparison_text(comparison: Record) -> str:
    rows = _with_unseen(_with_means(comparison))

    def table(title: str, estimate: Callable[..., str], of: Mapping[str, Record]) -> str:
        figures: dict[str, Format] = {"first": estimate, "second": estimate, "difference": partial(estimate, sign="+")}
        formats: dict[str, Format] = {
            "problems": "{:,}".format,
            "trained_on": "{:,}".format,
            **figures,
            "p_value": "{:.4f}".format,
        }
        return f"{_table(of, formats)}\n{title}, with 95% intervals."

    tables = [table("pass@1 in percent", _percent, rows)] if any("first" in row for row in rows.values()) else []
    for name in _rewards_to_show(rows):
        own = {one: {"problems": row.get("problems"), **row[name]} for one, row in rows.items() if name in row}
        tables.append(table(name, _number, own))
    return "\n\n".join(tables or ["No problem has a reward in both."])


def check_text(check: Record) -> str:
    lines = [f"{check['problems']:,} of {check['rows']:,} rows are usable."]
    for finding in check["findings"].values():
        more = ", ..." if finding["count"] > 5 else ""
        lines.append(f"{finding['count']:,} left out: {finding['reason']} ({', '.join(finding['examples'][:5])}{more})")
    if first := check["first"]:
        lines.append(f"The first is {first['problem']!r:.300}.")
        lines.append(f"Its answer is {first['answer']!r:.80}, graded by {first['grader'] or 'your function'}.")
    return "\n".join(lines)


def show_verdicts(verdicts: Iterable[tuple[str, Verdict]], as_json: bool) -> None:
    rows = [{"source": source, **vars(verdict)} for source, verdict in verdicts]
    right, ungraded = sum(row["correct"] for row in rows), sum(not row["graded"] for row in rows)
    if as_json:
        totals = {"rows": len(rows), "correct": right, "ungraded": ungraded, "accuracy": right / len(rows)}
        print(json.dumps(totals | {"verdicts": rows}, indent=1))
        return
    for row in rows:
        word = "right" if row["correct"] else "wrong" if row["graded"] else "could not grade"
        print(f"{row['source']}: {word}", "(no answer)" if row["answer"] is None else f"({row['answer']!r:.80})")
    print(f"{right:,} of {len(rows):,} right ({right / len(rows):.1%}); {ungraded:,} could not be graded.")


def _with_means(results: Record) -> dict[str, Record]:
    return results["datasets"] | {f"mean of {group}": row for group, row in results["means"].items()}


def _with_unseen(rows: Mapping[str, Record]) -> dict[str, Record]:
    """A set that the model was partly trained on gets a second row, for its other problems."""
    seen_any, shown = any(row.get("trained_on") for row in rows.values()), {}
    for name, row in rows.items():
        shown[name] = row
        if row.get("unseen") and row.get("trained_on", seen_any):
            shown[f"{name}, unseen"] = row["unseen"]
    return shown


def _rewards_to_show(rows: Mapping[str, Record]) -> list[str]:
    """A lone function only repeats the sum, and the grader alone only repeats the accuracy."""
    parts = list(dict.fromkeys(name for row in rows.values() for name in row if name.startswith("reward/")))
    if len(parts) == 1 and all(row.get(REWARD) == row.get(parts[0]) for row in rows.values()):
        return [] if parts == [f"reward/{GRADER}"] else [REWARD]
    return [REWARD] * any(REWARD in row for row in rows.values()) + parts


def _percent(estimate: Record, sign: str = "") -> str:
    return _with_interval(estimate, lambda share: f"{100 * share:{sign}.1f}")


def _number(estimate: Record, sign: str = "") -> str:
    return _with_interval(estimate, lambda number: f"{number:{sign}{'.3g' if abs(number) < 1 else '.4g'}}")


def _with_interval(estimate: Record, text: Format) -> str:
    interval = "" if estimate["low"] is None else f" ({text(estimate['low'])} to {text(estimate['high'])})"
    return text(estimate["value"]) + interval


def _table(rows: Mapping[str, Mapping[str, Any]], formats: Mapping[str, Format]) -> str:
    """It has those of the columns that any row has."""

    def cell(row: Mapping[str, Any], column: str) -> str:
        is_blank = column not in row or (row[column] is None and column != "trained_on")
        return "" if is_blank else formats[column](row[column])

    columns = [column for column in formats if any(column in row for row in rows.values())]
    lines: list[Sequence[str]] = [["", *(one if "reward" in one else one.replace("_", " ") for one in columns)]]
    lines += [[name, *(cell(row, column) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )
