"""Bearer token verification. This package does not depend on MCP."""

from gatepost.auth.errors import AuthError
from gatepost.auth.verifier import NO_AUTH, Verifier
from gatepost.auth.verifiers.introspection import IntrospectionVerifier
from gatepost.auth.verifiers.jwt import JWTVerifier
from gatepost.auth.verifiers.presets import Auth0, Cognito, Entra, Keycloak, Okta, WorkOS

__all__ = [
    "NO_AUTH",
    "Auth0",
    "AuthError",
    "Cognito",
    "Entra",
    "IntrospectionVerifier",
    "JWTVerifier",
    "Keycloak",
    "Okta",
    "Verifier",
    "WorkOS",
]
