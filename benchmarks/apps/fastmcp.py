"""FastMCP, stateless, with JSON replies."""

import asyncio
import logging

from fastmcp import Context, FastMCP
from fastmcp.dependencies import Depends
from fastmcp.exceptions import ToolError
from fastmcp.server import create_proxy
from fastmcp.server.auth.providers.jwt import JWTVerifier
from fastmcp.server.dependencies import get_access_token
from starlette.applications import Starlette
from starlette.routing import Mount

from benchmarks.apps.common import (
    PLAIN_TOOLS,
    TOOL_COUNT,
    URL,
    Note,
    about,
    create_filler_tools,
    create_graph_tools,
    page,
    summarise,
)


async def database() -> dict:
    await asyncio.sleep(0)
    return {"prefix": "account-"}


async def account(database: dict = Depends(database)) -> str:  # noqa: B008
    return database["prefix"] + get_access_token().claims["sub"]


async def add_note(text: str, owner: str = Depends(account)) -> Note:
    """Save a note for the caller."""
    return Note(owner=owner, text=text, length=len(text))


async def fail() -> str:
    raise ToolError("No such note")


async def count(ctx: Context) -> str:
    for done in range(3):
        await ctx.report_progress(done, 3)
    return "Counted"


def build_server(issuer=None, tools=TOOL_COUNT, templates=0, upstreams=()):
    logging.disable()
    auth = issuer and JWTVerifier(jwks_uri=f"{issuer}/jwks", issuer=issuer, audience=URL, required_scopes=["notes"])
    if upstreams:
        config = {"mcpServers": {f"up{index}": {"url": url} for index, url in enumerate(upstreams)}}
        return create_proxy(upstreams[0] if len(upstreams) == 1 else config, auth=auth)
    server = FastMCP("bench", auth=auth, tools=[add_note, *create_filler_tools(tools - 1)])
    if templates:
        for function in (
            fail,
            count,
            *PLAIN_TOOLS,
            *create_graph_tools(lambda dependency: {"annotation": int, "default": Depends(dependency)}),
        ):
            server.add_tool(function)
        server.resource("bench://about")(about)
        for index in range(templates):
            server.resource(f"bench://pages{index}/{{name}}")(page)
        server.prompt()(summarise)
    return server


def create_app(mounted=False, streams=False, **options):
    tuning = {} if "upstreams" in options else {"stateless_http": True, "json_response": not streams}
    app = build_server(**options).http_app(**tuning)
    return Starlette(routes=[Mount("/api", app)], lifespan=app.lifespan) if mounted else app


def serve_stdio(server):
    server.run(show_banner=False)
