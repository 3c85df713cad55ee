"""Token introspection (RFC 7662)."""

from collections.abc import Iterable
from typing import Literal
from urllib.parse import urlencode

from gatepost.auth.claims import ClaimRules, Claims, Dialect, get_audiences
from gatepost.auth.errors import AuthError
from gatepost.auth.fetch import check_url, discover_issuer_metadata, fetch_json
from gatepost.auth.identity import Identity
from gatepost.auth.token_format import parse_token_prefixes, read_unverified_issuer
from gatepost.auth.verifier import VerifierDeclaration
from gatepost.auth.verifiers.introspection_cache import IntrospectionCache


def _is_access_token(response: Claims) -> bool:
    # A refresh token can be active too. It usually has neither a type nor an audience.
    default_type = "bearer" if get_audiences(response) else None
    return str(response.get("token_type", default_type)).lower() in ("bearer", "access_token")


class IntrospectionVerifier:
    """Verifies tokens at the issuer's introspection endpoint. A revoked token is rejected within 10 seconds.

    Args:
        issuer: The issuer's URL, exactly as in its metadata.
        client_id: This server's client ID at the issuer.
        client_secret: This server's client secret at the issuer.
        audience: One or more `aud` values to accept instead of the server's `url`.
        client_ids: The only OAuth clients to accept. Their tokens may have no `aud`, but not a wrong one.
        endpoint: The introspection endpoint, for an issuer that publishes no metadata.
        auth_method: How `client_id` and `client_secret` are sent: in the `Authorization` header or in the form.
        token_prefixes: The prefixes of this issuer's opaque tokens. If set, the only other tokens that are sent to
            the issuer are JWTs whose `iss` is `issuer`.
        max_failed_lookups: The maximum number of lookups of invalid tokens in ten seconds, per process.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, `audience`, `client_ids` or `token_prefixes` has a blank
            entry, or `max_failed_lookups` is less than 1.
    """

    def __init__(
        self,
        issuer: str,
        *,
        client_id: str,
        client_secret: str,
        audience: str | Iterable[str] | None = None,
        client_ids: Iterable[str] | None = None,
        endpoint: str | None = None,
        auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic",
        token_prefixes: str | Iterable[str] | None = None,
        max_failed_lookups: int = 50,
    ) -> None:
        from authlib.oauth2 import ClientAuth  # imported lazily, so that other servers do not load Authlib

        self.issuer = check_url("issuer", issuer.strip())
        self.token_prefixes = parse_token_prefixes(token_prefixes)
        self._endpoint = endpoint and check_url("endpoint", endpoint.strip())
        self._client_auth = ClientAuth(client_id.strip(), client_secret.strip(), auth_method)
        self._rules = ClaimRules(self.issuer, Dialect(_is_access_token), audience, client_ids)
        self._cache = IntrospectionCache(self._introspect_token, max_failed_lookups)
        self.gatepost_declaration = VerifierDeclaration("introspection", self._rules.audience, self._rules.client_ids)

    async def verify(self, token: str, resource: str) -> Identity:
        """Look up a token at the issuer, or in the cache.

        Args:
            token: The token, without the `Bearer` prefix.
            resource: The URL of the server, which is the default audience.

        Returns:
            The verified caller.

        Raises:
            AuthError: The token is inactive, its claims are invalid, or the lookup is not possible now.
        """
        prefixes = self.token_prefixes
        if prefixes is not None and not token.startswith(prefixes) and read_unverified_issuer(token) != self.issuer:
            raise AuthError("The token has none of the issuer's token_prefixes, and is not a JWT of that issuer")
        return await self._cache.verify(token, resource)

    async def _introspect_token(self, token: str, resource: str) -> Identity:
        if not self._endpoint:
            self._endpoint = str(
                (await discover_issuer_metadata(self.issuer, "introspection_endpoint"))["introspection_endpoint"]
            )
        form = urlencode({"token": token, "token_type_hint": "access_token"})
        content_type = {"Content-Type": "application/x-www-form-urlencoded"}
        url, headers, form = self._client_auth.prepare("POST", self._endpoint, content_type, form)
        response = await fetch_json(self._cache.get_http_client(url), url, "POST", headers=headers, content=form)
        if response.get("active") is not True:
            raise AuthError("The token is not active: it is unknown, expired or revoked")
        self._rules.check_issuer(response.get("iss", self.issuer))
        self._rules.check_token_type(response)
        # Some issuers use the token as its own `jti`, and an identity must not contain it.
        claims = {name: value for name, value in response.items() if value != token}
        return self._rules.create_identity(claims, resource, allow_machine_token=True)

    def __repr__(self) -> str:
        return f"<IntrospectionVerifier {self.issuer}>"
