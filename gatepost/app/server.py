"""`Server`: the public interface, and the ASGI app."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from mcp.server.subscriptions import ServerEvent
from mcp_types import Icon
from pydantic_core import from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from gatepost.app.application import WrappedApp
from gatepost.app.assembly import ServerCore
from gatepost.app.auth_settings import resolve_auth
from gatepost.app.migration_hints import METHOD_HINTS
from gatepost.app.settings import Settings, load_settings, reject_unknown_keys
from gatepost.app.transports.direct import handle_message
from gatepost.app.transports.stdio import serve_stdio
from gatepost.app.upstreams import UpstreamLike
from gatepost.auth.identity import Identity
from gatepost.auth.verifier import NoAuth, Verifiers
from gatepost.dispatch.errors import ErrorHandler, log_error
from gatepost.middleware.address import Address
from gatepost.middleware.mounts import MountableApp
from gatepost.middleware.server_runtime import ServerRuntime
from gatepost.providers.definition import Provider
from gatepost.providers.signal import CancelSignal

_LIST_ARGUMENTS = ("tools", "resources", "prompts", "providers", "upstreams")


class Server(MountableApp):
    """An MCP server, which is also an ASGI app.

    An ASGI server starts and stops it through lifespan events. `async with server:` does so explicitly.

    Args:
        name: The name that clients see in `serverInfo`.
        tools: Functions decorated with `@tool`.
        resources: Functions decorated with `@resource`.
        prompts: Functions decorated with `@prompt`.
        providers: The `@provider` and `@lifespan` values that handlers may use, or overrides of them.
        upstreams: The `gatepost.gateway.Upstream` servers whose tools, resources and prompts are proxied.
        auth: A verifier, a list of them, or `NO_AUTH` to serve anonymous callers on any address. If omitted, the
            `GATEPOST_*` variables select the verifier; without those, the server accepts only loopback requests.
        icons: The icons in `serverInfo`.
        on_error: A sync or async function `(error, details)` that receives each exception that is hidden from a
            client. `details` has the handler's `name` and the `request`. The default logs the exception.
        **settings: Any setting, such as `url`, the public address of the endpoint, or `scopes`, which every request
            must have. One that is omitted is read from its `GATEPOST_*` variable.

    Raises:
        ValueError: A setting is unknown or invalid, a name is registered twice, or `scopes=` or `allow=` is used
            without a verifier.
        TypeError: A function lacks its decorator, or has a signature that cannot be served.
    """

    def __init__(
        self,
        name: str,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        resources: Iterable[Callable[..., Any]] = (),
        prompts: Iterable[Callable[..., Any]] = (),
        providers: Iterable[Provider[Any]] = (),
        upstreams: Iterable[UpstreamLike] = (),
        auth: Verifiers | NoAuth | None = None,
        icons: list[Icon] | None = None,
        on_error: ErrorHandler | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self.name = name
        """The name that clients see in `serverInfo`."""
        reject_unknown_keys(settings, [*Settings.__annotations__, *_LIST_ARGUMENTS, "auth", "icons", "on_error"])
        for argument, values in zip(_LIST_ARGUMENTS, (tools, resources, prompts, providers, upstreams), strict=True):
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"{argument} must be a list, got {type(values).__name__}; write {argument}=[...]")
        upstreams = list(upstreams)
        if not all(isinstance(upstream, UpstreamLike) for upstream in upstreams):
            raise TypeError("Each item of upstreams must be a gatepost.gateway.Upstream, as in Upstream(name, url=...)")
        settings = load_settings(Settings, settings)
        definitions = {"tool": tools, "resource": resources, "prompt": prompts}
        self._core = ServerCore(
            name, definitions, providers, upstreams, resolve_auth(auth), icons, on_error or log_error, settings
        )

    @property
    def url(self) -> str | None:
        """The public address of the endpoint, which is also the audience of its tokens; `None` if it is not set."""
        return self._get_address().url

    @property
    def path(self) -> str:
        """The path of the endpoint below the mount point."""
        return self._get_address().path or "/"

    @property
    def auth(self) -> Verifiers | NoAuth | None:
        """`None`, `NO_AUTH`, or a verifier that also carries the server's rules. Pass it to `AuthMiddleware`."""
        return self._core.auth

    @property
    def providers(self) -> ServerRuntime:
        """The server's providers and lifespan values. Pass them to `ProviderMiddleware`."""
        return self._core.runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http_app = self._core.http_app
        await http_app.select_app(scope, http_app.fallback_app, False)(scope, receive, send)

    async def __aenter__(self) -> Self:
        await self.providers.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.providers.stop()

    def wrap(self, app: Callable[..., Awaitable[None]]) -> ASGIApp:
        """Put this server in front of another ASGI app.

        Args:
            app: The app that receives every request other than those for the MCP endpoint and its metadata.

        Returns:
            An ASGI app that serves both, and runs both lifespans.
        """
        return WrappedApp(lambda: self._core.http_app, app)

    def get[T](self, value: Provider[T]) -> T:
        """Read a `@lifespan` value outside a request.

        Args:
            value: A `@lifespan` value that is registered in `providers`.

        Returns:
            The value that its resolver produced.

        Raises:
            RuntimeError: The server is not running.
            MissingProviderError: `value` is not registered, or is a per-request provider.
        """
        return self.providers.lifespan.get(value)

    async def authorize(self, token: str | None) -> Identity:
        """Verify a bearer token and apply the server's rules, as an HTTP request would.

        Args:
            token: The token, without the `Bearer` prefix.

        Returns:
            The verified caller.

        Raises:
            AuthError: The token is missing or invalid, lacks one of the server's `scopes`, or cannot be checked now.
            RuntimeError: The server has no verifier.
        """
        if self._core.authorizer is None:
            raise RuntimeError("This server has no auth=, so it cannot verify a token")
        return await self._core.authorizer.authorize(token, self.url or f"http://localhost{self._get_address().path}")

    async def handle(
        self, message: Mapping[str, Any], *, identity: Identity | None = None, signal: CancelSignal | None = None
    ) -> dict[str, Any] | None:
        """Handle one JSON-RPC message in this process, without a transport.

        Args:
            message: The decoded message.
            identity: The caller, such as one from `authorize`. It is required if the server has a verifier.
            signal: Cancels the request when it is cancelled.

        Returns:
            The JSON-RPC response, or `None` if the message is not a request or was cancelled.

        Raises:
            AuthError: `identity` is missing or expired, or lacks a required scope.
        """
        if self._core.authorizer is not None:
            self._core.authorizer.check_identity(identity)
        reply = await handle_message(self._core.services, message, identity, signal)
        response: dict[str, Any] | None = None if reply is None else from_json(reply.body)
        return response

    async def publish(self, event: ServerEvent) -> None:
        """Notify subscribers of a change immediately. Inside a call use `ctx.publish`, which waits for the commit.

        Args:
            event: One of the SDK's events, such as `ResourceUpdated(uri)`.

        Raises:
            RuntimeError: The `subscriptions` setting is off.
        """
        if self._core.subscriptions is None:
            raise RuntimeError("publish() requires subscriptions=True")
        await self._core.subscriptions.bus.publish(event)

    async def add(self, definition: Callable[..., Any]) -> None:
        """Start serving a tool, resource or prompt in this process, and notify subscribers.

        Args:
            definition: A function decorated with `@tool`, `@resource` or `@prompt`.

        Raises:
            ValueError: Its name or URI is already registered, or it has `scopes=` or `allow=` without a verifier.
            TypeError: It lacks a decorator, or has a signature that cannot be served.
        """
        await self._publish_list_change(self._core.add_definition(definition).kind)

    async def remove(self, definition: Callable[..., Any]) -> None:
        """Stop serving a tool, resource or prompt in this process, and notify subscribers.

        Args:
            definition: The object that was passed to the constructor or to `add`.

        Raises:
            ValueError: It is not registered.
        """
        await self._publish_list_change(self._core.remove_definition(definition).kind)

    async def serve_stdio(self) -> None:
        """Serve one client on standard input and output, until the input ends.

        Raises:
            ValueError: The server has a verifier. stdio carries no token.
        """
        if self._core.authorizer is not None:
            raise ValueError("stdio carries no token, so a server with auth= cannot be served on it")
        await serve_stdio(self._core.services, self._core.settings["max_body_size"])

    async def _publish_list_change(self, kind: str) -> None:
        if self._core.subscriptions is not None:
            await self._core.subscriptions.publish_list_changes([kind])

    def _get_address(self) -> Address:
        return self._core.http_app.address

    if not TYPE_CHECKING:  # type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            hint = f"; {METHOD_HINTS[name]}" if name in METHOD_HINTS else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"<Server {self.name}>"


def get_server_core(server: Server) -> ServerCore:
    """Return the internal interface of `server`, for Gatepost's own entry points."""
    return server._core
