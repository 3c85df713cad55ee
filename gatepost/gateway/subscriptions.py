"""Subscribing at an upstream to the resources to which the gateway's clients have subscribed."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from gatepost.auth.identity import Identity, get_caller_key
from gatepost.gateway.client.errors import UPSTREAM_ERRORS, UpstreamError
from gatepost.gateway.client.pending import Headers
from gatepost.gateway.client.session import Session
from gatepost.gateway.connection import UpstreamConnection
from gatepost.utils.cache import BoundedCache
from gatepost.utils.task_set import TaskSet

MAX_WATCHED_URIS = 1000
MAX_WATCHED_BYTES = 16 * 1024 * 1024
"""For all pairs of a caller and a URI."""
WATCH_OVERHEAD_BYTES = 512
SUBSCRIBE_TIMEOUT = 10.0
RESUBSCRIBE_DELAY = 1.0


class UpstreamSubscriptions:
    """The events themselves arrive at the session's `on_event`."""

    def __init__(self) -> None:
        self._watcher_counts: Counter[str] = Counter()
        """The number of callers who watch each URI."""
        self._watches: BoundedCache[tuple[Hashable, str], bool] = BoundedCache(MAX_WATCHED_BYTES)
        self._uri_added = asyncio.Event()

    def watch_resource(self, uri: str, identity: Identity | None) -> None:
        """Above the limit, evict the oldest URI of the caller who watches the most."""
        caller_key = get_caller_key(identity)
        if self._watches.get((caller_key, uri)):
            return
        if uri not in self._watcher_counts:
            self._uri_added.set()
        self._watcher_counts[uri] += 1
        for _, evicted_uri in self._watches.put(
            (caller_key, uri), True, owner=caller_key, size=len(uri) + WATCH_OVERHEAD_BYTES
        ):
            self._release_uri(evicted_uri)
        while len(self._watcher_counts) > MAX_WATCHED_URIS:
            self._release_uri(self._watches.evict_entry()[1])

    def _release_uri(self, uri: str) -> None:
        self._watcher_counts[uri] -= 1
        if not self._watcher_counts[uri]:
            del self._watcher_counts[uri]

    def get_uris_by_priority(self) -> list[str]:
        """Return the URIs, sorted so that every prefix of the list gives each caller an equal share of its length."""
        totals: Counter[Hashable] = Counter()
        ranked_uris = []
        for caller_key, (_, uri), _ in reversed(list(self._watches)):
            totals[caller_key] += len(uri)
            ranked_uris.append((totals[caller_key], uri))
        return list(dict.fromkeys(uri for _, uri in sorted(ranked_uris)))

    async def run(self, connection: UpstreamConnection) -> None:
        while True:
            with suppress(UpstreamError, MCPError, TimeoutError):
                await connection.run_in_session(None, self._subscribe_in_session)
            await asyncio.sleep(RESUBSCRIBE_DELAY)

    async def _subscribe_in_session(self, session: Session, headers: Headers) -> None:
        subscribed_uris: set[str] = set()
        while not session.ended.is_set():
            self._uri_added.clear()
            tasks = TaskSet(UPSTREAM_ERRORS)
            try:
                end_conditions: list[asyncio.Task[Any]] = [
                    tasks.spawn(self._uri_added.wait()),
                    tasks.spawn(session.ended.wait()),
                ]
                if session.version.has_sessions:
                    watched_uris = set(self._watcher_counts)
                    for method, uris in (
                        ("unsubscribe", subscribed_uris - watched_uris),
                        ("subscribe", watched_uris - subscribed_uris),
                    ):
                        for uri in uris:
                            with suppress(MCPError):
                                async with asyncio.timeout(SUBSCRIBE_TIMEOUT):
                                    await session.request(f"resources/{method}", {"uri": uri}, headers)
                    subscribed_uris = watched_uris
                elif any(
                    isinstance(capability, dict) and any(capability.values())
                    for capability in session.capabilities.values()
                ):
                    end_conditions.append(tasks.spawn(self._listen_for_events(session, headers)))
                await asyncio.wait(end_conditions, return_when=asyncio.FIRST_COMPLETED)
                if not self._uri_added.is_set():
                    return
            finally:
                await tasks.close()

    async def _listen_for_events(self, session: Session, headers: Headers) -> None:
        list_filters = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        uris = self.get_uris_by_priority()
        while True:
            try:
                params = {"notifications": {**list_filters, "resourceSubscriptions": uris}}
                await session.request("subscriptions/listen", params, headers)
                return
            except MCPError as error:
                if error.code != INVALID_PARAMS or not uris:
                    raise
                # One caller's URIs may exceed the upstream's own limit, which must not stop other callers' events.
                uris = uris[: len(uris) * 3 // 4]
