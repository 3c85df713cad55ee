"""An in-memory authorization server, built on Authlib."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from authlib.oauth2 import rfc6749
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload, JsonRequest
from authlib.oauth2.rfc7591 import ClientRegistrationEndpoint
from authlib.oauth2.rfc7636 import CodeChallenge
from authlib.oauth2.rfc9207 import IssuerParameter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gatepost.auth.identity import is_scope
from gatepost.utils.urls import is_loopback

TOKEN_LIFETIME = 3600
CODE_LIFETIME = 300
AUTH_METHODS = ["none", "client_secret_basic", "client_secret_post"]


class InvalidTargetError(rfc6749.OAuth2Error):
    error = "invalid_target"


class StarletteOAuth2Request(rfc6749.OAuth2Request[Any, Any]):
    """Adapts a Starlette request and its parsed query or form to Authlib."""

    def __init__(self, request: Request, fields: Mapping[str, str]) -> None:
        super().__init__(request.method, str(request.url), headers=request.headers)
        self.payload = BasicOAuth2Payload(fields)

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data


@dataclass
class Client(rfc6749.ClientMixin):
    metadata: dict[str, Any]

    def get_client_id(self) -> str:
        return str(self.metadata["client_id"])

    def get_default_redirect_uri(self) -> str | None:
        return next(iter(self.metadata.get("redirect_uris") or ()), None)

    def get_allowed_scope(self, scope: str | None) -> str | None:
        return (scope or "") if all(map(is_scope, (scope or "").split())) else None

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return _strip_loopback_port(redirect_uri) in map(_strip_loopback_port, self.metadata["redirect_uris"])

    def check_client_secret(self, client_secret: str) -> bool:
        return secrets.compare_digest(client_secret.encode(), self.metadata.get("client_secret", "").encode())

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return (method == "none") == ("client_secret" not in self.metadata)

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code"

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type in (self.metadata.get("grant_types") or ["authorization_code"])


@dataclass(frozen=True)
class Consent(rfc6749.AuthorizationCodeMixin, rfc6749.TokenMixin):
    """A user's grant to a client. `credential` is the authorization code or refresh token that refers to it."""

    user: str
    scope: str
    query: Mapping[str, str]
    credential: str = ""
    granted_at: float = field(default_factory=time.time)

    def get_redirect_uri(self) -> str | None:
        return self.query.get("redirect_uri")

    def get_scope(self) -> str:
        return self.scope

    def check_client(self, client: Client) -> bool:
        return client.get_client_id() == self.query["client_id"]


class _CodeGrant(rfc6749.AuthorizationCodeGrant[Client, Consent, Consent]):
    server: AuthorizationServer
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def save_authorization_code(self, code: str, request: Any) -> None:
        self.server.codes[code] = replace(request.user, credential=code)

    def query_authorization_code(self, code: str, client: Client) -> Consent | None:
        consent = self.server.codes.get(code)
        is_valid = consent and consent.check_client(client) and time.time() < consent.granted_at + CODE_LIFETIME
        return consent if is_valid else None

    def delete_authorization_code(self, authorization_code: Consent) -> None:
        del self.server.codes[authorization_code.credential]

    def authenticate_user(self, authorization_code: Consent) -> Consent:
        return authorization_code


class _RefreshGrant(rfc6749.RefreshTokenGrant[Client, Consent, Consent]):
    server: AuthorizationServer
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    INCLUDE_NEW_REFRESH_TOKEN = True

    def authenticate_refresh_token(self, refresh_token: str) -> Consent | None:
        return self.server.refresh_tokens.get(refresh_token)

    def authenticate_user(self, refresh_token: Consent) -> Consent:
        return refresh_token

    def revoke_old_credential(self, refresh_token: Consent) -> None:
        del self.server.refresh_tokens[refresh_token.credential]


class _RequiredS256(CodeChallenge):
    SUPPORTED_CODE_CHALLENGE_METHOD = ["S256"]  # noqa: RUF012

    def is_code_challenge_required(self, request: Any) -> bool:
        return True

    def get_authorization_code_challenge(self, authorization_code: Consent) -> str:
        return authorization_code.query["code_challenge"]

    def get_authorization_code_challenge_method(self, authorization_code: Consent) -> str:
        return "S256"


class _Registration(ClientRegistrationEndpoint[Client]):
    server: AuthorizationServer

    def authenticate_token(self, request: JsonRequest) -> bool:
        return True  # anyone on this machine may register

    def get_server_metadata(self) -> dict[str, Any]:
        return {"token_endpoint_auth_methods_supported": AUTH_METHODS}

    def save_client(self, client_info: dict[str, Any], client_metadata: dict[str, Any], request: JsonRequest) -> Client:
        client = Client({**client_metadata, **client_info, "redirect_uris": client_metadata.get("redirect_uris") or []})
        self.server.clients[client.get_client_id()] = client
        return client


class _IssuerParameter(IssuerParameter):
    def __init__(self, url: str) -> None:
        self._url = url

    def get_issuer(self) -> str:
        return self._url


class AuthorizationServer(rfc6749.AuthorizationServer[Client, Consent, Response]):
    defer_anonymous_errors = False

    def __init__(self, url: str, mint: Callable[..., str]) -> None:
        super().__init__()
        self.clients: dict[str, Client] = {}
        self.codes: dict[str, Consent] = {}
        self.refresh_tokens: dict[str, Consent] = {}
        self._mint = mint
        self.register_grant(_CodeGrant, [_RequiredS256()])
        self.register_grant(_RefreshGrant)
        self.register_endpoint(_Registration(self))  # type: ignore[arg-type]
        self.register_extension(_IssuerParameter(url))
        self.register_token_generator("default", self._generate_token)

    def register_client(self, request: Request, metadata: Any) -> Response:
        oauth_request: Any = JsonRequest(request.method, str(request.url), request.headers)
        oauth_request.payload = BasicOAuth2Payload(metadata if isinstance(metadata, dict) else {})
        return self.create_endpoint_response(_Registration.ENDPOINT_NAME, oauth_request)

    def _generate_token(
        self, *, user: Consent, scope: str, include_refresh_token: bool, request: StarletteOAuth2Request, **unused: Any
    ) -> dict[str, Any]:
        authorized_resource = user.query.get("resource")
        resource = request.form.get("resource") or authorized_resource
        if not resource or authorized_resource not in (None, resource):
            raise InvalidTargetError(
                "'resource' must be the MCP server's URL, and the same as in the authorization request."
            )
        access_token = self._mint(
            user.user, audience=resource, scopes=scope, client_id=user.query["client_id"], expires_in=TOKEN_LIFETIME
        )
        token = {"access_token": access_token, "token_type": "Bearer", "expires_in": TOKEN_LIFETIME, "scope": scope}
        return token | ({"refresh_token": secrets.token_urlsafe()} if include_refresh_token else {})

    def save_token(self, token: dict[str, Any], request: Any) -> None:
        if credential := token.get("refresh_token"):
            self.refresh_tokens[credential] = replace(request.user, credential=credential)

    def query_client(self, client_id: str) -> Client | None:
        return self.clients.get(client_id)

    def create_oauth2_request(self, request: StarletteOAuth2Request) -> StarletteOAuth2Request:
        return request

    def create_json_request(self, request: JsonRequest) -> JsonRequest:
        return request

    def handle_response(self, status: int | None, body: Any, headers: list[tuple[str, str]]) -> Response:
        return (JSONResponse if isinstance(body, dict) else Response)(body, status or 200, dict(headers))

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Ignore Authlib's signals, which have no subscribers."""


def _strip_loopback_port(uri: str) -> str:
    """Remove the port of a loopback `uri`, because a native client listens on any free port (RFC 8252)."""
    try:
        parts = urlsplit(uri)
    except ValueError:
        return uri
    return parts._replace(netloc=str(parts.hostname)).geturl() if is_loopback(parts.hostname) else uri
