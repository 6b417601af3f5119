"""Options that several commands have, and acting on them."""

import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Exit, Option

from selfcast.config.presets import Settings, merge
from selfcast.interruption import Interrupted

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
Processes = Annotated[int, Option("--nproc", min=1, help="Processes on this machine: one for each GPU.")]
RewardFunctions = Annotated[
    list[str] | None,
    Option(
        "--reward",
        metavar="FILE.py:NAME",
        help="Your reward in place of the grader: f(response, gold), or a function for TRL or verl. Repeat it to sum "
        "several, where 'grader' is the built-in one; --set reward.weights=[1,0.5] weighs them.",
    ),
]
ToolNames = Annotated[
    list[str] | None,
    Option("--tool", metavar="NAME", help="A tool for the model: calculator, python or FILE.py:NAME; repeatable."),
]
Environment = Annotated[str | None, Option(metavar="FILE.py:NAME", help="A class whose methods are tools, as for TRL.")]


_SECTIONS = {
    "functions": "tools",
    "environment": "tools",
    "grader": "reward",
    "function": "reward",
    "problem_column": "dataset",
    "answer_column": "dataset",
    "decimal_comma": "dataset",
}


def as_settings(assignments: list[str] | None, flags: Mapping[str, Any], *others: str) -> Settings:
    """`--set` and the flags that were given, without the `others`, which are no settings."""
    from selfcast.config.loading import parse_assignments

    given = {name: value for name, value in flags.items() if value is not None and name not in ("assignments", *others)}
    if rewards := given.pop("rewards", None):  # One function is stored as `--set` stores it, so that either resumes.
        given["function"] = rewards if rewards[1:] else rewards[0]
    layers = ({_SECTIONS[name]: {name: value}} if name in _SECTIONS else {name: value} for name, value in given.items())
    return merge(parse_assignments(assignments or []), *layers)


def run_on(work: Callable[[], None], processes: int) -> None:
    try:
        if processes == 1:
            work()
        else:
            from selfcast.distributed.spawning import run_processes

            run_processes(work, processes)
    except Interrupted as interruption:
        print("Stopped. The same command resumes.", file=sys.stderr)
        raise Exit(interruption.exit_status) from None
