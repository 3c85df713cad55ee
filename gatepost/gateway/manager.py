"""Assembling, starting and stopping the upstreams of one server."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial

from mcp.shared.subscriptions import ResourceUpdated, ServerEvent

from gatepost.app.upstreams import GatewayDependencies
from gatepost.gateway.catalog_cache import CatalogCache, CatalogCacheEntry
from gatepost.gateway.client.errors import UPSTREAM_ERRORS
from gatepost.gateway.client.http import create_upstream_client
from gatepost.gateway.connection import UpstreamConnection
from gatepost.gateway.forwarding import RelayedCall
from gatepost.gateway.handlers import ProxyServices
from gatepost.gateway.listing import UpstreamRegistry
from gatepost.gateway.options import UpstreamOptions
from gatepost.gateway.subscriptions import UpstreamSubscriptions
from gatepost.gateway.suspended_calls import SuspendedCalls
from gatepost.handlers.registry import HandlerRegistry
from gatepost.providers.scope import RequestScope
from gatepost.utils.task_set import FairTaskSet, TaskSet

MAX_BACKGROUND_MESSAGES = 1000
MESSAGE_GRACE_PERIOD = 0.5


class UpstreamManager:
    def __init__(self, upstreams: Sequence[UpstreamOptions], dependencies: GatewayDependencies) -> None:
        for name, count in Counter(upstream.name for upstream in upstreams).items():
            if count > 1:
                raise ValueError(f"Two upstreams have the name {name!r}")
        self._sources = [_UpstreamSource(upstream, dependencies) for upstream in upstreams]
        for source in self._sources:
            dependencies.catalog.add_source(source)

    async def run(self) -> AsyncIterator[None]:
        """A lifespan resolver. Startup waits for no upstream, and each upstream stops independently of the others."""
        stacks = {source: AsyncExitStack() for source in self._sources}
        try:
            for source, stack in stacks.items():
                source.start(stack)
            yield
        finally:
            results = await asyncio.gather(*(stack.aclose() for stack in stacks.values()), return_exceptions=True)
            if errors := [result for result in results if isinstance(result, BaseException)]:
                raise errors[0] if len(errors) == 1 else BaseExceptionGroup("Several upstreams failed to stop", errors)


class _UpstreamSource:
    """One upstream in the catalog. A server can be restarted, so each start creates new components."""

    def __init__(self, upstream: UpstreamOptions, dependencies: GatewayDependencies) -> None:
        self.prefix = upstream.full_prefix
        self._upstream, self._dependencies = upstream, dependencies
        self._empty_registry = HandlerRegistry(f"upstream {upstream.name!r}")
        self._cache: CatalogCache | None = None

    @property
    def shared_registry(self) -> HandlerRegistry:
        return self._empty_registry if self._cache is None else self._cache.shared_registry

    def get_catalog_entry(self, scope: RequestScope, is_list: bool) -> CatalogCacheEntry:
        if self._cache is None:
            raise RuntimeError("Upstreams require a running server; use `async with server:`")
        return self._cache.get_entry(scope, is_list)

    def start(self, stack: AsyncExitStack) -> None:
        """Start the upstream, and push onto `stack` the callbacks that stop it."""
        upstream, dependencies, publisher = self._upstream, self._dependencies, self._dependencies.publisher
        message_tasks, loop_tasks = FairTaskSet(MAX_BACKGROUND_MESSAGES, UPSTREAM_ERRORS), TaskSet(UPSTREAM_ERRORS)
        client = create_upstream_client(upstream.url) if upstream.url else None
        if client is not None:
            stack.push_async_callback(client.aclose)
        stack.push_async_callback(message_tasks.close, MESSAGE_GRACE_PERIOD)

        connection = UpstreamConnection(upstream, client, message_tasks, partial(self._handle_event, message_tasks))
        suspended_calls = SuspendedCalls(
            upstream.name, dependencies.message_bus, upstream.timeout or dependencies.default_timeout
        )
        subscriptions = UpstreamSubscriptions()
        is_public = dependencies.serializer.is_public and not upstream.has_per_user_credentials
        services = ProxyServices(
            partial(RelayedCall, upstream, connection, suspended_calls, is_public),
            subscriptions.watch_resource,
            dependencies.serializer,
        )
        cache = self._cache = CatalogCache(
            upstream, connection, partial(UpstreamRegistry, upstream, services), dependencies.catalog, publisher
        )
        for component in (connection, cache, suspended_calls, loop_tasks):
            stack.push_async_callback(component.close)
        stack.callback(self._detach_cache)

        if not upstream.has_per_user_credentials:
            loop_tasks.spawn(cache.run_refresh_loop(cache.create_shared_entry()))
            if publisher is not None:
                loop_tasks.spawn(subscriptions.run(connection))

    def _detach_cache(self) -> None:
        self._cache = None

    def _handle_event(self, tasks: TaskSet, event: ServerEvent | None) -> None:
        if (cache := self._cache) is None:
            return
        if not isinstance(event, ResourceUpdated):
            cache.mark_stale()
        elif (publisher := self._dependencies.publisher) is not None and cache.shared_registry.find_resource(event.uri):
            tasks.spawn(publisher.publish_after_commit([event]))
