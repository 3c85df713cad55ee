"""Writing an HTTP response in chunks, with a deadline for each."""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence

from starlette.types import Message, Send

from gatepost.middleware.responses import Header

CHUNK_SIZE = 32 * 1024
"""An ASGI server buffers whatever one `send` is given, and waits for the client only before the next."""


class ResponseWriter:
    """Serializes writes. What a cancelled write leaves unsent is sent first by the next."""

    def __init__(self, send: Send, status: int, headers: Sequence[Header], write_timeout: float) -> None:
        self._send = send
        self._write_timeout = write_timeout
        self._start: Message | None = {"type": "http.response.start", "status": status, "headers": headers}
        self._unsent: deque[memoryview] = deque()
        self._lock = asyncio.Lock()
        self._has_failed = False

    async def write(self, parts: Iterable[bytes], *, is_last: bool = False) -> bool:
        """Return False, and send nothing more, once the client disconnects or reads nothing for `write_timeout`."""
        async with self._lock:
            if self._has_failed:
                return False
            self._unsent.extend(map(memoryview, parts))
            try:
                await self._flush(is_last)
            except OSError:  # the timeout, or a server that raises after a disconnect
                self._has_failed = True
                self._unsent.clear()
            return not self._has_failed

    async def _flush(self, is_last: bool) -> None:
        unsent, get_time = self._unsent, asyncio.get_running_loop().time
        async with asyncio.timeout(self._write_timeout) as deadline:
            if self._start is not None:
                await self._send(self._start)
                self._start = None
            while unsent:
                await self._send(
                    {"type": "http.response.body", "body": bytes(unsent[0][:CHUNK_SIZE]), "more_body": True}
                )
                if remainder := unsent.popleft()[CHUNK_SIZE:]:
                    unsent.appendleft(remainder)
                if unsent:
                    deadline.reschedule(get_time() + self._write_timeout)
            if is_last:  # empty, so that the request lasts until the server's buffer has drained
                await self._send({"type": "http.response.body", "body": b""})
