"""One caller can neither exhaust a shared limit nor evict other callers' entries."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st
from mcp.server.subscriptions import ResourceUpdated
from starlette.responses import JSONResponse, Response

from gatepost import Identity, Server, resource
from gatepost.gateway import ClientCredentials
from gatepost.gateway.subscriptions import UpstreamSubscriptions
from gatepost.utils.cache import BoundedCache
from gatepost.utils.task_set import FairTaskSet
from tests.gateway.test_calls import ELICITATION_CAPABILITY, ElicitingUpstream, call_eliciting_tool
from tests.gateway.test_isolation import create_token_exchange_server, token_endpoint  # noqa: F401
from tests.gateway.upstreams import (
    RecordingUpstream,
    build_tool_entry,
    create_gateway,
    list_tool_names,
    serve_upstream,
    start_gateway,
    wait_until,
)
from tests.support import LEGACY, MODERN, await_with_timeout, get_text, serve_with_client, wait_forever
from tests.test_subscriptions import open_subscription

CALL = {"name": "up_echo"}


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 120))))
def test_cache_stays_within_capacity_and_keeps_a_small_owners_entry(entries):
    cache = BoundedCache(100)
    cache.put("key", 10, owner="grace", size=10)
    for key, size in entries:
        cache.put(key, size, owner="ada", size=size)
        assert sum(value for _, _, value in cache) <= 100
    assert cache.get("key") == 10


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20), st.integers(0, 9)), min_size=1))
def test_cache_evicts_the_oldest_entry_of_a_largest_owner(entries):
    cache = BoundedCache(30)
    for owner, key, size in entries:
        cache.put(key, size, owner=owner, size=size)
        cache.get(size)
    while remaining := list(cache):
        sizes = {owner: sum(size for other, _, size in remaining if other == owner) for owner, _, _ in remaining}
        oldest_keys = {owner: key for owner, key, _ in reversed(remaining)}
        assert cache.evict_entry() in [oldest_keys[owner] for owner in sizes if sizes[owner] == max(sizes.values())]


async def test_suspended_calls_leave_capacity_for_other_callers(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.connection.QUEUE_TIMEOUT", 0.05)
    async with start_gateway(ElicitingUpstream().server, revision=LEGACY, max_concurrent=5) as client:
        results = [(await call_eliciting_tool(client))["result"] for _ in range(5)]
        assert ["requestState" in result for result in results] == [True] * 4 + [False]
        assert "max_concurrent" in get_text(results[-1])
        grace = await client.open_session("grace")
        assert (
            get_text((await call_eliciting_tool(grace, (await call_eliciting_tool(grace))["result"]))["result"])
            == "Ada"
        )


async def test_suspended_calls_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.suspended_calls.MAX_SUSPENDED_BYTES", 1_000_000)
    async with start_gateway(ElicitingUpstream().server, revision=LEGACY) as client:

        async def is_suspended(client):
            params = {"name": "up_ask", "_meta": {"padding": "x" * 150_000}}
            return "requestState" in await client.get_result("tools/call", params, capabilities=ELICITATION_CAPABILITY)

        assert [await is_suspended(client) for _ in range(3)] == [True, True, False]
        assert await is_suspended(await client.open_session("grace"))


async def test_forwarded_header_values_evict_only_their_callers_sessions_and_lists(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.catalog_cache.MAX_CACHE_ENTRIES", 5)
    monkeypatch.setattr("gatepost.gateway.catalog_cache.REFRESH_INTERVAL", 3600)
    upstream_app = RecordingUpstream()
    async with start_gateway(upstream_app, forward_headers=["x-tenant"], max_sessions=5) as client:
        grace = await client.open_session("grace")
        await grace.get_result("tools/call", CALL, headers={"x-tenant": "grace"})
        for index in range(12):
            assert "echo" in get_text(await client.get_result("tools/call", CALL, headers={"x-tenant": str(index)}))
        await grace.get_result("tools/call", CALL, headers={"x-tenant": "grace"})
    methods = [request.method for request in upstream_app.requests if request.headers["x-tenant"] == "grace"]
    assert methods.count("initialize") == methods.count("tools/list") == 1
    assert upstream_app.sessions == set()


async def test_busy_sessions_leave_capacity_for_other_callers():
    upstream_app, started, release = RecordingUpstream(), asyncio.Queue(), asyncio.Event()

    async def run_call(request):
        if request.headers.get("x-tenant"):
            started.put_nowait(None)
            await release.wait()
        return {"content": []}

    upstream_app.handlers["tools/call"] = run_call
    async with start_gateway(upstream_app, forward_headers=["x-tenant"], max_sessions=5) as client:
        calls = []
        for index in range(4):
            calls.append(asyncio.create_task(client.get_result("tools/call", CALL, headers={"x-tenant": str(index)})))
            await await_with_timeout(started.get())
        assert (await await_with_timeout(client.get_result("tools/call", CALL, headers={"x-tenant": "4"})))["isError"]
        assert (await (await client.open_session("grace")).call("up_echo"))["content"] == []
        release.set()
        await asyncio.gather(*calls)


async def test_list_failure_does_not_affect_other_callers_first_list():
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/list"] = lambda request: (
        Response(status_code=503) if "x-tenant" in request.headers else {"tools": [build_tool_entry("echo")]}
    )
    async with start_gateway(upstream_app, forward_headers=["x-tenant"]) as client:
        assert (await client.get_result("tools/list", headers={"x-tenant": "broken"}))["tools"] == []
        assert await list_tool_names(await client.open_session("grace")) == ["up_echo"]


async def test_token_cache_eviction_is_per_caller(token_endpoint, monkeypatch):  # noqa: F811
    monkeypatch.setattr("gatepost.gateway.credentials.MAX_CACHED_TOKENS", 3)
    async with serve_with_client(create_token_exchange_server(token_endpoint)) as client:
        for token in ["grace", *(f"ada+scope{index}" for index in range(5)), "grace"]:
            await (await client.open_session(token)).call("call_api")
    assert [form["subject_token"] for form in token_endpoint.forms].count("grace") == 1


async def test_forbidden_call_does_not_discard_the_shared_token(token_endpoint):  # noqa: F811
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/call"] = lambda request: JSONResponse({}, 403)
    async with start_gateway(upstream_app, credentials=ClientCredentials(**token_endpoint.client_options)) as client:
        for _ in range(3):
            assert (await client.call("up_echo"))["isError"]
    assert len(token_endpoint.forms) == 1


async def test_background_tasks_leave_capacity_for_other_callers():
    tasks = FairTaskSet(10)
    assert sum(tasks.try_spawn("ada", wait_forever) is not None for _ in range(10)) == 8
    assert tasks.try_spawn("grace", wait_forever)
    await tasks.close()
    assert tasks.try_spawn("ada", wait_forever)
    await tasks.close()


def test_watched_uri_eviction_is_per_caller():
    subscriptions = UpstreamSubscriptions()
    subscriptions.watch_resource("a://shared", Identity("ada"))
    subscriptions.watch_resource("a://shared", Identity("grace"))
    for index in range(1500):
        subscriptions.watch_resource(f"a://{index}", Identity("ada"))
    uris = subscriptions.get_uris_by_priority()
    assert len(uris) == 1000 and "a://shared" in uris[:2]


async def test_uris_above_the_upstreams_limit_do_not_stop_updates():
    source = Server("s", resources=[resource("a://{name}", name="item")(lambda name: name)], subscriptions=True)
    async with (
        serve_upstream(source, revision=MODERN) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), LEGACY, "ada") as client,
    ):
        for character in "xyz":
            await (await client.open_session()).get_result("resources/subscribe", {"uri": "a://" + character * 10_000})
        async with open_subscription(client, "a://small", token="grace") as messages:
            update = asyncio.ensure_future(anext(messages))

            async def publish_update():
                await source.publish(ResourceUpdated("a://small"))
                return update.done()

            await wait_until(publish_update)
    assert update.result()["params"]["uri"] == "a://small"


async def test_subscription_limit_does_not_stop_other_callers_updates(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.subscriptions.MAX_WATCHED_URIS", 5)
    source = Server("s", resources=[resource("a://{name}", name="item")(lambda name: name)], subscriptions=True)
    async with (
        serve_upstream(source) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), token="ada") as client,
        open_subscription(client, "a://grace", token="grace") as grace_messages,
        open_subscription(client, *(f"a://{index}" for index in range(10))) as ada_messages,
    ):
        for uri, messages in (("a://9", ada_messages), ("a://grace", grace_messages)):
            update = asyncio.ensure_future(anext(messages))

            async def publish_update(uri=uri, update=update):
                await source.publish(ResourceUpdated(uri))
                return update.done()

            await wait_until(publish_update)
            assert update.result()["params"]["uri"] == uri
