"""Publish and subscribe by topic, within one process or across processes through Redis."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, override

from pydantic_core import from_json

from gatepost.utils.encoding import encode_json
from gatepost.utils.fair_share import FairSemaphore
from gatepost.utils.signals import get_process_id

if TYPE_CHECKING:
    from gatepost.storage.redis_connection import RedisConnection

logger = logging.getLogger("gatepost")

MAX_SMALL_MESSAGE_SIZE = 16 * 1024
LARGE_MESSAGE_BYTES_PER_SECOND = 16 * 1024 * 1024
"""Redis buffers each message for every subscriber, and disconnects one whose buffer overflows."""

Topic = tuple[str | int | None, ...]
"""The first two items identify the caller."""
Listener = Callable[[Any], object]


class MessageBus:
    """Delivers messages within one process."""

    def __init__(self) -> None:
        self._listeners: dict[Topic, dict[Listener, None]] = {}
        self._unavailable_reason: str | None = None

    @property
    def sender_id(self) -> str:
        """Unique to this bus in this process, also after a fork."""
        return f"{get_process_id()}:{id(self):x}"

    @property
    def unavailable_reason(self) -> str | None:
        """Why a message might not reach a listener in another process of this server."""
        return self._unavailable_reason

    def mark_unavailable(self, reason: str) -> None:
        """Record that the server has other processes, which this bus cannot reach."""
        self._unavailable_reason = reason

    def subscribe(self, topic: Topic, listener: Listener) -> None:
        self._listeners.setdefault(topic, {})[listener] = None

    def unsubscribe(self, topic: Topic, listener: Listener) -> None:
        del self._listeners[topic][listener]
        if not self._listeners[topic]:
            del self._listeners[topic]

    def deliver(self, topic: Topic, message: Any) -> bool:
        """Call this process's listeners, and return whether there were any."""
        listeners = list(self._listeners.get(topic, ()))
        for listener in listeners:
            listener(message)
        return bool(listeners)

    async def publish(self, topic: Topic, message: Any, *, has_one_listener: bool = False) -> None:
        """Send JSON data to the listeners of all processes. With `has_one_listener`, a local listener suffices."""
        if not (self.deliver(topic, message) and has_one_listener):
            await self.publish_remotely(topic, message)

    async def publish_remotely(self, topic: Topic, message: Any) -> None:
        """Send JSON data only to the listeners of other processes."""


class RedisMessageBus(MessageBus):
    """Every process receives every message on one channel, and delivers it if it has a listener for the topic."""

    def __init__(self, connection: RedisConnection, channel: str) -> None:
        super().__init__()
        self._connection, self._channel = connection, channel
        self._large_message_semaphore = FairSemaphore(1)
        connection.subscribe(channel, self._handle_message)

    @property
    @override
    def unavailable_reason(self) -> str | None:
        if self._connection.has_outage:
            return "Redis is unavailable, so the client's response might not reach this process"
        return None

    @override
    async def publish_remotely(self, topic: Topic, message: Any) -> None:
        data, caller = encode_json([self.sender_id, topic, message]), topic[:2]
        if is_large := len(data) > MAX_SMALL_MESSAGE_SIZE:
            await self._large_message_semaphore.acquire(caller)
        try:
            await self._connection.try_execute(lambda redis: redis.publish(self._channel, data))
        finally:
            if is_large:
                delay = len(data) / LARGE_MESSAGE_BYTES_PER_SECOND
                asyncio.get_running_loop().call_later(delay, self._large_message_semaphore.release, caller)

    def _handle_message(self, data: str) -> None:
        try:
            sender_id, topic, message = from_json(data)
            if sender_id != self.sender_id:
                self.deliver(tuple(topic), message)
        except Exception:
            logger.exception("A message from Redis could not be delivered")
