"""Running a server as the main program of a process."""

import asyncio
import gc
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from gatepost.app.server import Server, get_server_core
from gatepost.app.transports.uvicorn_server import create_listener, get_origin_url
from gatepost.auth.verifier import NO_AUTH
from gatepost.cli.connection_limits import count_connection_descriptors, raise_descriptor_limit
from gatepost.cli.draining import DrainingServer
from gatepost.cli.errors import exit_with_error
from gatepost.cli.watchdog import ShutdownWatchdog, get_shutdown_timeout
from gatepost.utils.signals import set_stop_handler


def bind_listener(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket and its origin URL."""
    try:
        listener = create_listener(host, port)
    except OSError as error:
        exit_with_error(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --port or PORT")
    return listener, get_origin_url(listener)


def run_http(server: Server, listener: socket.socket, on_listening: Callable[[], object]) -> None:
    """Serve on `listener` until a stop signal arrives and the drain has ended."""

    def handle_startup() -> None:
        _tune_garbage_collector()
        on_listening()

    def handle_stop_signal(number: int, frame: FrameType | None) -> None:
        watchdog.start_countdown()
        http_server.handle_exit(number, frame)

    core = get_server_core(server)
    raise_descriptor_limit()
    # Each call holds a connection, so one caller's share of the calls must also leave connections for other callers.
    core.limits.limit_calls(count_connection_descriptors() * 9 // 10)
    http_server = DrainingServer(server, core.runtime, core.settings, handle_startup)
    watchdog = ShutdownWatchdog(core.runtime, get_shutdown_timeout(core.settings))
    # uvicorn's own handler would raise the signal again after the shutdown, but the exit status must be 0.
    set_stop_handler(handle_stop_signal)
    http_server.run([listener])


def run_stdio(server: Server) -> None:
    """Serve on standard input and output until the input ends or a stop signal arrives."""
    if server.auth not in (None, NO_AUTH):
        exit_with_error("stdio carries no token, so a server with auth= cannot be served on it")
    asyncio.run(_serve_stdio(server))


async def _serve_stdio(server: Server) -> None:
    core, loop = get_server_core(server), asyncio.get_running_loop()
    serve_task = loop.create_task(server.serve_stdio())
    watchdog = ShutdownWatchdog(core.runtime, get_shutdown_timeout(core.settings))

    def handle_stop_signal(number: int, frame: FrameType | None) -> None:
        watchdog.start_countdown()  # not in a loop callback, because the loop may be blocked
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(serve_task.cancel)

    set_stop_handler(handle_stop_signal, loop=loop)
    try:
        with suppress(asyncio.CancelledError):
            await serve_task
    finally:
        watchdog.start_countdown()


def _tune_garbage_collector() -> None:
    """Exclude the objects created at startup from collections. The default threshold is reached every few requests."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
