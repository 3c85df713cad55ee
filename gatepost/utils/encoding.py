"""Encoding values as JSON or as a digest, also if they hold lone surrogates, which UTF-8 cannot encode."""

import base64
import json
from functools import partial
from hashlib import sha256
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

ANY_SERIALIZER = TypeAdapter(Any).serializer


def encode_json(value: Any) -> bytes:
    """Serialize `value`, with null for NaN and U+FFFD for a lone surrogate."""
    try:
        return ANY_SERIALIZER.to_json(value, by_alias=True)
    except PydanticSerializationError:
        return ANY_SERIALIZER.to_json(replace_surrogates(value), by_alias=True)


def compute_digest(value: Any) -> str:
    """Return 128 bits of the SHA-256 of JSON data, in hexadecimal. The order of keys does not affect it."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def replace_surrogates(value: Any, *, requires_unique_keys: bool = False) -> Any:
    """Return `value` with U+FFFD for each lone surrogate, in a string or at any depth of dicts, lists and tuples.

    Containers are copied, and any other object is returned unchanged. This visits every item in Python, so call it
    only after encoding has failed. With `requires_unique_keys`, two keys that become equal raise `ValueError`.
    """
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    replace = partial(replace_surrogates, requires_unique_keys=requires_unique_keys)
    if isinstance(value, dict):
        replaced = {replace(key): replace(item) for key, item in value.items()}
        if requires_unique_keys and len(replaced) < len(value):
            raise ValueError("Two keys of a dict are equal after their lone surrogates are replaced with U+FFFD")
        return replaced
    if isinstance(value, list):
        return [replace(item) for item in value]
    if isinstance(value, tuple):
        return tuple(replace(item) for item in value)
    return value


def decode_base64url(text: str) -> bytes:
    """Decode with or without padding. From Python 3.15, `urlsafe_b64decode` warns if a client sends `+` or `/`."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
