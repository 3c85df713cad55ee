"""Upstreams and gateways for the tests."""

import asyncio
import json
import secrets
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gatepost import Server
from gatepost.gateway import Upstream
from tests.gateway import minimal_upstream
from tests.support import GATEPOST, LEGACY, MODERN, ROOT, URL, StubVerifier, serve_app, serve_with_client


def build_tool_entry(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


class RecordingUpstream:
    """A stateful 2025 upstream that sets cookies, records each request, and responds through `handlers`."""

    def __init__(self, *names, stateful=True):
        self.tools = [build_tool_entry(name) for name in names or ["echo"]]
        self.stateful = stateful
        self.capabilities = {"tools": {}}
        self.sessions = set()
        self.requests = []
        self.handlers = {}
        self.closed = asyncio.Event()

    def get_requests(self, method):
        return [request for request in self.requests if request.method == method]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        response = await self.handle_request(request)
        response.set_cookie("visitor", secrets.token_hex(4))
        await response(scope, receive, send)

    async def handle_request(self, request):
        session = request.headers.get("mcp-session-id")
        if request.method == "DELETE":
            self.sessions.discard(session)
            self.closed.set()
        if request.method != "POST":
            return Response(status_code=405)
        body = await request.json()
        method, params, headers = body.get("method"), body.get("params", {}), {}
        recorded = SimpleNamespace(method=method, params=params, headers=request.headers, id=body.get("id"))
        self.requests.append(recorded)
        if method == "initialize":
            if self.stateful:
                headers["mcp-session-id"] = secrets.token_hex(8)
                self.sessions.add(headers["mcp-session-id"])
            result = {"protocolVersion": LEGACY, "capabilities": self.capabilities, "serverInfo": {"name": "r"}}
        elif method == "server/discover":
            return Response("Unsupported protocol version", 400)
        elif self.stateful and session not in self.sessions:
            return Response(status_code=404)
        elif "id" not in body:
            return Response(status_code=202)
        elif method in self.handlers:
            result = self.handlers[method](recorded)
            result = await result if asyncio.iscoroutine(result) else result
        elif method == "tools/list":
            start = int(params.get("cursor", 0))
            result = {"tools": self.tools[start : start + 2]}
            result |= {"nextCursor": str(start + 2)} if self.tools[start + 2 :] else {}
        elif method == "tools/call":
            result = {"content": [{"type": "text", "text": json.dumps([params["name"], params.get("arguments")])}]}
        else:
            return JSONResponse({"jsonrpc": "2.0", "id": recorded.id, "error": {"code": -32601, "message": "No"}})
        if isinstance(result, Response):
            return result
        return JSONResponse({"jsonrpc": "2.0", "id": recorded.id, "result": result}, headers=headers)


@asynccontextmanager
async def serve_upstream(app, name="up", listener=None, **options):
    async with serve_app(app, listener, lifespan="auto" if isinstance(app, Server) else "off") as origin:
        yield Upstream(name, url=origin + "/mcp", **options)


def create_gateway(*upstreams, **settings):
    return Server("gateway", upstreams=upstreams, **{"url": URL, "auth": StubVerifier()} | settings)


@asynccontextmanager
async def start_gateway(app, client_version=MODERN, **options):
    """Yield a client, authenticated as ada, of a gateway that has `app` as its upstream `up`."""
    async with (
        serve_upstream(app, **options) as upstream,
        serve_with_client(create_gateway(upstream), client_version, "ada") as client,
    ):
        yield client


async def list_tool_names(client):
    return [item["name"] for item in (await client.get_result("tools/list"))["tools"]]


async def wait_until(predicate, timeout=15):
    """Poll `predicate`, for background state changes that have no event to await."""
    async with asyncio.timeout(timeout):
        while not await predicate():
            await asyncio.sleep(0.05)


def create_stdio_upstream(**options):
    arguments = [*GATEPOST[1:], "serve", "tests.gateway.stdio_server", "--stdio"]
    return Upstream("up", command=GATEPOST[0], args=arguments, cwd=ROOT, **options)


def create_minimal_upstream(**options):
    return Upstream("up", command=sys.executable, args=["-S", minimal_upstream.__file__], **options)
