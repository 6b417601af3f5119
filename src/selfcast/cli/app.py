"""The `selfcast` command. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from selfcast.cli import doctor_command, evaluation_commands, inference_commands, run_commands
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
from selfcast.errors import SelfcastError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
data_app = typer.Typer(no_args_is_help=True, help="Work with data sets.")
app.add_typer(evaluation_commands.commands)
app.add_typer(inference_commands.commands)
app.add_typer(run_commands.commands)
app.add_typer(doctor_command.commands)
app.add_typer(data_app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"selfcast {version('selfcast')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train reasoning models by reinforcement learning, and teach them to forecast their own attempts."""


@app.command()
def train(
    config: Annotated[Path | None, Argument(help="A TOML file of settings, or a recipe such as 'demo'.")] = None,
    model: Annotated[str | None, Option(help="A hub name or a folder.")] = None,
    data: Annotated[
        list[str] | None, Option(help="A file, folder, hub data set or benchmark, or 'arithmetic'; repeatable.")
    ] = None,
    method: Annotated[str | None, Option(help="selfcast (the default), grpo, dapo, mapr or mapr-efficient.")] = None,
    steps: Annotated[int | None, Option(help="Training steps in all.")] = None,
    epochs: Annotated[float | None, Option(help="In place of --steps: passes over the training problems.")] = None,
    problems_per_step: Annotated[int | None, Option(help="Problems in a step.")] = None,
    samples: Annotated[int | None, Option(help="Rollouts per problem.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The limit on a rollout (512; more if the model thinks).")
    ] = None,
    lr: Annotated[float | None, Option(help="The learning rate (by the model's size, and LoRA).")] = None,
    seed: Annotated[int | None, Option(help="Fixes the order of problems and all sampling.")] = None,
    out: Annotated[str | None, Option(help="The run folder. An existing run is resumed.")] = None,
    rewards: RewardFunctions = None,
    functions: ToolNames = None,
    environment: Environment = None,
    grader: GraderName = None,
    problem_column: ProblemColumn = None,
    answer_column: AnswerColumn = None,
    decimal_comma: DecimalComma = None,
    assignments: Assignments = None,
    nproc: Processes = 1,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the config, the prompts and the memory needed.")] = False,
    gpu_memory: Annotated[float | None, Option(min=1, help="With --dry-run: plan for GPUs of so many GB.")] = None,
) -> None:
    """Train a model, or resume a run."""
    settings = as_settings(assignments, locals(), "config", "nproc", "dry_run", "gpu_memory")
    from selfcast.cli.training_display import show_dry_run, show_training
    from selfcast.config.loading import load_config

    resolved = load_config(config or {}, settings)
    if dry_run:
        show_dry_run(resolved, nproc, gpu_memory)
    elif gpu_memory:
        raise SelfcastError("--gpu-memory is for --dry-run")
    else:
        run_on(partial(show_training, resolved), nproc)


@app.command()
def grade(
    file: Annotated[Path, Argument(help="Rows with a gold answer and a response.")],
    grader: GraderName = None,
    tolerance: Annotated[float | None, Option(min=0, max=1, help="Relative, for the number grader.")] = None,
    gold_column: Annotated[str | None, Option(help="The column that holds the gold answer.")] = None,
    response_column: Annotated[str | None, Option(help="The column that holds the response.")] = None,
    decimal_comma: DecimalComma = None,
    as_json: AsJson = False,
) -> None:
    """Grade a file of responses."""
    from selfcast.cli.evaluation_display import show_verdicts
    from selfcast.config.loading import validate
    from selfcast.config.reward import RewardConfig
    from selfcast.evaluation.grade_file import grade_file
    from selfcast.tasks.grading.verdict import Rubric

    known = validate(RewardConfig, {"grader": grader}).grader or ("math" if tolerance is None else "number")
    if tolerance is not None and known != "number":
        raise SelfcastError("--tolerance is for --grader number")
    show_verdicts(grade_file(file, Rubric(known, tolerance), gold_column, response_column, decimal_comma), as_json)


@data_app.command()
def check(
    data: Annotated[str, Argument(help="As for train.")],
    against: Annotated[list[str] | None, Option(help="An evaluation set or suite to look for; repeatable.")] = None,
    model: Annotated[str | None, Option(help="Count tokens with this model's tokenizer, not by estimate.")] = None,
    grader: GraderName = None,
    problem_column: ProblemColumn = None,
    answer_column: AnswerColumn = None,
    decimal_comma: DecimalComma = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Report the rows that training would leave out."""
    settings = as_settings(assignments, locals(), "as_json")
    from selfcast.cli.evaluation_display import check_text, show, shown_progress
    from selfcast.evaluation.data_check import check_data

    with shown_progress():
        result = check_data(**settings)
    show(result, as_json, check_text)
    if not result["problems"]:
        raise SelfcastError(f"{data} has no usable rows")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A prompt may not fit the terminal's encoding.
    try:
        app(prog_name="selfcast")
    except SelfcastError as error:
        from selfcast.cli.console import printable

        sys.exit(f"Error: {printable(str(error))}")
