"""The types of a server's `auth` argument, and the properties that verifiers declare."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from inspect import getattr_static
from typing import Final, Literal, Protocol

from gatepost.auth.identity import Identity


class Verifier(Protocol):
    """Converts a bearer token into an identity. Any object with a matching `verify` method is a verifier.

    Two attributes are optional. `issuer` is advertised to clients as the authorization server. In a list of
    verifiers, JWTs are routed by `issuer` and other tokens by `token_prefixes`.
    """

    async def verify(self, token: str, resource: str) -> Identity:
        """Verify a bearer token.

        Args:
            token: The token, without the `Bearer` prefix.
            resource: The URL of the server, which is the default audience.

        Returns:
            The verified caller.

        Raises:
            AuthError: The token is invalid, was not issued for `resource`, or cannot be verified now.
        """
        ...


class NoAuth(Enum):
    NO_AUTH = "NO_AUTH"


NO_AUTH: Final = NoAuth.NO_AUTH
"""Pass as `auth=` to disable authentication explicitly, and serve anonymous callers on any address."""

type Verifiers = Verifier | Sequence[Verifier]


@dataclass(frozen=True)
class VerifierDeclaration:
    """The properties of a verifier that routing, challenges and the check of `GATEPOST_*` variables depend on.

    A built-in verifier stores one as `gatepost_declaration`. Read it only through `get_declaration`.
    """

    family: Literal["jwt", "clerk", "introspection", "custom"] = "custom"
    audience: tuple[str, ...] = ()
    client_ids: tuple[str, ...] = ()
    authorization_server: str | None = None
    """The issuer to advertise in the protected resource metadata, if it differs from `issuer`."""
    scope_prefix: str = ""
    """The prefix that clients must add to each scope that they request."""
    default_scopes: tuple[str, ...] = ()
    """The scopes that clients should request if the server declares none."""
    has_secret_key: bool = False
    """Whether a Clerk verifier can look up opaque tokens."""
    local_verify: Callable[..., object] | None = None
    """The `verify` function, if it never sends a token to the issuer."""
    source_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The authentication variables that were set when the verifier was built from settings. Some are secrets."""

    # `get_declaration` sets the remaining fields, for custom verifiers too.
    kind: str = ""
    """The value of `GATEPOST_AUTH` that names exactly this class. A subclass does not inherit it."""
    issuer: str | None = None
    token_prefixes: str | Iterable[str] | None = None


def get_declaration(verifier: Verifier) -> VerifierDeclaration:
    """Return the declaration of any verifier, with the current values of its optional public attributes."""
    declaration = getattr(verifier, "gatepost_declaration", None)
    if not isinstance(declaration, VerifierDeclaration):
        declaration = VerifierDeclaration()
    elif declaration.family != "introspection" and getattr_static(verifier, "gatepost_declaration", None) is None:
        # A wrapper that forwards attributes may accept or send tokens that the wrapped verifier rejects locally.
        declaration = replace(declaration, family="custom")
    verify_function = getattr(getattr(verifier, "verify", None), "__func__", None)
    return replace(
        declaration,
        # An override of `verify` may look tokens up, for example by delegating to an `IntrospectionVerifier`.
        local_verify=verify_function if verify_function is declaration.local_verify else None,
        kind=type(verifier).__name__.removesuffix("Verifier").lower(),
        issuer=getattr(verifier, "issuer", None),
        token_prefixes=getattr(verifier, "token_prefixes", None),
    )
