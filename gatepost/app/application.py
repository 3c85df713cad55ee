"""A server's ASGI application: its middleware stack, health checks and request routing."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gatepost.app.settings import Settings
from gatepost.auth.authorizer import Authorizer
from gatepost.auth.verifier import NO_AUTH, NoAuth, Verifiers
from gatepost.middleware.access_policy import AccessPolicy
from gatepost.middleware.address import RESOURCE_METADATA_PATH, Address
from gatepost.middleware.auth import AuthMiddleware
from gatepost.middleware.client_address import TrustedProxies
from gatepost.middleware.lifespan import run_nested_lifespan
from gatepost.middleware.mounts import MountableApp, install_mount_hook
from gatepost.middleware.origin import create_origin_middleware
from gatepost.middleware.responses import RejectionCallback
from gatepost.providers.runtime import Runtime

logger = logging.getLogger("gatepost")

NO_AUTH_HINT = "To disable authentication explicitly, pass auth=NO_AUTH or set GATEPOST_AUTH=none"


def build_access_policy(
    auth: Verifiers | NoAuth | None, address: Address, settings: Settings, local_only: bool
) -> AccessPolicy:
    scopes = (settings["scopes"], settings["request_scopes"], settings["implied_scopes"])
    authorizer = None if auth is None or auth is NO_AUTH else Authorizer(auth, *scopes, settings["max_token_size"])
    trusted_proxies = TrustedProxies(settings["trusted_proxies"])
    return AccessPolicy(authorizer, address, trusted_proxies, tuple(settings["allowed_origins"]), local_only)


class HttpApp:
    def __init__(
        self,
        endpoint: ASGIApp,
        runtime: Runtime,
        policy: AccessPolicy,
        on_rejection: RejectionCallback = lambda reason: None,
    ) -> None:
        install_mount_hook()
        self.address = policy.address
        self._runtime = runtime
        app = endpoint
        self._metadata_app: ASGIApp | None = None
        if policy.authorizer is not None:
            app = self._metadata_app = AuthMiddleware(app, policy, on_rejection=on_rejection)
        self._endpoint_app = create_origin_middleware(app, policy, on_rejection)
        health_routes = [Route("/healthz", self._check_liveness), Route("/readyz", self._check_readiness)]
        self.fallback_app = Starlette(routes=health_routes, exception_handlers={404: self._handle_not_found})

    def select_app(self, scope: Scope, host: ASGIApp, has_host_app: bool) -> ASGIApp:
        """Return the app for a request: the endpoint, the metadata, or else `host`."""
        scope_type = scope["type"]
        is_exact_match = scope.get("path") == self.address.url_path and not scope.get("root_path")
        if scope_type == "http" and (is_exact_match or self.address.is_endpoint(scope, has_host_app)):
            return self._endpoint_app
        if scope_type == "http" and self._metadata_app and self.address.is_metadata(scope, has_host_app):
            return self._metadata_app
        return partial(run_nested_lifespan, self._runtime, host) if scope_type == "lifespan" else host

    async def _check_liveness(self, request: Request) -> PlainTextResponse:
        return PlainTextResponse("ok")

    async def _check_readiness(self, request: Request) -> PlainTextResponse:
        if self._runtime.is_draining:
            return PlainTextResponse("shutting down", 503)
        try:
            await self._runtime.ensure_running()  # a mounted server receives no other request until it is ready
        except Exception:
            logger.exception("The server could not start")
            return PlainTextResponse("not started", 503)
        return PlainTextResponse("ready")

    def _handle_not_found(self, request: Request, error: Exception) -> JSONResponse:
        description = f"The MCP endpoint is at {self.address.get_resource_url(request.scope)}"
        return JSONResponse({"error": "not_found", "error_description": description}, 404)


class WrappedApp(MountableApp):
    """A host app with a server in front of it. Public attributes are delegated to the host app."""

    def __init__(self, get_http_app: Callable[[], HttpApp], host: ASGIApp, has_host_app: bool = True) -> None:
        self._get_http_app = get_http_app
        self._host = host
        self._has_host_app = has_host_app
        self._path_suffixes = get_http_app().address.path_suffixes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path is None or path.endswith(self._path_suffixes) or RESOURCE_METADATA_PATH in path:
            await self._get_http_app().select_app(scope, self._host, self._has_host_app)(scope, receive, send)
        else:  # the host app's routes cost only two string comparisons
            await self._host(scope, receive, send)

    def _get_address(self) -> Address:
        return self._get_http_app().address

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._host, name)


def check_exposure(auth: object, address: Address) -> None:
    if auth is None and address.is_public:
        raise ValueError(f"{address.url} is public, but the server has no authentication. {NO_AUTH_HINT}")
