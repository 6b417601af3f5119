"""Finding columns by their names, and reading their cells as text."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from selfcast.errors import SelfcastError
from selfcast.tasks.data.files import Row
from selfcast.tasks.problem import Message

Names = Sequence[Sequence[str]]  # in order of preference; those in one group are equally good

PROBLEM_NAMES: Names = (
    ("problem", "question", "prompt"),
    ("squestion", "questiontext", "problemtext", "problemstatement", "query", "instruction"),
    ("input", "messages"),
)
ANSWER_NAMES: Names = (
    ("answer", "gold", "finalanswer", "groundtruth", "target", "answerkey", "correctanswer", "goldanswer"),
    ("answers", "expectedanswer", "expected", "lsolutions", "finalans", "result"),
    ("solution", "output"),
)
_DECIMAL_COMMA = re.compile(r"[-+−]?\d[\d. ]*,\d+ ?%?")
_ONE_QUOTED = re.compile(r'\["(?:[^"\\\n]|\\["\\])*"\]')
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def is_among(column: str, *names: Names) -> bool:
    return any(plain_name(column) in group for groups in names for group in groups)


def find_columns(rows: Sequence[Row], given: str | None, names: Names, role: str, needed: bool = True) -> list[str]:
    """The columns that may hold `role`. Several are fine as long as they agree, which `cell` checks."""
    columns = list(dict.fromkeys(column for row in rows for column in row.values))
    if given and any(at_path(row.values, given) is not None for row in rows):
        return [given]
    for group in [[plain_name(given)]] if given else names:
        if found := [column for column in columns if plain_name(column) in group]:
            return found
    if needed or given:
        raise _unclear(
            rows[0].source, f"no column {f'is named {given}' if given else f'holds the {role}'}", columns, role
        )
    return []


def cell(row: Row, columns: Sequence[str], role: str) -> Any:
    values = [value for column in columns if (value := at_path(row.values, column)) not in (None, "")]
    if len(values) > 1 and len({str(value).strip() for value in values}) > 1:
        raise _unclear(
            row.source, f"{' and '.join(columns)} differ, and either may be the {role}", list(row.values), role
        )
    return values[0] if values else None


def _unclear(source: str, cause: str, columns: Sequence[str], role: str) -> SelfcastError:
    found = ", ".join(f"{column:.40}" for column in columns[:30])
    return SelfcastError(f"{source}: {cause} (the columns are: {found}). Name it with --{role}-column")


def at_path(values: Any, path: str) -> Any:
    """A column, or with dots a field inside one."""
    if path in values:
        return values[path]
    for name in path.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else format(Decimal(repr(value)), "f")
    value = value.decode() if isinstance(value, bytes) else value
    return "" if value is None else str(value).strip()


def as_problem(value: Any, source: str) -> tuple[str, tuple[Message, ...] | None]:
    """The text, and if it came as chat messages, those before it."""
    if not isinstance(value, list | dict):
        return as_text(value).replace("\xa0", " "), None  # pasted text has no-break spaces
    if not value or not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value):
        raise SelfcastError(f"{source}: the problem is neither text nor chat messages")
    *history, last = ({"role": message["role"], "content": _content(message["content"], source)} for message in value)
    if last["role"] != "user":
        raise SelfcastError(f"{source}: the last message is from the {last['role']}, not the user")
    return last["content"], tuple(history)


def _content(content: Any, source: str) -> str:
    if not isinstance(content, list):
        return as_text(content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise SelfcastError(f"{source}: a message holds something other than text")
    return "".join(part["text"] for part in content).strip()


def as_answer(value: Any, row: Row, decimal_comma: bool | None, for_grader: bool = True) -> str:
    if "reward_model" in row.values and isinstance(value, str) and _ONE_QUOTED.fullmatch(value):
        value = json.loads(value)  # verl's ground truth may be JSON in a string
    if isinstance(value, dict):  # or a struct
        value = next((value[key] for key in ("target", "answer") if key in value), value)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if for_grader and value and isinstance(value, list | dict):
        raise SelfcastError(f"{row.source}: the answer must be one text or number, not {value!r:.60}")
    answer = "" if value in ([], {}) else as_text(value)
    if decimal_comma is False or not _DECIMAL_COMMA.fullmatch(answer):
        return answer
    if decimal_comma:
        return re.sub(r"[. ]", "", answer).replace(",", ".")
    if row.delimiter == ";" and not _THOUSANDS.fullmatch(answer):  # spreadsheets that write 2,5 separate with ;
        raise SelfcastError(
            f"{row.source}: the answer {answer} may have a decimal comma. Say which with "
            "--decimal-comma or --no-decimal-comma"
        )
    return answer
