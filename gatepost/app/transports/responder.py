"""Responding to one request: with JSON, or with an event stream once a message precedes the reply."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from starlette.types import Receive, Send

from gatepost.app.transports.response_writer import ResponseWriter
from gatepost.dispatch.admission import SMALL_REPLY_SIZE, Reservation
from gatepost.dispatch.batches import format_batch
from gatepost.middleware.disconnect import DisconnectWatcher
from gatepost.middleware.responses import JSON_CONTENT_TYPE, Header, send_empty, send_json
from gatepost.protocol.http_headers import AcceptedMediaTypes
from gatepost.protocol.replies import Reply
from gatepost.providers.scope import RequestScope
from gatepost.utils.encoding import encode_json

SMALL_EVENT_SIZE = 4 * 1024
"""A larger event is charged to the request while it waits for the client."""
_PING = b": ping\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),  # nginx would buffer the events
)


class Responder:
    __slots__ = (
        "_accepts_event_stream",
        "_accepts_json",
        "_is_stopped",
        "_keepalive",
        "_ping_task",
        "_ping_timer",
        "_receive",
        "_reservation",
        "_send",
        "_signal",
        "_stream",
        "_watcher",
        "_write_timeout",
        "headers",
    )

    def __init__(
        self,
        scope: RequestScope,
        reservation: Reservation,
        receive: Receive,
        send: Send,
        accepted: AcceptedMediaTypes,
        timeouts: tuple[float, float],
    ) -> None:
        """`timeouts` are `keepalive` and `write_timeout`."""
        self._signal, self._receive, self._send = scope.signal, receive, send
        self._reservation = reservation
        self._accepts_json, self._accepts_event_stream = accepted
        self._keepalive, self._write_timeout = timeouts
        self.headers: Sequence[Header] = ()
        self._is_stopped = False
        self._stream: ResponseWriter | None = None
        self._ping_timer: asyncio.TimerHandle | None = None
        self._ping_task: asyncio.Task[None] | None = None
        self._watcher: DisconnectWatcher | None = None
        scope.on_long_running = self._start_monitoring
        if scope.is_long_running:
            self._start_monitoring()

    async def send_message(self, message: dict[str, Any] | None) -> None:
        """Send a message before the reply; `None` only opens the stream. Waits for a slow reader."""
        if self._is_stopped:
            return
        event = _PING if message is None else b"".join(_format_event(encode_json(message)))
        reserved_size = len(event) if len(event) > SMALL_EVENT_SIZE else 0
        if reserved_size:
            self._reservation.reserve(reserved_size)
        try:
            if not await self._open_stream().write([event]):
                self._signal.cancel("The client disconnected, or read nothing for write_timeout")
        finally:
            self._reservation.unreserve(reserved_size)

    def stop(self) -> None:
        self._is_stopped = True
        if self._watcher is not None:
            self._watcher.close()
        if self._ping_timer is not None:
            self._ping_timer.cancel()

    def finish(self, reply: Reply | None) -> Awaitable[object]:
        """Send the reply; for a cancelled request, end the response without one."""
        if reply is not None and self._stream is None and (self._accepts_json or reply.status != 200):
            if len(reply.body) <= SMALL_REPLY_SIZE:
                return send_json(self._send, reply.status, reply.body, self.headers or reply.headers)
            return self._write_json(reply.status, [reply.body], self.headers or reply.headers)
        return (
            self._end_stream([] if reply is None else [reply])
            if self._accepts_event_stream
            else send_empty(self._send, 202)
        )

    def finish_batch(self, replies: Sequence[Reply]) -> Awaitable[object]:
        if self._stream is None and not replies:
            return send_empty(self._send, 202)
        if self._stream is None and self._accepts_json:
            return self._write_json(200, format_batch(replies), ())
        return self._end_stream(replies)

    def _write_json(self, status: int, parts: list[bytes], headers: Sequence[Header]) -> Awaitable[bool]:
        headers = [JSON_CONTENT_TYPE, (b"content-length", b"%d" % sum(map(len, parts))), *headers]
        return ResponseWriter(self._send, status, headers, self._write_timeout).write(parts, is_last=True)

    def _end_stream(self, replies: Sequence[Reply]) -> Awaitable[bool]:
        parts = [part for reply in replies for part in _format_event(reply.body)]
        is_small = sum(map(len, parts)) <= SMALL_REPLY_SIZE
        return self._open_stream().write([b"".join(parts)] if is_small else parts, is_last=True)

    def _open_stream(self) -> ResponseWriter:
        if self._stream is None:
            self._stream = ResponseWriter(self._send, 200, [*_STREAM_HEADERS, *self.headers], self._write_timeout)
        return self._stream

    def _start_monitoring(self) -> None:
        """For a slow request: detect a disconnect, and send pings so that no proxy times out."""
        self._reservation.finalize()
        if not self._is_stopped:
            self._watcher = DisconnectWatcher(self._receive, self._signal)
            self._watcher.start()
            if self._accepts_event_stream:
                self._ping_timer = asyncio.get_running_loop().call_later(self._keepalive, self._send_ping)

    def _send_ping(self) -> None:
        if self._ping_task is None or self._ping_task.done():
            self._ping_task = asyncio.create_task(self.send_message(None))
        self._ping_timer = asyncio.get_running_loop().call_later(self._keepalive, self._send_ping)


def _format_event(data: bytes) -> tuple[bytes, bytes, bytes]:
    return b"event: message\ndata: ", data, b"\n\n"
