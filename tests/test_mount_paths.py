"""A server that is mounted at its endpoint's path."""

import pytest
from fastapi import APIRouter, FastAPI
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from gatepost import Server
from gatepost.auth import JWTVerifier
from gatepost.sdk import protect
from tests.support import URL, StubVerifier, parse_challenge, serve_with_client


async def get_metadata(client, public_prefix):
    url = parse_challenge(await client.post(headers={"authorization": None}))["resource_metadata"]
    return (await client.http.get(url.replace(public_prefix, client.origin))).json()


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
@pytest.mark.parametrize(
    ("mount_path", "settings", "called_path", "resource_path"),
    [
        ("/mcp", {}, "/mcp", "/mcp"),
        ("/mcp", {}, "/mcp/", "/mcp"),
        ("/mcp", {}, "/mcp/mcp", "/mcp/mcp"),
        ("/v1/mcp", {}, "/v1/mcp", "/v1/mcp"),
        ("/tools", {"path": "/"}, "/tools", "/tools"),
        ("/api", {}, "/api/mcp", "/api/mcp"),
        ("/mcp", {"url": URL}, "/mcp", None),
        ("/tools", {"url": "https://notes.example.com/tools"}, "/tools", None),
    ],
)
async def test_mount_responds_without_redirect(issuer, framework, mount_path, settings, called_path, resource_path):
    app = framework()
    app.mount(mount_path, Server("s", auth=JWTVerifier(issuer.url), **settings))
    app.mount("/", PlainTextResponse("host"))
    async with serve_with_client(app, path=called_path) as client:
        resource = settings.get("url") or client.origin + resource_path
        assert (await get_metadata(client, "https://notes.example.com"))["resource"] == resource
        client.token = issuer.mint("ada", audience=resource)
        assert (await client.get_result("tools/list"))["tools"] == []


async def test_mount_behind_a_proxy_that_strips_its_prefix():
    server = Server("s", url="https://example.com/api/mcp", auth=StubVerifier())
    async with serve_with_client(Starlette(routes=[Mount("/mcp", app=server)]), token="ada") as client:
        assert (await client.post()).status_code == 200
        assert (await get_metadata(client, "https://example.com/api"))["resource"] == server.url


async def test_mount_in_an_included_router():
    app, router = FastAPI(), APIRouter()
    router.mount("/mcp", Server("s"))
    app.include_router(router, prefix="/v1")
    async with serve_with_client(app, path="/v1/mcp") as client:
        assert (await client.post()).status_code == 200


async def test_mounted_protect_challenges_at_the_mount_path():
    async with serve_with_client(
        Starlette(routes=[Mount("/mcp", protect(MCPServer("s"), auth=StubVerifier()))])
    ) as client:
        assert (await get_metadata(client, client.origin))["resource"] == client.url


async def test_other_mounts_do_not_match_their_bare_path():
    routes = [
        Mount("/api", Server("s")),
        Mount("/mcp", PlainTextResponse("other")),
        Mount("/", PlainTextResponse("host")),
    ]
    async with serve_with_client(Starlette(routes=routes)) as client:
        assert [(await client.http.get(client.origin + path)).text for path in ("/api", "/mcp")] == ["host", "host"]
