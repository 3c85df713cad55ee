"""Hosting in other frameworks and ASGI servers, proxying by nginx, and CORS in a browser."""

import shutil

import pytest
from mcp import Client
from starlette.responses import HTMLResponse

from gatepost import Context, Server, tool
from tests.interop.node import run_node_script
from tests.interop.processes import start_asgi_server, start_nginx
from tests.support import (
    LEGACY,
    MODERN,
    ROOT,
    RawClient,
    StubVerifier,
    await_with_timeout,
    build_message,
    create_http_client,
    create_listener,
    get_text,
    parse_challenge,
    parse_events,
    read_line_containing,
    serve_app,
    wait_forever,
)


def build_progress_call(name, revision):
    return build_message("tools/call", {"name": name, "_meta": {"progressToken": 1}}, revision)


@pytest.mark.parametrize("runner", ["uvicorn", "hypercorn", "granian"])
@pytest.mark.parametrize("framework", ["fastapi", "starlette", "django", "litestar", "quart"])
async def test_hosted_server_authenticates_streams_and_cancels(framework, runner):
    server_context = start_asgi_server(runner, "tests.interop.host_apps:app", env={"FRAMEWORK": framework})
    async with server_context as (child, origin), create_http_client() as http:
        url = origin + ("/api/mcp" if framework == "starlette" else "/mcp")
        assert "home" in (await http.get(origin + "/home")).text
        # If the 401 precedes the body's arrival, hypercorn closes the connection without `connection: close`.
        unauthorized = await RawClient(http, url).post(headers={"connection": "close"})
        metadata = await http.get(parse_challenge(unauthorized)["resource_metadata"])
        assert metadata.json()["resource"] == url
        for revision in (MODERN, LEGACY):
            client = RawClient(http, url, revision, "ada")
            assert get_text(await client.call("get_identity")) == "ada pool"
            progress, reply = parse_events((await client.send(build_progress_call("report_progress", revision))).text)
            assert (progress["params"]["progress"], get_text(reply["result"])) == (1, "counted")
            async with client.stream(build_progress_call("wait", revision)) as messages:
                await await_with_timeout(anext(messages))
            await read_line_containing(child.stdout, "rolled back", timeout=10)
        child.terminate()
        assert b"Traceback" not in b"".join(await await_with_timeout(child.communicate(), 20))


async def test_websocket_at_endpoint_path_reaches_host_app():
    from websockets.asyncio.client import connect

    async with (
        start_asgi_server("uvicorn", "tests.interop.host_apps:app", env={"FRAMEWORK": "fastapi"}) as (_, origin),
        connect(origin.replace("http", "ws") + "/mcp", proxy=None) as socket,
    ):
        await socket.send("hello")
        assert await socket.recv() == "hello"


@pytest.mark.parametrize("example", ["in_fastapi", "in_django", "in_mcpserver"])
async def test_example_serves_tool_and_rest_route(example):
    async with (
        start_asgi_server("uvicorn", f"{example}:app", cwd=ROOT / "examples") as (_, origin),
        create_http_client() as http,
    ):
        async with Client(origin + "/mcp") as client:
            assert (await client.call_tool("add_item", {"item": "tea"})).content[0].text == "Added tea"
        assert (await http.get(origin + "/items")).json() == ["tea"]


@pytest.mark.parametrize("proxy_pass_path", ["/", ""])
async def test_progress_is_not_buffered_by_nginx_with_path_prefix(proxy_pass_path, revision, tmp_path):
    @tool
    async def wait(ctx: Context) -> None:
        await ctx.progress(1)
        await wait_forever()

    server = Server("s", tools=[wait], url="https://example.com/team/mcp", auth=StubVerifier())
    async with (
        serve_app(server) as origin,
        start_nginx(tmp_path, f"location /team/ {{ proxy_pass {origin}{proxy_pass_path}; }}") as proxy,
        create_http_client() as http,
    ):
        metadata_url = parse_challenge(await RawClient(http, proxy + "/team/mcp").post())["resource_metadata"]
        assert (await http.get(metadata_url.replace("https://example.com", proxy))).json()["resource"] == server.url
        async with RawClient(http, proxy + "/team/mcp", revision, "ada").stream(
            build_progress_call("wait", revision)
        ) as messages:
            assert (await await_with_timeout(anext(messages)))["method"] == "notifications/progress"


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_browser_request_requires_allowed_origin(is_allowed):
    listener = create_listener()
    async with serve_app(HTMLResponse("<title>App</title>"), lifespan="off") as page_origin:
        # Chromium resolves *.localhost to loopback, while the server treats it as a public host name.
        url = f"http://api.localhost:{listener.getsockname()[1]}/mcp"
        greet = tool(lambda: "Hello", name="greet")
        server = Server("s", tools=[greet], url=url, auth=StubVerifier(), allowed_origins=[page_origin] * is_allowed)
        async with serve_app(server, listener):
            result = await run_node_script(
                "cors_page.mjs", {"chromium": shutil.which("chromium"), "page": page_origin, "url": url}
            )
    assert result == ([StubVerifier.issuer, "Hello"] if is_allowed else "TypeError")
