"""The exceptions that handlers, resolvers and `Provider.use` raise."""

from collections.abc import Sequence


class ToolError(Exception):
    """Raise this to fail a call with a message for the client. Other exceptions, except `MCPError`, are masked.

    A tool call gets an error result (`isError`) with the message, and any other request gets JSON-RPC error -32603.
    The request's providers roll back.
    """

    # A marker, since `isinstance` fails for an instance from a second imported copy of the package.
    gatepost_public = True


class CallTimeoutError(ToolError):
    """A request exceeded its timeout."""


class RequestCancelled(Exception):
    """The request was cancelled, by the client, a disconnect, a timeout or a shutdown.

    It is raised by `Provider.use` and at the `yield` of each generator provider. Unlike `asyncio.CancelledError` it
    is an `Exception`, so a rollback in `except Exception` runs.

    Args:
        reason: The cause of the cancellation, if it is known. Also available as an attribute.
    """

    def __init__(self, reason: str | None = None) -> None:
        super().__init__(reason or "The request was cancelled")
        self.reason = reason


class MissingProviderError(LookupError):
    """A provider is not listed in `providers=`, or a per-request provider was used outside a request."""


class ProviderCycleError(RuntimeError):
    """Providers depend on each other in a cycle.

    Args:
        chain: The providers' names in dependency order, with the first repeated at the end. Also available as an
            attribute.
    """

    def __init__(self, chain: Sequence[str]) -> None:
        super().__init__(tuple(chain))
        self.chain = tuple(chain)

    def __str__(self) -> str:
        return "Context dependency cycle: " + " -> ".join(self.chain)
