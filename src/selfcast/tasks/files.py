"""Reading problems from the user's JSONL or Parquet file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from selfcast.config.schema import DatasetConfig
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.problem import Message, Problem

_PROBLEM_NAMES = ("problem", "question", "prompt")
_ANSWER_NAMES = ("answer", "gold", "final_answer", "ground_truth", "target")


def read_problems(location: str, config: DatasetConfig, need_answers: bool) -> Iterator[Problem]:
    path = Path(location).expanduser()
    if not path.is_file():
        raise SelfcastError(f"the data file {location} does not exist")
    readers = {".jsonl": _jsonl_rows, ".parquet": _parquet_rows}
    if path.suffix.lower() not in readers:
        raise SelfcastError(f"{location} is not a .jsonl or .parquet file")
    columns = None
    with explained(f"cannot read {location}", OSError, ValueError):
        for source, row in readers[path.suffix.lower()](path):
            columns = columns or (
                _find_column(row, config.problem_column, _PROBLEM_NAMES, "problem", True),
                _find_column(row, config.answer_column, _ANSWER_NAMES, "answer", need_answers),
            )
            text, history = _prompt(row.get(columns[0] or ""), source)
            yield Problem(text, _text(row.get(columns[1] or "")), source, history, row)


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


def _find_column(row: Mapping[str, Any], given: str | None, names: Sequence[str], role: str, need: bool) -> str | None:
    found = [column for column in row if (column == given if given else column.lower() in names)]
    if len({_text(row[column]) for column in found}) == 1 or not (need or given):
        return next(iter(found), None)
    raise SelfcastError(
        f"cannot tell which column holds the {role} (found {', '.join(row)}): set dataset.{role}_column to one of them"
    )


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
