"""Routing each token to the verifiers of its issuer."""

from collections.abc import Sequence
from itertools import combinations

from gatepost.auth.claims import truncate_claim
from gatepost.auth.errors import AuthError
from gatepost.auth.identity import Identity
from gatepost.auth.token_format import TokenKey, get_token_key, parse_token_prefixes, read_unverified_issuer
from gatepost.auth.verifier import Verifier, get_declaration
from gatepost.utils.cache import BoundedCache


class _Route:
    """A verifier with the issuer and the prefixes that select it."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.declaration = get_declaration(verifier)
        self.issuer = self.declaration.issuer
        self.prefixes = parse_token_prefixes(self.declaration.token_prefixes)
        self.name = type(verifier).__name__ + (f"({self.issuer!r})" if self.issuer else "")


class VerifierRouter:
    """Passes a token only to the verifiers that it could belong to, so that no issuer receives another's tokens."""

    def __init__(self, verifiers: Sequence[Verifier]) -> None:
        self._routes = [_Route(verifier) for verifier in verifiers]
        for first, second in combinations(self._routes, 2):
            _check_unambiguous(first, second)
        self._verifier_by_token: BoundedCache[TokenKey, Verifier] = BoundedCache(10_000)

    async def verify(self, token: str, resource: str) -> Identity:
        key = get_token_key(token, resource)
        rejections = []
        cached_verifier = self._verifier_by_token.get(key)
        for verifier in [cached_verifier] if cached_verifier else self._select_verifiers(token):
            try:
                identity = await verifier.verify(token, resource)
            except AuthError as rejection:
                rejections.append(rejection)
            else:
                self._verifier_by_token.put(key, verifier)
                return identity
        # Prefer a 503: the unavailable issuer might have accepted the token.
        raise next((rejection for rejection in rejections if rejection.status == 503), rejections[0])

    def _select_verifiers(self, token: str) -> Sequence[Verifier]:
        routes, issuer = self._routes, read_unverified_issuer(token)
        if issuer is not None:
            if verifiers := [route.verifier for route in routes if route.issuer == issuer]:
                return verifiers
            routes = [route for route in routes if route.issuer is None]
        verifiers = (
            [route.verifier for route in routes if route.prefixes and token.startswith(route.prefixes)]
            or [route.verifier for route in routes if route.prefixes is None]
            # These reject the token locally, with a specific error.
            or [route.verifier for route in routes if route.declaration.family in ("jwt", "clerk")]
        )
        if verifiers:
            return verifiers
        if issuer is None:
            raise AuthError("The token is not a JWT, and has none of this server's token_prefixes")
        expected = " or ".join(route.issuer for route in self._routes if route.issuer)
        raise AuthError(f"The token's issuer is {truncate_claim(issuer)}, this server expects {expected}")


def _check_unambiguous(first: _Route, second: _Route) -> None:
    if first.issuer is not None and first.issuer == second.issuer:
        return
    message = f"auth is ambiguous: {first.name} and {second.name} would receive each other's opaque tokens"
    families = {first.declaration.family, second.declaration.family}
    if families == {"clerk"}:
        if first.declaration.has_secret_key and second.declaration.has_secret_key:
            raise ValueError(f"{message}. Pass secret_key to only one of them, and unset CLERK_SECRET_KEY")
        return
    # Verifiers without an issuer are assumed to be local, and are tried in order.
    may_leak_tokens = "introspection" in families or (first.issuer and second.issuer)
    if first.prefixes is None and second.prefixes is None and may_leak_tokens:
        raise ValueError(
            f"{message}. Declare token_prefixes on at least one of them, such as ['acme_'], "
            "or [] if it accepts only JWTs"
        )
    for first_prefix in first.prefixes or ():
        for second_prefix in second.prefixes or ():
            if first_prefix.startswith(second_prefix) or second_prefix.startswith(first_prefix):
                raise ValueError(f"{message}, since token_prefixes {first_prefix!r} and {second_prefix!r} overlap")
