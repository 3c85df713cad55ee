"""A `Context` for unit tests, which needs no server."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self

from mcp.shared.subscriptions import ServerEvent

from gatepost.auth.identity import Identity
from gatepost.providers.client_channel import NullClientChannel
from gatepost.providers.context import RequestContext
from gatepost.providers.definition import Provider, build_bindings
from gatepost.providers.lifespan import get_lifespan_bindings
from gatepost.providers.outcome import log_teardown_errors
from gatepost.providers.request import RequestInfo
from gatepost.providers.scope import RequestScope, ScopeEnvironment
from gatepost.providers.signal import CancelSignal


class _TestChannel(NullClientChannel):
    def publish(self, event: ServerEvent) -> None:
        """Discard `event`, since a unit test has no subscribers."""


class _LoopIndependentScope(RequestScope):
    """Caches no event loop, since a sync test may use one context in several `asyncio.run` calls."""

    def _attach_to_loop(self) -> asyncio.AbstractEventLoop:
        loop, self._loop = super()._attach_to_loop(), None
        return loop


class ToolContext(RequestContext):
    """A `Context` that is also an async context manager, whose exit tears down its providers."""

    def __init__(self, scope: RequestScope, lifespan_scope: RequestScope) -> None:
        super().__init__(scope)
        self._lifespan_scope = lifespan_scope
        scope.allows_generators = lifespan_scope.allows_generators = False

    async def __aenter__(self) -> Self:
        self._scope.allows_generators = self._lifespan_scope.allows_generators = True
        return self

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            outcome = await self._scope.close(error)
        finally:
            lifespan_outcome = await self._lifespan_scope.close()
        if errors := outcome.new_errors + lifespan_outcome.errors:
            first_error, *other_errors = errors
            log_teardown_errors(other_errors)
            raise first_error


def tool_context(
    *,
    providers: Iterable[Provider[Any]] = (),
    identity: Identity | None = None,
    signal: CancelSignal | None = None,
    request: RequestInfo | None = None,
) -> ToolContext:
    """Create a context for calling handlers and providers directly, without a server.

    Generator providers require `async with tool_context(...) as ctx`. They commit if the block succeeds, and roll
    back if it raises. `@lifespan` values start on first use, and stop when the block exits. Notifications are
    discarded, and `elicit`, `sample` and `roots` raise `RuntimeError`; test those with `connect`.

    Args:
        providers: The providers and lifespan values that the code under test may use, or overrides of them.
        identity: The caller, for `ctx.identity` and `use_auth`. By default the request is not authenticated.
        signal: The value of `ctx.signal`. Cancel it to simulate a cancelled request.
        request: The value of `ctx.request`. Defaults to `RequestInfo()`.

    Returns:
        A `Context` that is also an async context manager.

    Raises:
        TypeError: An item of `providers` is not a provider.
        ValueError: A provider is listed twice.
    """
    bindings = build_bindings(providers)
    channel = _TestChannel()
    lifespan_scope = _LoopIndependentScope(ScopeEnvironment(get_lifespan_bindings(bindings)), channel=channel)
    scope = _LoopIndependentScope(
        ScopeEnvironment(bindings, lifespan_scope.resolve),
        identity,
        channel=channel,
        create_request_info=lambda: request or RequestInfo(),
        signal=signal,
    )
    return ToolContext(scope, lifespan_scope)
