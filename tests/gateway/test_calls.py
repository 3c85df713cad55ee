"""Results, progress, elicitation, cancellation and failures, across client and upstream protocol versions."""

import asyncio
import json

import mcp_types as types
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from gatepost import Context, Server, tool
from gatepost.testing import connect
from tests.gateway.stdio_server import Name, greet
from tests.gateway.upstreams import (
    RecordingUpstream,
    create_gateway,
    create_stdio_upstream,
    serve_upstream,
    start_gateway,
)
from tests.support import (
    LEGACY,
    MODERN,
    TransactionLog,
    await_with_timeout,
    build_message,
    get_text,
    serve_with_client,
    wait_forever,
)

UPSTREAM_VERSIONS = pytest.mark.parametrize("upstream_version", [MODERN, LEGACY])
ELICITATION_CAPABILITY = {"elicitation": {}}


async def test_result_is_relayed_unchanged(revision):
    result = {
        "content": [{"type": "text", "text": "é", "future": None}],
        "structuredContent": {"big": 2**200, "none": None, "float": 0.1},
        "_meta": {"example.com/trace": [1]},
        "unknown": {"kept": True},
    }
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/call"] = lambda request: result
    async with start_gateway(upstream_app, revision) as client:
        relayed = await client.get_result(
            "tools/call", {"name": "up_echo", "arguments": {"n": 2**200}, "_meta": {"k": 1}}
        )
    if revision == MODERN:
        assert relayed.pop("resultType") == "complete"
        assert relayed["_meta"].pop(types.SERVER_INFO_META_KEY)["name"] == "gateway"
    assert relayed == result
    assert upstream_app.get_requests("tools/call")[0].params == {
        "name": "echo",
        "arguments": {"n": 2**200},
        "_meta": {"k": 1},
    }


def create_event_stream(*parts):
    return StreamingResponse(iter(parts), media_type="text/event-stream")


@pytest.mark.parametrize(
    ("create_response", "expected_error"),
    [
        (lambda: Response("at 10.0.0.5", 500), "responded with status 500"),
        (
            lambda: Response(status_code=401, headers={"www-authenticate": "Bearer"}),
            "rejected the gateway's credentials",
        ),
        (lambda: Response(status_code=307, headers={"location": "/elsewhere"}), "responded with status 307"),
        (lambda: Response("<html>10.0.0.5"), "sent a reply that is not valid MCP"),
        (lambda: JSONResponse([1]), "sent a reply that is not valid MCP"),
        (lambda: {"content": "text"}, "sent a reply that is not valid MCP"),
        (lambda: JSONResponse({"jsonrpc": "2.0", "id": "other", "result": {}}), "ended the call without a reply"),
        (lambda: create_event_stream(": nothing\n\n"), "ended the call without a reply"),
        (lambda: {"content": [], "big": "x" * 5000}, "sent more than 4000 bytes (max_reply_size)"),
        (lambda: create_event_stream("data: ", "x" * 5000), "sent more than 4000 bytes (max_reply_size)"),
    ],
)
async def test_upstream_failure_returns_error_result_without_retry(create_response, expected_error):
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/call"] = lambda request: create_response()
    async with start_gateway(upstream_app, max_reply_size=4000) as client:
        response = await client.post("tools/call", {"name": "up_echo"})
    assert response.status_code == 200 and "www-authenticate" not in response.headers
    result = response.json()["result"]
    assert (result["isError"], get_text(result)) == (True, f"The upstream 'up' {expected_error}")
    assert len(upstream_app.get_requests("tools/call")) == 1


@UPSTREAM_VERSIONS
async def test_notifications_are_routed_per_caller_despite_equal_ids(revision, upstream_version):
    barrier = asyncio.Barrier(5)

    @tool
    async def work(name: str, ctx: Context) -> str:
        await barrier.wait()
        await ctx.progress(1, message=name)
        await ctx.log("error", name)
        return name

    async def call_and_check(client, name):
        meta = {"progressToken": "p", types.LOG_LEVEL_META_KEY: "info"}
        body = build_message("tools/call", {"name": "up_work", "arguments": {"name": name}, "_meta": meta}, revision)
        async with (await client.open_session(name)).stream(body) as messages:
            progress, log, reply = [message async for message in messages]
        assert progress["params"] == {"progress": 1, "message": name, "progressToken": "p"}
        assert log["params"]["data"] == get_text(reply["result"]) == name

    async with start_gateway(Server("s", tools=[work]), revision, revision=upstream_version) as client:
        await asyncio.gather(*(call_and_check(client, name) for name in "abcde"))


async def test_progress_is_relayed_with_eager_task_factory():
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    progress = []

    @tool
    async def count(ctx: Context) -> None:
        for value in range(3):
            await ctx.progress(value)

    async def on_progress(value, total, text):
        progress.append(value)

    async with (
        serve_upstream(Server("s", tools=[count])) as upstream,
        connect(create_gateway(upstream), "ada") as client,
    ):
        await client.call_tool("up_count", progress_callback=on_progress)
    assert progress == [0, 1, 2]


@UPSTREAM_VERSIONS
@pytest.mark.parametrize("trigger", ["disconnect", "disconnect while suspendable", "notification", "timeout"])
async def test_cancellation_propagates_to_upstream(upstream_version, trigger):
    transaction_log = TransactionLog()
    transaction = transaction_log.create_provider()

    @tool
    async def wait(ctx: Context) -> None:
        await transaction.use(ctx)
        await wait_forever()

    source, client_version = (
        Server("s", tools=[wait], providers=[transaction]),
        LEGACY if trigger == "notification" else MODERN,
    )
    async with start_gateway(
        source, client_version, revision=upstream_version, timeout=0.5 if trigger == "timeout" else None
    ) as client:
        session = await client.open_session()
        capabilities = ELICITATION_CAPABILITY if "suspendable" in trigger else None
        call = asyncio.create_task(session.post("tools/call", {"name": "up_wait"}, capabilities=capabilities))
        await await_with_timeout(transaction_log.began.wait())
        if trigger == "notification":
            await session.cancel(1)
        elif trigger == "timeout":
            assert get_text((await call).json()["result"]) == "The call to upstream 'up' timed out after 0.5 s"
        else:
            call.cancel()
        await await_with_timeout(transaction_log.ended.wait())
        await asyncio.wait([call])
    assert transaction_log.log == ["begin tx", "rollback tx"]


@UPSTREAM_VERSIONS
@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_elicitation_is_translated_between_protocol_versions(
    upstream_version, mode, transport, assert_no_warnings
):
    names, progress = iter(["Ada", "Grace"]), []

    async def handle_elicitation(context, params):
        return types.ElicitResult(action="accept", content={"name": next(names)})

    async def on_progress(value, total, text):
        progress.append(value)

    async with serve_upstream(Server("s", tools=[greet]), revision=upstream_version) as http_upstream:
        server = create_gateway(
            http_upstream if transport == "http" else create_stdio_upstream(revision=upstream_version)
        )
        async with connect(server, "ada", mode=mode, elicitation_callback=handle_elicitation) as client:
            result = await client.call_tool("up_greet", progress_callback=on_progress)
    assert result.content[0].text == "Hello, Ada and Grace" and {1, 2} == set(progress)


class ElicitingUpstream:
    def __init__(self):
        self.run_count, self.ended = 0, asyncio.Event()

        @tool
        async def ask(ctx: Context) -> str:
            self.run_count += 1
            try:
                return (await ctx.elicit("Who?", Name)).data.name
            finally:
                self.ended.set()

        self.server = Server("s", tools=[ask])


async def call_eliciting_tool(client, previous_result=None):
    params = {"name": "up_ask"}
    if previous_result:
        input_responses = {
            key: {"action": "accept", "content": {"name": "Ada"}} for key in previous_result["inputRequests"]
        }
        params |= {"requestState": previous_result["requestState"], "inputResponses": input_responses}
    return await client.get_reply("tools/call", params, capabilities=ELICITATION_CAPABILITY)


@UPSTREAM_VERSIONS
async def test_input_response_requires_original_caller(upstream_version):
    upstream_app = ElicitingUpstream()
    async with start_gateway(upstream_app.server, revision=upstream_version) as client:
        input_required = (await call_eliciting_tool(client))["result"]
        assert (
            "another call or caller"
            in (await call_eliciting_tool(await client.open_session("grace"), input_required))["error"]["message"]
        )
        assert get_text((await call_eliciting_tool(client, input_required))["result"]) == "Ada"
    assert upstream_app.run_count == (1 if upstream_version == LEGACY else 2)


async def test_suspended_call_expires_and_is_not_rerun(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.suspended_calls.RESUME_TIMEOUT", 0.1)
    upstream_app = ElicitingUpstream()
    async with start_gateway(upstream_app.server, revision=LEGACY, timeout=0.5) as client:
        input_required = (await call_eliciting_tool(client))["result"]
        await await_with_timeout(upstream_app.ended.wait())
        assert (
            get_text((await call_eliciting_tool(client, input_required))["result"])
            == "The upstream 'up' is no longer waiting for this input response"
        )
    assert upstream_app.run_count == 1


@UPSTREAM_VERSIONS
async def test_elicitation_fails_immediately_without_client_capability(revision, upstream_version):
    async with start_gateway(ElicitingUpstream().server, revision, revision=upstream_version) as client:
        assert "elicitation" in json.dumps(
            await await_with_timeout((await client.open_session()).get_reply("tools/call", {"name": "up_ask"}))
        )


async def test_call_above_max_concurrent_is_rejected_after_queue_timeout():
    upstream_app, entered, release = RecordingUpstream(), asyncio.Event(), asyncio.Event()

    async def run_blocking_call(request):
        entered.set()
        await release.wait()
        return {"content": []}

    upstream_app.handlers["tools/call"] = run_blocking_call
    async with start_gateway(upstream_app, max_concurrent=1) as client:
        first_call = asyncio.create_task(client.call("up_echo"))
        await await_with_timeout(entered.wait())
        assert get_text(await client.call("up_echo")).startswith(
            "The upstream 'up' is busy with 1 calls (max_concurrent)"
        )
        release.set()
        assert (await first_call)["content"] == (await client.call("up_echo"))["content"] == []


async def test_handle_requires_running_server():
    async with serve_upstream(RecordingUpstream()) as upstream:
        server = Server("g", upstreams=[upstream])
        with pytest.raises(RuntimeError, match="async with server"):
            await server.handle(build_message("tools/list"))
        for _ in range(2):
            async with server, serve_with_client(server) as client:
                assert len((await server.handle(build_message("tools/list")))["result"]["tools"]) == 1
                assert "echo" in get_text(await client.call("up_echo"))
