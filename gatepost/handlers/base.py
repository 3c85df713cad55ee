"""The interface between the dispatcher and a tool, resource or prompt, local or proxied."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from types import CoroutineType
from typing import Any

from mcp.shared.uri_template import UriTemplate

from gatepost.auth.identity import Identity
from gatepost.handlers.schemas.object_size import ItemSizes
from gatepost.protocol.messages import RpcCall
from gatepost.protocol.versions import ProtocolVersion
from gatepost.providers.context import Context

logger = logging.getLogger("gatepost")


class Handler(ABC):
    """A call runs `validate`, `invoke` and `serialize` in its request scope: an exception in any rolls back."""

    name: str
    key: str
    """The name or URI by which a request refers to it."""
    scopes: tuple[str, ...] = ()
    timeout: float | None = None
    timeout_label = "The call"
    """The subject of the timeout's error message."""
    rates: tuple[Any, ...] = ()
    mirrored_schema: Mapping[str, Any] | None = None
    """A tool's input schema, if it has arguments that are mirrored in `Mcp-Param-*` headers."""
    item_sizes: ItemSizes | None = None
    """The estimated bytes that validation allocates for one JSON value of the arguments, in the worst case."""
    has_local_effects = False
    """Whether `invoke` runs user code in this process, so that an interrupted call may be partly done."""

    def validate(self, raw_arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the arguments for `invoke`. Starts no provider."""
        return raw_arguments

    @abstractmethod
    def invoke(self, call: RpcCall, arguments: Mapping[str, Any], ctx: Context) -> Awaitable[Any]:
        """Produce the value for `serialize`."""

    @abstractmethod
    def serialize(self, call: RpcCall, value: Any) -> bytes:
        """Return the JSON of the result. Raises `ToolResultError` for one with `isError`."""


class ItemHandler(Handler):
    """The handler of an item that a registry holds."""

    kind: str
    """A key of `ITEM_KINDS`."""
    allow: Callable[[Identity], object] | None = None
    uri_prefix = ""
    """The literal start of every URI that a template matches."""
    _template: UriTemplate

    @abstractmethod
    def get_list_item(self, version: ProtocolVersion) -> dict[str, Any]:
        """Return its entry in the result of a list request."""

    def get_completion_handler(self) -> Handler:
        """Return the handler of `completion/complete` for its arguments."""
        return self

    def is_visible(self, identity: Identity | None) -> bool:
        if self.allow is None:
            return True
        try:
            is_allowed = identity is not None and self.allow(identity)
            if isinstance(is_allowed, CoroutineType):  # a coroutine is truthy, and would grant access
                is_allowed.close()
                raise TypeError("allow= must be a sync function, but it returned a coroutine")
            return bool(is_allowed)
        except Exception:
            logger.exception("allow= of %r raised an exception, so the item is hidden", self.name)
            return False

    def watch_resource(self, uri: str, identity: Identity | None) -> None:
        """Called when a client subscribes to `uri`, which this handler serves."""

    def drop_arguments(self, arguments: Mapping[str, Any], names: frozenset[str]) -> Mapping[str, Any]:
        """Return `arguments` without the `names` that the tool does not declare. A local tool does so in `validate`."""
        return arguments

    def match_uri(self, uri: str) -> Mapping[str, Any] | None:
        return self._template.match(uri)

    def _set_template(self, template: UriTemplate) -> None:
        self._template = template
        # Only up to the first character that a URI may have percent-encoded.
        self.uri_prefix = re.split(r"[^\w:/.~-]", template.template, maxsplit=1, flags=re.ASCII)[0]
