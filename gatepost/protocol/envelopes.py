"""Caching the request envelopes that have passed the SDK's validators."""

from typing import Any

from pydantic_core import to_json

from gatepost.protocol.messages import RpcCall, parse_call
from gatepost.protocol.versions import ProtocolVersion
from gatepost.utils.cache import BoundedCache
from gatepost.utils.headers import collapse_repeats

MAX_CACHED_ENVELOPES = 2048
MAX_ENVELOPE_SIZE = 2048
_ROUTING_HEADERS = _VERSION, _METHOD, _NAME = (b"mcp-protocol-version", b"mcp-method", b"mcp-name")


class EnvelopeCache:
    """A client's requests differ in little but their id and arguments, so the remainder is validated once."""

    def __init__(self) -> None:
        self._versions: BoundedCache[tuple[Any, ...], ProtocolVersion] = BoundedCache(MAX_CACHED_ENVELOPES)

    def parse_call(self, message: dict[str, Any], version_name: str, headers: dict[bytes, bytes]) -> RpcCall:
        method, params = message["method"], message.get("params")
        envelope = params
        if method == "tools/call" and params and type(params.get("arguments")) is dict:
            envelope = {**params, "arguments": {}}
        if envelope and type(meta := envelope.get("_meta")) is dict and type(meta.get("progressToken")) in (int, str):
            envelope = {**envelope, "_meta": {**meta, "progressToken": 0}}
        key = (to_json(envelope), method, headers.get(_VERSION), headers.get(_METHOD), headers.get(_NAME))
        if version := self._versions.get(key):
            return RpcCall(message["id"], method, params or {}, version)
        routing = {name.decode(): headers[name].decode("latin-1") for name in _ROUTING_HEADERS if name in headers}
        for name, value in routing.items():
            if "," in value and not (params and value in (params.get("name"), params.get("uri"))):
                routing[name] = collapse_repeats(value)
        call = parse_call(message, version_name, routing)
        if sum(len(part or "") for part in key) <= MAX_ENVELOPE_SIZE:
            self._versions.put(key, call.version)
        return call
