"""Validating a JSON-RPC message, on every transport."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mcp_types as types
from mcp.shared.inbound import (
    NAME_BEARING_METHODS,
    InboundLadderRejection,
    classify_inbound_request,
    decode_header_value,
    unsupported_protocol_version_rejection,
)
from mcp_types.methods import validate_client_request
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from gatepost.protocol.errors import RequestRejectedError, convert_sdk_rejection
from gatepost.protocol.session_id import parse_session_id
from gatepost.protocol.value_limit import check_envelope_size
from gatepost.protocol.versions import SESSION_VERSIONS, STATELESS_VERSIONS, ProtocolVersion, negotiate_session_version
from gatepost.providers.request import ClientDescription, RequestInfo
from gatepost.utils.validation_errors import get_validation_errors, summarize_validation_error

REQUEST_ID_TYPES = (int, str)
_PARAMS_TYPES = (dict, type(None))

SendMessage = Callable[[dict[str, Any] | None], Awaitable[None]]
"""Sends the client a message before the reply. `None` only opens the stream."""


@dataclass(slots=True)
class RpcCall:
    """A request whose envelope and parameters are valid for its protocol version."""

    id: int | str
    method: str
    params: dict[str, Any]
    version: ProtocolVersion
    session_id: str | None = None
    session_client: Mapping[str, Any] | None = None
    """The `info` and `capabilities` from `initialize`, where `session_id` does not contain them, as on stdio."""
    send_message: SendMessage | None = None
    """`None` if the transport can send only the reply."""

    def get_client_description(self) -> Mapping[str, Any] | None:
        """Return the client's unverified `info` and `capabilities`, from this request or from its session."""
        if self.version.has_sessions:
            return self.session_client or (parse_session_id(self.session_id) if self.session_id else None)
        meta = self.params["_meta"]
        return {"info": meta.get(types.CLIENT_INFO_META_KEY), "capabilities": meta[types.CLIENT_CAPABILITIES_META_KEY]}

    def get_client_capabilities(self) -> Mapping[str, Any]:
        return (self.get_client_description() or {}).get("capabilities") or {}

    def create_request_info(self) -> RequestInfo:
        client = ClientDescription(**description) if (description := self.get_client_description()) else None
        return RequestInfo(self.id, self.version.name, client, self.params.get("_meta") or {})


def get_message_id(message: object) -> object:
    return message.get("id") if isinstance(message, dict) else None


def is_request(message: Any) -> bool:
    """Return whether `message` is a request, not a notification or a response. Raises if it is none of them."""
    if not isinstance(message, dict):
        raise RequestRejectedError(types.INVALID_REQUEST, "A message must be a JSON object")
    if message.get("jsonrpc") != "2.0":
        raise RequestRejectedError(types.INVALID_REQUEST, 'jsonrpc must be "2.0"')
    if not isinstance(message.get("method"), str):
        if "method" not in message and "id" in message and ("result" in message or "error" in message):
            return False
        raise RequestRejectedError(types.INVALID_REQUEST, "method must be a string")
    if not isinstance(message.get("params"), _PARAMS_TYPES):
        raise RequestRejectedError(types.INVALID_REQUEST, "params must be an object")
    if "id" in message and type(message["id"]) not in REQUEST_ID_TYPES:
        raise RequestRejectedError(types.INVALID_REQUEST, "id must be a string or an integer")
    return "id" in message


def parse_cancellation(message: dict[str, Any]) -> tuple[int | str, str] | None:
    """Return the request id and the reason of a `notifications/cancelled`, and `None` for any other message."""
    params = message.get("params") or {}
    if message.get("method") != "notifications/cancelled" or type(params.get("requestId")) not in REQUEST_ID_TYPES:
        return None
    return params["requestId"], str(params.get("reason") or "The client cancelled the request")[:200]


def parse_call(message: dict[str, Any], version_name: str, headers: Mapping[str, str] | None = None) -> RpcCall:
    """Validate a request. `version_name` is the transport's: from a header, or from the session."""
    method, params = message["method"], message.get("params") or {}
    version = _select_version(message, params, version_name, headers)
    if headers is not None and not version.has_mirrored_headers:
        _check_optional_headers(method, params, headers)
    check_envelope_size(method, params)
    try:
        validate_client_request(method, version.name, message.get("params"))
    except KeyError:
        status = 404 if version.has_error_statuses else 200
        raise RequestRejectedError(types.METHOD_NOT_FOUND, "Method not found", method[:200], status) from None
    except ValidationError as error:
        is_in_meta = any(path.split(".")[:2] == ["params", "_meta"] for path, _ in get_validation_errors(error))
        text = f"Invalid request: {summarize_validation_error(error)}"
        raise RequestRejectedError(types.INVALID_PARAMS, text, status=400 if is_in_meta else 200) from None
    return RpcCall(message["id"], method, params, version)


def check_version(version_name: str) -> None:
    if rejection := unsupported_protocol_version_rejection(version_name, KNOWN_PROTOCOL_VERSIONS[::-1]):
        raise convert_sdk_rejection(rejection)


def _select_version(
    message: dict[str, Any], params: dict[str, Any], version_name: str, headers: Mapping[str, str] | None
) -> ProtocolVersion:
    meta, is_initialize = params.get("_meta"), message["method"] == "initialize"
    has_envelope = isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta
    if is_initialize and not has_envelope:
        return negotiate_session_version(version_name)  # nothing is negotiated yet, so any header is accepted
    if version_name in STATELESS_VERSIONS or (has_envelope and not is_initialize):
        route = classify_inbound_request(message, headers=headers)
        if isinstance(route, InboundLadderRejection):
            raise convert_sdk_rejection(route)
        return STATELESS_VERSIONS[route.protocol_version]
    check_version(version_name)
    return SESSION_VERSIONS[version_name]


def _check_optional_headers(method: str, params: dict[str, Any], headers: Mapping[str, str]) -> None:
    """A 2025 client sends no mirrored headers. If they are present, a proxy may have authorized the call by them."""
    if headers.get("mcp-method", method) != method:
        raise RequestRejectedError(types.HEADER_MISMATCH, "mcp-method header does not match the request body's method")
    key = NAME_BEARING_METHODS.get(method)
    if key and "mcp-name" in headers and decode_header_value(headers["mcp-name"]) != params.get(key):
        message = f"mcp-name header does not match the request body's {key!r} parameter"
        raise RequestRejectedError(types.HEADER_MISMATCH, message)
