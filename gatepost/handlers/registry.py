"""The tools, resources and prompts of one owner: the server itself, or an upstream."""

from collections.abc import Iterator, Mapping
from typing import Any

from gatepost.handlers.base import ItemHandler
from gatepost.protocol.item_kinds import ITEM_KINDS

HandlerMatch = tuple[ItemHandler, Mapping[str, Any]]
"""A handler, and the values of its URI template's variables."""


class HandlerRegistry:
    is_listed = True
    """False for an upstream that has been down for some time. Calls still reach it, and fail with its name."""
    fallback_handler: ItemHandler | None = None
    """Handles tool calls for an upstream whose tools are not known."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.handlers: dict[str, dict[str, ItemHandler]] = {kind: {} for kind in ITEM_KINDS}
        """By kind, then by key."""
        self.restricted_handlers: dict[str, set[ItemHandler]] = {kind: set() for kind in ITEM_KINDS}
        """The handlers that have `allow=`, by kind."""
        self.generation = 0
        """Incremented by each change."""
        # By the length of `uri_prefix`, then by `uri_prefix`; with the generation at which each was added.
        self._templates: dict[int, dict[str, list[tuple[int, ItemHandler]]]] = {}

    def __iter__(self) -> Iterator[ItemHandler]:
        return iter([handler for handlers in self.handlers.values() for handler in handlers.values()])

    def add(self, handler: ItemHandler) -> None:
        if self.handlers[handler.kind].setdefault(handler.key, handler) is not handler:
            raise ValueError(f"The {handler.kind} {handler.key!r} is registered twice")
        if handler.allow:
            self.restricted_handlers[handler.kind].add(handler)
        self.generation += 1
        if handler.kind == "template":
            prefix = handler.uri_prefix
            self._templates.setdefault(len(prefix), {}).setdefault(prefix, []).append((self.generation, handler))

    def remove(self, handler: ItemHandler) -> None:
        del self.handlers[handler.kind][handler.key]
        self.restricted_handlers[handler.kind].discard(handler)
        self.generation += 1
        if handler.kind == "template":
            prefix = handler.uri_prefix
            by_prefix = self._templates[len(prefix)]
            by_prefix[prefix] = [entry for entry in by_prefix[prefix] if entry[1] is not handler]
            if not by_prefix[prefix]:
                del by_prefix[prefix]
            if not by_prefix:
                del self._templates[len(prefix)]

    def find_resource(self, uri: str) -> HandlerMatch | None:
        """Return the static resource at `uri`, or else the earliest template that matches it."""
        if handler := self.handlers["resource"].get(uri):
            return handler, {}
        candidates = [
            entry
            for prefix_length, by_prefix in self._templates.items()
            for entry in by_prefix.get(uri[:prefix_length], ())
        ]
        for _, handler in sorted(candidates):
            if (variables := handler.match_uri(uri)) is not None:
                return handler, variables
        return None
