"""Printing the result of each step."""

from collections.abc import Awaitable, Callable

import typer

MAX_TEXT_LENGTH = 1500


class StepError(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


class Report:
    def __init__(self, token: str) -> None:
        self._token = token
        self.has_failures = False

    async def run_step(self, name: str, step: Callable[[], Awaitable[str]]) -> bool:
        """Print the text that `step` returns, or its `StepError`. Return whether it passed."""
        try:
            self.print_line("ok", name, await step())
        except StepError as error:
            self.print_line("FAIL", name, error.cause)
            self.print_line("", "", f"Fix: {error.fix}")
            self.has_failures = True
            return False
        return True

    def print_line(self, status: str, step_name: str, text: str) -> None:
        # `text` quotes an untrusted server, which may echo the token or send terminal escape sequences.
        text = text.replace(self._token, "[token]") if self._token else text
        printable_text = "".join(character if character.isprintable() else " " for character in text[:MAX_TEXT_LENGTH])
        typer.echo(f"{status:<5}{step_name:<13}{printable_text}")
