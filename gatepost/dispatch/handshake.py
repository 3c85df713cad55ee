"""The methods that have no handler of the user's, such as `initialize`. The SDK's server handles them."""

from dataclasses import dataclass
from typing import Any, cast

import mcp_types as types
from mcp.server import Server as SdkServer
from mcp.server import ServerRequestContext
from mcp.server.connection import Connection
from mcp.server.runner import serve_one
from pydantic_core import to_json

from gatepost.auth.identity import Identity
from gatepost.dispatch.sessions import Sessions
from gatepost.dispatch.subscriptions import Subscriptions
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer
from gatepost.protocol.versions import STATELESS_VERSIONS


@dataclass
class _CallContext:
    """The call, and as much of the SDK's `DispatchContext` as methods that send nothing need."""

    call: RpcCall
    identity: Identity | None
    request_id: int = 0
    message_metadata: None = None


_SdkContext = ServerRequestContext[_CallContext]


class HandshakeServer(SdkServer[_CallContext]):
    def __init__(
        self,
        description: dict[str, Any],
        serializer: ResultSerializer,
        sessions: Sessions,
        subscriptions: Subscriptions | None,
        cache_ttl: float,
    ) -> None:
        """`description` has the server's name, version, title, icons and instructions."""
        super().__init__(**description)
        self._serializer, self._sessions, self._subscriptions = serializer, sessions, subscriptions
        self._cache_ttl = cache_ttl
        self.middleware.clear()
        self.add_request_handler("server/discover", types.RequestParams, self._discover)
        self.add_request_handler("logging/setLevel", types.SetLevelRequestParams, self._set_log_level)
        if subscriptions is not None:
            self.add_request_handler("resources/subscribe", types.SubscribeRequestParams, self._update_subscription)
            self.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, self._update_subscription)

    def get_capabilities(self, *args: Any, **options: Any) -> types.ServerCapabilities:
        lists = {"listChanged": self._subscriptions is not None}
        resources = {**lists, "subscribe": self._subscriptions is not None}
        return types.ServerCapabilities.model_validate(
            {"tools": lists, "prompts": lists, "resources": resources, "logging": {}, "completions": {}}
        )

    async def handle_call(self, call: RpcCall, identity: Identity | None) -> bytes:
        context, connection = _CallContext(call, identity), Connection.from_envelope(call.version.name, None, None)
        result = await serve_one(
            self, cast(Any, context), call.method, call.params, connection=connection, lifespan_state=context
        )
        return to_json(result)

    async def _discover(self, ctx: _SdkContext, params: types.RequestParams) -> types.DiscoverResult:
        return types.DiscoverResult(
            supported_versions=list(STATELESS_VERSIONS),
            capabilities=self.get_capabilities(),
            instructions=self.instructions,
            **self._serializer.get_cache_hints(self._cache_ttl, ctx.lifespan_context.call.version),
        )

    async def _set_log_level(self, ctx: _SdkContext, params: types.SetLevelRequestParams) -> None:
        if session_id := ctx.lifespan_context.call.session_id:
            await self._sessions.set_log_level(ctx.lifespan_context.identity, session_id, params.level)

    async def _update_subscription(self, ctx: _SdkContext, params: types.RequestParams) -> None:
        assert self._subscriptions is not None
        await self._subscriptions.update_subscription(ctx.lifespan_context.call, ctx.lifespan_context.identity)
