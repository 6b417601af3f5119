"""What `eval`, `compare`, `grade` and `data check` show."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from selfcast.cli.console import printable, progress_bar
from selfcast.runs.records import Record
from selfcast.tasks.grading.verdict import Verdict

_SCORE = "{0[value]:.1%} ({0[low]:.1%} to {0[high]:.1%})"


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
    if results:  # only the leader has them
        show(results, as_json, _results_text)


def _results_text(results: Record) -> str:
    rows = _with_means(results)
    scores = [
        name
        for name in dict.fromkeys(["pass@1", f"pass@{results['samples']}", "majority"])
        if any(name in row for row in rows.values())
    ]
    formats = {"problems": "{:,}", **dict.fromkeys(scores, _SCORE), "mean_length": "{:.0f}", "cut_off_share": "{:.0%}"}
    return _table(rows, formats | {"ungraded": "{}"}) + "\nScores are in percent, with 95% intervals."


def comparison_text(comparison: Record) -> str:
    change = "{0[value]:+.1%} ({0[low]:+.1%} to {0[high]:+.1%})"
    formats = {"problems": "{:,}", "first": _SCORE, "second": _SCORE, "difference": change, "p_value": "{:.4f}"}
    return _table(_with_means(comparison), formats) + "\npass@1 in percent, with 95% intervals."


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


def _table(rows: Mapping[str, Mapping[str, Any]], formats: Mapping[str, str]) -> str:
    def cell(value: Any, text: str) -> str:
        return "" if value is None else text.format(value).replace("%", "" if isinstance(value, dict) else "%")

    lines: list[Sequence[str]] = [["", *(name.replace("_", " ") for name in formats)]]
    lines += [[name, *(cell(row.get(column), text) for column, text in formats.items())] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )
