"""Serializing results for each protocol version."""

from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError
from pydantic_core import to_json

from gatepost.protocol.versions import ProtocolVersion
from gatepost.providers.errors import ToolError
from gatepost.utils.encoding import encode_json

_TEXT_START = b'{"content":[{"type":"text","text":'


class ToolResultError(ToolError):
    """A serialized tool result with `isError`. It is raised, so that providers roll back."""

    def __init__(self, result: bytes) -> None:
        super().__init__("The tool returned an error result")
        self.result = result


class ResultSerializer:
    """Writes the results of one server. The common shapes are concatenated from bytes, without a model."""

    def __init__(self, server_info: dict[str, Any], *, is_public: bool) -> None:
        self.is_public = is_public
        """Whether the server has no authentication, so that a shared cache may store its results."""
        self._server_meta = {types.SERVER_INFO_META_KEY: server_info}
        self._metadata_suffix = b',"resultType":"complete","_meta":%b}' % to_json(self._server_meta)

    def serialize_result(self, result: dict[str, Any], version: ProtocolVersion) -> bytes:
        if version.has_result_metadata:
            result = {"resultType": "complete", **result, "_meta": {**(result.get("_meta") or {}), **self._server_meta}}
        return encode_json(result)

    def serialize_text(self, text: str, version: ProtocolVersion, *, is_error: bool) -> bytes:
        """Return a tool result with one text block."""
        suffix = self._metadata_suffix if version.has_result_metadata else b"}"
        return b"".join((_TEXT_START, encode_json(text), b'}],"isError":', b"true" if is_error else b"false", suffix))

    def serialize_structured(self, text_json: bytes, content_json: bytes, version: ProtocolVersion) -> bytes:
        """Return a tool result with one text block and `structuredContent`, from the JSON of each."""
        suffix = self._metadata_suffix if version.has_result_metadata else b"}"
        return b"".join((_TEXT_START, text_json, b'}],"structuredContent":', content_json, b',"isError":false', suffix))

    def get_cache_hints(self, ttl: float, version: ProtocolVersion) -> dict[str, Any]:
        """Return the fields that let a client cache a result for `ttl` seconds; none if `version` lacks them."""
        if not version.has_cache_hints:
            return {}
        return {"ttlMs": int(ttl * 1000), "cacheScope": "public" if ttl and self.is_public else "private"}


def create_unknown_resource_error(uri: str, version: ProtocolVersion) -> MCPError:
    return MCPError(version.resource_not_found_code, f"Unknown resource: {uri[:200]}", {"uri": uri[:2000]})
