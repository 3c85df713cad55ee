"""Upstream errors, with a message for the client and a cause for the log."""

from mcp.shared.exceptions import MCPError

from gatepost.providers.errors import ToolError


class UpstreamError(ToolError):
    def __init__(self, upstream: str, reason: str, cause: object = "") -> None:
        super().__init__(f"The upstream {upstream!r} {reason}")
        self.upstream, self.reason = upstream, reason
        self.cause = cause
        """Only for the log, because it may contain internal addresses."""


class UpstreamUnavailableError(UpstreamError):
    """A failure that affects all callers."""


class CredentialsRejectedError(UpstreamError):
    """The upstream rejected the gateway's credentials."""


class ForbiddenError(CredentialsRejectedError):
    """HTTP 403: the credentials are valid, but not for this request."""


class SessionLostError(UpstreamError):
    """The session ended before the request reached it, so the request is safe to resend."""


UPSTREAM_ERRORS = (UpstreamError, MCPError, TimeoutError)
"""The exceptions that are expected from a background task."""
