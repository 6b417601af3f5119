"""`forecast`, `solve` and `curate`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from selfcast.cli.options import (
    AnswerColumn,
    AsJson,
    Assignments,
    DecimalComma,
    Environment,
    GraderName,
    ProblemColumn,
    ToolNames,
    as_settings,
)
from selfcast.errors import SelfcastError

commands = typer.Typer()

ModelName = Annotated[str, Argument(help="A run's folder, a model's folder or a hub name.")]
OneProblem = Annotated[str | None, Argument(help="The problem, if there is no --data.")]
Data = Annotated[str | None, Option(help="A file, folder, hub data set or benchmark, or 'arithmetic'.")]
Forecaster = Annotated[str | None, Option(metavar="FILE", help="Keep the forecaster here, not with the model.")]
Written = Annotated[
    bool | None, Option("--written/--instant", help="The kind of forecast (instant, if it can).", show_default=False)
]
GroupSize = Annotated[int | None, Option(help="Solutions per problem in your training (as in the model's).")]
Seed = Annotated[int | None, Option(help="Fixes all sampling.")]
Overwrite = Annotated[bool | None, Option("--overwrite", help="Replace an existing file.")]


@commands.command()
def forecast(
    model: ModelName,
    problem: OneProblem = None,
    data: Data = None,
    written: Written = None,
    group_size: GroupSize = None,
    forecaster: Forecaster = None,
    fit: Annotated[bool, Option("--fit", help="Fit a forecaster for any model, on --data with answers.")] = False,
    problems: Annotated[int | None, Option(help="With --fit: how many problems to draw (128).")] = None,
    samples: Annotated[int | None, Option(help="With --fit: solutions per problem (4).")] = None,
    max_new_tokens: Annotated[int | None, Option(help="With --fit: the limit on a solution (512).")] = None,
    overwrite: Overwrite = None,
    grader: GraderName = None,
    seed: Seed = None,
    functions: ToolNames = None,
    environment: Environment = None,
    problem_column: ProblemColumn = None,
    answer_column: AnswerColumn = None,
    decimal_comma: DecimalComma = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Forecast how a model will do, without solving."""
    settings = as_settings(assignments, locals(), "problem", "data", "fit", "as_json")
    from selfcast.cli import inference_display

    if fit:
        if problem is not None or data is None:
            raise SelfcastError("--fit needs --data, and no PROBLEM")
        inference_display.show_fit(data, settings, as_json)
        return
    fitting = {"problems", "samples", "max_new_tokens", "overwrite", "reward", "prompt", "sampling"} & settings.keys()
    if fitting:
        name = "grader" if grader else min(fitting)
        raise SelfcastError(
            f"{name} can be set only with --fit: forecasts hold for the settings that they were made with"
        )
    _require_one(problem, data)
    inference_display.show_answers("forecast", problem, data, settings, as_json)


@commands.command()
def solve(
    model: ModelName,
    problem: OneProblem = None,
    data: Data = None,
    escalate_to: Annotated[str | None, Option(metavar="MODEL", help="A stronger model, for hard problems.")] = None,
    escalate_below: Annotated[float | None, Option(help="It gets those with a lower pass rate (0.5).")] = None,
    escalate_from: Annotated[float | None, Option(help="But not those with a lower one than this (0).")] = None,
    votes: Annotated[int | None, Option(help="Solutions to a doubtful problem (1).")] = None,
    hints: Annotated[bool | None, Option(help="Add forecast notions to the prompt (no).", show_default=False)] = None,
    budget: Annotated[bool | None, Option(help="Stop at the forecast length first (yes).", show_default=False)] = None,
    max_new_tokens: Annotated[int | None, Option(help="The limit on a solution (as in training).")] = None,
    written: Written = None,
    forecaster: Forecaster = None,
    grader: GraderName = None,
    seed: Seed = None,
    functions: ToolNames = None,
    environment: Environment = None,
    problem_column: ProblemColumn = None,
    answer_column: AnswerColumn = None,
    decimal_comma: DecimalComma = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Forecast first, then solve, spending to suit."""
    settings = as_settings(assignments, locals(), "problem", "data", "grader", "as_json")
    _require_one(problem, data)
    from selfcast.cli.inference_display import show_answers

    show_answers("solve", problem, data, settings | ({"grader": grader} if grader else {}), as_json)


@commands.command()
def curate(
    model: ModelName,
    data: Annotated[str, Option(help="A file, folder or hub data set, or 'arithmetic'.")],
    out: Annotated[Path, Option(help="A file of the input's type, or .jsonl.")],
    keep: Annotated[float | None, Option(help="The share of rows to write (a third).")] = None,
    group_size: GroupSize = None,
    written: Written = None,
    forecaster: Forecaster = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    functions: ToolNames = None,
    environment: Environment = None,
    problem_column: ProblemColumn = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Write the rows that are most likely to give a training signal."""
    settings = as_settings(assignments, locals(), "data", "out", "as_json")
    from selfcast.cli.inference_display import show_curation

    show_curation(data, out, settings, as_json)


def _require_one(problem: str | None, data: str | None) -> None:
    if (problem is None) == (data is None):
        raise SelfcastError("give a PROBLEM or --data, but not both")
    if problem and os.path.isfile(problem):  # noqa: PTH113 (it takes names that are too long)
        raise SelfcastError(f"{problem} is a file: to use its rows, pass it as --data")
