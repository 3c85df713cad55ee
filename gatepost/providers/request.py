"""The metadata of an MCP request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp_types.version import LATEST_PROTOCOL_VERSION

from gatepost.utils.frozen import freeze


@dataclass(frozen=True)
class ClientDescription:
    """The `clientInfo` and capabilities that a client declared, with the protocol's key names. Neither is verified."""

    info: Mapping[str, Any] | None = None
    capabilities: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "info", freeze(self.info))
        object.__setattr__(self, "capabilities", freeze(self.capabilities))


@dataclass(frozen=True)
class RequestInfo:
    """The deeply immutable metadata of an MCP request, available as `ctx.request`.

    Construct one only in tests, for `tool_context(request=...)`.

    Args:
        id: The JSON-RPC request ID.
        protocol_version: The request's protocol version, such as `2026-07-28`.
        client: The client's `info` (its `clientInfo`) and `capabilities`, or `None` if they are not known. They are
            not verified, so never use them for authorization. The constructor also accepts a mapping with these keys.
        meta: The request's `_meta`.
    """

    id: int | str = 0
    protocol_version: str = LATEST_PROTOCOL_VERSION
    client: ClientDescription | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.client, Mapping):
            object.__setattr__(self, "client", ClientDescription(**self.client))
        object.__setattr__(self, "meta", freeze(self.meta))
