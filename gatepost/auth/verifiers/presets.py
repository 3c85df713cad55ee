"""`JWTVerifier` presets with the issuer URL and token format of common identity providers."""

import re
from collections.abc import Iterable
from typing import TypedDict, Unpack

from gatepost.auth.claims import Claims, Dialect, get_audiences
from gatepost.auth.verifiers.jwt import JWTVerifier

_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class JWTOptions(TypedDict, total=False):
    audience: str | Iterable[str] | None
    client_ids: Iterable[str] | None
    jwks_url: str | None
    cache_size: int


def _normalize_base_url(address: str) -> str:
    """Convert a domain or a URL to a URL without a trailing slash."""
    address = address.strip().rstrip("/")
    return address if "://" in address else f"https://{address.lower()}"


def _is_api_access_token(claims: Claims) -> bool:
    """Exclude ID tokens, which have a `nonce`, name no client, or have the client as their audience."""
    client_id = claims.get("client_id") or claims.get("azp")
    return bool(client_id) and client_id not in get_audiences(claims) and "nonce" not in claims


class Auth0(JWTVerifier):
    """Verifies the access tokens of an Auth0 tenant.

    Args:
        domain: The tenant's domain or URL, such as `acme.eu.auth0.com`.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, or an option is invalid.
    """

    dialect = Dialect(_is_api_access_token, audience_hint="Enable Auth0's Resource Parameter Compatibility Profile")
    """The issuer's token format. Internal."""

    def __init__(self, domain: str, **options: Unpack[JWTOptions]) -> None:
        super().__init__(_normalize_base_url(domain) + "/", **options)


class WorkOS(JWTVerifier):
    """Verifies the access tokens of a WorkOS AuthKit environment.

    Args:
        domain: The AuthKit domain or URL, such as `acme.authkit.app`.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, or an option is invalid.
    """

    dialect = Dialect(_is_api_access_token, audience_hint="Add the server's URL as a Resource Indicator in WorkOS")
    """The issuer's token format. Internal."""

    def __init__(self, domain: str, **options: Unpack[JWTOptions]) -> None:
        super().__init__(_normalize_base_url(domain), **options)


class Okta(JWTVerifier):
    """Verifies the access tokens of an Okta custom authorization server.

    Args:
        domain: The organization's domain, such as `acme.okta.com`, or the full issuer URL.
        server: The ID of the custom authorization server. Only Okta can verify the org server's tokens.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, or an option is invalid.
    """

    dialect = Dialect(lambda claims: "cid" in claims, client_claims=("cid",))
    """The issuer's token format. Internal."""

    def __init__(self, domain: str, server: str = "default", **options: Unpack[JWTOptions]) -> None:
        base_url = _normalize_base_url(domain)
        super().__init__(base_url if "/oauth2/" in base_url else f"{base_url}/oauth2/{server}", **options)


class Keycloak(JWTVerifier):
    """Verifies the access tokens of a Keycloak realm.

    Args:
        url: The base URL of the Keycloak server.
        realm: The name of the realm.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: A URL is neither HTTPS nor loopback, or an option is invalid.
    """

    dialect = Dialect(
        lambda claims: claims.get("typ") == "Bearer",
        default_audience="account",
        audience_hint="Add an Audience mapper in Keycloak, or list the allowed client_ids",
    )
    """The issuer's token format. Internal."""

    def __init__(self, url: str, realm: str, **options: Unpack[JWTOptions]) -> None:
        super().__init__(f"{_normalize_base_url(url)}/realms/{realm.strip()}", **options)


class Cognito(JWTVerifier):
    """Verifies the access tokens of an Amazon Cognito user pool.

    Args:
        user_pool: The user pool's ID, such as `eu-west-1_AbC123`, or its issuer URL.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: `user_pool` is neither an ID nor a valid issuer URL, or an option is invalid.
    """

    dialect = Dialect(
        lambda claims: claims.get("token_use") == "access",
        audience_hint="Register the server's URL as a resource server in Cognito, or list the allowed client_ids",
    )
    """The issuer's token format. Internal."""

    def __init__(self, user_pool: str, **options: Unpack[JWTOptions]) -> None:
        if "://" in user_pool:
            issuer = _normalize_base_url(user_pool)
        elif match := re.fullmatch(r"([a-z0-9-]+)_\w+", user_pool.strip()):
            issuer = f"https://cognito-idp.{match[1]}.amazonaws.com/{match[0]}"
        else:
            raise ValueError(f"user_pool must be an id such as eu-west-1_AbC123, or an issuer URL, got {user_pool!r}")
        super().__init__(issuer, **options)


class Entra(JWTVerifier):
    """Verifies the access tokens of one Microsoft Entra ID tenant.

    Args:
        tenant_id: The directory's GUID.
        app_id: The GUID of the API's app registration, which is the audience of its tokens.
        app_id_uri: The Application ID URI, with which clients must prefix each scope. Defaults to `api://{app_id}`.
        token_version: The registration's `requestedAccessTokenVersion`.
        **options: `audience`, `client_ids`, `jwks_url` and `cache_size`, as for `JWTVerifier`.

    Raises:
        ValueError: `tenant_id` or `app_id` is not a GUID, or an option is invalid.
    """

    # An ID token can have the same audience, and roles too, but names no client.
    dialect = Dialect(
        lambda claims: ("azp" in claims or "appid" in claims) and ("scp" in claims or "roles" in claims),
        client_claims=("azp", "appid"),
    )
    """The issuer's token format. Internal."""

    def __init__(
        self,
        tenant_id: str,
        app_id: str,
        *,
        app_id_uri: str | None = None,
        token_version: int = 2,
        **options: Unpack[JWTOptions],
    ) -> None:
        tenant_id, app_id = tenant_id.strip().lower(), app_id.strip().lower()
        if not (_GUID.fullmatch(tenant_id) and _GUID.fullmatch(app_id)):
            raise ValueError(
                f"tenant_id and app_id must be GUIDs, got {tenant_id!r} and {app_id!r}. "
                "For several tenants, list one Entra for each"
            )
        app_id_uri = (app_id_uri or f"api://{app_id}").strip()
        tenant_url = f"https://login.microsoftonline.com/{tenant_id}"
        v2_issuer = f"{tenant_url}/v2.0"
        options.setdefault("audience", [app_id, app_id_uri])
        if token_version == 1:
            options.setdefault("jwks_url", f"{tenant_url}/discovery/keys")
        super().__init__(f"https://sts.windows.net/{tenant_id}/" if token_version == 1 else v2_issuer, **options)
        self._update_declaration(authorization_server=v2_issuer, scope_prefix=app_id_uri.rstrip("/") + "/")
