"""JSON-RPC errors for requests that are rejected before a handler runs."""

from typing import Any

from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundLadderRejection

# Outside the range that JSON-RPC and MCP reserve. The SDK uses -32000 for a closed connection.
RATE_LIMITED = -31429
OVERLOADED = -31503
_OUTCOMES = {405: "method_not_allowed", 408: "body_timeout", 413: "too_large", 429: "rate_limited", 503: "overloaded"}


class RequestRejectedError(MCPError):
    """A JSON-RPC error with the HTTP `status` to send it with.

    `is_per_caller` marks a limit on one caller of a healthy server. A 2025 client receives that with status 200.
    """

    def __init__(
        self,
        code: int,
        message: str,
        data: Any = None,
        status: int = 400,
        retry_after: int = 0,
        is_per_caller: bool = False,
    ) -> None:
        super().__init__(code, message, {"retryAfter": retry_after} if retry_after else data)
        self.is_per_caller = is_per_caller
        self.status = status
        self.retry_after = retry_after
        self.outcome = _OUTCOMES.get(status, "invalid")


def convert_sdk_rejection(rejection: InboundLadderRejection) -> RequestRejectedError:
    return RequestRejectedError(rejection.code, rejection.message, rejection.data)


def create_overload_error(cause: str, *, is_per_caller: bool = False) -> RequestRejectedError:
    message = f"{cause}; try again in 1 s"
    return RequestRejectedError(OVERLOADED, message, status=503, retry_after=1, is_per_caller=is_per_caller)
