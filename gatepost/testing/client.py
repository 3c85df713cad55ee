"""An SDK client that is connected to a server over a loopback socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.types import Receive, Scope, Send

from gatepost.app.server import Server
from gatepost.app.transports.uvicorn_server import UvicornServer, create_listener, get_origin_url
from gatepost.utils.exceptions import flatten_exception_group


@asynccontextmanager
async def connect(server: Server, token: str | None = None, **client_options: Any) -> AsyncIterator[Client]:
    """Serve `server` on loopback, and connect an `mcp.Client` whose requests pass through all its middleware.

    Args:
        server: The server to start. It stops when the `async with` block ends.
        token: The bearer token to send. Its audience must be the server's `url` or, if that is not set,
            `http://localhost` followed by the server's `path`.
        **client_options: Passed to `mcp.Client`. For example, `mode="legacy"` selects a 2025 protocol version.

    Yields:
        The connected client.
    """

    async def serve_on_default_port(scope: Scope, receive: Receive, send: Send) -> None:
        await server({**scope, "server": ("127.0.0.1", 80)}, receive, send)

    headers = {"host": "localhost"} | ({"authorization": f"Bearer {token}"} if token else {})
    try:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(server)
            listener = stack.enter_context(create_listener("127.0.0.1", 0))
            url = get_origin_url(listener) + (urlsplit(server.url).path if server.url else server.path)
            http_server = UvicornServer(serve_on_default_port, lifespan="off")
            server_task = asyncio.create_task(http_server.serve([listener]))
            stack.push_async_callback(_stop_server, http_server, server_task)
            http_client = await stack.enter_async_context(
                httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False)
            )
            async with Client(streamable_http_client(url, http_client=http_client), **client_options) as client:
                yield client
    except BaseExceptionGroup as group:
        # The client's task groups would hide a failed assertion from the test runner.
        first, *others = flatten_exception_group(group)
        raise (group if others else first) from first.__cause__


async def _stop_server(http_server: UvicornServer, server_task: asyncio.Task[None]) -> None:
    http_server.should_exit = True
    await server_task
