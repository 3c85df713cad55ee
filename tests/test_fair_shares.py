"""No caller can exhaust a shared limit, and the cost of a call is independent of other callers' activity."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.server.subscriptions import InMemorySubscriptionBus, ResourceUpdated
from pydantic import BaseModel

from gatepost import Context, Identity, Server, tool
from gatepost.protocol.parsed_size import estimate_parsed_size, estimate_request_size
from gatepost.utils.fair_share import FairSemaphore
from tests.gateway.upstreams import wait_until
from tests.support import (
    LEGACY,
    MODERN,
    URL,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    build_call_message,
    build_message,
    get_text,
    parse_events,
    serve_with_client,
    wait_forever,
)
from tests.test_subscriptions import open_subscription

MIB = 2**20


@tool
async def echo() -> str:
    return "hi"


async def test_streams_leave_max_in_flight_capacity_for_other_callers(revision):
    server = Server("s", tools=[echo], url=URL, auth=StubVerifier(), subscriptions=True, max_in_flight=10)
    async with serve_with_client(server, revision, "eve") as client, AsyncExitStack() as stack:
        for _ in range(8):
            await stack.enter_async_context(open_subscription(client))
        rejected = await client.post("tools/call", {"name": "echo"})
        assert rejected.status_code == (503 if revision == MODERN else 200) and "max_in_flight" in rejected.text
        assert get_text(await (await client.open_session("ada")).call("echo")) == "hi"


async def test_unknown_session_ids_evict_only_the_same_callers_sessions(monkeypatch):
    @tool
    async def log(ctx: Context) -> None:
        await ctx.log("info", "below the session's level")

    monkeypatch.setattr("gatepost.storage.session_store.MAX_STORE_SIZE", 20_000)
    async with serve_with_client(Server("s", tools=[log], url=URL, auth=StubVerifier()), LEGACY, "eve") as client:

        async def has_level(session):
            return not parse_events((await session.post("tools/call", {"name": "log"})).text)

        ada = await client.open_session("ada")
        await ada.get_result("logging/setLevel", {"level": "error"})
        for index in range(100):
            client.session = f"unknown{index}"
            await client.get_result("logging/setLevel", {"level": "error"})
        assert await has_level(ada) and await has_level(client)
        client.session = "unknown0"
        assert not await has_level(client)


@given(st.lists(st.tuples(st.sampled_from(["start", "cancel"]), st.sampled_from(["a", "b", None]), st.integers(0, 9))))
def test_fair_semaphore_respects_limits_and_leaks_no_permit(steps):
    async def run_steps():
        semaphore, holders, tasks = FairSemaphore(5), [], []

        async def hold_permit(caller):
            await semaphore.acquire(caller)
            holders.append(caller)
            try:
                await wait_forever()
            finally:
                holders.remove(caller)
                semaphore.release(caller)

        for action, caller, index in steps:
            if action == "start":
                tasks.append(asyncio.create_task(hold_permit(caller)))
            elif tasks:
                tasks[index % len(tasks)].cancel()
            if index % 2:
                await asyncio.sleep(0)
            assert len(holders) <= 5 and holders.count("a") <= 4
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert [semaphore.try_acquire(None) for _ in range(6)] == [True] * 5 + [False]

    asyncio.run(run_steps())


@pytest.mark.parametrize(
    "item",
    [
        "{}",
        "[]",
        "[[[[[1]]]]]",
        '{"":{"":{"":0}}}',
        "1.5",
        "1000",
        '"%d"',
        '["\\\\",{},"\\"",{"a":"}]"}]',
        '{"%d":1}',
        '"😀%d"',
        '"\\ud83d\\ude00%d"',
    ],
)
def test_parsed_size_is_not_underestimated(item):
    body = f"[{','.join(item.replace('%d', str(index)) for index in range(20_000))}]".encode()
    tracemalloc.start()
    parsed = json.loads(body)
    allocated_size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(parsed) == 20_000
    assert allocated_size <= estimate_parsed_size(body) <= estimate_request_size(body)[0] <= 12 * allocated_size


class Row(BaseModel):
    name: str = ""


async def test_request_above_memory_limit_error_names_the_cause():
    @tool
    def count_rows(rows: list[Row]) -> int:
        return len(rows)

    async with serve_with_client(Server("s", tools=[count_rows], max_in_flight_bytes=20 * MIB)) as client:
        response = await client.send(build_call_message("count_rows", {"rows": [{}] * 200_000}))
        assert response.status_code == 413 and "max_in_flight_bytes" in response.text
        assert "fewer items" in get_text(await client.call("count_rows", rows=[{}] * 60_000))
        assert (await client.call("count_rows", rows=[{}] * 5000))["structuredContent"] == {"result": 5000}


async def test_value_limit_applies_to_protocol_meta_but_not_application_meta():
    async with serve_with_client(Server("s", tools=[echo])) as client:
        client_info = {"name": "a", "version": "1", "icons": [{"src": "a:b"}] * 20_000}
        reply = await client.get_reply("tools/list", {"_meta": {"io.modelcontextprotocol/clientInfo": client_info}})
        assert "20000 JSON values" in reply["error"]["message"]
        assert (await client.get_result("tools/list", {"_meta": {"example.com/client": client_info}}))["tools"]


class LargeReplyApp:
    def __init__(self, **settings):
        self.transaction_log = TransactionLog()
        transaction = self.transaction_log.create_provider()

        @tool
        async def export(size: int, ctx: Context) -> str:
            await transaction.use(ctx)
            return "x" * size

        @tool
        async def log_forever(ctx: Context) -> None:
            await transaction.use(ctx)
            while True:
                await ctx.log("info", "x" * MIB)

        self.server = Server(
            "s", tools=[export, log_forever], providers=[transaction], url=URL, auth=StubVerifier(), **settings
        )


async def test_result_above_memory_limit_is_rolled_back():
    app = LargeReplyApp(max_in_flight_bytes=4 * MIB)
    async with serve_with_client(app.server, token="ada") as client:
        assert "max_in_flight_bytes" in get_text(await client.call("export", size=4 * MIB))
        assert app.transaction_log.log == ["begin tx", "rollback tx"]
        for accept in ("application/json", "text/event-stream") * 2:
            params = {"name": "export", "arguments": {"size": 3 * MIB}}
            assert get_text(await client.get_result("tools/call", params, headers={"accept": accept})) == "x" * 3 * MIB


async def test_unread_reply_memory_is_released_after_write_timeout():
    app = LargeReplyApp(max_in_flight_bytes=50 * MIB, write_timeout=1)
    async with serve_with_client(app.server, token="eve") as client:
        reader, writer = await client.start(build_call_message("export", {"size": 40 * MIB}))
        await await_with_timeout(app.transaction_log.ended.wait())
        assert (await client.post()).status_code == 503
        assert (await (await client.open_session("ada")).post()).status_code == 200

        async def is_admitted():
            return (await client.post()).status_code != 503

        await wait_until(is_admitted, 10)
        assert len(await await_with_timeout(reader.read())) < 40 * MIB
        writer.close()


async def test_unread_stream_cancels_call_after_write_timeout():
    app = LargeReplyApp(write_timeout=0.2)
    async with serve_with_client(app.server, LEGACY, "eve") as client:
        writer = await client.start_call("log_forever")
        await await_with_timeout(app.transaction_log.ended.wait())
        writer.transport.abort()
    assert app.transaction_log.log == ["begin tx", "rollback tx"] and "write_timeout" in str(app.transaction_log.errors)


async def test_published_events_reach_the_bus_in_order():
    @tool
    async def touch(ctx: Context) -> None:
        for index in range(80_000):
            ctx.publish(ResourceUpdated(f"notes://{index}"))

    bus, received = InMemorySubscriptionBus(), []
    bus.subscribe(received.append)
    await Server("s", tools=[touch], subscriptions=bus).handle(build_call_message("touch"))
    assert [event.uri for event in received] == [f"notes://{index}" for index in range(80_000)]


async def test_rate_limiter_starts_no_thread_and_frees_expired_counters(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("gatepost.storage.rate_counter.time", type("Clock", (), {"time": lambda: now[0]}))
    server = Server("s", tools=[echo], auth=StubVerifier(), rate_limit="1/minute")
    threads = set(threading.enumerate())

    async def is_rejected(subject):
        return "error" in await server.handle(build_message("tools/call", {"name": "echo"}), identity=Identity(subject))

    tracemalloc.start()
    assert not any([await is_rejected(f"user{index}") for index in range(2000)]) and await is_rejected("user0")
    full_size = tracemalloc.get_traced_memory()[0]
    now[0] += 60
    assert not await is_rejected("user0")
    freed_size = full_size - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert freed_size > 2000 * 100 and set(threading.enumerate()) <= threads
