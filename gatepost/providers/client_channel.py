"""The interface through which a `Context` reaches the client. The dispatcher implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import mcp_types as types
from mcp.shared.subscriptions import ServerEvent
from pydantic import BaseModel

_NO_CLIENT_MESSAGE = (
    "This context has no client for input requests; in a test, use connect(server, elicitation_callback=...)"
)


@dataclass(frozen=True)
class ElicitationResponse[T]:
    """The user's response to `ctx.elicit`. It is truthy only if `action` is `"accept"`.

    Attributes:
        action: `"accept"`, `"decline"` or `"cancel"`.
        data: The validated form if `action` is `"accept"`, and otherwise `None`.
    """

    action: Literal["accept", "decline", "cancel"]
    data: T | None = None

    def __bool__(self) -> bool:
        return self.action == "accept"


class NullClientChannel:
    """The channel of a context without a client. It discards progress and logs; other methods raise."""

    async def send_progress(self, params: dict[str, Any]) -> None:
        pass

    async def send_log(self, level: types.LoggingLevel, params: dict[str, Any]) -> None:
        pass

    def publish(self, event: ServerEvent) -> None:
        raise RuntimeError("ctx.publish works only during a request; elsewhere use `await server.publish(event)`")

    async def elicit[T: BaseModel](self, message: str, form: type[T], key: str | None) -> ElicitationResponse[T]:
        raise RuntimeError(_NO_CLIENT_MESSAGE)

    async def create_message(
        self, messages: str | Sequence[types.SamplingMessage], options: dict[str, Any], key: str | None
    ) -> types.CreateMessageResultWithTools:
        raise RuntimeError(_NO_CLIENT_MESSAGE)

    async def list_roots(self, key: str | None) -> list[types.Root]:
        raise RuntimeError(_NO_CLIENT_MESSAGE)


NULL_CHANNEL = NullClientChannel()
