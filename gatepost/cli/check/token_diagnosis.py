"""Finding why a server rejects a token. Many servers report only `invalid_token`, but the claims often show why."""

from collections.abc import Sequence

from gatepost.auth.audience import is_same_audience
from gatepost.auth.claims import get_audiences, has_expired
from gatepost.auth.errors import AuthError
from gatepost.auth.verifiers.jwt import parse_jwt
from gatepost.cli.check.report import StepError


def diagnose_token(token: str, resource: str, issuers: Sequence[str]) -> StepError | None:
    """Compare the unverified claims with the server's metadata. Return `None` if they match or `token` is not a JWT."""
    try:
        _, claims = parse_jwt(token)
    except AuthError:
        return None
    if issuers and claims.get("iss") not in issuers:
        cause = f"The token's issuer is {claims.get('iss')}, this server expects {issuers[0]}"
        return StepError(cause, "Get the token from that issuer, or correct the server's issuer.")
    if isinstance(claims.get("exp"), (int, float)) and has_expired(min(max(claims["exp"], 0), 1e15)):
        return StepError("The token has expired", "Get a new token.")
    audiences = get_audiences(claims)
    if any(is_same_audience(audience, resource) for audience in audiences):
        return None
    names = " and ".join(map(str, audiences))
    cause = f"The token's audience is {names}" if audiences else "The token has no audience (aud)"
    fix = f"Request the token with resource={resource}, and configure the issuer to put that value in aud."
    return StepError(f"{cause}, this server expects {resource}", fix)
