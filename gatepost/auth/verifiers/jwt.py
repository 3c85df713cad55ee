"""Verifying signed access tokens locally."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from joserfc import jwk, jws
from joserfc.errors import JoseError, SecurityWarning
from pydantic_core import from_json

from gatepost.auth.claims import ClaimRules, Claims, Dialect, has_expired
from gatepost.auth.errors import AuthError
from gatepost.auth.fetch import check_url
from gatepost.auth.identity import Identity
from gatepost.auth.token_format import TokenKey, get_token_key
from gatepost.auth.verifier import VerifierDeclaration
from gatepost.auth.verifiers.key_set import KeySet
from gatepost.utils.cache import BoundedCache

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "Ed25519", "EdDSA")


class _Registry(jws.JWSRegistry):
    max_header_length = 16 * 1024  # fits a certificate chain; `max_token_size` limits the whole token


_REGISTRY = _Registry(algorithms=list(ALGORITHMS), strict_check_header=False)


class JWTVerifier:
    """Verifies JWT access tokens locally, with the issuer's published signing keys.

    Args:
        issuer: The issuer's URL, exactly as in the `iss` claim, including any trailing slash.
        audience: One or more `aud` values to accept instead of the server's `url`.
        client_ids: The only OAuth clients to accept. Their tokens may have no `aud`, but not a wrong one.
        jwks_url: The URL of the signing keys, for an issuer that publishes no metadata.
        cache_size: The maximum number of verified tokens to cache.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, or `audience` or `client_ids` is empty or has a blank entry.
    """

    dialect = Dialect()
    """The issuer's token format. Internal."""
    token_prefixes: tuple[str, ...] = ()
    """The prefixes of the opaque tokens that this verifier accepts. Empty means that it accepts only JWTs."""
    gatepost_declaration = VerifierDeclaration("jwt")

    def __init__(
        self,
        issuer: str,
        *,
        audience: str | Iterable[str] | None = None,
        client_ids: Iterable[str] | None = None,
        jwks_url: str | None = None,
        cache_size: int = 10_000,
    ) -> None:
        self.issuer = check_url("issuer", issuer.strip())
        """The expected `iss` claim."""
        self._rules = ClaimRules(self.issuer, self.dialect, audience, client_ids)
        self._key_set = KeySet(self.issuer, jwks_url and check_url("jwks_url", jwks_url.strip()))
        self._cache: BoundedCache[TokenKey, tuple[Identity, int]] = BoundedCache(cache_size)
        self._update_declaration(
            audience=self._rules.audience, client_ids=self._rules.client_ids, local_verify=JWTVerifier.verify
        )

    async def verify(self, token: str, resource: str) -> Identity:
        """Verify the signature and the claims of a JWT.

        Args:
            token: The token, without the `Bearer` prefix.
            resource: The URL of the server, which is the default audience.

        Returns:
            The verified caller.

        Raises:
            AuthError: The token is invalid, or the issuer's signing keys cannot be fetched.
        """
        key = get_token_key(token, resource)
        if cached := self._cache.get(key):
            identity, generation = cached
            if not self._key_set.is_fresh():
                await self._key_set.ensure_keys()
            if generation == self._key_set.generation and not has_expired(identity.expires_at):
                return identity
        signed, claims = parse_jwt(token)
        self._check_unverified_token(signed.protected, claims)
        keys = await self._key_set.find_keys(signed.protected.get("kid"), signed.protected["alg"])
        if not any(_is_signed_by(signed, public_key) for public_key in keys):
            raise AuthError("The token's signature is invalid")
        identity = self._rules.create_identity(claims, resource)
        self._cache.put(key, (identity, self._key_set.generation))
        return identity

    def _update_declaration(self, **fields: Any) -> None:
        self.gatepost_declaration = replace(self.gatepost_declaration, **fields)

    def _check_unverified_token(self, header: dict[str, Any], claims: Claims) -> None:
        """Run the checks that need no signing key, so that a token that fails them causes no key fetch."""
        self._rules.check_issuer(claims.get("iss"))
        self._rules.check_token_type(claims)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.issuer}>"


def parse_jwt(token: str) -> tuple[jws.CompactSignature, dict[str, Any]]:
    """Parse `token` into its signed form and its claims, without verifying either."""
    try:
        signed = jws.extract_compact(token.encode(), registry=_REGISTRY)
        _REGISTRY.check_header(signed.protected)
        claims = from_json(signed.payload, allow_inf_nan=False)
        if not isinstance(claims, dict):
            raise ValueError("The payload is not an object")
    except Exception:  # joserfc raises many exception types for a malformed header
        raise AuthError("The token is not a well-formed JWT") from None
    if signed.protected["alg"] not in ALGORITHMS:
        raise AuthError("The token is not signed with an asymmetric algorithm such as RS256")
    return signed, claims


def _is_signed_by(signed: jws.CompactSignature, key: jwk.Key) -> bool:
    try:
        if signed.protected["alg"] != "EdDSA":
            return jws.validate_compact(signed, key, registry=_REGISTRY)
        # joserfc warns that the name EdDSA is deprecated, which only the issuer can change.
        with warnings.catch_warnings(action="ignore", category=SecurityWarning):
            return jws.validate_compact(signed, key, registry=_REGISTRY)
    except JoseError, ValueError:
        return False
