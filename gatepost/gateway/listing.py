"""Fetching an upstream's lists, and building a handler registry from them."""

import asyncio
import logging
from copy import copy
from typing import Any, Self

from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND
from pydantic import ValidationError

from gatepost.gateway.client.errors import UpstreamError
from gatepost.gateway.client.pending import Headers
from gatepost.gateway.client.session import Session
from gatepost.gateway.handlers import ProxyHandler, ProxyServices
from gatepost.gateway.options import UpstreamOptions, matches_any_pattern
from gatepost.handlers.registry import HandlerMatch, HandlerRegistry
from gatepost.protocol.item_kinds import ITEM_KINDS, serialize_list_item
from gatepost.protocol.versions import LATEST_STATELESS_VERSION
from gatepost.utils.validation_errors import summarize_validation_error

logger = logging.getLogger("gatepost")

MAX_ITEMS = 20_000
Lists = dict[str, list[Any]]


async def fetch_lists(upstream: UpstreamOptions, session: Session, headers: Headers) -> Lists:
    async def fetch_items(kind: str) -> list[Any]:
        method, field, *_ = ITEM_KINDS[kind]
        has_capability = session.capabilities.get(method.partition("/")[0]) is not None
        # A session that callers share has only the capabilities that were declared to its first caller.
        if not has_capability and not upstream.has_per_user_credentials:
            return []
        items: list[Any] = []
        cursor = None
        while True:
            try:
                page = await session.request(method, {"cursor": cursor} if cursor else {}, headers)
            except MCPError as error:
                if error.code == METHOD_NOT_FOUND or not has_capability:
                    return []
                raise UpstreamError(upstream.name, f"rejected {method}", error) from None
            if not isinstance(page.get(field), list) or len(items) + len(page[field]) > MAX_ITEMS:
                raise UpstreamError(upstream.name, f"responded to {method} without a list of at most {MAX_ITEMS} items")
            items += page[field]
            if not (cursor := page.get("nextCursor")):
                return items

    results = await asyncio.gather(*map(fetch_items, ITEM_KINDS), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return {kind: items for kind, items in zip(ITEM_KINDS, results, strict=True) if isinstance(items, list)}


class UpstreamRegistry(HandlerRegistry):
    """`lists` is `None` for an upstream whose lists have not been fetched yet."""

    estimated_size = 0
    """The bytes of memory that the registry retains."""

    def __init__(self, upstream: UpstreamOptions, services: ProxyServices, lists: Lists | None) -> None:
        super().__init__(f"upstream {upstream.name!r}")
        self.lists = lists or {}
        self._upstream = upstream
        self._unlisted_handler = ProxyHandler(upstream, services, "unlisted", "", {})
        if lists is None and upstream.full_prefix:
            self.fallback_handler = ProxyHandler(upstream, services, "unknown", "", {})
        handlers: dict[tuple[str, str], ProxyHandler | None] = {}
        for kind, items in self.lists.items():
            for key, item in self._select_items(kind, items).items():
                handler = ProxyHandler(upstream, services, kind, key, item)
                if handlers.setdefault((kind, handler.key), handler) is not handler:
                    handlers[kind, handler.key] = None
                    logger.error(
                        "Collision: two items of %s are named %r, so neither is served", self.owner, handler.key
                    )
        for handler in filter(None, handlers.values()):
            self.add(handler)
        if lists is not None and not upstream.has_per_user_credentials:
            self._check_patterns()
        uris = () if upstream.uri_filter.is_active else (*self.handlers["resource"], *self.handlers["template"])
        self._schemes = {uri.partition(":")[0] for uri in uris}

    def get_listed_items(self, kind: str) -> list[Any]:
        return self.lists.get(kind, []) if self.is_listed else []

    def copy_as_unlisted(self) -> Self:
        if not self.is_listed:
            return self
        registry = copy(self)
        registry.is_listed = False
        return registry

    def find_resource(self, uri: str) -> HandlerMatch | None:
        if match := super().find_resource(uri):
            handler = match[0]
            is_allowed = handler.kind == "resource" or self._upstream.uri_filter.allows_expansion(uri, handler.key)
            return match if is_allowed else None
        # A tool's result may link to a resource that is in no list.
        return (self._unlisted_handler, {}) if uri.partition(":")[0] in self._schemes else None

    def _check_patterns(self) -> None:
        """Log each pattern that matches nothing: a misspelled one leaves its tool unprotected."""
        upstream = self._upstream
        patterns = (*upstream.exclude, *upstream.tool_scopes, *upstream.tool_rate_limits)
        if not (name_patterns := [pattern for pattern in patterns if ":" not in pattern]):
            return
        names: set[str] = set()
        for kind, items in self.lists.items():
            for key in (str(item.get(ITEM_KINDS[kind].key_field)) for item in items if isinstance(item, dict)):
                names |= upstream.get_name_variants(key) if kind in ("tool", "prompt") else {key}
        for pattern in name_patterns:
            if not matches_any_pattern([pattern], *names):
                logger.warning("The pattern %r matches nothing that %s offers", pattern, self.owner)

    def _select_items(self, kind: str, items: list[Any]) -> dict[str, Any]:
        """Return the valid, allowed items by key. One invalid item would make a client reject the merged list."""
        upstream, items_by_key = self._upstream, {}
        for item in items:
            try:
                key = serialize_list_item(kind, LATEST_STATELESS_VERSION, item)[ITEM_KINDS[kind].key_field]
            except ValidationError as error:
                logger.warning(
                    "A %s of %s is invalid, and is omitted: %r", kind, self.owner, summarize_validation_error(error)
                )
                continue
            if kind in ("tool", "prompt"):
                names = upstream.get_name_variants(key)
                is_allowed = matches_any_pattern(upstream.include, *names) and not matches_any_pattern(
                    upstream.exclude, *names
                )
            else:
                is_allowed = upstream.uri_filter.allows_listed(key)
            if key and is_allowed:
                items_by_key[key] = item
        return items_by_key
