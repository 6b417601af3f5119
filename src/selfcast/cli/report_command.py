"""`selfcast report`."""

import typer

commands = typer.Typer()
