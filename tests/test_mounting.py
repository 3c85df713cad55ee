"""`wrap`, mounts, and the middleware for REST endpoints."""

import asyncio
import contextvars
from contextlib import asynccontextmanager

import anyio
import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route

from gatepost import Context, Server, lifespan, tool, use_auth
from gatepost.middleware import AuthMiddleware, ProviderMiddleware, get_context
from tests.support import (
    URL,
    RawClient,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    create_http_client,
    get_text,
    parse_challenge,
    serve_app,
    serve_with_client,
    wait_forever,
)


def create_named_server(name, **settings):
    return Server(name, tools=[tool(lambda: name, name="name")], auth=StubVerifier(), **settings)


def create_host_app(*routes, **options):
    async def get_host_page(request):
        return PlainTextResponse("host")

    return Starlette(routes=[*routes, Route("/{path:path}", get_host_page, methods=["GET", "POST"])], **options)


async def get_resource_metadata(client, public_prefix=None):
    """Fetch the challenge's `resource_metadata`. `public_prefix` is the URL prefix that a proxy would strip."""
    url = parse_challenge(await RawClient(client.http, client.url).post())["resource_metadata"]
    return (await client.http.get(url.replace(public_prefix, client.origin) if public_prefix else url)).json()


async def test_wrap_runs_both_lifespans_and_forwards_other_routes():
    log = []

    @lifespan
    def pool():
        log.append("pool started")
        yield "pool"
        log.append("pool stopped")

    @asynccontextmanager
    async def host_lifespan(app):
        log.append(f"host started with {server.get(pool)}")
        yield
        log.append("host stopped")

    server = create_named_server("a", providers=[pool])
    app = create_host_app(lifespan=host_lifespan)
    app.add_middleware(server.wrap)
    async with serve_with_client(app, token="ada") as client:
        assert get_text(await client.call("name")) == "a"
        for path in ("/", "/mcp/more", "/other/mcp", "/.well-known/openid-configuration"):
            assert (await client.http.get(client.origin + path)).text == "host"
        for path in ("", "/mcp"):
            metadata = await client.http.get(f"{client.origin}/.well-known/oauth-protected-resource{path}")
            assert metadata.json()["resource"] == client.url
    assert log == ["pool started", "host started with pool", "host stopped", "pool stopped"]


async def test_wrap_starts_server_in_host_without_lifespan():
    async def http_only_app(scope, receive, send):
        raise ValueError("Unsupported scope type")

    value = lifespan(lambda: "started")
    server = create_named_server("a", providers=[value])
    async with serve_app(server.wrap(http_only_app)):
        assert server.get(value) == "started"
    with pytest.raises(RuntimeError):
        server.get(value)


async def test_two_servers_share_host_app():
    first, second = (create_named_server(name, url=f"https://example.com/{name}/mcp") for name in "ab")
    async with serve_app(first.wrap(second.wrap(create_host_app()))) as origin, create_http_client() as http:
        for name in "ab":
            client = RawClient(http, f"{origin}/{name}/mcp", token="ada")
            assert get_text(await client.call("name")) == name
            assert (await get_resource_metadata(client, "https://example.com"))[
                "resource"
            ] == f"https://example.com/{name}/mcp"
        assert (await http.post(f"{origin}/mcp")).text == "host"


@pytest.mark.parametrize("url", [None, "https://example.com/api/mcp"])
@pytest.mark.parametrize("path", ["/api/mcp", "/api/mcp/"])
async def test_mount_requires_no_extra_configuration(url, path):
    async with serve_with_client(
        create_host_app(Mount("/api", create_named_server("a", url=url))), token="ada", path=path
    ) as client:
        assert get_text(await client.call("name")) == "a"
        metadata = await get_resource_metadata(client, url and "https://example.com")
    assert metadata["resource"] == (url or client.origin + "/api/mcp")


@pytest.mark.parametrize("root_path", ["", "/api"])
async def test_server_responds_behind_prefix_stripping_proxy(root_path):
    server = create_named_server("a", url="https://example.com/api/mcp")
    async with serve_with_client(server, token="ada", root_path=root_path) as client:
        assert get_text(await client.call("name")) == "a"
        assert (await get_resource_metadata(client, "https://example.com/api"))["resource"] == server.url


def test_mounted_server_starts_once_with_empty_context_and_stops_with_loop():
    caller, log = contextvars.ContextVar("caller", default="unset"), []

    @lifespan
    async def pool():
        log.append(f"started for {caller.get()}")
        await asyncio.sleep(0)
        yield
        await asyncio.sleep(0)
        log.append("stopped")

    app = create_host_app(Mount("/api", create_named_server("a", providers=[pool])))

    async def set_caller_middleware(scope, receive, send):
        caller.set("ada")
        await app(scope, receive, send)

    async def main():
        async with serve_with_client(set_caller_middleware, token="ada", path="/api/mcp") as client:
            await asyncio.gather(*(client.call("name") for _ in range(5)))

    asyncio.run(main())
    assert log == ["started for unset", "stopped"]


class RestApp:
    """REST endpoints that share a transaction provider with a tool."""

    def __init__(self, on_commit=None):
        self.transaction_log = TransactionLog()
        transaction = self.transaction_log.create_provider(on_commit=on_commit)

        async def save(request):
            ctx = get_context(request.scope)
            await transaction.use(ctx)
            assert request.user == use_auth(ctx)
            return PlainTextResponse(request.user.subject, int(request.query_params.get("status", 200)))

        def save_in_thread(request):
            return PlainTextResponse(anyio.from_thread.run(transaction.use, get_context(request.scope)))

        async def stream(request):
            async def generate_chunks():
                yield await transaction.use(get_context(request.scope))
                yield " and more"

            return StreamingResponse(generate_chunks())

        async def wait(request):
            await transaction.use(get_context(request.scope))
            await wait_forever()

        @tool
        async def save_by_tool(ctx: Context) -> str:
            return await transaction.use(ctx)

        server = Server("s", tools=[save_by_tool], providers=[transaction], url=URL, auth=StubVerifier())
        routes = [
            Route(f"/{endpoint.__name__}", endpoint, methods=["POST"])
            for endpoint in (save, save_in_thread, stream, wait)
        ]
        rest = AuthMiddleware(ProviderMiddleware(Starlette(routes=routes), server.providers), server.auth, URL)
        self.app = server.wrap(rest)


async def post_authenticated(client, path):
    return await client.http.post(client.origin + path, headers={"authorization": "Bearer ada"})


@pytest.mark.parametrize(
    ("path", "text", "outcome"),
    [
        ("/save", "ada", "commit"),
        ("/save?status=302", "ada", "commit"),
        ("/save?status=400", "ada", "rollback"),
        ("/save?status=500", "ada", "rollback"),
        ("/save_in_thread", "tx", "commit"),
        ("/stream", "tx and more", "commit"),
    ],
)
async def test_route_commits_unless_status_is_error(path, text, outcome, assert_no_warnings):
    rest = RestApp()
    async with serve_with_client(rest.app, token="ada") as client:
        assert (await client.http.post(client.origin + path)).status_code == 401
        assert (await post_authenticated(client, path)).text == text
        assert rest.transaction_log.log == ["begin tx", f"{outcome} tx"]
        assert get_text(await client.call("save_by_tool")) == "tx"


async def test_failed_commit_replaces_buffered_response_and_aborts_stream():
    async def fail_commit():
        raise OSError("disk full")

    async with serve_with_client(RestApp(fail_commit).app) as client:
        response = await post_authenticated(client, "/save")
        assert response.status_code == 500 and "ada" not in response.text and "disk" not in response.text
        with pytest.raises(Exception, match="incomplete"):
            await post_authenticated(client, "/stream")


async def test_disconnect_rolls_back_route(assert_no_warnings):
    rest = RestApp()
    async with serve_with_client(rest.app, token="ada", path="/wait") as client:
        connection = await client.start_call("unused")
        await await_with_timeout(rest.transaction_log.began.wait())
        connection.close()
        await await_with_timeout(rest.transaction_log.ended.wait())
    assert rest.transaction_log.log == ["begin tx", "rollback tx"]


async def test_body_replaying_middleware_does_not_hang_slow_call():
    handler_started, body_replayed = asyncio.Event(), asyncio.Event()

    @tool
    async def slow() -> str:
        handler_started.set()
        await body_replayed.wait()
        return "done"

    async def replay_body_middleware(scope, receive, send):
        body = await Request(scope, receive).body()

        async def replay_body():
            if handler_started.is_set():  # This call comes from disconnect monitoring.
                body_replayed.set()
            return {"type": "http.request", "body": body}

        await server(scope, replay_body, send)

    server = Server("s", tools=[slow])
    async with server, serve_with_client(replay_body_middleware, lifespan="off") as client:
        assert get_text(await await_with_timeout(client.call("slow"))) == "done"
