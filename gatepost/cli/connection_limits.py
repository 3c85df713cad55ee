"""The limits that all connections of a process share: their number, their buffered bytes, and `write_timeout`."""

import asyncio
import logging
import sys
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Protocol

from uvicorn.protocols.http.flow_control import FlowControl

if sys.platform != "win32":
    import resource

logger = logging.getLogger("gatepost")

MAX_BUFFERED_BYTES = 28 * 1024 * 1024
PAUSE_BUFFERED_BYTES = 24 * 1024 * 1024
"""Above this, reading pauses for `PAUSE_DURATION`, so that the app can consume a burst of bodies."""
TARGET_BUFFERED_BYTES = 20 * 1024 * 1024
PAUSE_DURATION = 0.005
DEFAULT_MAX_IDLE_CONNECTIONS = 4096
"""About 26 MiB. A `max_in_flight` above its default raises the limit in proportion."""
MAX_EXTRA_CONNECTIONS = 1024
"""Connections beyond `max_in_flight`, which carry cancellations, input responses and health checks at full load."""
MAX_PIPELINED_REQUESTS = 16
MIN_RESERVED_DESCRIPTORS = 64
SCAN_INTERVAL = 0.25
LOG_INTERVAL = 10.0
_DESCRIPTOR_LIMITS = (65_536, 10_240)
"""Soft limits to try, in order. macOS rejects more than the second, regardless of its hard limit."""


class Connection(Protocol):
    transport: asyncio.Transport
    flow: FlowControl

    def count_buffered_bytes(self) -> int: ...
    def is_waiting_for_app(self) -> bool: ...
    def is_pipeline_full(self) -> bool: ...
    def has_unfinished_write(self) -> bool: ...
    def discard_requests(self) -> None: ...


def raise_descriptor_limit() -> None:
    """Raise the soft `RLIMIT_NOFILE`, which is often 1,024, towards the hard limit."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for candidate in _DESCRIPTOR_LIMITS:
            limit = candidate if hard == resource.RLIM_INFINITY else min(candidate, hard)
            if soft == resource.RLIM_INFINITY or soft >= limit:
                return
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def count_connection_descriptors() -> int:
    """Count the descriptors available to clients. A quarter is reserved for upstreams, databases and files."""
    if sys.platform != "win32":
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            return max(soft - max(soft // 4, MIN_RESERVED_DESCRIPTORS), soft // 4)
    return sys.maxsize


class ConnectionLimiter:
    """When a limit is reached, closes the connections that have been stalled or idle longest."""

    def __init__(self, max_in_flight: int, write_timeout: float) -> None:
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        """Connections that have no completely received request to serve, longest idle first."""
        self._max_connections = max_in_flight + MAX_EXTRA_CONNECTIONS
        self._max_idle_connections = max(DEFAULT_MAX_IDLE_CONNECTIONS, max_in_flight * 2 // 5)
        self._write_timeout = write_timeout
        self._connections: set[Connection] = set()
        self._buffered: OrderedDict[Connection, int] = OrderedDict()
        """Each connection's bytes when last counted, least recent progress first."""
        self._buffered_total = 0
        self._unread_output: dict[Connection, tuple[int, float]] = {}
        """The size of each non-empty write buffer, and the time at which it last shrank."""
        self._is_scan_scheduled = self._is_reading_paused = False
        self._warning_states: dict[str, tuple[float, int]] = {}

    def try_admit(self, connection: Connection) -> bool:
        limit = min(self._max_connections, count_connection_descriptors())
        if len(self._connections) >= limit:
            limit_name = (
                "max_in_flight" if limit == self._max_connections else "the hard limit on open files (ulimit -Hn)"
            )
            if not self.idle:
                self.log_warning(f"Refused a connection: all {limit} allowed connections are busy. Raise {limit_name}")
                return False
            reason = f"Closed the longest-idle connection: the limit is {limit} connections. To allow more, raise"
            self.abort(next(iter(self.idle)), f"{reason} {limit_name}")
        self._connections.add(connection)
        self.idle[connection] = None
        self._close_excess_idle()
        self._schedule_scan()
        return True

    def _close_excess_idle(self) -> None:
        while len(self.idle) > self._max_idle_connections:
            reason = f"Closed the longest-idle connection: the limit is {self._max_idle_connections} idle connections"
            self.abort(next(iter(self.idle)), f"{reason}. To allow more, raise max_in_flight")

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self.idle.pop(connection, None)
        self._unread_output.pop(connection, None)
        self._buffered_total -= self._buffered.pop(connection, 0)

    def abort(self, connection: Connection, reason: str) -> None:
        """Unlike `transport.close()`, this does not wait for the client to read the write buffer."""
        if connection in self._connections:
            self.log_warning(reason)
        self.remove(connection)
        connection.transport.abort()
        connection.discard_requests()  # `connection_lost` is called only after every other ready connection is read

    def abort_unread(self, connection: Connection) -> None:
        self.abort(
            connection, f"Closed a connection: its client did not read for {self._write_timeout:g} s (write_timeout)"
        )

    def record_progress(self, connection: Connection) -> None:
        """The client has read part of a response, or the app part of a request."""
        self._unread_output.pop(connection, None)
        if connection in self._buffered:
            self._buffered.move_to_end(connection)

    def update_buffered_bytes(self, connection: Connection) -> None:
        if connection in self._connections:
            self._recount_buffered_bytes(connection)
            if self._buffered_total > MAX_BUFFERED_BYTES:
                self._free_buffers()
            elif self._buffered_total > PAUSE_BUFFERED_BYTES and not self._is_reading_paused:
                self._pause_reading()

    def _pause_reading(self) -> None:
        paused_connections = [
            connection
            for connection in self.idle
            if not (connection.flow.read_paused or connection.transport.is_closing())
        ]
        for connection in paused_connections:
            connection.flow.pause_reading()
        self._is_reading_paused = True
        loop = asyncio.get_running_loop()
        # `call_soon` queues the callback after the tasks that are ready, even if the timer is overdue.
        loop.call_later(PAUSE_DURATION, loop.call_soon, self._resume_reading, paused_connections)

    def _resume_reading(self, paused_connections: list[Connection]) -> None:
        self._is_reading_paused = False
        self._free_buffers()
        for connection in paused_connections:
            if not connection.transport.is_closing():
                connection.flow.resume_reading()

    def _recount_buffered_bytes(self, connection: Connection) -> None:
        size = connection.count_buffered_bytes()
        self._buffered_total += size - self._buffered.get(connection, 0)
        if size:
            self._buffered[connection] = size
        else:
            self._buffered.pop(connection, None)

    def _free_buffers(self) -> None:
        for connection in list(self._buffered):  # nothing reports that the app has consumed a body
            self._recount_buffered_bytes(connection)
        # A target below the limit keeps recounts rare. The last connection is kept, so one large write can complete.
        for connection in sorted(self._buffered, key=lambda connection: connection.is_waiting_for_app())[:-1]:
            if self._buffered_total <= TARGET_BUFFERED_BYTES:
                break
            self.abort(
                connection,
                "Closed the longest-stalled connection: unfinished requests and unread responses "
                f"reached {PAUSE_BUFFERED_BYTES // 2**20} MiB of connection buffers",
            )

    def _schedule_scan(self) -> None:
        if self._connections and not self._is_scan_scheduled:
            self._is_scan_scheduled = True
            asyncio.get_running_loop().call_later(SCAN_INTERVAL, self._scan_write_buffers)

    def _scan_write_buffers(self) -> None:
        """A transport does not report a buffer below its high-water mark, and a lower mark would slow every write."""
        self._is_scan_scheduled = False
        self._schedule_scan()
        self._close_excess_idle()
        now, previous = time.monotonic(), self._unread_output
        self._unread_output = {}
        for connection in [
            connection for connection in self._connections if connection.transport.get_write_buffer_size()
        ]:
            size = connection.transport.get_write_buffer_size()
            previous_size, progress_time = previous.get(connection, (0, now))
            if size < previous_size:
                progress_time = now
                self.record_progress(connection)
            if now - progress_time >= self._write_timeout:
                self.abort_unread(connection)
            else:
                self._unread_output[connection] = (size, progress_time)
                self.update_buffered_bytes(connection)

    def log_warning(self, message: str) -> None:
        """Log each distinct message at most once per `LOG_INTERVAL`."""
        now = time.monotonic()
        next_time, suppressed_count = self._warning_states.get(message, (now, 0))
        if now < next_time:
            self._warning_states[message] = (next_time, suppressed_count + 1)
            return
        self._warning_states[message] = (now + LOG_INTERVAL, 0)
        logger.warning("%s%s", message, f" ({suppressed_count} more since the last report)" if suppressed_count else "")
