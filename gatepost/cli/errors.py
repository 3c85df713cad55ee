"""Ending a command with an error message instead of a traceback."""

from typing import NoReturn

import typer


def exit_with_error(message: str) -> NoReturn:
    typer.echo(f"gatepost: {message}", err=True)
    raise typer.Exit(1)
