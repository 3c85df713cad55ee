"""Validate Host, Origin and peer address; handle CORS."""

from collections.abc import Awaitable, Collection, Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gatepost.middleware.access_policy import AccessPolicy
from gatepost.middleware.address import Address, split_host
from gatepost.middleware.responses import Header, RejectionCallback, send_empty, send_error_response
from gatepost.utils.headers import collapse_repeats
from gatepost.utils.sequences import to_list
from gatepost.utils.urls import DEFAULT_PORTS, is_loopback

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via", b"cf-connecting-ip", b"true-client-ip")
_EXPOSE_HEADERS = (b"access-control-expose-headers", b"WWW-Authenticate, Mcp-Session-Id, Retry-After")
_AUTH_HINT = "Pass a verifier as auth=, or auth=NO_AUTH to disable authentication explicitly"

Origin = tuple[str, str | None, str | None]
Rejection = tuple[int, str, str]
"""Status, error code and description."""


class OriginMiddleware:
    """Validates the peer address, Host and Origin, and responds to CORS preflight requests.

    Args:
        any_host: Skip Host validation. This is safe if a token is required and no URL is derived from the Host.
        local_only: Accept only direct loopback requests. For a server without `auth=`, which may be mounted in a
            public app unintentionally.
    """

    def __init__(
        self,
        app: ASGIApp,
        address: Address,
        allowed_origins: Iterable[str],
        *,
        any_host: bool,
        local_only: bool,
        on_rejection: RejectionCallback = lambda reason: None,
    ) -> None:
        self._on_rejection = on_rejection
        self._app = app
        self._address = address
        self._any_host = any_host
        self._local_only = local_only
        self._checks_every_request = local_only or not any_host
        allowed_origins = to_list(allowed_origins)
        self._any_origin = "*" in allowed_origins
        self._origins = {_parse_allowed_origin(origin) for origin in allowed_origins if origin != "*"}
        if address.origin:
            self._origins.add(_split_origin(address.origin))

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Not a coroutine, whose frame every resumption of the request would pass through."""
        headers = dict(scope["headers"])
        origin = headers.get(b"origin")
        if (origin is not None or self._checks_every_request) and (rejection := self.find_rejection(scope, headers)):
            return self.send_rejection(scope, send, rejection)
        if origin is not None:
            allow_origin = (b"access-control-allow-origin", collapse_repeats(origin))
            send = _add_response_headers(send, [allow_origin, (b"vary", b"Origin"), _EXPOSE_HEADERS])
        if scope["method"] == "OPTIONS":
            return send_empty(send, 204, build_preflight_headers(headers))
        return self._app(scope, receive, send)

    def find_rejection(self, scope: Scope, headers: dict[bytes, bytes]) -> Rejection | None:
        if not self._any_host and not self._address.allows_host(host := headers.get(b"host", b"").decode("latin-1")):
            return 421, "host_not_allowed", f"The Host {host[:100]!r} is not served here. {self._get_host_hint()}"
        if self._local_only and (reason := _find_non_local_reason(scope, headers)):
            return 403, "loopback_only", reason
        origin = headers.get(b"origin")
        if origin is not None and not self._is_allowed_origin(collapse_repeats(origin).decode("latin-1"), headers):
            description = f"The Origin {origin[:100].decode('latin-1')!r} is not in the server's allowed_origins"
            return 403, "origin_not_allowed", description
        return None

    async def send_rejection(self, scope: Scope, send: Send, rejection: Rejection) -> None:
        self._on_rejection(rejection[1])
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        await send_error_response(send, *rejection)

    def _get_host_hint(self) -> str:
        hint = "Add it to the server's allowed_hosts"
        if self._address.url is not None:
            return f"It is not the host of url. {hint}"
        if self._local_only:  # a public `url` would fail at startup
            return f"{hint}. Without auth=, the server still serves requests only on loopback"
        return f"{hint}, or set the server's url"

    def _is_allowed_origin(self, origin: str, headers: dict[bytes, bytes]) -> bool:
        parts = _split_origin(origin)
        if self._any_origin or parts in self._origins:
            return True
        if self._address.is_public or not is_loopback(parts[1]):
            return False
        return self._address.url is not None or is_loopback(split_host(headers.get(b"host", b"").decode("latin-1"))[0])


def create_origin_middleware(app: ASGIApp, policy: AccessPolicy, on_rejection: RejectionCallback) -> OriginMiddleware:
    any_host = policy.authorizer is not None and policy.address.url is not None
    origins = policy.allowed_origins or ()
    return OriginMiddleware(
        app, policy.address, origins, any_host=any_host, local_only=policy.local_only, on_rejection=on_rejection
    )


def contains_origins(allowed_origins: Collection[str], origins: Collection[str]) -> bool:
    """Whether `allowed_origins` allows every Origin that `origins` allows."""
    if "*" in allowed_origins or "*" in origins:
        return "*" in allowed_origins
    return set(map(_parse_allowed_origin, origins)) <= set(map(_parse_allowed_origin, allowed_origins))


def build_preflight_headers(request_headers: dict[bytes, bytes]) -> list[Header]:
    # The requested names are echoed because each tool may have `Mcp-Param-*` headers of its own.
    names = request_headers.get(b"access-control-request-headers", b"Authorization, Content-Type")
    return [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", names),
        (b"access-control-max-age", b"600"),
    ]


def _find_non_local_reason(scope: Scope, headers: dict[bytes, bytes]) -> str | None:
    if (peer := scope.get("client")) and not is_loopback(peer[0]):
        return f"This server has no authentication, so it serves requests only on loopback. {_AUTH_HINT}"
    if any(name.startswith(_PROXY_HEADERS) for name in headers):
        return f"This server has no authentication, so it rejects requests through a proxy. {_AUTH_HINT}"
    return None


def _split_origin(origin: str) -> Origin:
    scheme, _, host = origin.strip().lower().partition("://")
    name, port = split_host(host)
    return scheme, name, None if port and int(port) == DEFAULT_PORTS.get(scheme) else port


def _parse_allowed_origin(origin: str) -> Origin:
    parts = _split_origin(origin.strip().rstrip("/"))
    if parts[1] is None:
        raise ValueError(f"allowed_origins takes origins such as https://app.example.com, got {origin!r}")
    return parts


def _add_response_headers(send: Send, headers: list[Header]) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], *headers]}
        await send(message)

    return send_with_headers
