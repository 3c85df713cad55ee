"""List results, each serialized once for a protocol version, a page and a set of visible items."""

import weakref
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from gatepost.auth.identity import Identity, get_caller_key
from gatepost.handlers.base import ItemHandler
from gatepost.handlers.catalog import Catalog, Registries
from gatepost.handlers.registry import HandlerRegistry
from gatepost.protocol.item_kinds import ITEM_KINDS, KINDS_BY_LIST_METHOD
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import ResultSerializer
from gatepost.protocol.versions import ProtocolVersion
from gatepost.utils.cache import BoundedCache

MAX_CACHE_BYTES = 32 * 1024 * 1024
MIN_ENTRY_BYTES = 32 * 1024
"""A smaller result is counted as this size, which bounds the number of entries."""

_CacheKey = tuple[str, ProtocolVersion, str | None, bytes, tuple[weakref.ref[HandlerRegistry], ...]]
"""Kind, protocol version, cursor, visibility mask and upstream registries. It must keep no handler alive."""


class ListCache:
    def __init__(self, catalog: Catalog, serializer: ResultSerializer, page_size: int | None, cache_ttl: float) -> None:
        self._catalog, self._serializer, self._page_size, self._cache_ttl = catalog, serializer, page_size, cache_ttl
        self._results: BoundedCache[_CacheKey, bytes] = BoundedCache(MAX_CACHE_BYTES)
        self._generation = catalog.local.generation

    def get_result(self, call: RpcCall, identity: Identity | None, registries: Registries) -> bytes:
        local, kind = self._catalog.local, KINDS_BY_LIST_METHOD[call.method]
        if self._generation != local.generation:
            self._generation, self._results = local.generation, BoundedCache(MAX_CACHE_BYTES)
        restricted = local.restricted_handlers[kind]  # its order is constant within a generation
        visibility_mask = bytes([handler.is_visible(identity) for handler in restricted]) if restricted else b""
        registry_references = tuple(map(weakref.ref, registries)) if registries else ()
        key = (kind, call.version, call.params.get("cursor"), visibility_mask, registry_references)
        result = self._results.get(key)
        if result is None:
            self._discard_stale_entries()
            hidden = {handler for handler, visible in zip(restricted, visibility_mask, strict=True) if not visible}
            handlers = [
                handler for handler in self._catalog.merge_registries(kind, registries) if handler not in hidden
            ]
            result = self._serialize_page(call, handlers, ITEM_KINDS[kind].list_field)
            size = max(len(result) + len(visibility_mask), MIN_ENTRY_BYTES)
            self._results.put(key, result, owner=get_caller_key(identity), size=size)
        return result

    def _discard_stale_entries(self) -> None:
        """Discard the results that were built from an upstream registry that no longer exists."""
        for _, key, _ in list(self._results):
            if any(reference() is None for reference in key[-1]):
                self._results.discard(key)

    def _serialize_page(self, call: RpcCall, handlers: list[ItemHandler], field: str) -> bytes:
        # A cursor is the key of the page's first item, so it stays valid when other items are added or removed.
        keys, cursor = [handler.key for handler in handlers], call.params.get("cursor")
        if cursor and not (self._page_size and cursor in keys):
            raise MCPError(INVALID_PARAMS, "Unknown cursor; repeat the list request without a cursor")
        start = keys.index(cursor) if cursor else 0
        end = start + (self._page_size or len(handlers))
        result: dict[str, Any] = {field: [handler.get_list_item(call.version) for handler in handlers[start:end]]}
        if end < len(keys):
            result["nextCursor"] = keys[end]
        result |= self._serializer.get_cache_hints(self._cache_ttl, call.version)
        return self._serializer.serialize_result(result, call.version)
