"""An OAuth authorization server for development and tests."""

import asyncio
import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from authlib.oauth2 import OAuth2Error
from joserfc import jwt
from joserfc.jwk import RSAKey
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gatepost.app.transports.uvicorn_server import UvicornServer, create_listener, get_origin_url
from gatepost.auth.identity import parse_scopes
from gatepost.middleware.address import Address
from gatepost.middleware.origin import OriginMiddleware
from gatepost.testing.dev_issuer.oauth import AUTH_METHODS, AuthorizationServer, Consent, StarletteOAuth2Request
from gatepost.testing.dev_issuer.page import render_error_page, render_sign_in_page
from gatepost.utils.sequences import to_list


class DevIssuer:
    """An OAuth authorization server without passwords, which therefore serves only loopback requests.

    It runs in a background thread for the duration of a `with` block.

    Args:
        port: The TCP port on 127.0.0.1. The default selects a free port.
        users: The subjects that the sign-in page offers.
        scopes: The scopes that the page offers in addition to those that a client requests.

    Attributes:
        url: The issuer's URL, to pass to `JWTVerifier`.

    Raises:
        OSError: `port` cannot be bound.
        ValueError: `scopes` contains an invalid scope.
    """

    def __init__(self, port: int = 0, *, users: Iterable[str] = ("ada", "grace"), scopes: Iterable[str] = ()) -> None:
        self._users = to_list(users)
        self._scopes = parse_scopes(scopes)
        self._listener = create_listener("127.0.0.1", port)
        self.url = get_origin_url(self._listener)
        self._key = RSAKey.generate_key(2048, {"use": "sig", "alg": "RS256"}, auto_kid=True)
        self._oauth = AuthorizationServer(self.url, self.mint)

    def mint(
        self,
        subject: str,
        *,
        audience: str | list[str],
        scopes: Iterable[str] = (),
        client_id: str = "dev-client",
        expires_in: float = 3600,
        **claims: Any,
    ) -> str:
        """Create an access token without an authorization flow.

        Args:
            subject: The `sub` claim.
            audience: The `aud` claim, usually the server's `url`.
            scopes: The granted scopes.
            client_id: The `client_id` claim.
            expires_in: The lifetime in seconds. A negative value creates an expired token.
            **claims: Claims to add or override. A claim whose value is `None` is omitted.

        Returns:
            A JWT that is signed with RS256.

        Raises:
            ValueError: `scopes` contains an invalid scope.
        """
        now = int(time.time())
        default_claims = {"iss": self.url, "sub": subject, "aud": audience, "iat": now, "exp": now + expires_in}
        default_claims |= {
            "client_id": client_id,
            "scope": " ".join(parse_scopes(scopes)),
            "jti": secrets.token_urlsafe(12),
        }
        payload = {name: value for name, value in (default_claims | claims).items() if value is not None}
        return jwt.encode({"alg": "RS256", "typ": "at+jwt", "kid": self._key.kid}, payload, self._key)

    def __enter__(self) -> Self:
        routes = [
            Route("/.well-known/oauth-authorization-server", self._get_metadata),
            Route("/jwks", self._get_jwks),
            Route("/register", self._register_client, methods=["POST"]),
            Route("/authorize", self._authorize_client, methods=["GET", "POST"]),
            Route("/token", self._issue_token, methods=["POST"]),
        ]
        app = OriginMiddleware(Starlette(routes=routes), Address(None), (), any_host=False, local_only=True)
        self._server = UvicornServer(app, lifespan="off")
        self._thread = threading.Thread(target=asyncio.run, args=[self._server.serve([self._listener])], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _get_metadata(self, request: Request) -> JSONResponse:
        return JSONResponse(
            {
                "issuer": self.url,
                "jwks_uri": f"{self.url}/jwks",
                "registration_endpoint": f"{self.url}/register",
                "authorization_endpoint": f"{self.url}/authorize",
                "token_endpoint": f"{self.url}/token",
                "response_types_supported": ["code"],
                "grant_types_supported": ["authorization_code", "refresh_token"],
                "code_challenge_methods_supported": ["S256"],
                "token_endpoint_auth_methods_supported": AUTH_METHODS,
                "authorization_response_iss_parameter_supported": True,
            }
        )

    async def _get_jwks(self, request: Request) -> JSONResponse:
        return JSONResponse({"keys": [self._key.as_dict(private=False)]})

    async def _register_client(self, request: Request) -> Response:
        metadata = None
        with suppress(ValueError):  # Authlib rejects the missing metadata
            metadata = await request.json()
        return self._oauth.register_client(request, metadata)

    async def _issue_token(self, request: Request) -> Response:
        return self._oauth.create_token_response(StarletteOAuth2Request(request, QueryParams(await request.body())))

    async def _authorize_client(self, request: Request) -> Response:
        query = request.query_params
        oauth_request = StarletteOAuth2Request(request, query)
        try:
            grant = self._oauth.get_consent_grant(oauth_request)
        except OAuth2Error as error:
            if error.redirect_uri:
                return self._oauth.handle_error_response(oauth_request, error)
            return render_error_page(error.get_error_description() or "The request is malformed.")
        scopes = dict.fromkeys(self._scopes, False) | dict.fromkeys(query.get("scope", "").split(), True)
        if request.method != "POST":
            client_name = grant.client.metadata.get("client_name") or "A client"
            return render_sign_in_page(
                client_name, query.get("resource", "a server"), str(grant.redirect_uri), self._users, scopes
            )
        form, consent = QueryParams(await request.body()), None
        if form.get("decision") == "allow" and form.get("user") in self._users:
            consent = Consent(
                form["user"], " ".join(scope for scope in scopes if scope in form.getlist("scope")), query
            )
        return self._oauth.create_authorization_response(oauth_request, consent, grant)
