"""`gatepost serve`, over HTTP and stdio, and `gatepost demo`."""

import asyncio
import json
import re
import signal
import sys

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tests.support import (
    GATEPOST,
    MODERN,
    ROOT,
    RawClient,
    await_with_timeout,
    build_call_message,
    build_message,
    create_http_client,
    create_listener,
    find_free_port,
    read_line_containing,
    run_command,
    start_process,
)

SERVE = [*GATEPOST, "serve"]


@pytest.fixture(autouse=True)
def change_to_repository_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
async def test_serve_reads_port_variable_and_rolls_back_at_drain_timeout(stop_signal):
    port = find_free_port()
    env = {"PORT": str(port), "GATEPOST_DRAIN_TIMEOUT": "0.2"}
    async with start_process(*SERVE, "tests.cli_servers:server", env=env) as child, create_http_client() as http:
        url = f"http://127.0.0.1:{port}/mcp"
        await read_line_containing(child.stdout, url)
        call = asyncio.create_task(RawClient(http, url).post("tools/call", {"name": "wait"}))
        await read_line_containing(child.stdout, "begin")
        child.send_signal(stop_signal)
        output, errors = await await_with_timeout(child.communicate(), 40)
        assert (await call).json()["result"]["isError"]
    assert output.decode().splitlines() == ["rollback: The server is shutting down", "pool closed"]
    assert child.returncode == 0 and b"Traceback" not in errors


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["no_such_module:server"], "no module 'no_such_module'"),
        (["tests/cli_servers.py:app"], "try cli_servers:server or cli_servers:protected"),
        (["tests.cli_servers:server", "--host", "0.0.0.0"], "NO_AUTH"),
        (["tests.cli_servers:protected", "--dev-auth", "--host", "0.0.0.0"], "only over HTTP on loopback"),
        (["tests.cli_servers:protected", "--stdio"], "stdio carries no token"),
        (["tests.cli_servers:failing_lifespan_server", "--port", "0"], "ZeroDivisionError"),
        (["tests.cli_servers:failing_lifespan_server", "--stdio"], "ZeroDivisionError"),
    ],
)
async def test_serve_reports_startup_error(arguments, expected_error):
    async with start_process(*SERVE, *arguments) as child:
        assert expected_error in (await await_with_timeout(child.stderr.read(), 30)).decode()
        assert await child.wait() != 0


async def test_serve_reports_port_in_use():
    with create_listener() as listener:
        exit_code, output = await run_command(*SERVE, "tests.cli_servers", "--port", listener.getsockname()[1])
    assert exit_code == 1 and "--port or PORT" in output and "Traceback" not in output


@pytest.mark.parametrize(("mode", "revision"), [("auto", MODERN), ("legacy", "2025-11-25")])
async def test_sdk_client_calls_tool_over_stdio(mode, revision):
    command = StdioServerParameters(command=sys.executable, args=[*SERVE[1:], "tests.cli_servers:server", "--stdio"])
    async with Client(command, mode=mode, client_info=types.Implementation(name="me", version="1")) as client:
        assert (await client.call_tool("client")).content[0].text == f"me {revision} None"


@pytest.mark.parametrize("stop_trigger", ["stdin EOF", "signal"])
async def test_stdio_cancels_calls_on_notification_and_at_shutdown(revision, stop_trigger):
    async with start_process(*SERVE, "tests.cli_servers:server", "--stdio", "--log-level", "warning") as child:

        def send_message(body):
            child.stdin.write(json.dumps(body).encode() + b"\r\n")

        for request_id in (1, 2):
            send_message(build_call_message("wait", revision=revision, id=request_id))
            await read_line_containing(child.stderr, "begin")
        send_message(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1, "reason": "enough"}}
        )
        await read_line_containing(child.stderr, "rollback: enough")
        send_message(build_message("tools/list", revision=revision, id=3))
        assert json.loads(await await_with_timeout(child.stdout.readline()))["id"] == 3
        if stop_trigger == "signal":
            child.terminate()
        else:
            child.stdin.close()
        output, errors = await await_with_timeout(asyncio.gather(child.stdout.read(), child.stderr.read()))
        assert output == b"" and re.fullmatch(rb"rollback: .*\npool closed\n", errors)
        assert await child.wait() == 0


async def read_banner(child):
    url = (await read_line_containing(child.stdout, "Endpoint: ")).removeprefix("Endpoint: ")
    return url, await read_line_containing(child.stdout, "eyJ"), await read_line_containing(child.stdout, "curl ")


async def test_demo_serves_sdk_client_and_persists_notes_across_restarts(tmp_path):
    for mode, expected_count in [("auto", 1), ("legacy", 2)]:
        async with start_process(*GATEPOST, "demo", env={"PORT": "0"}, cwd=tmp_path) as child:
            url, token, _ = await read_banner(child)
            async with (
                httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False) as http,
                Client(streamable_http_client(url, http_client=http), mode=mode) as client,
            ):
                note = (await client.call_tool("add_note", {"text": mode})).structured_content
                assert (await client.read_resource(f"notes://{note['id']}")).contents[0].text == mode
                assert len((await client.call_tool("list_notes")).structured_content["result"]) == expected_count
                assert "signed in as ada" in (await client.read_resource("server://auth-status")).contents[0].text
                with pytest.raises(MCPError, match="no note 99"):
                    await client.read_resource("notes://99")


@pytest.mark.interop
async def test_demo_curl_command_runs_unmodified(tmp_path):
    async with start_process(*GATEPOST, "demo", "--port", "0", cwd=tmp_path) as child:
        _, output = await run_command("sh", "-c", (await read_banner(child))[2])
    assert json.loads(output)["result"]["structuredContent"] == {"id": 1, "text": "Hello from curl"}


async def test_dev_auth_replaces_issuer_for_loopback_peers_only():
    async with (
        start_process(*SERVE, "tests.cli_servers:with_clerk", "--dev-auth", "--port", "0") as child,
        create_http_client() as http,
    ):
        url = (await read_line_containing(child.stdout, "Endpoint: ")).removeprefix("Endpoint: ")
        client = RawClient(http, url, token=await read_line_containing(child.stdout, "eyJ"))
        assert url.endswith("/api/mcp") and (await client.call("clerk_user"))["content"][0]["text"] == "ada"
        assert (await client.post(headers={"x-forwarded-for": "192.0.2.1"})).status_code == 403
        exit_code, output = await run_command(*GATEPOST, "check", url, env={"GATEPOST_TOKEN": client.token})
    assert exit_code == 0 and "1 tools" in output, output


async def test_stdio_returns_error_for_each_invalid_line_and_continues():
    lines = [b"{oops", b"", b"[]", b"x" * 5000, b"\xef\xbb\xbf" + json.dumps(build_call_message("client")).encode()]
    async with start_process(*SERVE, "tests.cli_servers", "--stdio", env={"GATEPOST_MAX_BODY_SIZE": "1000"}) as child:
        output, _ = await await_with_timeout(child.communicate(b"\r\n".join(lines)))
    expected_texts = ["not valid JSON", "batches", "max_body_size", "tests 2026"]
    assert all(
        expected_text in reply
        for expected_text, reply in zip(expected_texts, output.decode().splitlines(), strict=True)
    )
