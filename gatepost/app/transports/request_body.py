"""Reading the body of an HTTP request, within `max_body_size` and the request's memory reservation."""

from typing import Any

import mcp_types as types
from starlette.types import Message, Receive

from gatepost.dispatch.admission import Reservation
from gatepost.protocol.decoding import decode_message
from gatepost.protocol.errors import RequestRejectedError


async def read_message(headers: dict[bytes, bytes], receive: Receive, reservation: Reservation, max_size: int) -> Any:
    """Return the body as JSON data. Raises `RequestRejectedError`."""
    content_length = headers.get(b"content-length", b"")
    declared_size = int(content_length) if content_length.isdigit() and len(content_length) < 30 else 0
    if declared_size > max_size:
        raise _create_size_error(max_size)
    reservation.reserve_request(declared_size)
    event = await receive()
    body = event.get("body", b"")
    if event.get("more_body") or len(body) != declared_size or not declared_size:
        body = await _read_chunks(event, receive, reservation, declared_size, max_size)
    reservation.reserve_parsed_body(body)
    return decode_message(body)


async def _read_chunks(
    event: Message, receive: Receive, reservation: Reservation, declared_size: int, max_size: int
) -> bytes:
    """Return the body that begins with `event`, where that is not the whole `declared_size`."""
    chunks, size, reserved_size = [], 0, declared_size
    while True:
        chunks.append(chunk := event.get("body", b""))
        if (size := size + len(chunk)) > max_size:
            raise _create_size_error(max_size)
        if size > reserved_size:
            reservation.reserve_body(size - reserved_size)
            reserved_size = size
        if not event.get("more_body"):
            break
        event = await receive()
    if size < declared_size or event["type"] == "http.disconnect":
        raise RequestRejectedError(types.PARSE_ERROR, f"The body ended prematurely after {size} bytes")
    return b"".join(chunks)


def _create_size_error(max_size: int) -> RequestRejectedError:
    message = f"The body is larger than {max_size} bytes (max_body_size)"
    return RequestRejectedError(types.INVALID_REQUEST, message, status=413)
