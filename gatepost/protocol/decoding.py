"""Parsing the bytes of a request as JSON."""

import json
import re
from contextlib import suppress
from typing import Any

from mcp_types import PARSE_ERROR
from pydantic_core import from_json

from gatepost.protocol.errors import RequestRejectedError

_HIGH_SURROGATE, _LOW_SURROGATE = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (_HIGH_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE), re.IGNORECASE
)


class ParseError(RequestRejectedError):
    """`request_id` is the id of the message, if that could be read despite the error."""

    def __init__(self, cause: object, request_id: object) -> None:
        super().__init__(PARSE_ERROR, f"The body is not valid JSON: {cause}")
        self.request_id = request_id


def decode_message(body: bytes) -> Any:
    """Parse `body`. A lone surrogate, which JavaScript writes for a truncated emoji, becomes U+FFFD."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        cause = str(error)
    # Escaped backslashes are rewritten first, so that each remaining backslash starts an escape.
    repaired, replacement_count = _LONE_SURROGATE.subn(rb"\\ufffd", body.replace(b"\\\\", b"\\u005c"))
    if replacement_count:
        with suppress(ValueError):
            message = from_json(repaired, allow_inf_nan=False)
            # A reply with a changed id would not match its request.
            if not isinstance(message, dict) or "\ufffd" not in str(message.get("id")):
                return message
            del message
    raise ParseError(cause, find_request_id(body))


def find_request_id(body: bytes) -> object:
    """Return the id of a message that is rejected before it is parsed, or `None`.

    The standard library's parser accepts NaN, control characters and surrogates. Its hook keeps only each object's id.
    """
    text = body.decode("utf-8-sig", "replace").lstrip()
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(text, strict=False, object_hook=lambda fields: fields.get("id"))
    return None
