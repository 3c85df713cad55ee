"""Choosing the one stream of a 2025 session on which its events are sent."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from gatepost.storage.message_bus import MessageBus, Topic


class SessionStreams:
    """The newest stream is the active one. In one process, the next newest takes over when it closes.

    A stream in another process is ended instead: if the newer one's process died, it would never be notified.
    """

    def __init__(self, message_bus: MessageBus) -> None:
        self._message_bus = message_bus
        self._streams: dict[Topic, dict[object, None]] = {}

    @asynccontextmanager
    async def register(self, session: Topic, end_stream: Callable[[], None]) -> AsyncIterator[Callable[[], bool]]:
        """Yield a function that returns whether this stream is the active one."""
        topic, opened_at, stream = (*session, "stream"), time.time(), object()
        sender_id = self._message_bus.sender_id

        def handle_opening(opening: tuple[float, str]) -> None:
            if opening[1] != sender_id and tuple(opening) > (opened_at, sender_id):
                end_stream()

        streams = self._streams.setdefault(session, {})
        streams[stream] = None
        self._message_bus.subscribe(topic, handle_opening)
        try:
            await self._message_bus.publish_remotely(topic, (opened_at, sender_id))
            yield lambda: next(reversed(streams)) is stream
        finally:
            self._message_bus.unsubscribe(topic, handle_opening)
            del streams[stream]
            if not streams:
                del self._streams[session]
