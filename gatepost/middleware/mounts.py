"""Servers in Starlette's and FastAPI's `Mount`: matching the bare mount path, and finding where one is mounted."""

import sys
from functools import cache, wraps
from typing import Any, cast

from starlette.routing import Match, Mount
from starlette.types import Scope

from gatepost.middleware.address import Address


class MountableApp:
    """An ASGI app that serves an MCP endpoint."""

    _has_host_app = False
    """Whether it forwards other paths to a host app."""

    def _get_address(self) -> Address:
        raise NotImplementedError


class _ServerMount(Mount):
    """Also matches its own path without a trailing slash, if that is the server's endpoint."""

    server: MountableApp

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is Match.NONE and scope["type"] == "http":
            match, child_scope = super().matches({**scope, "path": scope["path"] + "/"})
            if match is not Match.NONE and not self.server._get_address().is_endpoint({**scope, **child_scope}):
                return Match.NONE, {}
        return match, child_scope


@cache
def install_mount_hook() -> None:
    """Make a `Mount` of a `MountableApp` match its own path, such as `/mcp`, where that is the endpoint.

    `Mount("/mcp")` matches only `/mcp/...`, and the router redirects `/mcp` without calling the mounted app. Some
    clients do not follow that, and behind a TLS proxy it points to `http://`. Starlette does not notify an app that
    it is mounted, so this wraps the constructor. Mounts of other apps are unchanged.
    """
    initialize = Mount.__init__

    @wraps(initialize)
    def initialize_mount(mount: Any, path: str, app: Any = None, *args: Any, **options: Any) -> None:
        initialize(mount, path, app, *args, **options)
        if type(mount) is Mount and isinstance(app, MountableApp) and not app._has_host_app:
            # A class, not a bound method: FastAPI's `include_router` copies the mount and changes its path.
            mount.__class__ = _ServerMount
            cast(_ServerMount, mount).server = app

    Mount.__init__ = initialize_mount  # type: ignore[method-assign, assignment]


def find_mount_path(router: object, address: Address) -> str | None:
    """The path below `router` of the mount that holds the server with `address`, directly or through `wrap`."""
    # FastAPI hides the routes of included routers behind this function. It is optional, so it is not imported.
    iterate_routes = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in iterate_routes(getattr(router, "routes", ())):
        if isinstance(getattr(route, "original_route", route), Mount):
            path: str = route.path
            wrappers = (getattr(entry.cls, "__self__", None) for entry in getattr(route.app, "user_middleware", ()))
            if any(isinstance(app, MountableApp) and app._get_address() is address for app in (route.app, *wrappers)):
                return path
            if (inner_path := find_mount_path(route, address)) is not None:
                return path + inner_path
    return None
