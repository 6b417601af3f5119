"""Reading problems from the user's JSONL or Parquet file."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from selfcast.config.schema import DatasetConfig
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.problem import Message, Problem

_PROBLEM_NAMES = ("problem", "question", "prompt")
_ANSWER_NAMES = ("answer", "gold", "final_answer", "ground_truth", "target")


def read_problems(location: str, config: DatasetConfig, need_answers: bool) -> list[Problem]:
    path = Path(location).expanduser()
    if not path.is_file():
        raise SelfcastError(f"the data file {location} does not exist")
    readers = {".jsonl": _jsonl_rows, ".parquet": _parquet_rows}
    if path.suffix.lower() not in readers:
        raise SelfcastError(f"{location} is not a .jsonl or .parquet file")
    with explained(f"cannot read {location}", OSError, ValueError):
        rows = dict(readers[path.suffix.lower()](path))
    if not rows:
        raise SelfcastError(f"{location} has no rows")
    problem_column = _find_column(rows.values(), config.problem_column, _PROBLEM_NAMES, "problem", True)
    answer_column = _find_column(rows.values(), config.answer_column, _ANSWER_NAMES, "answer", need_answers)
    problems = []
    for source, row in rows.items():
        text, history = _prompt(row.get(problem_column), source)
        problems.append(Problem(text, _answer(row.get(answer_column), source, need_answers), source, history, row))
    return problems


def _jsonl_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with explained(f"{path.name} line {number} is not JSON", ValueError):
                    row = json.loads(line)
                    json.dumps(row, ensure_ascii=False).encode()  # half of an escaped character is no text
                if not isinstance(row, dict):
                    raise SelfcastError(f"{path.name} line {number} is not a JSON object")
                yield f"{path.name} line {number}", row


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    from pyarrow.parquet import ParquetFile

    rows = (row for batch in ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
    return ((f"{path.name} row {number}", row) for number, row in enumerate(rows, 1))


def _find_column(
    rows: Collection[Mapping[str, Any]], given: str | None, names: Sequence[str], role: str, need: bool
) -> str:
    """Several columns of a fitting name are fine if they say the same. Without `need`, finding none gives ""."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    found = [column for column in columns if (column == given if given else column.lower() in names)]
    if found and all(row.get(other) == row.get(found[0]) for other in found[1:] for row in rows):
        return found[0]
    if not (found or need or given):
        return ""
    raise SelfcastError(
        f"cannot tell which column holds the {role} (found {', '.join(columns)}): set dataset.{role}_column"
    )


def _answer(value: Any, source: str, for_grader: bool) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if for_grader and value and isinstance(value, list | dict):
        raise SelfcastError(f"{source}: the answer must be one text or number, not {value!r:.60}")
    return "" if value in ([], {}) else _text(value)


def _prompt(value: Any, source: str) -> tuple[str, tuple[Message, ...] | None]:
    if not isinstance(value, list | dict):
        return _text(value), None
    if not value or not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value):
        raise SelfcastError(f"{source}: the problem is neither text nor chat messages")
    *history, last = ({"role": message["role"], "content": _text(message["content"])} for message in value)
    return last["content"], tuple(history)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else format(Decimal(repr(value)), "f")
    return "" if value is None else str(value).strip()
