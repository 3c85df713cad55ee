"""Creating a verifier from settings, for a server without an `auth` argument."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator, Field

from gatepost.app.settings import StringList, StrippedText, load_settings
from gatepost.auth import NO_AUTH, Auth0, Cognito, Entra, IntrospectionVerifier, JWTVerifier, Keycloak, Okta, WorkOS
from gatepost.auth.clerk import Clerk
from gatepost.auth.variables import AUTH_SETTING_NAMES, check_auth_variables, format_variable_name, read_variables
from gatepost.auth.verifier import NoAuth, Verifier, Verifiers
from gatepost.middleware.access_policy import flatten_verifiers

AuthKind = Literal["jwt", "introspection", "clerk", "auth0", "cognito", "entra", "keycloak", "okta", "workos", "none"]
_ISSUER_VERIFIER_CLASSES: dict[str, Any] = {
    "jwt": JWTVerifier,
    "auth0": Auth0,
    "cognito": Cognito,
    "okta": Okta,
    "workos": WorkOS,
}


class AuthSettings(TypedDict, total=False):
    auth: Annotated[AuthKind | None, BeforeValidator(lambda kind: str(kind).strip().lower()), Field(None)]
    issuer: Annotated[StrippedText, Field("")]
    audience: Annotated[StringList, Field(())]
    client_ids: Annotated[StringList, Field(())]
    jwks_url: Annotated[StrippedText, Field("")]
    clerk_publishable_key: Annotated[StrippedText, Field("")]
    clerk_secret_key: Annotated[StrippedText, Field("")]
    introspection_client_id: Annotated[StrippedText, Field("")]
    introspection_client_secret: Annotated[StrippedText, Field("")]


def resolve_auth(auth: Verifiers | NoAuth | None) -> Verifiers | NoAuth | None:
    """The verifiers for an `auth` argument: those of the variables if it is `None`, else its own.

    Another server's `auth` contributes its verifiers and none of its rules.
    """
    if auth is None:
        return create_verifier({})
    verifiers = auth if auth is NO_AUTH else flatten_verifiers(auth)
    check_auth_variables(verifiers)
    return verifiers


def create_verifier(arguments: Mapping[str, Any]) -> Verifier | NoAuth | None:
    """Create the configured verifier. A setting that it would ignore is an error, so that no check is skipped."""
    unused: dict[str, Any] = {name: value for name, value in load_settings(AuthSettings, arguments).items() if value}
    if not unused:
        return None
    implied_kinds = (kind for kind in ("clerk", "introspection") if any(name.startswith(kind) for name in unused))
    kind = unused.pop("auth", next(implied_kinds, "jwt"))

    def pop_required(name: str) -> Any:
        if name not in unused:
            raise ValueError(f"auth = {kind} requires the setting {name} ({format_variable_name(name)})")
        return unused.pop(name)

    def pop_options(*extra_names: str) -> dict[str, Any]:
        return {name: unused.pop(name) for name in ("audience", "client_ids", *extra_names) if name in unused}

    verifier: JWTVerifier | IntrospectionVerifier | NoAuth = NO_AUTH
    if kind == "clerk":
        keys = unused.pop("clerk_publishable_key", None), unused.pop("clerk_secret_key", None)
        verifier = Clerk(*keys, **pop_options("jwks_url"))
    elif kind == "introspection":
        credentials = {name: pop_required(f"introspection_{name}") for name in ("client_id", "client_secret")}
        verifier = IntrospectionVerifier(pop_required("issuer"), **credentials, **pop_options())
    elif kind == "keycloak":
        issuer = pop_required("issuer")
        url, _, realm = issuer.rstrip("/").partition("/realms/")
        if not realm:
            raise ValueError(f"Keycloak's issuer must end in /realms/NAME, got {issuer!r}")
        verifier = Keycloak(url, realm, **pop_options("jwks_url"))
    elif kind == "entra":
        tenant = pop_required("issuer").rstrip("/").removesuffix("/v2.0").rpartition("/")[2]
        app_id, *uris = pop_required("audience")
        verifier = Entra(tenant, app_id, app_id_uri=next(iter(uris), None), **pop_options("jwks_url"))
    elif kind != "none":
        verifier = _ISSUER_VERIFIER_CLASSES[kind](pop_required("issuer"), **pop_options("jwks_url"))
    if unused:
        raise ValueError(f"The setting {min(unused)} cannot be used with auth = {kind}")
    if verifier is not NO_AUTH:
        # This lets `check_auth_variables` accept the verifier when it is passed on as an `auth` argument.
        variables = read_variables(AUTH_SETTING_NAMES)
        verifier.gatepost_declaration = replace(verifier.gatepost_declaration, source_variables=variables)
    return verifier
