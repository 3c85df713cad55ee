"""`gatepost serve`."""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import typer

from gatepost.app.application import NO_AUTH_HINT
from gatepost.app.server import Server, get_server_core
from gatepost.app.worker_group import WorkerGroup
from gatepost.cli.errors import exit_with_error
from gatepost.cli.load import load_server
from gatepost.cli.logs import LogFormat, install_log_handler
from gatepost.cli.run import bind_listener, run_http, run_stdio
from gatepost.cli.telemetry import METRICS_DIRECTORY_VARIABLE, export_spans, serve_metrics
from gatepost.cli.watchdog import get_shutdown_timeout
from gatepost.utils.urls import is_loopback

logger = logging.getLogger("gatepost")

SHARED_MEMORY_DIRECTORY = "/dev/shm"
"""Writable even under `docker run --read-only`."""


@dataclass(frozen=True)
class ServeCommand:
    """The options that each process needs in order to load the server. They are pickled for the workers."""

    target: str | None
    log_format: LogFormat
    log_level: str

    def serve_stdio(self) -> None:
        with self._open_server() as server:
            run_stdio(server)

    def serve_http(self, host: str, port: int, worker_count: int, metrics_port: int | None, dev_auth: bool) -> None:
        with ExitStack() as stack:
            if metrics_port is not None:  # set in the environment, which the workers inherit
                os.environ["GATEPOST_METRICS"] = "true"
                if worker_count > 1:
                    if (metrics_directory := _create_temporary_directory(stack)) is None:
                        exit_with_error(
                            "--metrics-port with --workers needs a writable temporary directory; set TMPDIR"
                        )
                    os.environ[METRICS_DIRECTORY_VARIABLE] = str(metrics_directory)
            server = stack.enter_context(self._open_server())
            core = get_server_core(server)
            is_public = not is_loopback(host) or (core.http_app.address.is_public and not dev_auth)
            if server.auth is None and is_public:
                exit_with_error(f"{server.url or host} is public, but the server has no authentication. {NO_AUTH_HINT}")
            listener, origin = bind_listener(host, port)
            banner = f"Serving {server.name} at {server.url or origin + server.path}, listening on {origin}"
            if dev_auth:
                from gatepost.cli.dev_auth import enable_dev_auth

                banner = stack.enter_context(enable_dev_auth(server, origin)).format_banner()
            if metrics_port is not None:
                banner += f"\nMetrics at {serve_metrics(host, metrics_port)}"
            print_banner = partial(typer.echo, banner)
            if worker_count == 1:
                return run_http(server, listener, print_banner)
            from gatepost.cli.workers import supervise_workers

            group = WorkerGroup(secrets.token_hex(32), None if core.has_store else _create_claims_directory(stack))
            stop_timeout = get_shutdown_timeout(core.settings) + 1  # a worker's own watchdog logs the cause first
            supervise_workers(partial(self._serve_in_worker, group), worker_count, listener, print_banner, stop_timeout)

    def _serve_in_worker(self, group: WorkerGroup, listener: socket.socket, on_listening: Callable[[], None]) -> None:
        with self._open_server() as server:
            get_server_core(server).join_worker_group(group)
            run_http(server, listener, on_listening)

    @contextmanager
    def _open_server(self) -> Iterator[Server]:
        """Load the server, with logging and span export configured until the block ends."""
        with install_log_handler(self.log_format, self.log_level) as log_handler:
            server = load_server(self.target)
            log_handler.attach_observer(get_server_core(server).observer)
            with export_spans(server.name):
                yield server


def _create_claims_directory(stack: ExitStack) -> Path | None:
    if (directory := _create_temporary_directory(stack)) is None:
        logger.warning(
            "No temporary directory is writable, so each worker accepts only the requestState values that it issued. "
            "Set GATEPOST_DATA_DIRECTORY or TMPDIR to a writable directory, or set GATEPOST_REDIS_URL"
        )
    return directory


def _create_temporary_directory(stack: ExitStack) -> Path | None:
    """Return a private directory that `stack` deletes, or `None` if no location is writable."""
    for parent in (None, SHARED_MEMORY_DIRECTORY):
        with suppress(OSError):
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gatepost-", dir=parent)))
    return None
