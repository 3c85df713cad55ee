"""The `gatepost` command."""

import asyncio
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from gatepost.cli.errors import exit_with_error
from gatepost.cli.load import remove_service_link_variables
from gatepost.cli.logs import LogFormat
from gatepost.cli.serve import ServeCommand
from gatepost.utils.urls import is_loopback

# Typer's tracebacks print local variables, which may hold secrets.
commands = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

PortOption = Annotated[
    int, typer.Option(envvar=["PORT", "GATEPOST_PORT"], min=0, max=65535, help="0 selects a free port.")
]


@commands.callback()
def prepare_environment() -> None:
    """Serve MCP tools over HTTP or stdio."""
    remove_service_link_variables()


@commands.command("serve")
def run_serve_command(
    target: Annotated[
        str | None,
        typer.Argument(
            envvar="GATEPOST_SERVE",
            help="MODULE:NAME of a Server, or a gateway's .toml or .json file. Default: gateway.toml, if it exists.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(envvar="GATEPOST_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: PortOption = 8000,
    workers: Annotated[int, typer.Option(envvar="GATEPOST_WORKERS", min=1, help="The number of processes.")] = 1,
    metrics_port: Annotated[
        int | None,
        typer.Option(envvar="GATEPOST_METRICS_PORT", min=0, max=65535, help="The port for Prometheus metrics."),
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(envvar="GATEPOST_LOG_FORMAT", case_sensitive=False)] = "auto",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(envvar="GATEPOST_LOG_LEVEL", case_sensitive=False)
    ] = "info",
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve on standard input and output.")] = False,
    dev_auth: Annotated[
        bool, typer.Option("--dev-auth", help="Authenticate with an embedded issuer instead of the server's.")
    ] = False,
) -> None:
    """Serve a Server, or a gateway, over HTTP or stdio."""
    if dev_auth and (stdio or workers > 1 or not is_loopback(host)):
        option = "--stdio" if stdio else f"--workers {workers}" if workers > 1 else f"--host {host}"
        exit_with_error(
            f"--dev-auth accepts any user, so it works only over HTTP on loopback with one worker, not with {option}"
        )
    command = ServeCommand(target, log_format, log_level)
    if stdio:
        return command.serve_stdio()
    command.serve_http(host.strip(), port, workers, metrics_port, dev_auth)


@commands.command("demo")
def run_demo_command(
    port: PortOption = 8000,
    database: Annotated[Path, typer.Option(help="The SQLite file for the notes.")] = Path("gatepost-demo.db"),
) -> None:
    """Run a notes service with authentication on loopback, and print an example call."""
    from gatepost.cli.demo import run_demo  # the other commands need neither aiosqlite nor an issuer

    run_demo(port, database)


@commands.command("check")
def run_check_command(
    url: Annotated[str, typer.Argument(help="The endpoint URL of any MCP server.")],
    token_stdin: Annotated[
        bool, typer.Option("--token-stdin", help="Read a token from standard input instead of GATEPOST_TOKEN.")
    ] = False,
) -> None:
    """Run discovery and authentication as a client does, and report each step that fails."""
    from gatepost.cli.check.steps import EndpointCheck

    raw_token = (
        sys.stdin.buffer.read().decode("utf-8-sig", "replace") if token_stdin else os.getenv("GATEPOST_TOKEN", "")
    )
    token = re.sub(r"(?i)^bearer\s+", "", raw_token.strip())
    if (token_stdin or token) and not re.fullmatch(r"[!-~]+", token):
        source = "standard input" if token_stdin else "GATEPOST_TOKEN"
        exit_with_error(f"The token in {source} must be non-empty printable ASCII without whitespace")
    raise typer.Exit(0 if asyncio.run(EndpointCheck(url.strip(), token).run()) else 1)


def main() -> None:
    commands(prog_name="gatepost")
