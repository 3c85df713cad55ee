"""Detecting a client disconnect while the app is not awaiting `receive`."""

import asyncio

from starlette.types import Message, Receive

from gatepost.providers.signal import CancelSignal
from gatepost.utils.cancellation import wake_waiter


class DisconnectWatcher:
    """Wraps `receive`. After `start`, a task reads one message ahead of the app."""

    __slots__ = (
        "_app_is_reading",
        "_consumed",
        "_is_disconnected",
        "_is_requested",
        "_is_stopped",
        "_queue",
        "_receive",
        "_signal",
        "_task",
    )

    def __init__(self, receive: Receive, signal: CancelSignal) -> None:
        self._receive = receive
        self._signal = signal
        self._task: asyncio.Task[None] | None = None
        self._is_requested = self._is_stopped = self._app_is_reading = self._is_disconnected = False

    async def receive(self) -> Message:
        if self._task is None:
            self._app_is_reading = True
            try:
                return self._check_disconnect(await self._receive())
            finally:
                self._app_is_reading = False
                if self._is_requested:
                    self.start()
        if self._is_disconnected and self._queue.empty():
            return {"type": "http.disconnect"}
        message = await self._queue.get()
        wake_waiter(self._consumed)
        return message

    def start(self) -> None:
        self._is_requested = True
        # A server's `receive` does not support concurrent calls.
        if self._task is None and not (self._app_is_reading or self._is_stopped or self._is_disconnected):
            self._queue: asyncio.Queue[Message] = asyncio.Queue()
            self._task = asyncio.create_task(self._read_ahead())

    def mark_response_sent(self) -> None:
        """Ignore later disconnects: ASGI servers also report one when the response is complete."""
        self._is_stopped = True

    def close(self) -> None:
        self._is_stopped = True
        if self._task is not None:
            self._task.cancel()

    async def _read_ahead(self) -> None:
        has_body = False
        while not self._is_disconnected:
            try:
                message = await self._receive()
            except Exception:  # the connection or an outer middleware has aborted the request
                message = {"type": "http.disconnect"}
            self._consumed = asyncio.get_running_loop().create_future()
            self._queue.put_nowait(self._check_disconnect(message))
            # Apply backpressure to an upload that the app has not read. Some middleware also replays the body
            # indefinitely, which must not cause a busy loop.
            if message.get("more_body") or has_body:
                await self._consumed
            has_body = not message.get("more_body")

    def _check_disconnect(self, message: Message) -> Message:
        if message["type"] == "http.disconnect":
            self._is_disconnected = True
            if not self._is_stopped:
                self._signal.cancel("The client disconnected")
        return message
