"""Streams of change events: `subscriptions/listen` on 2026, and a session's standalone stream on 2025."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import mcp_types as types
from mcp.server.subscriptions import SubscriptionBus
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import (
    SUBSCRIPTION_ID_META_KEY,
    ResourceUpdated,
    ServerEvent,
    event_matches,
    event_to_notification,
)

from gatepost.auth.identity import Identity
from gatepost.dispatch.session_streams import SessionStreams
from gatepost.handlers.catalog import Catalog
from gatepost.protocol.item_kinds import ITEM_KINDS
from gatepost.protocol.messages import RpcCall, SendMessage
from gatepost.protocol.results import create_unknown_resource_error
from gatepost.protocol.session_id import get_session_key
from gatepost.providers.scope import RequestScope
from gatepost.storage.message_bus import MessageBus
from gatepost.storage.session_store import SessionSettingsStore

logger = logging.getLogger("gatepost")

MAX_BACKLOG = 256
"""Distinct events that may wait for a slow reader before its stream is ended."""
MAX_SUBSCRIBED_LENGTH = 16 * 1024
"""Characters of URIs that one stream or session may subscribe to."""

_URI_SETTING_PREFIX = "uri "


class StreamEndedError(Exception):
    """The server has closed a stream normally. The client may open another."""


class Subscriptions:
    def __init__(
        self,
        bus: SubscriptionBus,
        message_bus: MessageBus,
        settings_store: SessionSettingsStore,
        catalog: Catalog,
        is_draining: Callable[[], bool],
    ) -> None:
        self.bus = bus
        self._message_bus, self._settings_store = message_bus, settings_store
        self._catalog = catalog
        self._is_draining = is_draining
        self._streams: set[RequestScope] = set()
        self._session_streams = SessionStreams(message_bus)

    async def serve_listen_stream(self, call: RpcCall, scope: RequestScope) -> dict[str, Any] | None:
        """Serve a 2026 stream. Returns its closing result, or `None` if it was cancelled."""
        if call.send_message is None:
            raise MCPError(
                types.INVALID_REQUEST, "subscriptions/listen requires a client that accepts text/event-stream"
            )
        event_filter = types.SubscriptionFilter.model_validate(call.params["notifications"], by_name=False)
        _check_total_length(event_filter.resource_subscriptions or [])
        uris = [uri for uri in event_filter.resource_subscriptions or () if self._check_access(uri, scope.identity)]
        kinds = ("toolsListChanged", "promptsListChanged", "resourcesListChanged")
        acknowledged: dict[str, Any] = {kind: True for kind in kinds if call.params["notifications"].get(kind)}
        acknowledged |= {"resourceSubscriptions": uris} if uris else {}
        meta, watched_uris = {SUBSCRIPTION_ID_META_KEY: call.id}, frozenset(uris)
        acknowledgement = {
            "jsonrpc": "2.0",
            "method": "notifications/subscriptions/acknowledged",
            "params": {"notifications": acknowledged, "_meta": meta},
        }
        await self._serve_stream(
            scope,
            call.send_message,
            acknowledgement,
            meta,
            lambda event: event_matches(event_filter, watched_uris, event),
        )
        return None if scope.is_cancelled else {"resultType": "complete", "_meta": meta}

    async def serve_session_stream(
        self, session_id: str | None, scope: RequestScope, send_message: SendMessage
    ) -> None:
        """Serve a 2025 stream: every list change, and updates of what the session has subscribed to."""
        session_key = get_session_key(scope.identity, session_id or "")
        settings: dict[str, str | None] = {}

        def apply_changes(changes: dict[str, str | None] | None) -> None:
            if changes is None:
                scope.abort(StreamEndedError())
            for name, value in (changes or {}).items():
                settings[name] = value
                if value is None and is_loaded:
                    del settings[name]

        def is_subscribed(event: ServerEvent) -> bool:
            return not isinstance(event, ResourceUpdated) or settings.get(_URI_SETTING_PREFIX + event.uri) is not None

        # Streams with no session id may belong to different clients, so each gets every event.
        registration = (
            self._session_streams.register(session_key, lambda: scope.abort(StreamEndedError()))
            if session_id
            else nullcontext(lambda: True)
        )
        is_loaded = False
        self._message_bus.subscribe(session_key, apply_changes)
        try:
            # Changes that arrived during the load are newer.
            settings.update(await self._settings_store.get_settings(session_key) | settings)
            is_loaded = True
            async with registration as is_active:
                await self._serve_stream(
                    scope, send_message, None, {}, lambda event: is_subscribed(event) and is_active()
                )
        finally:
            self._message_bus.unsubscribe(session_key, apply_changes)

    async def update_subscription(self, call: RpcCall, identity: Identity | None) -> None:
        """`resources/subscribe` and `resources/unsubscribe`."""
        if not call.session_id:
            raise MCPError(types.INVALID_REQUEST, "resources/subscribe requires the Mcp-Session-Id from initialize")
        session_key, uri = get_session_key(identity, call.session_id), call.params["uri"]
        is_subscribing = call.method == "resources/subscribe"
        if is_subscribing:
            if not self._check_access(uri, identity):
                raise create_unknown_resource_error(uri, call.version)
            _check_total_length(
                list({*await self._settings_store.get_settings(session_key), _URI_SETTING_PREFIX + uri})
            )
        changes = {_URI_SETTING_PREFIX + uri: "" if is_subscribing else None}
        await self._settings_store.update_settings(session_key, changes)
        await self._message_bus.publish(session_key, changes)

    async def publish_after_commit(self, events: Iterable[ServerEvent]) -> None:
        """The request has committed, so a failure of the bus must not fail it."""
        try:
            for event in events:
                await self.bus.publish(event)
        except Exception:
            logger.exception("An event could not be published")

    async def publish_list_changes(self, kinds: Iterable[str]) -> None:
        await self.publish_after_commit(dict.fromkeys(ITEM_KINDS[kind].list_changed_event for kind in kinds))

    def end_streams(self) -> None:
        """Called when the server starts to drain, since a stream never ends by itself."""
        for scope in self._streams:
            scope.abort(StreamEndedError())

    def _check_access(self, uri: str, identity: Identity | None) -> bool:
        """Whether the caller can see the resource. Raises `AuthError` if a scope is missing."""
        match = self._catalog.find_resource(uri, identity, self._catalog.shared_registries)
        if match:
            self._catalog.require_scopes(match[0], identity)
            match[0].watch_resource(uri, identity)
        return match is not None

    async def _serve_stream(
        self,
        scope: RequestScope,
        send_message: SendMessage,
        acknowledgement: dict[str, Any] | None,
        meta: dict[str, Any],
        is_subscribed: Callable[[ServerEvent], bool],
    ) -> None:
        backlog: dict[ServerEvent, None] = {}  # an ordered set: a repeated event adds no information
        has_backlog, identity = asyncio.Event(), scope.identity

        def enqueue_event(event: ServerEvent) -> None:
            if is_subscribed(event) and (
                not isinstance(event, ResourceUpdated) or self._catalog.is_readable(event.uri, identity)
            ):
                if len(backlog) >= MAX_BACKLOG:
                    return scope.abort(StreamEndedError())
                backlog[event] = None
                has_backlog.set()

        async def forward_events() -> None:
            await send_message(acknowledgement)
            while await has_backlog.wait():
                del backlog[event := next(iter(backlog))]
                if not backlog:
                    has_backlog.clear()
                message = event_to_notification(event, meta).model_dump(by_alias=True, exclude_none=True)
                await send_message({"jsonrpc": "2.0", **message})

        expiry_timer = None
        if identity is not None and identity.expires_at is not None:
            remaining_time = min(identity.expires_at - time.time(), 365 * 24 * 3600)
            expiry_timer = asyncio.get_running_loop().call_later(remaining_time, scope.abort, StreamEndedError())
        unsubscribe = self.bus.subscribe(enqueue_event)
        self._streams.add(scope)
        if self._is_draining():
            scope.abort(StreamEndedError())
        try:
            await scope.run(forward_events())
        except Exception:
            if not scope.signal.cancelled:
                raise
        finally:
            unsubscribe()
            self._streams.discard(scope)
            if expiry_timer is not None:
                expiry_timer.cancel()
            await scope.close()


def _check_total_length(uris: list[str]) -> None:
    if sum(len(uri) + 1 for uri in uris) > MAX_SUBSCRIBED_LENGTH:
        raise MCPError(types.INVALID_PARAMS, f"Subscribed URIs must total at most {MAX_SUBSCRIBED_LENGTH} characters")
