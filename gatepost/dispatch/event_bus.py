"""Change events on a `MessageBus`, so that they reach the subscribers of every process that shares it."""

from collections.abc import Callable
from typing import Any

from mcp.shared.subscriptions import ServerEvent, event_from_wire, event_to_notification

from gatepost.storage.message_bus import MessageBus

_TOPIC = ("events",)


class SharedEventBus:
    """Implements the SDK's `SubscriptionBus`."""

    def __init__(self, message_bus: MessageBus) -> None:
        self._message_bus = message_bus

    async def publish(self, event: ServerEvent) -> None:
        await self._message_bus.publish(_TOPIC, event_to_notification(event, {}).model_dump(mode="json", by_alias=True))

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        def handle_message(message: dict[str, Any]) -> None:
            if event := event_from_wire(message["method"], message["params"]):
                listener(event)

        self._message_bus.subscribe(_TOPIC, handle_message)
        return lambda: self._message_bus.unsubscribe(_TOPIC, handle_message)
