"""OAuth grants that obtain tokens for an upstream or an API. The caller's own token is sent only to the issuer."""

import logging
import re
import time
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, Literal
from urllib.parse import urlencode

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from gatepost.app.settings import StringList, StrippedText
from gatepost.auth.fetch import FetchError, check_url, fetch_json
from gatepost.auth.identity import Identity, get_caller_key
from gatepost.auth.token_format import TokenKey, get_token_key
from gatepost.middleware.auth import parse_bearer_token
from gatepost.providers.context import Context
from gatepost.providers.definition import Provider, provider
from gatepost.providers.errors import ToolError
from gatepost.providers.scope import RequestScope
from gatepost.utils.cache import BoundedCache
from gatepost.utils.http_client import create_http_client
from gatepost.utils.single_flight import SingleFlight

logger = logging.getLogger("gatepost")

STRICT_CONFIG = ConfigDict(extra="forbid", hide_input_in_errors=True)
ACCESS_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:access_token"
DEFAULT_TOKEN_LIFETIME = 60
RETRY_DELAY = 1
MAX_CACHED_TOKENS = 10_000

CachedToken = tuple[str | None, float]
"""A token, or `None` after a failure, and the time at which the cache entry expires."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True, config=STRICT_CONFIG)
class Credentials:
    token_url: StrippedText
    client_id: StrippedText
    client_secret: StrippedText
    audience: StrippedText | None = None
    resource: StrippedText | None = None
    scopes: StringList = ()
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    _needs_caller_token: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_url("token_url", self.token_url)

    @cached_property
    def provider(self) -> Provider[str]:
        """A provider of the access token, with which a local tool can call an API. Register it in `providers`.

        It never exposes the caller's own token. Reading it raises `ToolError` if no token can be obtained.
        """

        async def resolve_token(ctx: Context) -> str:
            return await self.get_token(ctx._scope)

        return provider(resolve_token, name=f"token for {self.audience or self.resource or self.client_id}")

    async def get_token(self, scope: RequestScope | None) -> str:
        """Internal: get a cached or new token. Concurrent callers who need the same token share one request.

        Args:
            scope: The caller's request, or `None` for a request of the gateway itself.

        Returns:
            The access token.

        Raises:
            ToolError: No token could be obtained.
        """
        key = self._get_cache_key(grant := self._create_grant(scope))
        cached = self._tokens.get(key)
        if cached is None or cached[1] <= time.time():
            cached = await self._fetches.run(
                key, partial(self._fetch_token, key, grant, scope.identity if scope else None)
            )
        if cached[0] is None:
            raise ToolError("The issuer returned no token for this call")
        return cached[0]

    def discard_token(self, scope: RequestScope | None) -> None:
        """Internal: remove from the cache a token that the upstream rejected.

        Args:
            scope: The value that was passed to `get_token`.
        """
        self._tokens.discard(self._get_cache_key(self._create_grant(scope)))

    def _create_grant(self, scope: RequestScope | None) -> dict[str, str]:
        raise NotImplementedError

    def _get_cache_key(self, grant: Mapping[str, str]) -> TokenKey:
        return get_token_key(grant.get("subject_token", ""), f"{self.audience} {self.resource} {self.scopes}")

    @cached_property
    def _tokens(self) -> BoundedCache[TokenKey, CachedToken]:
        return BoundedCache(MAX_CACHED_TOKENS)

    @cached_property
    def _fetches(self) -> SingleFlight[TokenKey, CachedToken]:
        return SingleFlight()

    async def _fetch_token(self, key: TokenKey, grant: dict[str, str], identity: Identity | None) -> CachedToken:
        expires_at = identity.expires_at if identity and self._needs_caller_token else None
        cached = await self._request_token(grant, expires_at or float("inf"))
        self._tokens.put(key, cached, owner=get_caller_key(identity))
        return cached

    async def _request_token(self, grant: dict[str, str], max_expires_at: float) -> CachedToken:
        from authlib.oauth2 import ClientAuth  # deferred, so that other servers need not load Authlib

        options = {"audience": self.audience, "resource": self.resource, "scope": " ".join(self.scopes)}
        form = urlencode(grant | {name: value for name, value in options.items() if value})
        content_type = {"Content-Type": "application/x-www-form-urlencoded"}
        client_auth = ClientAuth(self.client_id, self.client_secret, self.auth_method)
        url, headers, form = client_auth.prepare("POST", self.token_url, content_type, form)
        requested_at = time.time()
        try:
            async with create_http_client(url) as client:
                response = await fetch_json(client, url, "POST", headers=headers, content=form)
            token, lifetime = _parse_token_response(response, grant.get("subject_token"))
        except FetchError as error:
            logger.warning("The token request for client_id %r failed: %s", self.client_id, error)
            return None, time.time() + RETRY_DELAY
        # A margin, so that a token does not expire in transit.
        return token, min(max_expires_at, requested_at + lifetime - min(30, lifetime / 10))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.client_id}>"


class ClientCredentials(Credentials):
    """The OAuth client credentials grant: one token for the gateway itself, which is used for all callers.

    The token is cached until it expires, or the upstream responds with 401.

    Args:
        token_url: The issuer's token endpoint.
        client_id: The gateway's OAuth client id.
        client_secret: The gateway's OAuth client secret.
        audience: The `audience` parameter of the token request.
        resource: The `resource` parameter of the token request (RFC 8707).
        scopes: The scopes to request.
        auth_method: Whether the secret is sent in the `Authorization` header or in the request body.

    Raises:
        ValueError: An option is missing, unknown or invalid.
    """

    def _create_grant(self, scope: RequestScope | None) -> dict[str, str]:
        return {"grant_type": "client_credentials"}


class TokenExchange(Credentials):
    """OAuth token exchange (RFC 8693): exchanges the caller's token for one that is issued for the upstream.

    It works only for requests that arrive over HTTP. A token is cached until it or the caller's token expires, or the
    upstream responds with 401 or 403.

    Args:
        token_url: The issuer's token endpoint.
        client_id: The gateway's OAuth client id.
        client_secret: The gateway's OAuth client secret.
        audience: The `audience` parameter of the token request.
        resource: The `resource` parameter of the token request (RFC 8707).
        scopes: The scopes to request.
        auth_method: Whether the secret is sent in the `Authorization` header or in the request body.

    Raises:
        ValueError: An option is missing, unknown or invalid.
    """

    _needs_caller_token = True

    def _create_grant(self, scope: RequestScope | None) -> dict[str, str]:
        token = parse_bearer_token(scope.http) if scope and scope.identity and scope.http else None
        if token is None:
            raise ToolError("Token exchange requires a caller who is authenticated over HTTP")
        grant = "urn:ietf:params:oauth:grant-type:token-exchange"
        return {"grant_type": grant, "subject_token": token, "subject_token_type": ACCESS_TOKEN_TYPE}


def _parse_token_response(response: dict[str, Any], subject_token: str | None) -> tuple[str, float]:
    token, lifetime = response.get("access_token"), str(response.get("expires_in", DEFAULT_TOKEN_LIFETIME))
    is_bearer = str(response.get("token_type", "bearer")).lower() == "bearer"
    is_access = response.get("issued_token_type", ACCESS_TOKEN_TYPE) in (
        ACCESS_TOKEN_TYPE,
        "urn:ietf:params:oauth:token-type:jwt",
    )
    if not (is_bearer and is_access and isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise FetchError("the token response contains no bearer access token")
    if token == subject_token:
        raise FetchError("the token response contains the caller's own token")
    return token, float(lifetime) if re.fullmatch(r"\d{1,12}(\.\d+)?", lifetime) else 0
