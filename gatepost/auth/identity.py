"""The verified caller."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gatepost.utils.frozen import freeze

_SCOPE_PATTERN = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3


@dataclass(frozen=True, init=False)
class Identity:
    """The verified caller of a request. It is deeply immutable, and does not contain the token.

    Subjects are unique only within an issuer, so key stored data by `(issuer, subject)`.

    Args:
        subject: The caller's identifier at the issuer, from the `sub` claim.
        issuer: The issuer of the token.
        client_id: The OAuth client that obtained the token, if known.
        scopes: The granted scopes. A string is split at whitespace.
        expires_at: The token's expiry in seconds since the epoch, or `None` if it does not expire.
        claims: The token's claims. They are copied into read-only mappings and tuples.
    """

    subject: str
    issuer: str
    client_id: str | None
    scopes: frozenset[str]
    expires_at: float | None
    claims: Mapping[str, Any]

    def __init__(
        self,
        subject: str,
        issuer: str = "",
        client_id: str | None = None,
        scopes: Iterable[str] = (),
        expires_at: float | None = None,
        claims: Mapping[str, Any] | None = None,
    ) -> None:
        vars(self).update(
            subject=subject,
            issuer=issuer,
            client_id=client_id,
            scopes=frozenset(scopes.split() if isinstance(scopes, str) else scopes),
            expires_at=expires_at,
            claims=freeze(claims or {}),
        )

    def __repr__(self) -> str:
        return f"<Identity {self.subject!r} of {self.issuer!r}>"  # claims are personal data; keep them out of logs

    # The interface of Starlette's `request.user`.

    @property
    def is_authenticated(self) -> bool:
        """Always `True`, for Starlette's `request.user`."""
        return True

    @property
    def display_name(self) -> str:
        """The subject, for Starlette's `request.user`."""
        return self.subject

    @property
    def identity(self) -> str:
        """The issuer and the subject, separated by a space, for Starlette's `request.user`."""
        return f"{self.issuer} {self.subject}"


def get_caller_key(identity: Identity | None) -> tuple[str, str] | None:
    """The key under which limits count a caller; `None` for an anonymous one."""
    return None if identity is None else (identity.issuer, identity.subject)


def get_client_key(identity: Identity | None) -> tuple[str | None, ...]:
    """Return the caller's key followed by their OAuth client id. Sessions and `requestState`s are bound to it."""
    return (None, None, None) if identity is None else (identity.issuer, identity.subject, identity.client_id)


def is_scope(name: object) -> bool:
    return isinstance(name, str) and _SCOPE_PATTERN.fullmatch(name) is not None


def parse_scopes(scopes: Iterable[str]) -> tuple[str, ...]:
    """Validate and deduplicate configured scopes. A string is split at whitespace."""
    names = tuple(dict.fromkeys(scopes.split() if isinstance(scopes, str) else scopes))
    for name in names:
        if not is_scope(name):
            raise ValueError(f"{name!r} is not a scope: expected printable ASCII without spaces, quotes or backslashes")
    return names
