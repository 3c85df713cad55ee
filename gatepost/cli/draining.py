"""A uvicorn server that shuts down without losing a request that has reached its port."""

import asyncio
import logging
import math
import multiprocessing
import signal
import socket
import struct
import sys
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from starlette.types import ASGIApp

from gatepost.app.settings import Settings
from gatepost.app.transports.uvicorn_server import UvicornServer
from gatepost.cli.connection_limits import ConnectionLimiter
from gatepost.cli.http_protocol import create_protocol_class
from gatepost.providers.runtime import Runtime

logger = logging.getLogger("gatepost")

LAME_DUCK_PERIOD = 0.3
"""Seconds after the listeners close during which an open connection may still send a request."""
KEEP_ALIVE_TIMEOUT = 75
"""Exceeds the idle timeout of common load balancers, so that they never reuse a connection that is being closed."""
POLL_INTERVAL = 0.02
HANDSHAKE_GRACE_PERIOD = 0.02
"""Seconds for the TCP handshakes that are in progress to complete."""
_SO_ATTACH_FILTER = 26


class DrainingServer(UvicornServer):
    def __init__(self, app: ASGIApp, runtime: Runtime, settings: Settings, on_listening: Callable[[], object]) -> None:
        limiter = ConnectionLimiter(settings["max_in_flight"], settings["write_timeout"])
        super().__init__(
            app,
            lifespan="on",
            http=create_protocol_class(settings["max_token_size"], settings["body_timeout"], limiter),
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT,
            timeout_lame_duck=LAME_DUCK_PERIOD,
        )
        self._runtime, self._on_listening = runtime, on_listening
        self._drain_timeout, self._teardown_timeout = settings["drain_timeout"], settings["teardown_timeout"]
        self._interrupt_count = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_listening()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C cancels the calls, and a third does not wait for their teardown."""
        self._interrupt_count += sig == signal.SIGINT
        self.should_exit, self.force_exit = True, self._interrupt_count > 2
        if self._interrupt_count > 1:
            with suppress(RuntimeError):  # the loop is closed
                asyncio.get_running_loop().call_soon_threadsafe(self._runtime.cancel_all)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.drain()
        deadline = time.monotonic() + self._drain_timeout + self._teardown_timeout
        # The port stays open for these calls: their clients may still send an input response or a cancellation.
        running_scopes = list(self._runtime.in_flight)
        if running_scopes:
            logger.info("Stopping: %d running requests get up to %g s", len(running_scopes), self._drain_timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._drain_timeout / 2):
                while not self.force_exit and not all(scope.has_ended for scope in running_scopes):
                    await asyncio.sleep(POLL_INTERVAL)
        if multiprocessing.parent_process() is None:  # a worker shares its listener with the other workers
            for listener in sockets or []:
                _drop_syn_packets(listener)
            await asyncio.sleep(HANDSHAKE_GRACE_PERIOD)
        await self._close_listeners(sockets or [])
        self.config.timeout_graceful_shutdown = max(math.ceil(deadline - time.monotonic()), 1)
        await super().shutdown(sockets)

    async def _close_listeners(self, sockets: list[socket.socket]) -> None:
        """Accept the connections in each listener's backlog first, because closing it would reset them."""
        duplicates, queued_connections = [listener.dup() for listener in sockets], []
        for server in self.servers:
            server.close()
        for listener, duplicate in zip(sockets, duplicates, strict=True):
            listener.close()
            with duplicate, suppress(OSError):
                duplicate.setblocking(False)
                while True:
                    queued_connections.append(duplicate.accept()[0])
        protocol_class: Any = self.config.http_protocol_class
        options = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        for connection in queued_connections:
            with suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol_class(**options), connection)


def _drop_syn_packets(listener: socket.socket) -> None:
    """Prevent connections between the last `accept` and `close`, which would be reset after sending a request.

    The client retransmits its SYN and is refused, so it can safely retry on another replica.
    """
    # Classic BPF: load the TCP flags; drop the packet if SYN is set, and accept it otherwise.
    instructions = [(0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF)]
    program = array("B", b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    program_header = struct.pack("HP", len(instructions), program.buffer_info()[0])  # struct sock_fprog
    if sys.platform == "linux":
        with suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program_header)
