"""REST endpoints configured with the middleware code from docs/mounting.md."""

import asyncio
import json
import re
import sys

import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, Request, Response, WebSocket
from mcp.server.mcpserver import MCPServer
from mcp.server.subscriptions import InMemorySubscriptionBus
from mcp.shared.subscriptions import ResourceUpdated
from starlette.responses import StreamingResponse

from gatepost import Server
from gatepost.auth import NO_AUTH, JWTVerifier
from gatepost.cli.dev_auth import enable_dev_auth
from gatepost.middleware import AuthMiddleware, ProviderMiddleware, get_context
from gatepost.sdk import current_context, protect
from gatepost.testing import tool_context
from tests.support import (
    ROOT,
    URL,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    create_http_client,
    parse_challenge,
    parse_events,
    run_command,
    serve_app,
    serve_with_client,
)

MOUNTING_PAGE = (ROOT / "docs/mounting.md").read_text()
EVENT = ResourceUpdated("app://note")


def create_api(server=None):
    api = FastAPI()
    api.get("/hello")(lambda: "hello")
    if server is not None:
        lines = re.findall(r"^api\.add_middleware.*", MOUNTING_PAGE, re.MULTILINE)
        assert len(lines) == 2
        names = {"AuthMiddleware": AuthMiddleware, "ProviderMiddleware": ProviderMiddleware}
        exec("\n".join(lines), {"api": api, "server": server, **names})
    return api


def create_app(server, api=None, mount_path=None):
    app = FastAPI()
    app.mount("/api", api or create_api(server))
    if mount_path is None:
        app.add_middleware(server.wrap)
    else:
        app.mount(mount_path, server)
    return app


async def get_hello(client, headers=None):
    return await client.http.get(f"{client.origin}/api/hello", headers=client.headers({}, headers))


async def get_common_status(client, headers=None):
    """Assert that the MCP and REST endpoints respond with the same status and challenge, and return the status."""
    mcp_response, rest_response = await client.post(headers=headers), await get_hello(client, headers)
    assert rest_response.status_code == mcp_response.status_code
    assert rest_response.headers.get("www-authenticate") == mcp_response.headers.get("www-authenticate")
    return rest_response.status_code


async def test_routes_enforce_server_auth_settings():
    rules = {"scopes": ["read"], "request_scopes": ["write"], "implied_scopes": {"admin": ["read"]}}
    server = Server(
        "s", url=URL, auth=StubVerifier(), max_token_size=20, allowed_origins=["https://app.example"], **rules
    )
    async with serve_with_client(create_app(server)) as client:
        assert parse_challenge(await get_hello(client))["scope"] == "read write"
        for client.token, expected in [(None, 401), ("ada", 403), ("a" * 20 + "+read", 401), ("ada+admin", 200)]:
            assert await get_common_status(client) == expected
        assert await get_common_status(client, {"origin": "https://app.example"}) == 200
        assert (await get_hello(client, {"origin": "https://front-end.example"})).status_code == 200


@pytest.mark.parametrize(
    ("path", "mount_path", "endpoint_path"),
    [(None, None, "/mcp"), ("/rpc", None, "/rpc"), ("/rpc", "/tools", "/tools/rpc"), (None, "/mcp", "/mcp")],
)
async def test_routes_have_the_audience_of_a_server_without_url(issuer, path, mount_path, endpoint_path):
    server = Server("s", path=path, auth=JWTVerifier(issuer.url))
    async with serve_with_client(create_app(server, mount_path=mount_path), path=endpoint_path) as client:
        metadata = await client.http.get(parse_challenge(await get_hello(client))["resource_metadata"])
        assert metadata.json()["resource"] == client.url
        for audience, expected in [(f"{client.origin}/api/mcp", 401), (client.url, 200)]:
            client.token = issuer.mint("ada", audience=audience)
            assert await get_common_status(client) == expected
        assert await get_common_status(client, {"host": "other.example"}) == 421


@pytest.mark.parametrize("nesting", ["included router", "mounted app", "wrapped app"])
async def test_routes_have_the_audience_of_a_nested_server(issuer, nesting):
    server, app = Server("s", auth=JWTVerifier(issuer.url)), FastAPI()
    app.mount("/api", create_api(server))
    inner = APIRouter() if nesting == "included router" else FastAPI()
    if nesting == "wrapped app":
        inner.add_middleware(server.wrap)
    else:
        inner.mount("/mcp", server)
    if nesting == "included router":
        app.include_router(inner, prefix="/v1")
    else:
        app.mount("/v1", inner)
    async with serve_with_client(app, path="/v1/mcp") as client:
        assert await get_common_status(client) == 401
        client.token = issuer.mint("ada", audience=client.url)
        assert await get_common_status(client) == 200


@pytest.mark.parametrize(("auth", "forwarded_status"), [(None, 403), (NO_AUTH, 200)])
async def test_routes_without_auth_validate_peer_host_and_origin(auth, forwarded_status):
    server = Server("s", auth=auth, allowed_hosts=["box.lan"], allowed_origins=["https://app.example"])
    assert server.auth is auth
    async with serve_with_client(create_app(server)) as client:
        for headers, expected in [
            ({}, 200),
            ({"host": "box.lan", "origin": "https://app.example"}, 200),
            ({"host": "other.example"}, 421),
            ({"origin": "https://other.example"}, 403),
            ({"x-forwarded-for": "192.0.2.1"}, forwarded_status),
        ]:
            assert await get_common_status(client, headers) == expected


async def test_websocket_from_a_remote_peer_is_closed_without_auth():
    api, messages = create_api(Server("s")), []

    @api.websocket("/socket")
    async def accept_socket(socket: WebSocket):
        await socket.accept()

    async def record_message(message):
        messages.append(message)

    scope = {"type": "websocket", "path": "/socket", "headers": [(b"host", b"localhost")], "client": ("192.0.2.1", 1)}
    await api(scope | {"query_string": b""}, None, record_message)
    assert messages == [{"type": "websocket.close", "code": 1008}]


async def test_servers_that_share_a_verifier_keep_their_own_scopes():
    verifier = StubVerifier()
    first = Server("first", url=URL, auth=verifier, scopes=["first"])
    second = Server("second", url=URL, auth=verifier, scopes=["second"])
    third = Server("third", url=URL, auth=first.auth, scopes=["third"])
    assert repr(third.auth) == repr(verifier) and third.auth.issuer == verifier.issuer
    for server in (first, second, third):
        async with serve_with_client(create_app(server)) as client:
            for scope in ("first", "second", "third"):
                client.token = f"ada+{scope}"
                assert await get_common_status(client) == (200 if scope == server.name else 403)


@pytest.mark.parametrize("in_list", [False, True])
async def test_scopes_argument_extends_server_scopes(in_list):
    server = Server("s", url=URL, auth=StubVerifier(), scopes=["read"], implied_scopes={"admin": ["read", "export"]})
    api = create_api()
    api.add_middleware(AuthMiddleware, [server.auth] if in_list else server.auth, server.url, scopes=["export"])
    async with serve_with_client(create_app(server, api)) as client:
        for client.token, expected in [("a+read", 403), ("a+export", 403), ("a+read+export", 200), ("a+admin", 200)]:
            assert (await get_hello(client)).status_code == expected


async def test_url_argument_changes_audience_and_keeps_scopes(issuer):
    server, api = Server("s", url=URL, auth=JWTVerifier(issuer.url), scopes=["read"]), create_api()
    api.add_middleware(AuthMiddleware, server.auth, api_url := "https://api.example.com")
    async with serve_with_client(create_app(server, api)) as client:
        for audience, scopes, expected in [(URL, "read", 401), (api_url, "", 403), (api_url, "read", 200)]:
            client.token = issuer.mint("ada", audience=audience, scopes=scopes)
            assert (await get_hello(client)).status_code == expected


def test_contradictory_arguments_are_rejected():
    first, second = Server("first", auth=StubVerifier()), Server("second", auth=StubVerifier())
    for auth, options, expected in [
        (None, {"scopes": ["read"]}, "cannot enforce scopes"),
        (NO_AUTH, {"scopes": ["read"]}, "cannot enforce scopes"),
        ([first.auth, second.auth], {}, "one server"),
        (first.auth, {"max_token_size": 10}, "to Server"),
    ]:
        with pytest.raises(ValueError, match=expected):
            AuthMiddleware(create_api(), auth, **options)


async def test_dev_auth_does_not_affect_existing_routes(issuer):
    server = Server("s", url=URL, auth=JWTVerifier(issuer.url))
    async with serve_with_client(create_app(server)) as client:
        with enable_dev_auth(server, client.origin) as (_, client.token):
            assert ((await client.post()).status_code, (await get_hello(client)).status_code) == (200, 401)


@pytest.fixture
def documented_program(tmp_path):
    program = tmp_path / "mounting.py"
    program.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", MOUNTING_PAGE, re.MULTILINE | re.DOTALL)))
    return program


async def test_documented_code_passes_mypy(documented_program):
    exit_code, output = await run_command(sys.executable, "-m", "mypy", "--strict", documented_program, cwd=ROOT)
    assert exit_code == 0, output


async def test_documented_code_passes_pyright(documented_program):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, documented_program]
    _, output = await run_command(*command, cwd=ROOT, env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"})
    report = json.loads(output)
    assert report["summary"]["filesAnalyzed"] == 1 and report["generalDiagnostics"] == [], output


def create_publishing_app(on_commit=None):
    """Return an app, its `TransactionLog`, which also records published events, and its request contexts."""
    transaction_log, bus, contexts = TransactionLog(), InMemorySubscriptionBus(), []
    transaction = transaction_log.create_provider(on_commit=on_commit)
    bus.subscribe(transaction_log.log.append)
    server = Server("s", providers=[transaction], subscriptions=bus)
    api = create_api(server)

    @api.post("/{mode}")
    async def save_note(mode: str, request: Request, background_tasks: BackgroundTasks):
        contexts.append(ctx := get_context(request.scope))
        await transaction.use(ctx)
        if mode == "background":
            return background_tasks.add_task(ctx.publish, EVENT)
        ctx.publish(EVENT)
        ctx.publish(EVENT)
        if mode == "exception":
            raise OSError("disk full")
        if mode == "stream":
            return StreamingResponse(iter(["first", "second"]))
        return Response(status_code=409 if mode == "conflict" else 200)

    return create_app(server, api), transaction_log, contexts


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("plain", ["commit tx", EVENT]),
        ("stream", ["commit tx", EVENT]),
        ("background", ["commit tx", EVENT]),
        ("conflict", ["rollback tx"]),
        ("exception", ["rollback tx"]),
    ],
)
async def test_route_publishes_once_and_only_after_the_commit(mode, expected):
    app, transaction_log, _ = create_publishing_app()
    async with serve_app(app) as origin, create_http_client() as http:
        await http.post(f"{origin}/api/{mode}")
    assert transaction_log.log == ["begin tx", *expected]


async def test_failed_commit_publishes_nothing():
    async def fail_commit():
        raise OSError("disk full")

    app, transaction_log, _ = create_publishing_app(fail_commit)
    async with serve_app(app) as origin, create_http_client() as http:
        assert (await http.post(f"{origin}/api/plain")).status_code == 500
    assert transaction_log.log == ["begin tx", "rollback tx"]


@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_disconnect_during_the_commit_still_publishes(mode):
    commit_started = asyncio.Event()

    async def wait_for_disconnect():
        commit_started.set()
        await contexts[0].signal.wait()

    app, transaction_log, contexts = create_publishing_app(wait_for_disconnect)
    async with serve_with_client(app, path=f"/api/{mode}") as client:
        connection = await client.start_call("unused")
        await await_with_timeout(commit_started.wait())
        connection.close()
        await await_with_timeout(transaction_log.ended.wait())
    assert transaction_log.log == ["begin tx", "commit tx", EVENT]


async def test_publish_after_the_request_raises():
    app, _, contexts = create_publishing_app()
    async with serve_app(app) as origin, create_http_client() as http:
        await http.post(f"{origin}/api/plain")
    with pytest.raises(RuntimeError, match=r"server\.publish"):
        contexts[0].publish(EVENT)


def get_publish_error(ctx):
    try:
        return ctx.publish(EVENT)
    except RuntimeError as error:
        return str(error)


async def test_publish_without_a_server_raises_except_in_a_unit_test():
    api, sdk_server = FastAPI(), MCPServer("sdk")
    api.add_middleware(ProviderMiddleware, [])

    @api.get("/")
    async def publish_from_route(request: Request):
        return get_publish_error(get_context(request.scope))

    @sdk_server.tool()
    async def publish_from_tool() -> str:
        return get_publish_error(current_context())

    async with serve_app(api) as origin, create_http_client() as http:
        assert "pass server.providers" in (await http.get(origin)).text
    async with serve_with_client(protect(sdk_server)) as client:
        response = await client.post("tools/call", {"name": "publish_from_tool"})
        assert "notify_" in str(parse_events(response.text) or response.json())
    assert get_publish_error(tool_context()) is None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"auth": StubVerifier()}, "allowed_hosts, or set the server's url"),
        ({"auth": NO_AUTH, "url": URL}, "not the host of url. Add it to the server's allowed_hosts"),
        ({}, "only on loopback"),
    ],
)
async def test_host_rejection_names_the_setting_to_change(settings, expected):
    async with serve_with_client(create_app(Server("s", **settings)), token="ada") as client:
        response = await get_hello(client, {"host": "api.example"})
        assert response.status_code == 421 and response.json()["error_description"].endswith(expected)
    async with serve_with_client(
        create_app(Server("s", allowed_hosts=["api.example"], **settings)), token="ada"
    ) as client:
        assert (await get_hello(client, {"host": "api.example"})).status_code == 200


async def test_routes_with_their_own_url_keep_the_servers_allowed_hosts():
    server, api = Server("s", auth=NO_AUTH, url=URL, allowed_hosts=["api.example"]), create_api()
    api.add_middleware(ProviderMiddleware, server.providers)
    api.add_middleware(AuthMiddleware, server.auth, "https://other.example/api")
    async with serve_with_client(create_app(server, api)) as client:
        assert (await get_hello(client, {"host": "api.example"})).status_code == 200
