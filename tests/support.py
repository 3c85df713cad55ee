"""Test servers on loopback, subprocess helpers, and a client that exposes raw HTTP and JSON-RPC messages."""

import asyncio
import atexit
import itertools
import json
import logging
import os
import re
import socket
import sys
import time
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import cache
from pathlib import Path

import httpx2
import uvicorn
from joserfc import jwt
from joserfc.jwk import RSAKey
from joserfc.jws import JWSRegistry
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gatepost import Identity, provider
from gatepost.auth import AuthError
from tests.fork_server import can_fork, fork_python

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
REVISIONS = [MODERN, LEGACY, "2025-06-18", "2025-03-26"]
URL = "https://notes.example.com/mcp"
ROOT = Path(__file__).parent.parent
GATEPOST = [sys.executable, "-m", "gatepost"]
STREAM_LIMIT = 2**22


async def await_with_timeout(awaitable, timeout=10):
    async with asyncio.timeout(timeout):
        return await awaitable


async def wait_forever():
    await asyncio.Event().wait()


def build_message(method, params=None, revision=MODERN, id=1, capabilities=None):
    params = dict(params or {})
    if revision == MODERN:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": revision,
            "io.modelcontextprotocol/clientCapabilities": capabilities or {},
            "io.modelcontextprotocol/clientInfo": {"name": "tests", "version": "1"},
            **params.get("_meta", {}),
        }
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def build_call_message(name, arguments=None, **options):
    return build_message("tools/call", {"name": name, "arguments": arguments or {}}, **options)


def build_headers(body, revision=MODERN, token=None):
    headers = {
        "content-type": "application/json",
        "accept": "application/json, text/event-stream",
        "mcp-protocol-version": revision,
    }
    if revision == MODERN and "method" in body:
        headers["mcp-method"] = body["method"]
        params = body.get("params", {})
        if name := params.get("name") or params.get("uri"):
            headers["mcp-name"] = name
    if token:
        headers["authorization"] = f"Bearer {token}"
    return headers


def parse_events(text):
    return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")]


def get_text(result):
    return result["content"][0]["text"]


class RawClient:
    def __init__(self, http, url, revision=MODERN, token=None):
        self.session = None
        self.http, self.url, self.revision, self.token = http, url, revision, token
        self.origin = str(httpx2.URL(url).join("/")).rstrip("/")

    def headers(self, body, extra=None):
        headers = build_headers(body, self.revision, self.token) | {"mcp-session-id": self.session} | (extra or {})
        return {name: value for name, value in headers.items() if value is not None}

    async def post(self, method="tools/list", params=None, headers=None, **options):
        body = build_message(method, params, self.revision, **options)
        return await self.send(body, headers)

    async def send(self, body, headers=None):
        return await self.http.post(self.url, json=body, headers=self.headers(body, headers))

    async def get_reply(self, method, params=None, **options):
        response = await self.post(method, params, **options)
        is_stream = response.headers.get("content-type") == "text/event-stream"
        return parse_events(response.text)[-1] if is_stream else response.json()

    async def get_result(self, method, params=None, **options):
        reply = await self.get_reply(method, params, **options)
        assert "result" in reply, reply
        return reply["result"]

    async def call(self, name, /, **arguments):
        return await self.get_result("tools/call", {"name": name, "arguments": arguments})

    async def open_session(self, token=None, **capabilities):
        """Return a new client of the same server, after `initialize` if its protocol version has sessions."""
        client = RawClient(self.http, self.url, self.revision, token or self.token)
        if self.revision != MODERN:
            params = {"protocolVersion": self.revision, "clientInfo": {"name": "tests", "version": "1"}}
            response = await client.post("initialize", params | {"capabilities": capabilities})
            client.session = response.headers["mcp-session-id"]
        return client

    @asynccontextmanager
    async def stream(self, body=None):
        """POST `body`, or GET if there is none, and yield an async iterator of the response's SSE messages."""
        method = "POST" if body else "GET"
        async with self.http.stream(method, self.url, json=body, headers=self.headers(body or {})) as response:
            assert response.headers["content-type"] == "text/event-stream", await response.aread()
            messages = (json.loads(line[5:]) async for line in response.aiter_lines() if line.startswith("data:"))
            async with aclosing(messages):
                yield messages

    async def cancel(self, request_id):
        body = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request_id}}
        assert (await self.send(body)).status_code == 202

    async def start(self, body, headers=None, omitted_byte_count=0):
        """Send a request on a new connection, less its last `omitted_byte_count` bytes. Return both streams."""
        url, content = httpx2.URL(self.url), json.dumps(body).encode()
        fields = {"host": url.netloc.decode(), "content-length": len(content), **self.headers(body, headers)}
        head = f"POST {url.path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(head.encode() + b"\r\n" + content[: len(content) - omitted_byte_count])
        await writer.drain()
        return reader, writer

    async def start_call(self, name, /, **arguments):
        """Start a tool call. Closing the returned writer disconnects."""
        return (await self.start(build_call_message(name, arguments, revision=self.revision)))[1]


def create_listener(port=0):
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


_ports = itertools.count(20_000 + os.getpid() % 100 * 100)


def find_free_port():
    """Return a TCP port below the ephemeral range, so that no outgoing connection takes it while its server is down.

    The UDP port of the same number stays bound until exit, as a lock against other test processes.
    """
    while True:
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind(("127.0.0.1", port := next(_ports)))
            create_listener(port).close()
        except OSError:
            lock.close()
        else:
            atexit.register(lock.close)
            return port


class EmbeddedServer(uvicorn.Server):
    """uvicorn without its signal handlers, which would replace pytest's, and without its 0.1 s sleeps."""

    def __init__(self, config):
        super().__init__(config)
        self.ready, self.stop_requested = asyncio.Event(), asyncio.Event()

    async def serve(self, sockets):
        await self._serve(sockets)

    async def main_loop(self):
        self.ready.set()
        await self.stop_requested.wait()

    async def shutdown(self, sockets):
        [server], tasks = self.servers, self.server_state.tasks
        for _ in range(3):  # the loop iterations between `accept()` and `connection_made()`
            await asyncio.sleep(0)
        server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        try:
            async with asyncio.timeout(self.config.timeout_graceful_shutdown):
                await server.wait_closed()
                if tasks:
                    await asyncio.wait(tasks)
        except TimeoutError:
            logging.getLogger("uvicorn.error").error("Cancelling %d tasks at timeout_graceful_shutdown", len(tasks))
            for task in tasks:
                task.cancel()
        await self.lifespan.shutdown()


@asynccontextmanager
async def serve_app(app, listener=None, **options):
    """Run `app` under uvicorn in the current event loop, and yield its origin."""
    options = {"lifespan": "on", "ws": "none", "timeout_graceful_shutdown": 5} | options
    server = EmbeddedServer(uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False, **options))
    with listener or create_listener() as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        await await_with_timeout(server.ready.wait())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.stop_requested.set()
            await server_task


def create_http_client(**options):
    return httpx2.AsyncClient(trust_env=False, verify=False, timeout=30, **options)


@asynccontextmanager
async def serve_with_client(app, revision=MODERN, token=None, path="/mcp", **options):
    async with serve_app(app, **options) as origin, create_http_client() as http:
        yield RawClient(http, origin + path, revision, token)


@asynccontextmanager
async def start_process(*command, env=None, fork=None, **options):
    """With `fork`, which is the default for `GATEPOST`, a Python command starts from the fork server if it can."""
    command, env = list(map(str, command)), os.environ | (env or {})
    fork = command[: len(GATEPOST)] == GATEPOST if fork is None else fork
    async with AsyncExitStack() as stack:
        if fork and can_fork(env, options):
            child = await stack.enter_async_context(fork_python(command[1:], env, STREAM_LIMIT, **options))
        else:
            pipe = asyncio.subprocess.PIPE
            options = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "limit": STREAM_LIMIT} | options
            child = await asyncio.create_subprocess_exec(*command, env=env, **options)
        try:
            yield child
        finally:
            if child.returncode is None:
                child.terminate()
            if child.stdin:
                child.stdin.close()
            try:
                await await_with_timeout(child.communicate(), 20)
            except TimeoutError:
                child.kill()
                raise


async def run_command(*command, input=b"", timeout=100, **options):
    """Return the exit code, and standard output followed by standard error."""
    async with start_process(*command, **options) as child:
        output, errors = await await_with_timeout(child.communicate(input), timeout)
    return child.returncode, (output + errors).decode()


async def read_line_containing(stream, text, timeout=60):
    skipped_lines = []
    async with asyncio.timeout(timeout):
        while line := (await stream.readline()).decode():
            if text in line:
                return line.strip()
            skipped_lines.append(line)
    raise AssertionError(f"The output ended without {text!r}:\n{''.join(skipped_lines)}")


async def get_auth_error(verifier, token, resource=URL):
    try:
        await verifier.verify(token, resource)
    except AuthError as error:
        return error
    raise AssertionError("verify() did not raise AuthError")


def parse_challenge(response):
    header = response.headers["www-authenticate"]
    assert re.fullmatch(r'Bearer \w+="[^"\\]*"(, \w+="[^"\\]*")*', header)
    return dict(re.findall(r'(\w+)="([^"]*)"', header))


class StubVerifier:
    """A verifier whose tokens are `subject[+scope...]`."""

    issuer = "https://login.example.com"

    def __init__(self, lifetime=3600):
        self.lifetime = lifetime

    async def verify(self, token, resource):
        subject, *scopes = token.split("+")
        return Identity(subject, self.issuer, "client", scopes, time.time() + self.lifetime)


class TransactionLog:
    """Creates transaction providers that log each begin, commit and rollback."""

    def __init__(self):
        self.log = []
        self.errors = []
        self.began = asyncio.Event()
        self.ended = asyncio.Event()

    def create_provider(self, name="tx", dependency=None, on_commit=None):
        async def resolver(ctx):
            if dependency:
                await dependency.use(ctx)
            self.log.append(f"begin {name}")
            self.began.set()
            try:
                yield name
                if on_commit:
                    await on_commit()
            except Exception as error:
                await asyncio.sleep(0)  # a rollback awaits, which a cancelled task could not
                self.errors.append(error)
                self.log.append(f"rollback {name}")
                raise
            else:
                self.log.append(f"commit {name}")
            finally:
                self.ended.set()

        return provider(resolver, name=name)


@cache
def get_rsa_key(key_id):
    return RSAKey.generate_key(2048, {"kid": key_id})


class FakeIssuer:
    """An issuer whose metadata, keys and availability a test controls."""

    def __init__(self):
        self.keys = [get_rsa_key("one").as_dict(private=False)]
        self.requests = []
        self.is_unavailable = False
        self.response_event = None
        self.documents = {"/.well-known/openid-configuration": self.get_metadata, "/keys": lambda: {"keys": self.keys}}

    def get_metadata(self):
        return {"issuer": self.url, "jwks_uri": f"{self.origin}/keys"}

    @property
    def key_fetch_count(self):
        return self.requests.count("/keys")

    def mint(self, key="one", header=None, **claims):
        key = get_rsa_key(key) if isinstance(key, str) else key
        claims = {"iss": self.url, "sub": "ada", "aud": URL, "exp": int(time.time()) + 86400} | claims
        header = {"alg": "RS256", "kid": key.kid} | (header or {})
        header_and_claims = [
            {name: value for name, value in part.items() if value is not None} for part in (header, claims)
        ]
        registry = JWSRegistry(algorithms=[header["alg"]], strict_check_header=False)
        return jwt.encode(*header_and_claims, key, registry=registry)

    async def handle_request(self, request):
        self.requests.append(request.url.path)
        if self.response_event:
            await self.response_event.wait()
        if self.is_unavailable or request.url.path not in self.documents:
            return Response(status_code=503 if self.is_unavailable else 404)
        document = self.documents[request.url.path]()
        if callable(document) and not isinstance(document, Response):
            document = await document(request)
        return document if isinstance(document, Response) else JSONResponse(document)

    @asynccontextmanager
    async def serve(self):
        async with serve_app(
            Starlette(routes=[Route("/{path:path}", self.handle_request, methods=["GET", "POST"])])
        ) as origin:
            self.url = self.origin = origin
            yield self
