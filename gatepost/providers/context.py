"""The `ctx` that handlers and resolvers receive."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Never

import mcp_types as types
from mcp.shared.subscriptions import ServerEvent
from pydantic import BaseModel

from gatepost.auth.errors import AuthError
from gatepost.auth.identity import Identity
from gatepost.providers.client_channel import ElicitationResponse
from gatepost.providers.request import RequestInfo
from gatepost.providers.signal import CancelSignal

if TYPE_CHECKING:
    from gatepost.providers.resolution import Resolution
    from gatepost.providers.scope import RequestScope

_CONTEXT_HINT = (
    "Use the ctx parameter of a handler or resolver (annotated gatepost.Context); in a test, "
    "gatepost.testing.tool_context(providers=[...], identity=...); in a REST route, "
    "gatepost.middleware.get_context(request.scope); in an MCPServer handler, gatepost.sdk.current_context()"
)

_ATTRIBUTE_HINTS = {
    **{level: f'await ctx.log("{level}", ...)' for level in ("debug", "info", "warning", "error")},
    "report_progress": "await ctx.progress(...)",
    "list_roots": "await ctx.roots()",
    "request_id": "ctx.request.id",
    "lifespan_context": "await value.use(ctx) on a @lifespan value",
    "request_context": "ctx.request, or await value.use(ctx) on a @lifespan value",
}
"""The equivalents of the attributes of the SDK's and FastMCP's contexts."""


class Context:
    """The current request: its caller, its metadata, its cancellation signal and the channel to its client.

    A handler receives it in a parameter annotated `Context`, and a resolver as its argument. Pass it to `Provider.use`
    and `use_auth`. It cannot be constructed directly; in tests, use `gatepost.testing.tool_context`.

    `elicit`, `sample` and `roots` send input requests. For a 2026 client, that makes the call a multi-round-trip
    request: it ends with `input_required`, its providers roll back, and the handler runs again from the start once
    the client has responded. For a 2025 client, the handler waits for the response.
    """

    __slots__ = ("_owner", "_scope")

    # A marker for annotations, since `is` fails for the class from a second imported copy of the package.
    gatepost_context = True

    _scope: RequestScope
    _owner: Resolution | None

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise TypeError(f"Context cannot be constructed directly. {_CONTEXT_HINT}")

    @property
    def request(self) -> RequestInfo:
        """The request's ID, protocol version, `_meta` and client information."""
        return self._scope.request

    @property
    def identity(self) -> Identity | None:
        """The verified caller, or `None` if the request is not authenticated. See also `use_auth`."""
        return self._scope.identity

    @property
    def signal(self) -> CancelSignal:
        """The signal that is cancelled by a client's cancellation, a disconnect, a timeout or a shutdown."""
        return self._scope.signal

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        """Send a progress notification, if the request has a progress token.

        Args:
            progress: The amount of work completed. The protocol requires it to increase with each notification.
            total: The total amount of work, if it is known.
            message: A human-readable description of the current step.
        """
        await self._scope.channel.send_progress(_omit_none(progress=progress, total=total, message=message))

    async def log(self, level: types.LoggingLevel, data: Any, logger: str | None = None) -> None:
        """Send a log message to the client, if `level` is at or above the level that the client chose.

        Args:
            level: `debug`, `info`, `notice`, `warning`, `error`, `critical`, `alert` or `emergency`.
            data: The message, as a string or any other JSON-serializable value.
            logger: The logger name that the client sees.

        Raises:
            ValueError: `level` is not one of those values.
        """
        await self._scope.channel.send_log(level, {"data": data, **_omit_none(logger=logger)})

    def publish(self, event: ServerEvent) -> None:
        """Notify subscribers after this call has committed. If the call fails, `event` is discarded.

        Args:
            event: The SDK's `ResourceUpdated`, `ToolsListChanged`, `PromptsListChanged` or `ResourcesListChanged`.

        Raises:
            RuntimeError: No MCP call is in progress, as in a lifespan value. Use `Server.publish` there.
        """
        self._scope.channel.publish(event)

    async def elicit[Model: BaseModel](
        self, message: str, form: type[Model], *, key: str | None = None
    ) -> ElicitationResponse[Model]:
        """Request input from the user through a form (elicitation). For a 2026 client, the handler runs again.

        Args:
            message: The text that the client shows with the form.
            form: A flat pydantic model whose fields are strings, numbers, booleans or enumerated choices.
            key: The name of this input request in a multi-round-trip request. Generated if omitted.

        Returns:
            A response whose `action` is `accept`, `decline` or `cancel`. If the user accepted, it is truthy and its
                `data` is an instance of `form`.

        Raises:
            MCPError: The client did not declare the elicitation capability.
            ToolError: The client cannot receive the request, returned an error, or sent an invalid response.
            RuntimeError: The context has no client, as in `tool_context`.
        """
        return await self._scope.channel.elicit(message, form, key)

    async def sample(
        self,
        messages: str | Sequence[types.SamplingMessage],
        *,
        max_tokens: int,
        key: str | None = None,
        **options: Any,
    ) -> types.CreateMessageResultWithTools:
        """Request a completion from the client's language model (sampling). For a 2026 client, the handler runs again.

        Args:
            messages: The conversation, or the text of a single user message.
            max_tokens: The maximum number of tokens to generate.
            key: The name of this input request in a multi-round-trip request. Generated if omitted.
            **options: Other fields of the SDK's `CreateMessageRequestParams`, such as `system_prompt`.

        Returns:
            The client's result, with the generated `content` and the name of the `model`.

        Raises:
            TypeError: `options` has an unknown name.
            MCPError: The client did not declare the sampling capability.
            ToolError: The client cannot receive the request, returned an error, or sent an invalid response.
            RuntimeError: The context has no client, as in `tool_context`.
        """
        return await self._scope.channel.create_message(messages, {"max_tokens": max_tokens, **options}, key)

    async def roots(self, *, key: str | None = None) -> list[types.Root]:
        """Request the client's roots, the directories that it works in. For a 2026 client, the handler runs again.

        Args:
            key: The name of this input request in a multi-round-trip request. Generated if omitted.

        Returns:
            The roots, each with a `uri` and an optional `name`.

        Raises:
            MCPError: The client did not declare the roots capability.
            ToolError: The client cannot receive the request, returned an error, or sent an invalid response.
            RuntimeError: The context has no client, as in `tool_context`.
        """
        return await self._scope.channel.list_roots(key)

    if not TYPE_CHECKING:  # type checkers would accept any attribute

        def __getattr__(self, name: str) -> Never:
            hint = f"; use {_ATTRIBUTE_HINTS[name]}" if name in _ATTRIBUTE_HINTS else ""
            raise AttributeError(f"'Context' object has no attribute {name!r}{hint}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"<Context of request {self.request.id!r}>"


class RequestContext(Context):
    """The `Context` that Gatepost creates."""

    __slots__ = ()

    def __init__(self, scope: RequestScope, owner: Resolution | None = None) -> None:
        self._scope = scope
        self._owner = owner


def check_context(ctx: object) -> None:
    """Raise `TypeError` for any object that Gatepost did not create, mocks included."""
    if getattr(getattr(ctx, "_scope", None), "gatepost_scope", None) is not True:
        type_name = "None" if ctx is None else f"{type(ctx).__module__}.{type(ctx).__qualname__}"
        raise TypeError(f"ctx must be a Context that Gatepost created, got {type_name}. {_CONTEXT_HINT}")


def use_auth(ctx: Context) -> Identity:
    """Get the caller's identity, in code that requires authentication.

    Args:
        ctx: The context that the calling handler or resolver received.

    Returns:
        The verified identity, which is the same object as `ctx.identity`.

    Raises:
        AuthError: The request is not authenticated.
        TypeError: Gatepost did not create `ctx`.
    """
    if type(ctx) is not RequestContext:
        check_context(ctx)
    identity = ctx._scope.identity
    if identity is None:
        raise AuthError("This request has no identity: pass auth= to Server, or identity= to tool_context", error=None)
    return identity


def _omit_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
