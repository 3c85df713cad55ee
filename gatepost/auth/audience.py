"""Comparing audiences and resource identifiers."""

import re

from gatepost.utils.urls import DEFAULT_PORTS

# Not `urlsplit`, which drops tabs and newlines and so would equate different strings.
_HTTP_URL = re.compile(
    r"(https?)://([\w.~%-]+|\[[0-9a-f:.]+\])(?::(\d{0,5}))?(/[!-\"$->@-~]*)?([?#][!-~]*)?", re.ASCII | re.IGNORECASE
)
_PERCENT_ENCODED = re.compile(r"%([0-9a-fA-F]{2})")
_UNRESERVED = re.compile(r"[\w.~-]", re.ASCII)


def is_same_audience(first: object, second: object) -> bool:
    """Whether two strings are equal, or are equivalent HTTP URLs (RFC 3986, section 6.2).

    One trailing slash is not significant: an endpoint is served with and without it, and clients send both forms.
    """
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    return first == second or _normalize_audience(first) == _normalize_audience(second)


def _normalize_audience(audience: str) -> str | tuple[str, str, int, str, str]:
    match = _HTTP_URL.fullmatch(audience)
    if match is None:
        return audience
    scheme, host, port, path, suffix = (_PERCENT_ENCODED.sub(_normalize_octet, part) for part in match.groups(""))
    scheme = scheme.lower()
    return scheme, host.lower(), int(port or DEFAULT_PORTS[scheme]), path.removesuffix("/"), suffix


def _normalize_octet(match: re.Match[str]) -> str:
    character = chr(int(match[1], 16))
    return character if _UNRESERVED.fullmatch(character) else match[0].upper()
