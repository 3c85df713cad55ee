"""Sending complete HTTP responses."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

Header = tuple[bytes, bytes]
RejectionCallback = Callable[[str], object]
"""Called with the error code of each rejected request."""
JSON_CONTENT_TYPE = (b"content-type", b"application/json")


async def send_json(send: Send, status: int, body: bytes | dict[str, Any], headers: Iterable[Header] = ()) -> None:
    if not isinstance(body, bytes):
        body = to_json(body)
    all_headers = [JSON_CONTENT_TYPE, (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": all_headers})
    await send({"type": "http.response.body", "body": body})


async def send_empty(send: Send, status: int, headers: Iterable[Header] = ()) -> None:
    length = [] if status == 204 else [(b"content-length", b"0")]
    await send({"type": "http.response.start", "status": status, "headers": [*length, *headers]})
    await send({"type": "http.response.body", "body": b""})


async def send_error_response(
    send: Send, status: int, error: str, description: str, headers: Iterable[Header] = ()
) -> None:
    """Send an error response in the OAuth format, with `error` and `error_description`."""
    await send_json(send, status, {"error": error, "error_description": description}, headers)
