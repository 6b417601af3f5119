"""The `selfcast` command. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from selfcast.errors import SelfcastError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _about() -> None:
    """Train reasoning models by reinforcement learning, and teach them to forecast their own attempts."""


@app.command()
def train(
    config: Annotated[Path | None, Argument(help="A TOML file of settings. Flags override it.")] = None,
    model: Annotated[str | None, Option(help="A hub name or a folder.")] = None,
    data: Annotated[str | None, Option(help="A file of problems and answers, or 'arithmetic'.")] = None,
    method: Annotated[str | None, Option(help="grpo, dapo or mapr (the default).")] = None,
    steps: Annotated[int | None, Option(help="Training steps in all.")] = None,
    problems_per_step: Annotated[int | None, Option(help="Problems in a step.")] = None,
    samples: Annotated[int | None, Option(help="Solutions per problem.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The limit on a solution.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the order of problems and all sampling.")] = None,
    out: Annotated[str | None, Option(help="The run folder. An existing run is resumed.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any other setting; repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the resolved config and both prompts.")] = False,
) -> None:
    """Train a model, or resume a run."""
    flags = {name: value for name, value in locals().items() if value is not None}
    from selfcast.cli.training_display import show_training
    from selfcast.config.loading import load_config, parse_assignments
    from selfcast.config.schema import Config
    from selfcast.training import api

    overrides = parse_assignments(assignments or []) | {
        name: flags[name] for name in flags.keys() & Config.model_fields
    }
    resolved = load_config(config or {}, overrides)
    if dry_run:
        print(api.dry_run(resolved))
    else:
        show_training(resolved)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may not fit the terminal's encoding
    try:
        app(prog_name="selfcast")
    except SelfcastError as error:
        sys.exit(f"Error: {error}")
