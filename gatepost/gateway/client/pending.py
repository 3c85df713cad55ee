"""A request to an upstream that awaits its reply, and the notifications that belong to it."""

import asyncio
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from gatepost.gateway.client.errors import UPSTREAM_ERRORS
from gatepost.protocol.parsed_size import estimate_parsed_size
from gatepost.providers.errors import ToolError
from gatepost.utils.task_set import TaskSet

Json = dict[str, Any]
Headers = Mapping[str, str]

MAX_QUEUED_BYTES = 1024 * 1024
"""The size of the notifications that may be queued for one slow client. Further ones are dropped."""


class RequestListener(Protocol):
    """The caller's side of one request."""

    caller_key: Hashable

    async def handle_notification(self, method: str, params: Json) -> None: ...
    async def send_client_request(self, method: str, params: Json) -> Json: ...

    def reserve_memory(self, byte_count: int) -> None:
        """Charge memory for the reply to the caller. A `ToolError` fails only this request."""

    def mark_sent(self) -> None:
        """The request may have reached the upstream."""


class PendingRequest:
    def __init__(self, request_id: int, headers: Headers, listener: RequestListener | None) -> None:
        self.id, self.headers, self.listener = request_id, headers, listener
        self.reply: asyncio.Future[Json | ToolError] = asyncio.get_running_loop().create_future()
        self.is_sent = False
        """Whether any of the request may have reached the upstream."""
        self.tasks = TaskSet(UPSTREAM_ERRORS)
        self.input_requests: dict[Any, asyncio.Task[None]] = {}
        self.delivery_task: asyncio.Task[None] | None = None
        self._notifications: deque[tuple[str, Json, int]] = deque()
        self._queued_size = 0
        self._buffered_size = self._reserved_size = self._largest_message_size = 0

    def reserve_buffer(self, byte_count: int) -> None:
        """Count a chunk that the transport buffers. A stream's events reuse one reservation. Raises `ToolError`."""
        self._buffered_size += byte_count
        if self.listener is not None and self._buffered_size > self._reserved_size and not self.reply.done():
            self.listener.reserve_memory(self._buffered_size - self._reserved_size)
            self._reserved_size = self._buffered_size

    def clear_buffer(self) -> None:
        self._buffered_size = 0

    def try_reserve_parsed_memory(self, data: bytes | str) -> bool:
        """Return whether `data` may be parsed. If not, the request has failed."""
        # Messages reuse one reservation too, or a long call's progress would exhaust the budget.
        if self.listener is not None and (size := estimate_parsed_size(data)) > self._largest_message_size:
            try:
                self.listener.reserve_memory(size - self._largest_message_size)
            except ToolError as error:
                self.set_reply(error.with_traceback(None))  # the traceback would keep `data` alive
                return False
            self._largest_message_size = size
        return True

    def set_reply(self, outcome: Json | ToolError) -> None:
        if not self.reply.done():
            self.reply.set_result(outcome)

    def queue_notification(self, method: str, params: Json, size: int) -> None:
        """Deliver in order, in a task, so that a slow client does not block the session's other callers."""
        if self.listener is not None and self._queued_size < MAX_QUEUED_BYTES:
            self._notifications.append((method, params, size))
            self._queued_size += size
            self.delivery_task = self.delivery_task or self.tasks.spawn(self._deliver_notifications(self.listener))

    async def _deliver_notifications(self, listener: RequestListener) -> None:
        while self._notifications:
            method, params, size = self._notifications.popleft()
            self._queued_size -= size
            await listener.handle_notification(method, params)
        self.delivery_task = None
