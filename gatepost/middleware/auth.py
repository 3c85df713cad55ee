"""Bearer authentication, `WWW-Authenticate` challenges, and protected resource metadata."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Receive, Scope, Send

from gatepost.auth.authorizer import Authorizer
from gatepost.auth.errors import AuthError, MissingScopeError
from gatepost.auth.identity import Identity
from gatepost.auth.verifier import NoAuth, Verifiers
from gatepost.auth.verifiers.failure_budget import client_address_getter
from gatepost.middleware.access_policy import AccessPolicy, build_route_policy, find_server_policy
from gatepost.middleware.address import RESOURCE_METADATA_PATH
from gatepost.middleware.mounts import find_mount_path
from gatepost.middleware.origin import OriginMiddleware, build_preflight_headers, create_origin_middleware
from gatepost.middleware.responses import RejectionCallback, send_empty, send_error_response, send_json
from gatepost.middleware.user import User

IDENTITY_KEY = "gatepost.identity"

# The characters that a quoted string cannot contain, and `=`: some clients match `scope=` anywhere in the header.
_UNQUOTABLE = re.compile(r'[^ -~]|["\\=]')
_CONFLICTING_HEADERS = "The Authorization header appears more than once, with different values"


class AuthMiddleware:
    """Rejects requests without a valid token, and adds the caller's `Identity` to the ASGI scope of all others.

    The identity is also Starlette's `request.user` and `request.auth`. Protected resource metadata is served without
    a token.

    Args:
        app: The ASGI app to protect.
        auth: `server.auth`, which applies all of that server's access rules, or a verifier or a list of verifiers.
        url: The audience that tokens must have, usually an MCP endpoint's URL. Required except on loopback.
        scopes: The scopes that every request must have, in addition to the server's.
        on_rejection: Called with the error code of each request that is rejected before it reaches `app`, such as
            `invalid_token`, or with `no_token`.
        max_token_size: The maximum length of a token in bytes. Not allowed with `server.auth`.
        trusted_proxies: The addresses or networks whose `X-Forwarded-For` is trusted. Not allowed with `server.auth`.

    Raises:
        ValueError: An argument is invalid or conflicts with `auth`, or a `GATEPOST_*` variable would have no effect.
        TypeError: `auth` contains an object that is not a verifier.
    """

    def __init__(
        self,
        app: ASGIApp,
        auth: Verifiers | NoAuth | AccessPolicy | None,
        url: str | None = None,
        scopes: Iterable[str] = (),
        on_rejection: RejectionCallback = lambda reason: None,
        *,
        max_token_size: int | None = None,
        trusted_proxies: Iterable[str] | None = None,
    ) -> None:
        self._on_rejection = on_rejection
        self._app = app
        self._origin_validator: OriginMiddleware | None = None
        self._uses_server_address = False
        self._mount_path: tuple[object, str] = (None, "")  # a router, and the server's mount path in it
        if isinstance(auth, AccessPolicy):  # the MCP endpoint, which has `OriginMiddleware` in front
            policy = auth
        else:
            server_policy = find_server_policy(auth, app)
            policy = build_route_policy(server_policy, auth, url, scopes, max_token_size, trusted_proxies)
            self._uses_server_address = server_policy is not None and server_policy.address is policy.address
            if policy.allowed_origins is not None:
                # Where a token is required, the app's own CORS rules decide which origins may call its routes.
                route_policy = replace(policy, allowed_origins=("*",)) if policy.authorizer else policy
                self._origin_validator = create_origin_middleware(app, route_policy, on_rejection)
        self._authorizer, self._address = policy.authorizer, policy.address
        self._trusted_proxies = policy.trusted_proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        authorizer, address, validator = self._authorizer, self._address, self._origin_validator
        if RESOURCE_METADATA_PATH in scope["path"] and authorizer is not None and self._is_metadata_request(scope):
            return await self._send_metadata(authorizer, scope, send)
        if validator is not None and (rejection := validator.find_rejection(scope, dict(scope["headers"]))):
            return await validator.send_rejection(scope, send, rejection)
        if authorizer is None:
            return await self._app(scope, receive, send)
        try:
            token, resource = (
                parse_bearer_token(scope),
                address.url or address.get_resource_url(self._get_server_scope(scope)),
            )
            if authorizer.uses_client_address:
                identity = await self._authorize_with_address(authorizer, token, resource, scope)
            else:
                identity = await authorizer.authorize(token, resource)
        except AuthError as rejection:
            self._on_rejection(rejection.error or "no_token")
            return await self._send_rejection(authorizer, rejection, scope, send)
        user = User(identity)
        try:
            await self._app({**scope, IDENTITY_KEY: identity, "user": user, "auth": user}, receive, send)
        except MissingScopeError as rejection:
            await self._send_rejection(authorizer, rejection, scope, send)

    async def _authorize_with_address(
        self, authorizer: Authorizer, token: str | None, resource: str, scope: Scope
    ) -> Identity:
        with client_address_getter.set(partial(self._trusted_proxies.get_client_address, scope)):
            return await authorizer.authorize(token, resource)

    def _get_server_scope(self, scope: Scope) -> Scope:
        """`scope` with the server's `root_path`, from which its resource and metadata URLs are derived."""
        if not self._uses_server_address:
            return scope
        router = scope.get("router") or scope.get("app")
        if router is not self._mount_path[0]:
            self._mount_path = router, find_mount_path(router, self._address) or ""
        root_path = scope.get("app_root_path", scope.get("root_path", "")).rstrip("/") + self._mount_path[1]
        if RESOURCE_METADATA_PATH in scope["path"]:
            return {**scope, "root_path": root_path}
        # Without a mount of its own the endpoint is below `root_path`, even if that ends like the endpoint's path.
        return {
            **scope,
            "root_path": root_path,
            "path": root_path + ("" if self._mount_path[1] else self._address.path),
        }

    def _is_metadata_request(self, scope: Scope) -> bool:
        is_metadata = self._address.is_metadata
        return scope["type"] == "http" and (is_metadata(scope) or is_metadata(self._get_server_scope(scope)))

    async def _send_rejection(self, authorizer: Authorizer, rejection: AuthError, scope: Scope, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        if rejection.status == 503:
            header = (b"retry-after", b"%d" % rejection.retry_after)
        else:
            header = (b"www-authenticate", self._build_challenge(authorizer, rejection, scope).encode())
        await send_error_response(
            send, rejection.status, rejection.error or "unauthorized", rejection.description, [header]
        )

    def _build_challenge(self, authorizer: Authorizer, rejection: AuthError, scope: Scope) -> str:
        metadata_url = self._address.get_metadata_url(self._get_server_scope(scope))
        scopes = " ".join(rejection.scopes or authorizer.initial_scopes)
        return _format_challenge(rejection.error, rejection.description[:600], metadata_url, scopes)

    async def _send_metadata(self, authorizer: Authorizer, scope: Scope, send: Send) -> None:
        allow_any_origin = (b"access-control-allow-origin", b"*")
        if scope["method"] == "OPTIONS":
            return await send_empty(send, 204, [allow_any_origin, *build_preflight_headers(dict(scope["headers"]))])
        if scope["method"] not in ("GET", "HEAD"):
            return await send_error_response(send, 405, "method_not_allowed", "Use GET", [(b"allow", b"GET, HEAD")])
        metadata = {
            "resource": self._address.get_resource_url(self._get_server_scope(scope)),
            "authorization_servers": authorizer.issuers,
            "scopes_supported": authorizer.initial_scopes,
            "bearer_methods_supported": ["header"],
        }
        await send_json(send, 200, {name: value for name, value in metadata.items() if value}, [allow_any_origin])


@lru_cache(maxsize=32)
def _format_challenge(error: str | None, description: str, metadata_url: str, scopes: str) -> str:
    fields = {
        "error": error,
        "error_description": error and _UNQUOTABLE.sub("?", description),
        "resource_metadata": metadata_url,
        "scope": scopes,
    }
    return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)


def parse_bearer_token(scope: Mapping[str, Any]) -> str | None:
    """`None` if the request has no bearer token, which includes another scheme (RFC 6750, section 3.1)."""
    if (query := scope.get("query_string")) and "access_token" in parse_qs(query.decode("latin-1")):
        raise AuthError("Send the token in the Authorization header, never in the query", error="invalid_request")
    headers = dict(pairs := scope["headers"])
    header: bytes | None = headers.get(b"authorization")
    if header is None:
        return None
    if len(headers) < len(pairs) and any(name == b"authorization" and value != header for name, value in pairs):
        raise AuthError(_CONFLICTING_HEADERS, error="invalid_request")
    credentials = header.decode("latin-1").strip()
    if "," in credentials:  # a proxy may join a repeated header with commas
        first, *others = dict.fromkeys(part.strip() for part in credentials.split(","))
        if any(other.lower().startswith("bearer ") for other in others):
            raise AuthError(_CONFLICTING_HEADERS, error="invalid_request")
        credentials = credentials if others else first
    scheme, _, token = credentials.partition(" ")
    token = token.lstrip(" ")
    if scheme.lower() != "bearer" or not token:
        return None
    if " " in token or "," in token or "\t" in token:
        raise AuthError("The Authorization header must be 'Bearer', a space and one token")
    return token
