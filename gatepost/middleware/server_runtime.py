"""The type of `server.providers`."""

from collections.abc import Iterable
from typing import Any

from gatepost.middleware.access_policy import AccessPolicy
from gatepost.middleware.events import PublishEvents
from gatepost.providers.definition import Provider
from gatepost.providers.runtime import Runtime


class ServerRuntime(Runtime):
    """A server's runtime, with what the middleware of REST endpoints needs from that server."""

    def __init__(
        self,
        providers: Iterable[Provider[Any]],
        access_policy: AccessPolicy,
        publish_events: PublishEvents | None,
        **options: Any,
    ) -> None:
        """`publish_events` is `None` if the server has no subscriptions. `options` are those of `Runtime`."""
        super().__init__(providers, **options)
        self.access_policy, self.publish_events = access_policy, publish_events
