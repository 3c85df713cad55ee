"""Authentication and authorization errors."""

from collections.abc import Iterable
from typing import Literal, Self

ErrorCode = Literal["invalid_request", "invalid_token", "insufficient_scope", "temporarily_unavailable"]
_STATUS_BY_ERROR_CODE = {"invalid_request": 400, "insufficient_scope": 403, "temporarily_unavailable": 503}


class AuthError(Exception):
    """The rejection of a request's credentials.

    Args:
        description: The reason. It is sent to the client, so it must not contain a secret.
        error: The OAuth error code, or `None` if no token was sent.
        scopes: The scopes that the client should request for its next token.
        retry_after: The `Retry-After` header in seconds, if `error` is `temporarily_unavailable`.

    Attributes:
        status: The HTTP status for `error`: 400, 401, 403 or 503.
    """

    def __init__(
        self,
        description: str,
        *,
        error: ErrorCode | None = "invalid_token",
        scopes: Iterable[str] = (),
        retry_after: int = 2,
    ) -> None:
        super().__init__(description)
        self.description = description
        self.error = error
        self.scopes = tuple(scopes)
        self.retry_after = retry_after
        self.status = _STATUS_BY_ERROR_CODE.get(error or "", 401)

    @classmethod
    def unavailable(cls, description: str, retry_after: int = 2) -> Self:
        """Create the error for a token whose validity cannot be determined now. The client keeps the token.

        Args:
            description: The reason. It is sent to the client, so it must not contain a secret.
            retry_after: The number of seconds after which the client should retry.

        Returns:
            An error with the code `temporarily_unavailable` and the status 503.
        """
        return cls(description, error="temporarily_unavailable", retry_after=retry_after)


class MissingScopeError(AuthError):
    """Raised before the response starts, so that `AuthMiddleware` can respond with a challenge."""
