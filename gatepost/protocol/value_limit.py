"""Bounding the input of the SDK's validators, which build a model, of up to a kilobyte, for each object."""

from collections.abc import Mapping
from typing import Any

from mcp_types import INVALID_PARAMS

from gatepost.protocol.errors import RequestRejectedError
from gatepost.protocol.versions import RESERVED_META_PREFIX

MAX_VALUES = 20_000


def has_too_many_values(values: list[Any]) -> bool:
    """Whether `values` hold more than `MAX_VALUES` JSON values, at any depth. Extends `values`."""
    for value in values:
        if type(value) is dict:
            value = value.values()
        elif type(value) is not list:
            continue
        if len(values) + len(value) > MAX_VALUES:
            return True
        values += value
    return len(values) > MAX_VALUES


def check_envelope_size(method: str, params: Mapping[str, Any]) -> None:
    """A tool's arguments and the application's own `_meta` keys do not count: the protocol leaves them unchecked."""
    values = []
    for name, value in params.items():
        if name == "_meta" and type(value) is dict:
            values += [item for key, item in value.items() if key.startswith(RESERVED_META_PREFIX)]
        elif name != "arguments" or method != "tools/call":
            values.append(value)
    if has_too_many_values(values):
        message = f"Invalid request: params has more than {MAX_VALUES} JSON values besides a tool's arguments"
        raise RequestRejectedError(INVALID_PARAMS, message, status=200)
