"""Options that several commands have, and turning options into settings."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from selfcast.config.presets import Settings, merge

Assignments = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any other setting; repeatable.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
GraderName = Annotated[
    str | None, Option("--grader", help="math, number, choice, python-value or last-number. Usually the data decides.")
]
ProblemColumn = Annotated[str | None, Option(help="The column that holds the problem.")]
AnswerColumn = Annotated[str | None, Option(help="The column that holds the answer.")]
DecimalComma = Annotated[bool | None, Option(help="Whether the answer 2,5 means 2.5.", show_default=False)]

_SECTIONS = {"grader": "reward", "problem_column": "dataset", "answer_column": "dataset", "decimal_comma": "dataset"}


def as_settings(assignments: list[str] | None, flags: Mapping[str, Any], *others: str) -> Settings:
    """`--set` and the flags that were given, without the `others`, which are no settings."""
    from selfcast.config.loading import parse_assignments

    given = {name: value for name, value in flags.items() if value is not None and name not in ("assignments", *others)}
    layers = ({_SECTIONS[name]: {name: value}} if name in _SECTIONS else {name: value} for name, value in given.items())
    return merge(parse_assignments(assignments or []), *layers)
