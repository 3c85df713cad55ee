"""Attributing an unverified token to an issuer, by its `iss` or its prefix."""

import re
from collections.abc import Iterable
from hashlib import sha256

from pydantic_core import from_json

from gatepost.utils.encoding import decode_base64url


def read_unverified_issuer(token: str) -> object:
    """The `iss` of a signed JWT's payload or an encrypted JWT's header, whatever its algorithm; else `None`."""
    segments = token.split(".", 5)
    if len(segments) not in (3, 5):
        return None
    header = _decode_segment(segments[0])
    if "alg" not in header:
        return None
    return (_decode_segment(segments[1]) if len(segments) == 3 else header).get("iss")


def parse_token_prefixes(prefixes: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """`None` declares nothing. An empty tuple declares that the verifier accepts only JWTs."""
    if prefixes is None:
        return None
    parsed = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
    if not all(isinstance(prefix, str) and re.fullmatch(r"[!-~]+", prefix) for prefix in parsed):
        raise ValueError(f"token_prefixes must be non-empty ASCII strings without spaces, got {parsed!r}")
    return parsed


def _decode_segment(segment: str) -> dict[str, object]:
    try:
        document = from_json(decode_base64url(segment))
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


TokenKey = tuple[bytes, str]


def get_token_key(token: str, resource: str) -> TokenKey:
    """Return the cache key for `token`, so that no cache holds the token itself."""
    return sha256(token.encode()).digest(), resource
