"""The interface between a server and `gatepost.gateway`, which builds on this package."""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from mcp.shared.subscriptions import ServerEvent

from gatepost.handlers.catalog import CatalogSource
from gatepost.protocol.results import ResultSerializer
from gatepost.storage.message_bus import MessageBus


class SourceRegistry(Protocol):
    def add_source(self, source: CatalogSource) -> None: ...

    def report_collisions(self) -> None: ...


class EventPublisher(Protocol):
    async def publish_after_commit(self, events: Iterable[ServerEvent]) -> None: ...

    async def publish_list_changes(self, kinds: Iterable[str]) -> None: ...


@dataclass(frozen=True)
class GatewayDependencies:
    """All that the gateway uses of its server."""

    catalog: SourceRegistry
    publisher: EventPublisher | None
    """`None` if the server has no subscriptions."""
    message_bus: MessageBus
    serializer: ResultSerializer
    default_timeout: float


class UpstreamRunner(Protocol):
    def run(self) -> AsyncIterator[None]:
        """A lifespan resolver that starts and stops all upstreams."""


@runtime_checkable
class UpstreamLike(Protocol):
    """`gatepost.gateway.Upstream`."""

    @property
    def all_scopes(self) -> Iterable[str]: ...

    @property
    def needs_token(self) -> bool: ...

    @staticmethod
    def create_manager(upstreams: Sequence[Any], dependencies: GatewayDependencies) -> UpstreamRunner: ...
