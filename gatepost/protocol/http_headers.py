"""Validating the headers of a streamable-HTTP request."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import mcp_types as types
from mcp.shared.inbound import find_duplicated_routing_header, validate_mcp_param_headers
from starlette.datastructures import Headers

from gatepost.protocol.errors import RequestRejectedError, convert_sdk_rejection
from gatepost.protocol.session_id import MAX_SESSION_ID_LENGTH
from gatepost.protocol.versions import STATELESS_VERSIONS
from gatepost.utils.headers import collapse_repeats


class AcceptedMediaTypes(NamedTuple):
    json: bool
    event_stream: bool


def merge_repeated_headers(pairs: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return the headers of a request that repeats one of them. Lines with the same value count once."""
    names = [name.decode("latin-1") for name, _ in dict.fromkeys(map(tuple, pairs))]
    repeated = find_duplicated_routing_header((name, "") for name in names)
    if repeated := repeated or ("mcp-session-id" if names.count("mcp-session-id") > 1 else None):
        message = f"{repeated} header appears more than once, with different values"
        raise RequestRejectedError(types.HEADER_MISMATCH, message)
    return {**dict(pairs), b"accept": b",".join(value for name, value in pairs if name == b"accept")}


def parse_session_header(header: bytes, version_name: str) -> str | None:
    """Return the value of `Mcp-Session-Id`, or `None` for a protocol version without sessions."""
    if version_name in STATELESS_VERSIONS:
        return None
    session_id = header.decode("latin-1")
    if "," in session_id:
        session_id = collapse_repeats(session_id)
    if len(session_id) > MAX_SESSION_ID_LENGTH:
        raise RequestRejectedError(
            types.INVALID_REQUEST, f"Mcp-Session-Id must have at most {MAX_SESSION_ID_LENGTH} characters"
        )
    return session_id


def check_mirrored_headers(
    schema: Mapping[str, Any], arguments: Mapping[str, Any], pairs: list[tuple[bytes, bytes]]
) -> None:
    """Compare the `Mcp-Param-*` headers with the arguments that they mirror."""
    if validate_mcp_param_headers(schema, arguments, Headers(raw=pairs)):
        collapsed = [(name, collapse_repeats(value.decode("latin-1")).encode("latin-1")) for name, value in pairs]
        if rejection := validate_mcp_param_headers(schema, arguments, Headers(raw=list(dict.fromkeys(collapsed)))):
            raise convert_sdk_rejection(rejection)


@lru_cache(maxsize=32)
def negotiate_media_types(content_type: bytes, accept: bytes) -> AcceptedMediaTypes:
    if collapse_repeats(content_type.decode("latin-1")).partition(";")[0].strip().lower() != "application/json":
        raise RequestRejectedError(types.INVALID_REQUEST, "Content-Type must be application/json", status=415)
    is_accepted = {}
    for entry in (accept.decode("latin-1").lower().replace(" ", "") or "*/*").split(","):
        media_type, *parameters = entry.split(";")
        is_accepted[media_type] = not any(parameter.rstrip("0.") == "q=" for parameter in parameters)
    accepts_any = is_accepted.get("*/*", False)
    accepted = AcceptedMediaTypes(
        is_accepted.get("application/json", is_accepted.get("application/*", accepts_any)),
        is_accepted.get("text/event-stream", is_accepted.get("text/*", accepts_any)),
    )
    if not any(accepted):
        message = "Accept must allow application/json or text/event-stream"
        raise RequestRejectedError(types.INVALID_REQUEST, message, status=406)
    return accepted
