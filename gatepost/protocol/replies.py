"""JSON-RPC responses, with their HTTP status and the outcome that is logged."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS
from pydantic_core import to_json

from gatepost.protocol.errors import RequestRejectedError
from gatepost.protocol.messages import REQUEST_ID_TYPES, RpcCall
from gatepost.protocol.versions import ProtocolVersion
from gatepost.utils.encoding import encode_json

_GENERIC_CODES = (types.PARSE_ERROR, types.INVALID_REQUEST, types.INVALID_PARAMS)
_CLOSE_CONNECTION = [(b"connection", b"close")]
_HEADERS_BY_STATUS = {405: [(b"allow", b"POST, OPTIONS")], 408: _CLOSE_CONNECTION, 413: _CLOSE_CONNECTION}


@dataclass(slots=True)
class Reply:
    body: bytes
    outcome: str = "ok"
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ()


def create_result_reply(request_id: int | str, result: bytes, outcome: str = "ok") -> Reply:
    # `join`, here and for other results: `%` overallocates and then shrinks its buffer, which is slow for large ones.
    return Reply(b"".join((b'{"jsonrpc":"2.0","id":', to_json(request_id), b',"result":', result, b"}")), outcome)


def create_error_reply(request_id: object, error: MCPError, version: ProtocolVersion | None = None) -> Reply:
    """Without a `version`, only a `RequestRejectedError` gets an HTTP error status."""
    outcome = "invalid" if error.code in (*_GENERIC_CODES, types.METHOD_NOT_FOUND) else "error"
    status, headers = 200, []
    if isinstance(error, RequestRejectedError):
        status, outcome, retry_after = error.status, error.outcome, error.retry_after
        headers = [(b"retry-after", b"%d" % retry_after)] if retry_after else _HEADERS_BY_STATUS.get(status, [])
    elif version is not None and version.has_error_statuses and error.code not in _GENERIC_CODES:
        status = ERROR_CODE_HTTP_STATUS.get(error.code, 200)
    # The SDK's client would interpret this code, from a handler or an upstream, as its own connection closing.
    code = types.INTERNAL_ERROR if error.code == types.CONNECTION_CLOSED else error.code
    fields: dict[str, Any] = {"code": code, "message": error.message}
    if error.data is not None:
        fields["data"] = error.data
    # Unlike pydantic-core, `json` can escape a lone surrogate in the id.
    encoded_id = json.dumps(request_id if type(request_id) in REQUEST_ID_TYPES else None).encode()
    return Reply(b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (encoded_id, encode_json(fields)), outcome, status, headers)


def create_rejection_reply(call: RpcCall, error: MCPError) -> Reply:
    """Return the reply for a valid `call` that fails with `error` before its handler runs."""
    reply = create_error_reply(call.id, error, call.version)
    if isinstance(error, RequestRejectedError) and error.is_per_caller and not call.version.has_error_statuses:
        reply.status = 200  # an error status ends the whole session of an mcp 1.x client
        if call.method == "tools/call":
            result = {"content": [{"type": "text", "text": error.message}], "isError": True}
            reply.body = create_result_reply(call.id, encode_json(result)).body
    return reply
