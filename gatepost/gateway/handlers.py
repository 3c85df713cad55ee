"""The handler of an upstream's tool, resource or prompt."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map
from mcp.shared.uri_template import UriTemplate

from gatepost.auth.identity import Identity
from gatepost.gateway.client.errors import UpstreamError
from gatepost.gateway.client.pending import Json
from gatepost.gateway.forwarding import RelayedCall
from gatepost.gateway.options import UpstreamOptions, matches_any_pattern
from gatepost.handlers.base import ItemHandler
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer, ToolResultError
from gatepost.protocol.versions import ProtocolVersion
from gatepost.providers.context import Context
from gatepost.providers.scope import RequestScope
from gatepost.storage.rate_counter import parse_rates


@dataclass(frozen=True, slots=True)
class ProxyServices:
    """The collaborators that all handlers of one upstream share."""

    create_forwarding: Callable[[RpcCall, RequestScope], RelayedCall]
    watch_resource: Callable[[str, Identity | None], None]
    serializer: ResultSerializer


class ProxyHandler(ItemHandler):
    """`key` is the item's name or URI at the upstream.

    `kind` may also be `unlisted`, for a URI that is in no list, or `unknown`, for a tool before the first fetch.
    """

    def __init__(self, upstream: UpstreamOptions, services: ProxyServices, kind: str, key: str, item: Json) -> None:
        self._upstream, self._services, self._upstream_key = upstream, services, key
        self._header_names: dict[tuple[str, ...], str] = {}
        self.kind, self.key, self.name, self._item = kind, key, upstream.name, item
        self.scopes, self.timeout = tuple(upstream.scopes), upstream.timeout
        self.timeout_label = f"The call to upstream {upstream.name!r}"
        if kind in ("tool", "prompt"):
            self.key = self.name = upstream.get_listed_name(key)
            self._item = {**item, "name": self.key}
        if kind == "tool":
            self._apply_tool_rules(item["inputSchema"])
        elif kind == "template":
            self._template = UriTemplate.parse("unmatched:")  # used if the SDK cannot parse `key`
            with suppress(ValueError):
                self._set_template(UriTemplate.parse(key))

    def _apply_tool_rules(self, schema: Json) -> None:
        tool_names = self._upstream.get_name_variants(self._upstream_key)
        for pattern, scopes in self._upstream.tool_scopes.items():
            self.scopes += tuple(scopes) if matches_any_pattern([pattern], *tool_names) else ()
        for pattern, rate in self._upstream.tool_rate_limits.items():
            self.rates += parse_rates(rate) if matches_any_pattern([pattern], *tool_names) else ()
        if (names := x_mcp_header_map(schema)) and not find_invalid_x_mcp_header(schema):
            self.mirrored_schema, self._header_names = schema, names

    def get_list_item(self, version: ProtocolVersion) -> dict[str, Any]:
        schema = self._item.get("outputSchema") if self.kind == "tool" and not version.has_non_object_output else None
        if schema is not None and schema.get("type") != "object":  # only 2026 allows it
            return {name: value for name, value in self._item.items() if name != "outputSchema"}
        return self._item

    def drop_arguments(self, arguments: Mapping[str, Any], names: frozenset[str]) -> Mapping[str, Any]:
        if names.isdisjoint(arguments):
            return arguments
        dropped_names = names - _get_declared_arguments(self._item.get("inputSchema", {}))
        return {name: value for name, value in arguments.items() if name not in dropped_names}

    def watch_resource(self, uri: str, identity: Identity | None) -> None:
        self._services.watch_resource(uri, identity)

    async def invoke(self, call: RpcCall, arguments: Mapping[str, Any], ctx: Context) -> Json:
        if self.kind == "unknown":  # not forwarded, because `tool_scopes` or `exclude` might forbid the tool
            raise UpstreamError(self._upstream.name, "is not available")
        params = dict(call.params)
        if self.kind in ("tool", "prompt"):
            if call.method == "completion/complete":
                params["ref"] = {**params["ref"], "name": self._upstream_key}
            else:
                params["name"] = self._upstream_key
        if self.kind == "tool" and params.get("arguments"):
            params["arguments"] = arguments
        headers = mcp_param_headers(self._header_names, arguments)
        return await self._services.create_forwarding(call, ctx._scope).run(params, headers)

    def serialize(self, call: RpcCall, value: Json) -> bytes:
        result = self._services.serializer.serialize_result(value, call.version)
        if value.get("isError"):
            raise ToolResultError(result)
        return result


def _get_declared_arguments(root: Json) -> set[str]:
    """Return an input schema's top-level property names, including those behind `$ref` and composition keywords."""
    names: set[str] = set()
    pending: list[Any] = [root]
    visited: set[int] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending.extend(node)
        elif isinstance(node, dict) and id(node) not in visited:
            visited.add(id(node))
            if isinstance(properties := node.get("properties"), dict):
                names.update(properties)
            pending.extend(node.get(keyword) for keyword in ("allOf", "anyOf", "oneOf", "then", "else"))
            section, _, name = str(node.get("$ref", "")).removeprefix("#/").partition("/")
            if isinstance(definitions := root.get(section), dict):
                pending.append(definitions.get(name))
    return names
