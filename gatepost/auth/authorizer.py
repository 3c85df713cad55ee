"""Token verification and scope checks for one protected resource."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from inspect import getattr_static, isfunction

from gatepost.auth.claims import has_expired
from gatepost.auth.errors import AuthError, MissingScopeError
from gatepost.auth.identity import Identity, is_scope, parse_scopes
from gatepost.auth.verifier import Verifier, Verifiers, get_declaration
from gatepost.auth.verifiers.routing import VerifierRouter

logger = logging.getLogger("gatepost")

MAX_TOKEN_SIZE = 16 * 1024
_OPENID_SCOPES = ("openid", "profile", "email")


class Authorizer:
    """A resource's verifiers and scope requirements."""

    def __init__(
        self,
        auth: Verifiers,
        scopes: Iterable[str] = (),
        request_scopes: Iterable[str] = (),
        implied_scopes: Mapping[str, Iterable[str]] | None = None,
        max_token_size: int = MAX_TOKEN_SIZE,
    ) -> None:
        self.verifiers: list[Verifier] = list(auth) if isinstance(auth, Sequence) else [auth]
        if not self.verifiers or not all(map(_is_verifier, self.verifiers)):
            raise TypeError("auth must be a verifier instance, such as JWTVerifier(issuer), or a list of them")
        self.verifier = self.verifiers[0] if len(self.verifiers) == 1 else VerifierRouter(self.verifiers)
        declarations = [get_declaration(verifier) for verifier in self.verifiers]
        primary = declarations[0]  # clients authenticate at the first issuer that is listed
        self.uses_client_address = any(declaration.local_verify is None for declaration in declarations)
        """Whether a verifier may look up tokens at an issuer, and so count failures per client address."""
        self._request_scopes, self._implied_scopes = parse_scopes(request_scopes), implied_scopes
        self._max_token_size = max_token_size
        self._scope_prefix = primary.scope_prefix
        self._granting_scopes = _invert_implied_scopes(implied_scopes or {})
        self.scopes = parse_scopes(scopes)
        self.initial_scopes = self._format_request_scopes(
            (*self.scopes, *self._request_scopes) or primary.default_scopes
        )
        """The scopes that a client without a token should request."""
        issuers = (declaration.authorization_server or declaration.issuer for declaration in declarations)
        self.issuers = list(dict.fromkeys(filter(None, issuers)))

    def derive_authorizer(self, verifiers: Verifiers, additional_scopes: Iterable[str]) -> Authorizer:
        """Return an authorizer with the same rules for `verifiers`, which also requires `additional_scopes`."""
        scopes = (*self.scopes, *additional_scopes)
        return Authorizer(verifiers, scopes, self._request_scopes, self._implied_scopes, self._max_token_size)

    async def authorize(self, token: str | None, resource: str) -> Identity:
        if not token:
            raise _create_missing_token_error()
        if len(token) > self._max_token_size:
            raise AuthError(f"The token is longer than {self._max_token_size} bytes (max_token_size)")
        if not token.isascii():
            raise AuthError("The token contains non-ASCII characters")
        try:
            identity = await self.verifier.verify(token, resource)
        except AuthError:
            raise
        except Exception as error:
            # Its message and traceback could quote the token.
            logger.error("The verifier failed with %s", type(error).__name__)
            raise AuthError.unavailable("Token verification is temporarily unavailable") from None
        if not isinstance(identity, Identity):
            raise AuthError("The token was not accepted")
        return self.check_identity(identity)

    def check_identity(self, identity: Identity | None) -> Identity:
        """Check that `identity` exists, has not expired, and has the scopes that every request requires."""
        if identity is None:
            raise _create_missing_token_error()
        if has_expired(identity.expires_at):
            raise AuthError("The token has expired")
        if not identity.scopes.issuperset(self.scopes):
            self.require_scopes(identity, self.scopes)
        return identity

    def require_scopes(self, identity: Identity, scopes: Sequence[str]) -> None:
        if not identity.scopes.issuperset(scopes) and (missing := self.get_missing_scopes(identity, scopes)):
            # A client that requests only the missing scopes would lose the granted ones.
            granted = sorted(filter(is_scope, identity.scopes))
            raise MissingScopeError(
                f"The token lacks the scope {' and '.join(missing)}",
                error="insufficient_scope",
                scopes=self._format_request_scopes([*granted, *missing]),
            )

    def get_missing_scopes(self, identity: Identity, scopes: Sequence[str]) -> list[str]:
        return [scope for scope in scopes if identity.scopes.isdisjoint(self._granting_scopes.get(scope, (scope,)))]

    def _format_request_scopes(self, scopes: Iterable[str]) -> tuple[str, ...]:
        """Return `scopes` as a client must request them. `offline_access` is omitted: the client decides on it."""
        names = (scope for scope in dict.fromkeys(scopes) if scope != "offline_access")
        return tuple(scope if scope in _OPENID_SCOPES else self._scope_prefix + scope for scope in names)


def _invert_implied_scopes(implied_scopes: Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    """Map each implied scope to the scopes that grant it, directly or transitively, including itself."""
    implied = {broad: parse_scopes(narrow) for broad, narrow in implied_scopes.items()}
    granting_scopes: dict[str, set[str]] = {}
    for broad in implied:
        reached = [broad]
        for scope in reached:
            granting_scopes.setdefault(scope, {scope}).add(broad)
            reached += [narrow for narrow in implied.get(scope, ()) if narrow not in reached]
    return granting_scopes


def _create_missing_token_error() -> AuthError:
    return AuthError("A bearer token is required", error=None)


def _is_verifier(value: object) -> bool:
    """A class counts only if its `verify` is a class method or a static method."""
    return hasattr(value, "verify") and not (isinstance(value, type) and isfunction(getattr_static(value, "verify")))
