"""Retained memory does not grow with list changes, and an upstream's reply is charged to its call."""

import gc
import json
import tracemalloc
from contextlib import AsyncExitStack, contextmanager

import pytest
from starlette.responses import StreamingResponse

from gatepost import Context, Identity, Server, resource, tool
from gatepost.handlers.base import ItemHandler
from tests.gateway.stdio_server import Name
from tests.gateway.test_calls import call_eliciting_tool
from tests.gateway.upstreams import (
    RecordingUpstream,
    build_tool_entry,
    create_gateway,
    create_minimal_upstream,
    list_tool_names,
    serve_upstream,
    start_gateway,
    wait_until,
)
from tests.support import LEGACY, URL, StubVerifier, build_message, get_text, serve_with_client
from tests.test_subscriptions import open_subscription


def count_handlers():
    gc.collect()
    return sum(issubclass(type(instance), ItemHandler) for instance in gc.get_objects())


@contextmanager
def trace_memory():
    def get_retained_size():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield get_retained_size
    finally:
        tracemalloc.stop()


async def test_superseded_upstream_lists_are_released_despite_open_streams(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.catalog_cache.MAX_AGE_ON_LIST", 0)
    upstream_app, version, handler_counts = RecordingUpstream(), 0, []
    upstream_app.handlers["tools/list"] = lambda request: {
        "tools": [build_tool_entry(f"v{version}_{index}") for index in range(50)]
    }

    async def is_current():
        return f"up_v{version}_0" in await list_tool_names(client)

    async with (
        serve_upstream(upstream_app) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), token="ada") as client,
        AsyncExitStack() as streams,
    ):
        for _ in range(5):
            version += 1
            await wait_until(is_current)
            await streams.enter_async_context(open_subscription(client))
            handler_counts.append(count_handlers())
    assert max(handler_counts) == handler_counts[0]


async def test_removed_local_items_are_released():
    server = Server("s", url=URL, auth=StubVerifier())
    identity = Identity("ada", StubVerifier.issuer)

    async def add_and_remove(index):
        definitions = [
            tool(lambda: 1, name=f"t{index}", description="x" * 10_000, allow=lambda identity: False),
            resource(f"a://{'x' * 2000}{index}/{{name}}", name=f"r{index}")(lambda name: name),
        ]
        for definition in definitions:
            await server.add(definition)
        for method in ("tools/list", "resources/templates/list"):
            assert "result" in await server.handle(build_message(method), identity=identity)
        for definition in definitions:
            await server.remove(definition)

    async with server:
        with trace_memory() as get_retained_size:
            for index in range(5):
                await add_and_remove(index)
            initial_size, initial_count = get_retained_size(), count_handlers()
            for index in range(5, 55):
                await add_and_remove(index)
            assert get_retained_size() - initial_size < 50_000
            assert count_handlers() == initial_count


async def test_distinct_views_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("gatepost.handlers.list_cache.MAX_CACHE_BYTES", 1_000_000)
    tools = [
        tool(
            lambda: 1,
            name=f"t{index}",
            description="x" * 10_000,
            allow=lambda identity, name=str(index): identity.subject != name,
        )
        for index in range(30)
    ]
    async with Server("s", tools=tools, url=URL, auth=StubVerifier()) as server:

        async def list_names(subject):
            reply = await server.handle(build_message("tools/list"), identity=Identity(subject, StubVerifier.issuer))
            return {item["name"] for item in reply["result"]["tools"]}

        all_names = await list_names("ada")
        with trace_memory() as get_retained_size:
            for index in range(30):
                assert all_names - await list_names(str(index)) == {f"t{index}"}
            assert get_retained_size() < 1_200_000


async def test_per_caller_lists_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.catalog_cache.MAX_CALLER_LIST_BYTES", 300_000)
    monkeypatch.setattr("gatepost.gateway.catalog_cache.MAX_AGE_ON_LIST", 3600)
    upstream_app = RecordingUpstream(stateful=False)
    upstream_app.handlers["tools/list"] = lambda request: {
        "tools": [build_tool_entry(f"{request.headers.get('x-tenant', 'grace')}_{index}") for index in range(50)]
    }
    async with start_gateway(upstream_app, forward_headers=["x-tenant"]) as client:
        initial_count, grace = count_handlers(), await client.open_session("grace")
        await list_tool_names(grace)
        for index in range(20):
            assert len((await client.get_result("tools/list", headers={"x-tenant": str(index)}))["tools"]) == 50
        assert count_handlers() - initial_count < 6 * 50
        assert len(await list_tool_names(grace)) == 50
    assert len(upstream_app.get_requests("tools/list")) == 1 + 20


async def test_past_collisions_are_released_and_current_ones_are_logged_once(caplog):
    names = [f"t{index}" for index in range(400)]
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/list"] = lambda request: {"tools": [build_tool_entry(name) for name in names]}
    async with (
        serve_upstream(upstream_app, prefix="") as upstream,
        create_gateway(upstream, tools=[tool(lambda: 1, name="t0")], auth=None, url=None) as server,
    ):
        for name in [*names[1:], "t1"]:
            await server.add(definition := tool(lambda: 1, name=name))
            await server.handle(build_message("tools/list"))
            await server.remove(definition)
    assert caplog.text.count("Collision: 't0'") == 1
    assert caplog.text.count("Collision: 't1'") == 2


MIB = 2**20


@pytest.mark.parametrize("payload", ["x" * 5 * MIB, [{}] * 100_000], ids=["buffered", "parsed"])
@pytest.mark.parametrize("is_stream", [False, True])
async def test_reply_above_memory_limit_fails_only_its_http_call(payload, is_stream, assert_no_warnings):
    upstream_app = RecordingUpstream()

    def run_call(request):
        result = {"content": [], "structuredContent": {"data": payload if request.params["arguments"] else 1}}
        event = f"data: {json.dumps({'jsonrpc': '2.0', 'id': request.id, 'result': result})}\n\n"
        return StreamingResponse(iter([event]), media_type="text/event-stream") if is_stream else result

    upstream_app.handlers["tools/call"] = run_call
    async with (
        serve_upstream(upstream_app) as upstream,
        serve_with_client(create_gateway(upstream, max_in_flight_bytes=4 * MIB), token="ada") as client,
    ):
        assert "max_in_flight_bytes" in get_text(await client.call("up_echo", large=True))
        assert (await client.call("up_echo"))["structuredContent"] == {"data": 1}
    first_session, second_session = (
        request.headers["mcp-session-id"] for request in upstream_app.get_requests("tools/call")
    )
    assert first_session == second_session


async def test_reply_above_memory_limit_fails_only_its_stdio_call():
    async with serve_with_client(
        create_gateway(create_minimal_upstream(), max_in_flight_bytes=4 * MIB), token="ada"
    ) as client:
        expected = get_text(await client.call("up_get_pid"))
        assert "max_in_flight_bytes" in get_text(await client.call("up_export", row_count=100_000))
        assert get_text(await client.call("up_get_pid")) == expected


async def test_reply_above_memory_limit_fails_resumed_call(assert_no_warnings):
    @tool
    async def ask(ctx: Context) -> str:
        await ctx.elicit("Who?", Name)
        return "x" * 5 * MIB

    async with (
        serve_upstream(Server("s", tools=[ask]), revision=LEGACY) as upstream,
        serve_with_client(create_gateway(upstream, max_in_flight_bytes=4 * MIB), token="ada") as client,
    ):
        input_required = (await call_eliciting_tool(client))["result"]
        assert "max_in_flight_bytes" in get_text((await call_eliciting_tool(client, input_required))["result"])


async def test_progress_events_reuse_their_reservation():
    @tool
    async def count(ctx: Context) -> str:
        for index in range(500):
            await ctx.progress(index, message="x" * 20_000)
        return "counted"

    async with (
        serve_upstream(Server("s", tools=[count])) as upstream,
        serve_with_client(create_gateway(upstream, max_in_flight_bytes=4 * MIB), token="ada") as client,
    ):
        assert (
            get_text(await client.get_result("tools/call", {"name": "up_count", "_meta": {"progressToken": 1}}))
            == "counted"
        )
