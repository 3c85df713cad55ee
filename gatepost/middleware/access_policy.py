"""A server's rules for admitting HTTP requests, and how `AuthMiddleware` obtains them from its arguments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from gatepost.auth.authorizer import MAX_TOKEN_SIZE, Authorizer
from gatepost.auth.identity import Identity, parse_scopes
from gatepost.auth.variables import check_auth_variables, format_variable_name, read_variables
from gatepost.auth.verifier import NO_AUTH, NoAuth, Verifier, Verifiers
from gatepost.middleware.address import Address
from gatepost.middleware.client_address import TrustedProxies


@dataclass(frozen=True)
class AccessPolicy:
    authorizer: Authorizer | None
    address: Address
    trusted_proxies: TrustedProxies
    allowed_origins: tuple[str, ...] | None = None
    """`None` disables Host and Origin validation, for an `AuthMiddleware` that receives only verifiers."""
    local_only: bool = False

    def __post_init__(self) -> None:
        if self.authorizer is None and "*" in (self.allowed_origins or ()):
            raise ValueError(
                'allowed_origins=["*"] on a server without a verifier would let any web page call it. '
                "List the origins, or pass a verifier as auth="
            )


class ServerPolicySource:
    """An ASGI app that supplies its server's policy to an `AuthMiddleware` in front of it."""

    server_policy: AccessPolicy | None = None
    """Used if `server.auth` is `None` or `NO_AUTH`, since those constants do not identify a server."""


class ServerAuth:
    """`server.auth`: the server's verifiers, bound to its policy. The verifiers may be shared with other servers."""

    def __init__(self, authorizer: Authorizer, policy: AccessPolicy) -> None:
        self.verifiers = tuple(authorizer.verifiers)
        self.policy = policy
        self._authorizer = authorizer

    async def verify(self, token: str, resource: str) -> Identity:
        """Verify `token` only. `Server.authorize` also applies the server's rules."""
        return await self._authorizer.verifier.verify(token, resource)

    def __getattr__(self, name: str) -> Any:
        """A single verifier's public attributes, such as `issuer`."""
        if name.startswith("_") or name == "verifiers" or len(self.verifiers) > 1:
            raise AttributeError(name)
        return getattr(self.verifiers[0], name)

    def __repr__(self) -> str:
        return repr(self.verifiers[0] if len(self.verifiers) == 1 else list(self.verifiers))


def flatten_verifiers(auth: Verifiers) -> list[Verifier]:
    """The verifiers in `auth`, with each `ServerAuth` replaced by those that it contains."""
    entries = auth if isinstance(auth, Sequence) else [auth]
    return list(chain.from_iterable(entry.verifiers if isinstance(entry, ServerAuth) else [entry] for entry in entries))


def find_server_policy(auth: Verifiers | NoAuth | None, app: object) -> AccessPolicy | None:
    """The policy of the server that `auth` was taken from, if any."""
    if auth is None or auth is NO_AUTH:
        # The policy is needed before the request reaches its source, so the ASGI scope cannot carry it. Third-party
        # middleware in between declares nothing, but by convention stores the next app as `app`.
        while app is not None and not isinstance(app, ServerPolicySource):
            app = getattr(app, "__dict__", {}).get("app")
        policy = app.server_policy if app is not None else None
        return policy if policy and policy.authorizer is None and policy.local_only == (auth is None) else None
    entries = auth if isinstance(auth, Sequence) else [auth]
    policies = [entry.policy for entry in entries if isinstance(entry, ServerAuth)]
    if len(policies) > 1:
        raise ValueError("AuthMiddleware applies the rules of one server, but auth lists several servers' auth")
    return policies[0] if policies else None


def build_route_policy(
    server_policy: AccessPolicy | None,
    auth: Verifiers | NoAuth | None,
    url: str | None,
    scopes: Iterable[str],
    max_token_size: int | None,
    trusted_proxies: Iterable[str] | None,
) -> AccessPolicy:
    """The policy for the arguments of `AuthMiddleware`. They extend `server_policy`, where there is one."""
    scopes = parse_scopes(scopes)
    verifiers = auth if auth is None or auth is NO_AUTH else flatten_verifiers(auth)
    check_auth_variables(verifiers)
    if scopes and not isinstance(verifiers, list):
        raise ValueError("AuthMiddleware cannot enforce scopes without a verifier; pass auth= to the server")
    policy = server_policy
    if policy is None:
        _check_variables(url=url, scopes=scopes or None, max_token_size=max_token_size, trusted_proxies=trusted_proxies)
        policy = AccessPolicy(None, Address(url), TrustedProxies(trusted_proxies or ()))
        if isinstance(verifiers, list):
            token_size = MAX_TOKEN_SIZE if max_token_size is None else max_token_size
            return replace(policy, authorizer=Authorizer(verifiers, scopes, max_token_size=token_size))
        return replace(policy, allowed_origins=(), local_only=auth is None)
    if max_token_size is not None or trusted_proxies is not None:
        raise ValueError("With server.auth, pass max_token_size and trusted_proxies to Server, not to AuthMiddleware")
    if url is not None and url != policy.address.url:
        policy = replace(policy, address=Address(url, allowed_hosts=policy.address.allowed_hosts))
    if policy.authorizer is not None and isinstance(verifiers, list):
        policy = replace(policy, authorizer=policy.authorizer.derive_authorizer(verifiers, scopes))
    return policy


def _check_variables(**arguments: object) -> None:
    if ignored := read_variables(setting for setting, value in arguments.items() if value is None):
        setting = min(ignored)
        raise ValueError(
            f"{format_variable_name(setting)} would have no effect on an AuthMiddleware without server.auth. "
            f"Pass server.auth, or pass {setting}= to AuthMiddleware"
        )
