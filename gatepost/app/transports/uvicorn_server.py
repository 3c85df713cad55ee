"""Running an app under uvicorn, for the command line and for test helpers."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp


def create_listener(host: str, port: int) -> socket.socket:
    """Bind before serving, so that the port is known if `port` is 0, and a port in use raises `OSError`."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_origin_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class UvicornServer(uvicorn.Server):
    """uvicorn with Gatepost's defaults. It installs no signal handlers."""

    def __init__(self, app: ASGIApp, **options: Any) -> None:
        # The access log would record a token that a client put in the query.
        defaults = {"access_log": False, "log_config": None, "ws": "none", "timeout_graceful_shutdown": 12}
        super().__init__(uvicorn.Config(app, server_header=False, proxy_headers=False, **{**defaults, **options}))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
