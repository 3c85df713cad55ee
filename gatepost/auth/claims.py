"""Claim validation, for both JWTs and introspection responses."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gatepost.auth.audience import is_same_audience
from gatepost.auth.errors import AuthError
from gatepost.auth.identity import Identity

MAX_CLOCK_SKEW = 5.0
"""The tolerated clock skew between this server and the issuer, in seconds."""
MACHINE_SUBJECT_PREFIX = "urn:gatepost:client:"
"""The prefix of the subject that is generated for a machine token without `sub`. No token may claim it."""

Claims = Mapping[str, Any]


@dataclass(frozen=True)
class Dialect:
    """The issuer-specific format of access tokens."""

    is_access_token: Callable[[Claims], object] = lambda claims: True
    client_claims: tuple[str, ...] = ("client_id", "azp")
    default_audience: str | None = None
    """The `aud` that the issuer sets if none is configured. It is treated as no audience."""
    audience_hint: str = "Have the issuer add it, or list the allowed client_ids"
    identity_type: type[Identity] = Identity


class ClaimRules:
    """Validates a token's type, audience, validity period and key binding, and creates the identity."""

    def __init__(
        self, issuer: str, dialect: Dialect, audience: str | Iterable[str] | None, client_ids: Iterable[str] | None
    ) -> None:
        self._issuer = issuer
        self._dialect = dialect
        self.audience = _parse_string_setting("audience", audience)
        self.client_ids = _parse_string_setting("client_ids", client_ids)

    def check_issuer(self, issuer: object) -> None:
        if issuer is None:
            raise AuthError("The token has no issuer (iss)")
        if issuer != self._issuer:
            raise AuthError(f"The token's issuer is {truncate_claim(issuer)}, this server expects {self._issuer}")

    def check_token_type(self, claims: Claims) -> None:
        if _has_non_access_token_claims(claims) or not self._dialect.is_access_token(claims):
            raise AuthError("The token is not an access token; an ID, session or refresh token is not accepted")

    def create_identity(self, claims: Claims, resource: str, *, allow_machine_token: bool = False) -> Identity:
        candidates = (claims.get(name) for name in self._dialect.client_claims)
        client_id = next((value for value in candidates if value and isinstance(value, str)), None)
        subject = claims.get("sub")
        if subject is None and allow_machine_token and client_id and "username" not in claims:
            subject = MACHINE_SUBJECT_PREFIX + client_id
        elif not isinstance(subject, str) or not subject:
            raise AuthError("The token has no subject (sub)")
        elif subject.startswith(MACHINE_SUBJECT_PREFIX):
            raise AuthError(f"The token's subject has the reserved prefix {MACHINE_SUBJECT_PREFIX}")
        expires_at = _check_validity_period(claims)
        if "cnf" in claims:
            raise AuthError("The token is bound to a key (cnf), so it cannot be used as a bearer token")
        self._check_audience(get_audiences(claims), client_id, resource)
        scopes = _parse_scope_claim(claims)
        return self._dialect.identity_type(subject, self._issuer, client_id, scopes, expires_at, claims)

    def _check_audience(self, audiences: list[Any], client_id: str | None, resource: str) -> None:
        if self.client_ids and client_id not in self.client_ids:
            raise AuthError(
                f"The token's client is {truncate_claim(client_id)}, which is not in this server's client_ids"
            )
        expected = self.audience or (resource,)
        if any(is_same_audience(audience, accepted) for audience in audiences for accepted in expected):
            return
        is_absent = audiences in ([], [self._dialect.default_audience or ""])
        if is_absent and self.client_ids:
            return
        actual = f"The token's audience is {truncate_claim(' and '.join(map(str, audiences)))}"
        message = actual if audiences else "The token has no audience (aud)"
        message += f", this server expects {' or '.join(expected)}"
        raise AuthError(f"{message}. {self._dialect.audience_hint}" if is_absent else message)


def get_audiences(claims: Claims) -> list[Any]:
    audiences = claims.get("aud")
    return [] if audiences is None else audiences if isinstance(audiences, list) else [audiences]


def has_expired(expires_at: float | None) -> bool:
    return expires_at is not None and expires_at + MAX_CLOCK_SKEW <= time.time()


def truncate_claim(claim: object) -> str:
    """Truncate `claim` to a length that fits in an error description."""
    text = str(claim)
    return text if len(text) <= 200 else text[:200] + "..."


def _has_non_access_token_claims(claims: Claims) -> bool:
    return (
        "at_hash" in claims
        or "c_hash" in claims
        or claims.get("token_use") in ("id", "id_token", "refresh_token")
        or claims.get("typ") in ("ID", "Refresh", "Offline", "Logout")
    )


def _parse_string_setting(setting: str, values: str | Iterable[str] | None) -> tuple[str, ...]:
    if values is None:
        return ()
    names = (values,) if isinstance(values, str) else tuple(values)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{setting} must be one or more non-blank strings, got {names!r}")
    return tuple(name.strip() for name in names)


def _check_validity_period(claims: Claims) -> float:
    expires_at, not_before = _parse_timestamp(claims, "exp"), _parse_timestamp(claims, "nbf")
    if expires_at is None:
        raise AuthError("The token has no expiry (exp)")
    if has_expired(expires_at):
        raise AuthError("The token has expired")
    if not_before is not None and not_before - MAX_CLOCK_SKEW > time.time():
        raise AuthError("The token is not valid yet (nbf)")
    return expires_at


def _parse_timestamp(claims: Claims, name: str) -> float | None:
    value: float | None = claims.get(name)
    if value is not None and (type(value) not in (int, float) or abs(value) > 1e15 or math.isnan(value)):
        raise AuthError(f"The token's {name} is not a valid timestamp")
    return value


def _parse_scope_claim(claims: Claims) -> list[str]:
    granted = claims.get("scope") or claims.get("scp") or []
    if isinstance(granted, str):
        return granted.split()
    if isinstance(granted, list) and all(isinstance(name, str) for name in granted):
        return granted
    raise AuthError("The token's scopes are neither a string nor a list of strings")
