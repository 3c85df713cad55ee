"""uvicorn's HTTP protocol, with limits on the headers and pipelined requests that one connection may buffer.

uvicorn has no such limits, so an unauthenticated client could exhaust the memory.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gatepost.cli.connection_limits import MAX_PIPELINED_REQUESTS, ConnectionLimiter
from gatepost.cli.connection_logger import ConnectionLogger, uvicorn_logger

MAX_OTHER_HEADER_BYTES = 64 * 1024
"""The headers may take this many bytes in addition to `max_token_size`."""
MAX_HEADER_COUNT = 256
PARSE_CHUNK_SIZE = 16 * 1024
"""The limits are checked after each chunk: one whole read can hold tens of thousands of headers."""
SMALL_REQUEST_SIZE = 8 * 1024
"""A running request of up to this size is not counted in the connection buffers; `max_in_flight` bounds those."""
RUNNING_REQUEST_DIVISOR = 4
"""The remaining size is divided by this while the request waits for the app, such as during token verification."""
HEADER_OVERHEAD = 128
REQUEST_CYCLE_SIZE = 2048
"""Approximate sizes of the Python objects for one header and one request."""
_TOO_MANY_HEADERS_MESSAGE = f"The request has more than {MAX_HEADER_COUNT} headers"
_BUSY_RESPONSE = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


def create_protocol_class(
    max_token_size: int, header_timeout: float, limiter: ConnectionLimiter
) -> type[asyncio.Protocol]:
    """Return a class for uvicorn's `http=`. A client has `header_timeout` seconds to send each request's headers."""
    max_header_bytes, idle_connections = max_token_size + MAX_OTHER_HEADER_BYTES, limiter.idle

    class BoundedHttpProtocol(HttpToolsProtocol):
        _parser_buffer_size = 0
        """Bytes received since the parser last produced complete headers or a body chunk."""
        _received_bytes = 0
        """Bytes received since the connection last held no request."""
        _is_counted = False
        """Whether `limiter` tracks this connection's request buffers."""
        _header_timer: asyncio.TimerHandle | None = None
        _running_cycle: RequestResponseCycle | None = None
        """Set only while requests are pipelined, when uvicorn's `cycle` is the last one queued."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if not limiter.try_admit(self):
                transport.write(_BUSY_RESPONSE)
                transport.close()
                return
            self.logger = ConnectionLogger(self, limiter)  # type: ignore[assignment]
            self._header_timer = self.loop.call_later(header_timeout, transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_header_timer()
            limiter.remove(self)
            self.discard_requests()
            super().connection_lost(exc)

        def discard_requests(self) -> None:
            """Report a disconnect to the app, and free the buffers without waiting for the garbage collector."""
            for cycle in (self._running_cycle, self.cycle):  # uvicorn would notify only the last request
                if cycle is not None:
                    cycle.disconnected, cycle.body = not cycle.response_complete, bytearray()
                    cycle.message_event.set()
            self.pipeline.clear()
            self.logger, self._running_cycle = uvicorn_logger, None
            self.parser = None  # type: ignore[assignment]
            self._release_request()

        def data_received(self, data: Any) -> None:
            previous_cycle = self.cycle
            if (
                self._is_counted
                and previous_cycle is not None
                and previous_cycle.scope is self.scope
                and not previous_cycle.body
            ):
                limiter.record_progress(self)
            self._received_bytes += len(data)
            if len(data) <= PARSE_CHUNK_SIZE:
                self._parse_chunk(data)
            else:
                for start in range(0, len(data), PARSE_CHUNK_SIZE):
                    if not self.transport.is_closing():
                        self._parse_chunk(data[start : start + PARSE_CHUNK_SIZE])
            cycle = self.cycle
            if cycle is None or cycle.response_complete:
                if self._header_timer is None:
                    self._header_timer = self.loop.call_later(header_timeout, self.transport.close)
            elif not cycle.more_body or self.pipeline:
                idle_connections.pop(self, None)
            elif self in idle_connections:
                idle_connections.move_to_end(self)
            if (
                cycle is None
                or cycle.scope is not self.scope
                or self.pipeline
                or self._received_bytes + HEADER_OVERHEAD * len(self.headers) > SMALL_REQUEST_SIZE
            ):
                self._is_counted = True
                limiter.update_buffered_bytes(self)

        def _parse_chunk(self, chunk: bytes) -> None:
            if self.parser is None:
                return
            self._parser_buffer_size += len(chunk)
            HttpToolsProtocol.data_received(self, chunk)
            if self.transport.is_closing():
                return
            if self._parser_buffer_size > max_header_bytes:
                self.send_400_response(f"The request's headers are larger than {max_header_bytes} bytes")
            elif self.headers and len(self.headers) > MAX_HEADER_COUNT:
                self.send_400_response(_TOO_MANY_HEADERS_MESSAGE)

        def send_400_response(self, msg: str) -> None:
            """uvicorn also calls this when a parser callback raises, which is the only way to stop the parser."""
            if self.is_pipeline_full():
                # Serve the queued requests and then close, which tells the client to send the rest again.
                self.cycle.keep_alive = False
                self.parser = None  # type: ignore[assignment]
                return
            super().send_400_response(_TOO_MANY_HEADERS_MESSAGE if len(self.headers or ()) > MAX_HEADER_COUNT else msg)
            self.discard_requests()

        def on_headers_complete(self) -> None:
            if len(self.headers) > MAX_HEADER_COUNT or len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
                raise ValueError("Too many headers or pipelined requests")  # leads to `send_400_response`
            previous_cycle = self.cycle
            if previous_cycle is not None and not previous_cycle.response_complete and not self.pipeline:
                self._running_cycle = previous_cycle
            HttpToolsProtocol.on_headers_complete(self)
            self._parser_buffer_size = 0
            if self._header_timer is not None:
                self._cancel_header_timer()

        def on_body(self, body: bytes) -> None:
            self._parser_buffer_size = 0
            HttpToolsProtocol.on_body(self, body)

        def on_response_complete(self) -> None:
            cycle = self.cycle
            if self.pipeline:
                self._running_cycle = self.pipeline[-1][0]
            elif cycle is not None:
                idle_connections[self] = self._running_cycle = None
                cycle.body.clear()  # the part that the app did not read, such as after a 401
                if not cycle.more_body and cycle.scope is self.scope:
                    self._release_request()
                else:  # this request's body or the next request's headers are incomplete
                    self._is_counted = True
                if self._is_counted:
                    self._is_counted = self.cycle is not None
                    limiter.update_buffered_bytes(self)
            HttpToolsProtocol.on_response_complete(self)

        def pause_writing(self) -> None:
            super().pause_writing()
            limiter.update_buffered_bytes(self)

        def resume_writing(self) -> None:
            super().resume_writing()
            limiter.record_progress(self)

        def count_buffered_bytes(self) -> int:
            size = self.transport.get_write_buffer_size() + self._parser_buffer_size
            cycle, running_cycle = self.cycle, self._running_cycle or self.cycle
            if self.scope is not None and (cycle is None or cycle.scope is not self.scope):
                # `_parser_buffer_size` omits headers that arrived in the same chunk as the previous request.
                size += _estimate_request_size(self.scope) + (cycle is not None) * PARSE_CHUNK_SIZE
            if running_cycle is not None:
                running_size = _estimate_request_size(running_cycle.scope) + len(running_cycle.body)
                if not running_cycle.response_complete:
                    running_size = max(0, running_size - SMALL_REQUEST_SIZE)
                if self.is_waiting_for_app():
                    running_size //= RUNNING_REQUEST_DIVISOR
                size += running_size
            return size + sum(_estimate_request_size(queued.scope) + len(queued.body) for queued, _ in self.pipeline)

        def is_waiting_for_app(self) -> bool:
            cycle = self.cycle
            if cycle is None or cycle.response_complete or cycle.scope is not self.scope or self.pipeline:
                return False
            return (not cycle.more_body or bool(cycle.body)) and not self.transport.get_write_buffer_size()

        def is_pipeline_full(self) -> bool:
            return len(self.pipeline) >= MAX_PIPELINED_REQUESTS

        def has_unfinished_write(self) -> bool:
            """Whether the running request's response is partly written, or cannot start until the client reads."""
            cycle = self._running_cycle or self.cycle
            if cycle is None or cycle.response_complete:
                return False
            return cycle.response_started or self.flow.write_paused

        def _release_request(self) -> None:
            """uvicorn keeps the last request's headers for as long as the connection is idle."""
            self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
            self.url, self._received_bytes, self._parser_buffer_size = b"", 0, 0

        def _cancel_header_timer(self) -> None:
            if self._header_timer is not None:
                self._header_timer.cancel()
                self._header_timer = None

    return BoundedHttpProtocol


def _estimate_request_size(scope: Any) -> int:
    """Estimate the memory that a request uses, excluding its body."""
    target_size = 2 * (len(scope.get("raw_path", b"")) + len(scope.get("query_string", b"")))
    header_size = sum(len(name) + len(value) + HEADER_OVERHEAD for name, value in scope["headers"])
    return REQUEST_CYCLE_SIZE + target_size + header_size
