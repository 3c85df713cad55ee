"""Requests as real clients send them: batches, repeated headers, early version headers and truncated text."""

import asyncio
import json
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import MCPError
from mcp.server.subscriptions import ToolsListChanged
from pydantic import Field

from gatepost import Context, Server, ToolError, provider, resource, tool
from tests.support import (
    GATEPOST,
    LEGACY,
    MODERN,
    ROOT,
    URL,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    build_call_message,
    build_message,
    get_text,
    parse_events,
    serve_with_client,
    start_process,
    wait_forever,
)
from tests.test_subscriptions import create_notes_server

BATCH_VERSION = "2025-03-26"
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "tests", "version": "1"},
}


@tool
async def echo(text: str = "") -> str:
    return text


def create_call(name, request_id, **arguments):
    return build_call_message(name, arguments, revision=BATCH_VERSION, id=request_id)


async def post_batch(client, messages):
    return await client.http.post(client.url, json=messages, headers=client.headers({}))


@pytest.mark.parametrize("header", [MODERN, "2099-01-01", "2024-11-05", "draft", None])
async def test_initialize_negotiates_from_its_body(header):
    async with serve_with_client(Server("s"), LEGACY) as client:
        response = await client.post("initialize", INITIALIZE_PARAMS, {"mcp-protocol-version": header})
    assert response.json()["result"]["protocolVersion"] == "2025-06-18" and "mcp-session-id" in response.headers


@pytest.mark.parametrize("is_joined", [False, True])
async def test_header_with_repeated_identical_value_is_accepted(revision, is_joined):
    @tool
    def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], ctx: Context) -> str:
        return f"{region} {ctx.request.client.info['name']}"

    async with serve_with_client(Server("s", tools=[locate]), revision) as client:
        client, body = await client.open_session(), build_call_message("locate", {"region": "eu"}, revision=revision)
        pairs = list(client.headers(body, {"mcp-param-region": "eu"}).items())
        repeated = [(name, f"{value}, {value}") for name, value in pairs] if is_joined else pairs * 2
        assert (
            get_text((await client.http.post(client.url, json=body, headers=repeated)).json()["result"]) == "eu tests"
        )
        conflict = ("mcp-param-region", "us") if revision == MODERN else ("mcp-session-id", "other")
        assert (await client.http.post(client.url, json=body, headers=[*pairs, conflict])).status_code == 400


async def test_name_that_resembles_a_repeated_value_matches_its_header():
    async with serve_with_client(Server("s", resources=[resource("a:1,a:1", name="pair")(lambda: "found")])) as client:
        assert (await client.get_result("resources/read", {"uri": "a:1,a:1"}))["contents"][0]["text"] == "found"


async def test_batch_messages_have_separate_scopes():
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    @tool
    async def save(fails: bool, ctx: Context) -> int:
        await transaction.use(ctx)
        if fails:
            raise ToolError("No")
        return ctx.request.id

    restricted = tool(echo.function, name="restricted", scopes=["admin"])
    server = Server("s", tools=[save, restricted], providers=[transaction], url=URL, auth=StubVerifier())
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [create_call("save", 1, fails=False), create_call("save", 2, fails=True), notification, 7]
    batch += [create_call("restricted", 3), build_message("initialize", INITIALIZE_PARAMS, BATCH_VERSION, 4)]
    async with serve_with_client(server, BATCH_VERSION, "ada") as client:
        replies = {reply["id"]: reply for reply in (await post_batch(client, batch)).json()}
        assert (await post_batch(client, [notification])).status_code == 202
    assert replies[1]["result"]["structuredContent"] == {"result": 1} and replies[2]["result"]["isError"]
    for request_id, cause in ((None, "JSON object"), (3, "lacks the scope admin"), (4, "initialize")):
        assert cause in replies[request_id]["error"]["message"]
    assert len(replies) == 5 and sorted(transaction_log.log) == ["begin tx", "begin tx", "commit tx", "rollback tx"]


async def test_batch_size_is_bounded_and_each_message_is_rate_limited():
    async with serve_with_client(Server("s", tools=[echo], rate_limit="60/hour"), BATCH_VERSION) as client:
        batch = [create_call("echo", index) for index in range(101)]
        for invalid_batch in ([], batch):
            response = await post_batch(client, invalid_batch)
            assert response.status_code == 400 and "1 to 100" in response.text
        errors = [reply["result"]["isError"] for reply in (await post_batch(client, batch[:100])).json()]
    assert errors == [False] * 60 + [True] * 40


async def test_batch_streams_and_is_cancelled_per_call_or_on_disconnect(assert_no_warnings):
    started, rolled_back = asyncio.Queue(), asyncio.Queue()

    @provider
    def transaction(ctx):
        try:
            started.put_nowait(ctx.request.id)
            yield
        except Exception:
            rolled_back.put_nowait(ctx.request.id)
            raise

    @tool
    async def wait(ctx: Context) -> None:
        await transaction.use(ctx)
        await ctx.log("info", "waiting")
        await wait_forever()

    async with serve_with_client(Server("s", tools=[wait, echo], providers=[transaction]), BATCH_VERSION) as client:
        client = await client.open_session()
        batch_request = asyncio.create_task(
            post_batch(client, [create_call("wait", 1), create_call("echo", 2, text="hi")])
        )
        await await_with_timeout(started.get())
        await client.cancel(1)
        log, reply = parse_events((await await_with_timeout(batch_request)).text)
        assert (log["params"]["data"], get_text(reply["result"]), await rolled_back.get()) == ("waiting", "hi", 1)

        _, writer = await client.start([create_call("wait", 3), create_call("wait", 4)])
        assert {await await_with_timeout(started.get()), await await_with_timeout(started.get())} == {3, 4}
        writer.close()
        assert {await await_with_timeout(rolled_back.get()), await await_with_timeout(rolled_back.get())} == {3, 4}


async def test_stdio_serves_batches_and_has_an_in_flight_limit():
    command = [*GATEPOST, "serve", "tests.cli_servers", "--stdio"]
    async with start_process(*command, cwd=ROOT, env={"GATEPOST_MAX_IN_FLIGHT": "2"}) as child:

        async def exchange_messages(*lines):
            child.stdin.write(b"".join(json.dumps(line).encode() + b"\n" for line in lines))
            return json.loads(await await_with_timeout(child.stdout.readline(), 60))

        await exchange_messages(
            build_message("initialize", INITIALIZE_PARAMS | {"protocolVersion": BATCH_VERSION}, BATCH_VERSION)
        )
        replies = await exchange_messages([create_call("client", 1), create_call("client", 2)])
        assert [(reply["id"], get_text(reply["result"])) for reply in replies] == [
            (index, f"tests {BATCH_VERSION} None") for index in (1, 2)
        ]
        rejection = await exchange_messages(*(create_call("wait", index) for index in (3, 4, 5)))
        assert rejection["id"] == 5 and "max_in_flight" in rejection["error"]["message"]
        assert (await exchange_messages(create_call("client", 6, text=float("nan"))))["id"] == 6


SURROGATE_TEXT = st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "u", "d83d", "é", '"'])).map("".join)


@given(SURROGATE_TEXT)
def test_lone_surrogate_in_request_is_replaced(text):
    asgi_events = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(create_call("echo", 7, text=text)).encode()}

    async def send(event):
        asgi_events.append(event)

    async def post_request():
        headers = [(b"host", b"localhost"), (b"content-type", b"application/json"), (b"accept", b"application/json")]
        async with Server("s", tools=[echo]) as server:
            await server({"type": "http", "method": "POST", "path": "/mcp", "headers": headers}, receive, send)

    asyncio.run(post_request())
    reply = json.loads(asgi_events[1]["body"])
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert (reply["id"], get_text(reply["result"])) == (7, expected)


@pytest.mark.parametrize(
    ("request_id", "text"), [(b'"\\ud83d"', b'""'), (b"7", b'"caf\xe9"'), (b"7", b"NaN"), (b"7", b'"\n"')]
)
async def test_parse_error_includes_request_id_when_readable(request_id, text):
    body = b'{"params":{"name":"echo","arguments":{"id":1,"text":%b}},"jsonrpc":"2.0","method":"tools/call","id":%b}'
    async with serve_with_client(Server("s", tools=[echo]), LEGACY) as client:
        reply = (
            await client.http.post(client.url, content=body % (text, request_id), headers=client.headers({}))
        ).json()
    assert (reply["id"], reply["error"]["code"]) == (json.loads(request_id), -32700)


async def test_connection_closed_error_code_is_never_sent():
    @tool
    def fail() -> None:
        raise MCPError(-32000, "Out of stock")

    async with serve_with_client(Server("s", tools=[fail], rate_limit="1/hour")) as client:
        errors = [(await client.get_reply("tools/call", {"name": "fail"}))["error"] for _ in range(2)]
    assert [error["code"] for error in errors] == [-32603, -31429] and errors[0]["message"] == "Out of stock"


async def test_rate_limit_uses_status_200_for_legacy_client():
    server = Server("s", tools=[echo], resources=[resource("a://b", name="b")(lambda: "")], rate_limit="1/hour")
    async with serve_with_client(server, LEGACY) as client:
        await client.call("echo")
        call, read = (
            await client.post("tools/call", {"name": "echo"}),
            await client.post("resources/read", {"uri": "a://b"}),
        )
    assert call.status_code == read.status_code == 200 and call.json()["result"]["isError"]
    assert f"try again in {call.headers['retry-after']} s" in get_text(call.json()["result"])
    assert 3500 < read.json()["error"]["data"]["retryAfter"] <= 3600


async def test_event_is_sent_on_one_stream_per_session():
    server = create_notes_server()
    async with serve_with_client(server, LEGACY, "ada") as client:
        session = await client.open_session()
        await session.get_result("resources/subscribe", {"uri": "notes://a"})
        async with session.stream() as older:
            async with session.stream() as newer:
                await server.publish(ToolsListChanged())
                assert (await await_with_timeout(anext(newer)))["method"] == "notifications/tools/list_changed"
            first_event = asyncio.ensure_future(anext(older))
            async with asyncio.timeout(10):
                while not first_event.done():  # until the server has detected that the newer stream is closed
                    await session.call("edit", name="a", fail=False)
            assert first_event.result()["params"]["uri"] == "notes://a"


async def test_lone_surrogate_in_log_error_or_handled_message_is_replaced():
    @tool
    async def fail(ctx: Context, is_protocol_error: bool) -> None:
        await ctx.log("info", {"file": "caf\udce9"})
        raise MCPError(1, "caf\udce9", ["caf\udce9"]) if is_protocol_error else ToolError("caf\udce9")

    server, expected = Server("s", tools=[fail, echo]), "caf\ufffd"
    async with serve_with_client(server, LEGACY) as client:
        log, reply = parse_events((await client.send(create_call("fail", 1, is_protocol_error=True))).text)
        assert log["params"]["data"] == {"file": expected}
        assert reply["error"] == {"code": 1, "message": expected, "data": [expected]}
        assert get_text(await client.call("fail", is_protocol_error=False)) == expected
    assert get_text((await server.handle(build_call_message("echo", {"text": "caf\udce9"})))["result"]) == expected
