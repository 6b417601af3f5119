"""`selfcast eval`, `regrade` and `compare`."""

from functools import partial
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
    Processes,
    RewardFunctions,
    ToolNames,
    as_settings,
    run_on,
)
from selfcast.config.presets import merge

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    model: Annotated[str, Argument(help="A hub name, a folder, or a model at --endpoint.")],
    out: Annotated[str, Option(help="The evaluation's folder. An unfinished one is resumed.")],
    data: Annotated[
        list[str] | None, Option(help="A benchmark, a suite, BENCHMARK=PATH, or as for train; repeatable.")
    ] = None,
    like: Annotated[
        str | None,
        Option(help="Take the settings of an evaluation's folder, of a trained model, or 'none' (the model's own)."),
    ] = None,
    endpoint: Annotated[
        str | None,
        Option(metavar="URL", help="An OpenAI-compatible server to sample from. Its key is in SELFCAST_API_KEY."),
    ] = None,
    samples: Annotated[int | None, Option(help="Rollouts per problem (1).")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy (0.6).")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The limit on a rollout (16384).")] = None,
    limit: Annotated[int | None, Option(help="Only the first so many problems of each data set.")] = None,
    seed: Annotated[int | None, Option(help="Fixes all sampling.")] = None,
    functions: ToolNames = None,
    environment: Environment = None,
    rewards: RewardFunctions = None,
    grader: GraderName = None,
    problem_column: ProblemColumn = None,
    answer_column: AnswerColumn = None,
    decimal_comma: DecimalComma = None,
    assignments: Assignments = None,
    nproc: Processes = 1,
    as_json: AsJson = False,
) -> None:
    """Evaluate a model on benchmarks or your own problems, with the prompt and the grader that it was trained with."""
    settings = as_settings(assignments, locals(), "endpoint", "nproc", "as_json")
    if endpoint is not None:
        settings = merge(settings, {"endpoint": {"url": endpoint}})
    from selfcast.cli.evaluation_display import show_evaluation
    from selfcast.evaluation import api

    run_on(partial(show_evaluation, api.evaluate, settings, as_json), nproc)


@commands.command()
def regrade(
    out: Annotated[str, Argument(metavar="FOLDER", help="An evaluation's folder.")],
    data: Annotated[
        list[str] | None, Option(help="Where a data set is now, such as BENCHMARK=PATH; repeatable.")
    ] = None,
    like: Annotated[str | None, Option(help="Grade as this evaluation or trained model was graded.")] = None,
    rewards: RewardFunctions = None,
    grader: GraderName = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Grade an evaluation's saved rollouts again, without sampling."""
    settings = as_settings(assignments, locals(), "as_json")
    from selfcast.cli.evaluation_display import show_evaluation
    from selfcast.evaluation import api

    show_evaluation(api.regrade, settings, as_json)


@commands.command()
def compare(first: Path, second: Path, as_json: AsJson = False) -> None:
    """Compare two evaluations' folders, problem by problem."""
    from selfcast.cli.evaluation_display import comparison_text, show, shown_progress
    from selfcast.evaluation import results

    with shown_progress():
        comparison = results.compare(first, second)
    show(comparison, as_json, comparison_text)
