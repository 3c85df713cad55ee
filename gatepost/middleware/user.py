"""The identity as `scope["user"]`."""

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken

from gatepost.auth.identity import Identity


class User(Identity, AuthenticatedUser):  # type: ignore[misc]
    """An identity that is also the SDK's `AuthenticatedUser`.

    The SDK binds a stateful session to its owner only for that type. With any other type, any caller who knows a
    session's ID could use the session.
    """

    def __init__(self, identity: Identity) -> None:
        object.__setattr__(self, "__dict__", identity.__dict__)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An identity is frozen")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and vars(self) == vars(other)

    __hash__ = Identity.__hash__

    @property
    def access_token(self) -> AccessToken:  # type: ignore[override]
        """The result of the SDK's `get_access_token()`, with an empty `token`."""
        return AccessToken(
            token="",
            client_id=self.client_id or "",
            scopes=sorted(self.scopes),
            expires_at=None if self.expires_at is None else int(self.expires_at),
            subject=self.subject,
            claims={**self.claims, "iss": self.issuer},
        )
