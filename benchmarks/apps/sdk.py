"""The tuned SDK: `Resolve` dependencies, stateless, JSON replies, and a token cache added."""

import asyncio
import time
from typing import Annotated

import jwt
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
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


class CachingVerifier:
    def __init__(self, issuer):
        self.issuer = issuer
        self.key = jwt.PyJWKClient(f"{issuer}/jwks").get_signing_keys()[0].key
        self.cache = {}

    async def verify_token(self, token):
        if (access_token := self.cache.get(token)) and access_token.expires_at > time.time():
            return access_token
        try:
            claims = jwt.decode(token, self.key, ["RS256"], audience=URL, issuer=self.issuer)
        except jwt.InvalidTokenError:
            return None
        access_token = self.cache[token] = AccessToken(
            token=token,
            client_id=claims["client_id"],
            scopes=claims["scope"].split(),
            expires_at=claims["exp"],
            subject=claims["sub"],
        )
        return access_token


async def database() -> dict:
    await asyncio.sleep(0)
    return {"prefix": "account-"}


async def account(database: Annotated[dict, Resolve(database)]) -> str:
    return database["prefix"] + get_access_token().subject


async def add_note(text: str, owner: Annotated[str, Resolve(account)]) -> Note:
    """Save a note for the caller."""
    return Note(owner=owner, text=text, length=len(text))


async def fail() -> str:
    raise ToolError("No such note")


async def count(ctx: Context) -> str:
    for done in range(3):
        await ctx.report_progress(done, 3)
    return "Counted"


def build_server(issuer=None, tools=TOOL_COUNT, templates=0):
    auth_options = {}
    if issuer:
        auth = AuthSettings(
            issuer_url=issuer, resource_server_url=URL, required_scopes=["notes"], validate_token_resource=False
        )
        auth_options = {"token_verifier": CachingVerifier(issuer), "auth": auth}
    server = MCPServer("bench", log_level="CRITICAL", **auth_options)
    for function in (add_note, *create_filler_tools(tools - 1)):
        server.add_tool(function)
    if templates:
        for function in (
            fail,
            count,
            *PLAIN_TOOLS,
            *create_graph_tools(lambda dependency: {"annotation": Annotated[int, Resolve(dependency)]}),
        ):
            server.add_tool(function)
        server.resource("bench://about")(about)
        for index in range(templates):
            server.resource(f"bench://pages{index}/{{name}}")(page)
        server.prompt()(summarise)
    return server


def create_app(mounted=False, streams=False, **options):
    server = build_server(**options)
    app = server.streamable_http_app(stateless_http=True, json_response=not streams)
    return Starlette(routes=[Mount("/api", app)], lifespan=lambda _: server.session_manager.run()) if mounted else app


def serve_stdio(server):
    server.run()
