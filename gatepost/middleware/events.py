"""`ctx.publish` outside a `Server`'s own handlers: in REST endpoints, and behind `protect`."""

from collections.abc import Awaitable, Callable, Iterable

import anyio
from mcp.shared.subscriptions import ServerEvent

from gatepost.providers.client_channel import NullClientChannel

PublishEvents = Callable[[Iterable[ServerEvent]], Awaitable[None]]


class EventBuffer(NullClientChannel):
    """Collects a request's events, and publishes them once its providers have committed."""

    is_committed = is_closed = False

    def __init__(self, publish_events: PublishEvents | None) -> None:
        """`publish_events` is `None` for a server that has subscriptions disabled."""
        self._publish_events = publish_events
        self.events: dict[ServerEvent, None] = {}  # an ordered set

    def publish(self, event: ServerEvent) -> None:
        if self.is_closed:
            return super().publish(event)  # raises
        self.events[event] = None

    async def flush(self) -> None:
        while self.events and self.is_committed and self._publish_events is not None:
            events, self.events = self.events, {}
            with anyio.CancelScope(shield=True):  # a disconnect after the commit must not lose them
                await self._publish_events(events)


class NonPublishingChannel(NullClientChannel):
    """The client channel of a request that has no `Server` to publish through."""

    def __init__(self, hint: str) -> None:
        self._hint = hint

    def publish(self, event: ServerEvent) -> None:
        raise RuntimeError(f"ctx.publish has no Server to publish through: {self._hint}")
