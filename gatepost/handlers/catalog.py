"""The server's own registry and its upstreams' registries, and finding the handler that a request names."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from gatepost.auth.authorizer import Authorizer
from gatepost.auth.errors import MissingScopeError
from gatepost.auth.identity import Identity
from gatepost.handlers.arguments import ALWAYS_IGNORED_ARGUMENTS
from gatepost.handlers.base import Handler, ItemHandler
from gatepost.handlers.registry import HandlerMatch, HandlerRegistry
from gatepost.protocol.item_kinds import ITEM_KINDS
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.results import create_unknown_resource_error
from gatepost.providers.scope import RequestScope

logger = logging.getLogger("gatepost")

Registries = tuple[HandlerRegistry, ...]
"""The upstreams' registries for one caller."""

MAX_PAST_COLLISIONS = 256
"""Resolved collisions to retain, so that alternating per-caller lists do not log the same ones repeatedly."""


class CatalogEntry(Protocol):
    """An upstream's registry for one caller, or for all."""

    @property
    def registry(self) -> HandlerRegistry: ...

    @property
    def initial_fetch(self) -> asyncio.Future[None] | None:
        """A running first fetch, if requests should wait for it."""


class CatalogSource(Protocol):
    """An upstream, as the catalog uses it."""

    prefix: str

    @property
    def shared_registry(self) -> HandlerRegistry:
        """The registry of the items that it offers to all callers."""

    def get_catalog_entry(self, scope: RequestScope, is_list: bool) -> CatalogEntry: ...


class Catalog:
    def __init__(self, authorizer: Authorizer | None, ignored_arguments: Iterable[str]) -> None:
        self.authorizer = authorizer
        self.local = HandlerRegistry("this server")
        self.sources: list[CatalogSource] = []
        self._logged_collisions: dict[str, list[str]] = {kind: [] for kind in ITEM_KINDS}
        self._dropped_arguments = ALWAYS_IGNORED_ARGUMENTS.union(ignored_arguments)

    @property
    def shared_registries(self) -> Registries:
        return tuple(source.shared_registry for source in self.sources)

    def add_source(self, source: CatalogSource) -> None:
        self.sources.append(source)

    async def get_registries(self, call: RpcCall, scope: RequestScope) -> Registries:
        """Return the registries that can serve `call`, awaiting the initial fetch of only those upstreams."""
        sources, is_list = self.sources, call.method.endswith("/list")
        if call.method in ("tools/call", "prompts/get"):
            name = call.params["name"]
            is_local = name in self.local.handlers["tool" if call.method == "tools/call" else "prompt"]
            sources = [] if is_local else [source for source in sources if name.startswith(source.prefix)]
        elif call.method == "resources/read":
            sources = [] if self.local.find_resource(call.params["uri"]) else sources
        elif not is_list and not call.method.startswith(("completion/", "resources/", "subscriptions/")):
            return ()
        entries = [source.get_catalog_entry(scope, is_list) for source in sources]
        if fetches := [fetch for entry in entries if (fetch := entry.initial_fetch)]:
            await asyncio.wait(fetches)
        if call.method == "subscriptions/listen":  # a stream would keep superseded lists alive
            return ()
        return tuple([entry.registry for entry in entries])

    def find_handler(
        self, call: RpcCall, identity: Identity | None, registries: Registries
    ) -> tuple[Handler, Mapping[str, Any]]:
        """Return the handler that `call` names, and its raw arguments. Raises `MCPError`."""
        params = call.params
        if call.method == "tools/call":
            handler = self._find_by_key("tool", params["name"], identity, registries)
            arguments = params.get("arguments") or {}
            return handler, handler.drop_arguments(arguments, self._dropped_arguments) if registries else arguments
        if call.method == "prompts/get":
            return self._find_by_key("prompt", params["name"], identity, registries), params.get("arguments") or {}
        if call.method == "completion/complete":
            ref = params["ref"]
            kind, key = ("prompt", ref["name"]) if ref["type"] == "ref/prompt" else ("template", ref["uri"])
            return self._find_by_key(kind, key, identity, registries).get_completion_handler(), {}
        if match := self.find_resource(params["uri"], identity, registries):
            return match
        raise create_unknown_resource_error(params["uri"], call.version)

    def find_resource(self, uri: str, identity: Identity | None, registries: Registries) -> HandlerMatch | None:
        """The first match decides: a hidden resource is not served by a broader template instead."""
        if match := self.local.find_resource(uri):
            return match if match[0].is_visible(identity) else None
        matches = {registry: match[0] for registry in registries if (match := registry.find_resource(uri))}
        for kind in ("resource", "template", "unlisted"):
            candidates = {registry: handler for registry, handler in matches.items() if handler.kind == kind}
            if handler := _get_sole_handler(uri, candidates):
                return handler, {}
        return None

    def require_scopes(self, handler: Handler, identity: Identity | None) -> None:
        if self.authorizer is not None and identity is not None:
            self.authorizer.require_scopes(identity, handler.scopes)
        elif self.authorizer is not None or handler.scopes:
            raise MissingScopeError("A bearer token is required", error=None)

    def is_readable(self, uri: str, identity: Identity | None) -> bool:
        try:
            match = self.find_resource(uri, identity, self.shared_registries)
        except MCPError:
            return False
        if match is None or self.authorizer is None:
            return match is not None and not match[0].scopes
        return identity is not None and not self.authorizer.get_missing_scopes(identity, match[0].scopes)

    def merge_registries(self, kind: str, registries: Registries) -> list[ItemHandler]:
        """Return all handlers of `kind`. A local key always wins, and one that several upstreams offer is omitted."""
        owners_by_key: dict[str, list[HandlerRegistry]] = {}
        for registry in (self.local, *registries):
            for key in registry.handlers[kind]:
                if key not in owners_by_key:
                    is_shadowed = kind == "resource" and registry is not self.local and self.local.find_resource(key)
                    owners_by_key[key] = [self.local] if is_shadowed else []
                owners_by_key[key].append(registry)
        self._log_collisions(
            kind, [_format_collision(key, owners) for key, owners in owners_by_key.items() if len(owners) > 1]
        )
        return [
            owner.handlers[kind][key]
            for key, (owner, *other_owners) in owners_by_key.items()
            if (owner is self.local or not other_owners) and owner.is_listed and key in owner.handlers[kind]
        ]

    def report_collisions(self) -> None:
        for kind in ITEM_KINDS:
            self.merge_registries(kind, self.shared_registries)

    def _log_collisions(self, kind: str, collisions: list[str]) -> None:
        logged, current = set(self._logged_collisions[kind]), set(collisions)
        for collision in collisions:
            if collision not in logged:
                logger.error("%s. Change an upstream's prefix, or exclude it there", collision)
        past = [collision for collision in self._logged_collisions[kind] if collision not in current]
        self._logged_collisions[kind] = past[-MAX_PAST_COLLISIONS:] + collisions

    def _find_by_key(self, kind: str, key: str, identity: Identity | None, registries: Registries) -> ItemHandler:
        handler = self.local.handlers[kind].get(key)
        if handler is None:
            owners = [registry for registry in registries if key in registry.handlers[kind]]
            handler = _get_sole_handler(key, {registry: registry.handlers[kind][key] for registry in owners})
        if handler is None and kind == "tool":
            handler = next((registry.fallback_handler for registry in registries if registry.fallback_handler), None)
        if handler is None or not (handler.allow is None or handler.is_visible(identity)):
            raise MCPError(INVALID_PARAMS, f"Unknown {kind}: {key[:200]}")
        return handler


def _get_sole_handler(key: str, candidates: Mapping[HandlerRegistry, ItemHandler]) -> ItemHandler | None:
    if len(candidates) > 1:
        raise MCPError(INVALID_PARAMS, _format_collision(key, candidates))
    return next(iter(candidates.values()), None)


def _format_collision(key: str, registries: Iterable[HandlerRegistry]) -> str:
    return f"Collision: {key[:200]!r} is offered by {' and '.join(registry.owner for registry in registries)}"
