"""Writing to a child process so that a request can be withdrawn until the process is ready to read it."""

import asyncio
import os
import stat
import sys
from contextlib import suppress

from gatepost.gateway.client.pending import Json
from gatepost.utils.encoding import encode_json

MAX_BUFFERED_BYTES = 8 * 1024 * 1024
"""Unwritten bytes above which responses to the process's own requests are dropped."""
MIN_POLL_INTERVAL = 0.001
MAX_POLL_INTERVAL = 0.05


class StdinWriter:
    """A request is encoded and written only once the process has read everything before it.

    So a stalled process holds at most one unread request. The others wait in their callers' tasks.
    """

    def __init__(self, stream: asyncio.StreamWriter) -> None:
        self._stream = stream
        self._request_lock = asyncio.Lock()
        self._activity = asyncio.Event()
        self._is_stopped = False

    async def write_request(self, message: Json) -> bool:
        """Return whether `message` was written. If this is cancelled, none of it was."""
        async with self._request_lock:
            poll_interval = MIN_POLL_INTERVAL
            while self._is_writable() and self._has_unread_input():
                self._activity.clear()
                # No event loop can report that a pipe has become empty.
                with suppress(TimeoutError):
                    async with asyncio.timeout(poll_interval):
                        await self._activity.wait()
                poll_interval = min(2 * poll_interval, MAX_POLL_INTERVAL)
            return self._write(message)

    def write_control_message(self, message: Json) -> None:
        """Write a notification or a response ahead of the waiting requests."""
        # Notifications need no limit: there is at most one for each request that was written.
        if self._is_writable() and ("id" not in message or self._get_buffered_size() < MAX_BUFFERED_BYTES):
            self._write(message)

    def notify_output(self) -> None:
        """The process has written something, so it has probably read its input."""
        self._activity.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._activity.set()

    def _write(self, message: Json) -> bool:
        if not self._is_writable():
            return False
        with suppress(OSError, RuntimeError):  # the reader sees the same exit, and fails the call
            self._stream.write(encode_json(message) + b"\n")
        return True

    def _is_writable(self) -> bool:
        return not (self._is_stopped or self._stream.is_closing())

    def _get_buffered_size(self) -> int:
        return self._stream.transport.get_write_buffer_size()

    def _has_unread_input(self) -> bool:
        if self._get_buffered_size():
            return True
        if sys.platform == "linux":
            import fcntl
            import termios

            # asyncio gives the process a pipe, and uvloop a socket.
            channel = self._stream.get_extra_info("pipe") or self._stream.get_extra_info("socket")
            with suppress(OSError, ValueError):
                descriptor = -1 if channel is None else channel.fileno()
                request = termios.FIONREAD if stat.S_ISFIFO(os.fstat(descriptor).st_mode) else termios.TIOCOUTQ
                return any(fcntl.ioctl(descriptor, request, bytes(4)))
        return False
