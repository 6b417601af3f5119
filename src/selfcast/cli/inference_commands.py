"""`forecast`, `solve` and `curate`."""

import typer

commands = typer.Typer()
