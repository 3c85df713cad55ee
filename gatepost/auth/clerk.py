"""Authentication with Clerk as the OAuth authorization server."""

import base64
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from gatepost.auth.claims import Claims, Dialect
from gatepost.auth.errors import AuthError
from gatepost.auth.fetch import FetchError, check_url, fetch_json
from gatepost.auth.identity import Identity
from gatepost.auth.verifiers.introspection_cache import IntrospectionCache
from gatepost.auth.verifiers.jwt import JWTVerifier

__all__ = ["Clerk", "ClerkIdentity", "use_auth"]

_MACHINE_TOKEN_MESSAGE = "The token is a machine token or an API key; only a user's OAuth access token is accepted"


@dataclass(frozen=True, init=False, repr=False)
class ClerkIdentity(Identity):
    """An `Identity` that `Clerk` verified. It takes the same arguments."""

    @property
    def user_id(self) -> str:
        """The Clerk user ID, which is the subject."""
        return self.subject

    @property
    def org_id(self) -> str | None:
        """The ID of the organization that the user selected, or `None` if the token has no `org_id` claim."""
        org_id = self.claims.get("org_id")
        return org_id if isinstance(org_id, str) else None


class _HasIdentity(Protocol):
    @property
    def identity(self) -> Identity | None: ...


def use_auth(ctx: _HasIdentity) -> ClerkIdentity:
    """Return the Clerk user who made the request.

    Args:
        ctx: The request's `Context`.

    Returns:
        The identity that `Clerk` verified.

    Raises:
        AuthError: The request has no identity, or another verifier created it.
        TypeError: `ctx` is not a `Context` that Gatepost created.
    """
    if not hasattr(type(ctx), "gatepost_context"):
        raise TypeError(
            f"ctx must be a Context that Gatepost created, got {type(ctx).__name__}. "
            "In a test, use gatepost.testing.tool_context(identity=ClerkIdentity(...))"
        )
    if not isinstance(ctx.identity, ClerkIdentity):
        raise AuthError("This request has no identity that Clerk verified", error=None)
    return ctx.identity


class Clerk(JWTVerifier):
    """Verifies Clerk's OAuth access tokens: JWTs locally, and opaque `oat_` tokens through Clerk's Backend API.

    Args:
        publishable_key: The instance's publishable key. Defaults to `CLERK_PUBLISHABLE_KEY`.
        secret_key: The instance's secret key, which only opaque tokens require. Defaults to `CLERK_SECRET_KEY`.
        audience: One or more `aud` values to accept instead of the server's `url`.
        client_ids: The only OAuth clients to accept. Their tokens may have no `aud`, but not a wrong one.
        jwks_url: The URL of the signing keys. Defaults to the instance's `/.well-known/jwks.json`.
        api_url: The base URL of Clerk's Backend API.

    Raises:
        ValueError: `publishable_key` is missing, a key is malformed, or a URL is neither HTTPS nor loopback.
    """

    dialect = Dialect(
        audience_hint="Enable Include Audience in the OAuth applications settings of Clerk's dashboard, "
        "then sign in again",
        identity_type=ClerkIdentity,
    )
    """The issuer's token format. Internal."""
    token_prefixes = ("oat_", "mt_", "ak_")
    """The prefixes of Clerk's opaque tokens. Only `oat_` tokens are accepted."""

    def __init__(
        self,
        publishable_key: str | None = None,
        secret_key: str | None = None,
        *,
        audience: str | Iterable[str] | None = None,
        client_ids: Iterable[str] | None = None,
        jwks_url: str | None = None,
        api_url: str = "https://api.clerk.com",
    ) -> None:
        publishable_key = (publishable_key or os.environ.get("CLERK_PUBLISHABLE_KEY", "")).strip()
        self._secret_key = (secret_key or os.environ.get("CLERK_SECRET_KEY", "")).strip()
        if self._secret_key and not re.fullmatch(r"sk_[!-~]+", self._secret_key):
            raise ValueError(
                "Clerk's secret_key (or CLERK_SECRET_KEY) must be a string without spaces that starts with sk_"
            )
        issuer = _decode_issuer(publishable_key)
        jwks_url = jwks_url or f"{issuer}/.well-known/jwks.json"
        super().__init__(issuer, audience=audience, client_ids=client_ids, jwks_url=jwks_url)
        self._verify_url = check_url("api_url", api_url).rstrip("/") + "/v1/oauth_applications/access_tokens/verify"
        # A tenth of the instance's rate limit, which the rest of the user's application shares.
        max_failures = 100 if publishable_key.startswith("pk_live_") else 10
        self._introspection_cache = IntrospectionCache(self._introspect_token, max_failures)
        self._update_declaration(
            family="clerk", default_scopes=("profile", "email"), has_secret_key=bool(self._secret_key)
        )

    async def verify(self, token: str, resource: str) -> Identity:
        """Verify a JWT or an opaque token.

        Args:
            token: The token, without the `Bearer` prefix.
            resource: The URL of the server, which is the default audience.

        Returns:
            The verified caller.

        Raises:
            AuthError: The token is not a user's valid OAuth access token, or cannot be verified now.
        """
        if not token.startswith(self.token_prefixes):
            return await super().verify(token, resource)
        if not token.startswith("oat_"):
            raise AuthError(_MACHINE_TOKEN_MESSAGE)
        if not self._secret_key:
            raise AuthError("The token is opaque, and this server has no CLERK_SECRET_KEY to verify it")
        return await self._introspection_cache.verify(token, resource)

    def _check_unverified_token(self, header: dict[str, Any], claims: Claims) -> None:
        super()._check_unverified_token(header, claims)
        _reject_machine_subject(claims.get("sub"))
        if header.get("typ") not in ("at+jwt", "application/at+jwt"):
            raise AuthError("The token is a session or ID token; only an OAuth access token is accepted")

    async def _introspect_token(self, token: str, resource: str) -> Identity:
        url, headers = self._verify_url, {"authorization": f"Bearer {self._secret_key}"}
        try:
            client = self._introspection_cache.get_http_client(url)
            response = await fetch_json(client, url, "POST", headers=headers, json={"access_token": token})
        except FetchError as error:
            if error.response and error.response.status_code in (400, 404):
                raise AuthError("Clerk does not recognize the token") from None
            raise
        if response.get("revoked"):
            raise AuthError("The token has been revoked")
        if response.get("expired") or response.get("active") is False:
            raise AuthError("The token has expired")
        if response.get("object") != "clerk_idp_oauth_access_token":
            raise FetchError(f"{url} did not describe an OAuth access token")
        _reject_machine_subject(response.get("subject"))
        claim_names = {"subject": "sub", "scopes": "scp", "expiration": "exp"}
        claim_names |= {name: name for name in ("client_id", "aud", "org_id", "act", "cnf")}
        claims = {claim: response[name] for name, claim in claim_names.items() if response.get(name) is not None}
        return self._rules.create_identity({"iss": self.issuer, **claims}, resource)


def _reject_machine_subject(subject: object) -> None:
    if str(subject).startswith("mch_"):
        raise AuthError(_MACHINE_TOKEN_MESSAGE)


def _decode_issuer(publishable_key: str) -> str:
    if not publishable_key:
        raise ValueError("Clerk requires a publishable key: pass publishable_key, or set CLERK_PUBLISHABLE_KEY")
    match = re.fullmatch(r"pk_(?:test|live)_([A-Za-z0-9+/]+)=*", publishable_key)
    encoded = match[1] if match and len(match[1]) % 4 != 1 else ""
    host = base64.b64decode(encoded + "==").decode(errors="replace")
    if not re.fullmatch(r"[\w.:-]+\$", host, re.ASCII):
        # The value is not quoted: it may be the secret key, passed by mistake.
        raise ValueError("publishable_key is not a Clerk publishable key; expected pk_test_... or pk_live_...")
    return f"https://{host[:-1]}"
