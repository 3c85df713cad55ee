"""Authenticating users with an embedded development issuer, for `--dev-auth` and the demo."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gatepost.app.server import Server, get_server_core
from gatepost.auth.identity import Identity
from gatepost.auth.verifiers.jwt import JWTVerifier
from gatepost.middleware.access_policy import ServerAuth
from gatepost.middleware.address import Address
from gatepost.testing.dev_issuer import DevIssuer

DEV_ISSUER = "urn:gatepost:dev"
TOKEN_LIFETIME = 24 * 3600


class DevEndpoint(NamedTuple):
    url: str
    token: str
    """An access token for the user `ada`, with every scope that the server names."""

    def format_banner(self) -> str:
        return (
            f"Endpoint: {self.url}\n"
            "An MCP client that connects to it opens a sign-in page; no account is needed.\n\n"
            f"Or use this token, for the user ada:\n{self.token}"
        )


class _DevVerifier(JWTVerifier):
    """Returns the same identity type as `replaced_verifier`, so that `clerk.use_auth` also works."""

    def __init__(self, issuer: str, replaced_verifier: object) -> None:
        super().__init__(issuer)
        # Not `isinstance`: a user's wrapper may forward the attribute.
        self._identity_type = getattr(replaced_verifier, "dialect", self.dialect).identity_type

    async def verify(self, token: str, resource: str) -> Identity:
        # The embedded issuer's port changes with each run. A fixed issuer name lets users keep their stored data.
        fields: dict[str, Any] = {**vars(await super().verify(token, resource)), "issuer": DEV_ISSUER}
        return self._identity_type(**fields)


@contextmanager
def enable_dev_auth(server: Server, origin: str) -> Iterator[DevEndpoint]:
    """Replace the verifier of `server`, which listens at `origin`, and run the embedded issuer until the block ends."""
    core = get_server_core(server)
    with DevIssuer(scopes=core.all_scopes) as issuer:
        replaced_verifier = server.auth.verifiers[0] if isinstance(server.auth, ServerAuth) else None
        address = Address(None, urlsplit(server.url).path if server.url else server.path)
        core.replace_verifier(_DevVerifier(issuer.url, replaced_verifier), address)
        url = origin + address.path
        audience = [url, url.replace("127.0.0.1", "localhost")]
        yield DevEndpoint(url, issuer.mint("ada", audience=audience, scopes=core.all_scopes, expires_in=TOKEN_LIFETIME))
