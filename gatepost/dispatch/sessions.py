"""The state of 2025 sessions, and routing their notifications and responses to the process that runs the call."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gatepost.auth.identity import Identity
from gatepost.protocol.messages import parse_cancellation
from gatepost.protocol.session_id import get_session_key
from gatepost.providers.errors import ToolError
from gatepost.providers.scope import RequestScope
from gatepost.storage.message_bus import MessageBus, Topic
from gatepost.storage.session_store import SessionSettingsStore


class Sessions:
    def __init__(self, message_bus: MessageBus, settings_store: SessionSettingsStore) -> None:
        self._message_bus, self._settings_store = message_bus, settings_store

    async def get_log_level(self, identity: Identity | None, session_id: str) -> Any:
        return (await self._settings_store.get_settings(get_session_key(identity, session_id))).get("level", "debug")

    async def set_log_level(self, identity: Identity | None, session_id: str, level: str) -> None:
        await self._settings_store.update_settings(get_session_key(identity, session_id), {"level": level})

    async def end_session(self, identity: Identity | None, session_id: str) -> None:
        """Delete the session's settings, and end its streams."""
        key = get_session_key(identity, session_id)
        await self._settings_store.update_settings(key, dict.fromkeys(await self._settings_store.get_settings(key)))
        await self._message_bus.publish(key, None)

    async def route_message(self, message: dict[str, Any], identity: Identity | None, session_id: str | None) -> None:
        """Deliver a cancellation, or a response to an input request, to the call that it concerns."""
        if not session_id:
            return
        key = get_session_key(identity, session_id)
        if "method" not in message and isinstance(message["id"], str):
            await self._message_bus.publish((*key, "response", message["id"]), message, has_one_listener=True)
        elif cancellation := parse_cancellation(message):
            request_id, reason = cancellation
            await self._message_bus.publish((*key, "cancel", request_id), reason)

    def watch_cancellation(self, scope: RequestScope, session_id: str, request_id: int | str) -> Topic:
        """Cancel `scope` when its client cancels the request. Pass the result to `unwatch_cancellation`."""
        topic = (*get_session_key(scope.identity, session_id), "cancel", request_id)
        self._message_bus.subscribe(topic, scope.signal.cancel)
        return topic

    def unwatch_cancellation(self, scope: RequestScope, topic: Topic) -> None:
        self._message_bus.unsubscribe(topic, scope.signal.cancel)

    @contextmanager
    def expect_response(
        self, identity: Identity | None, session_id: str, request_id: str
    ) -> Iterator[asyncio.Future[dict[str, Any]]]:
        """Yield a future for the client's response to the input request `request_id`."""
        if reason := self._message_bus.unavailable_reason:
            raise ToolError(f"Input cannot be requested from this client: {reason}")
        topic = (*get_session_key(identity, session_id), "response", request_id)
        response: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()

        def receive_response(message: dict[str, Any]) -> None:
            if not response.done():
                response.set_result(message)

        self._message_bus.subscribe(topic, receive_response)
        try:
            yield response
        finally:
            self._message_bus.unsubscribe(topic, receive_response)
