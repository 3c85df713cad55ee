"""Naming, routing and access policy, and listing when an upstream is slow, unreachable or returns invalid items."""

import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.server.subscriptions import ResourceUpdated

from gatepost import Server, prompt, resource, tool
from gatepost.gateway import Upstream
from tests.gateway.upstreams import (
    RecordingUpstream,
    build_tool_entry,
    create_gateway,
    list_tool_names,
    serve_upstream,
    start_gateway,
    wait_until,
)
from tests.support import (
    LEGACY,
    MODERN,
    await_with_timeout,
    create_listener,
    find_free_port,
    get_text,
    parse_challenge,
    serve_with_client,
)
from tests.test_subscriptions import open_subscription


async def test_paginated_tools_are_merged_with_local_tools_and_routed(revision, assert_no_warnings):
    async with (
        serve_upstream(RecordingUpstream("a", "b.c", "d", "e", "f"), "docs") as docs,
        serve_upstream(RecordingUpstream("a"), "other", prefix="kb") as prefixed,
        serve_upstream(RecordingUpstream("bare"), "third", prefix="") as unprefixed,
        serve_with_client(
            create_gateway(docs, prefixed, unprefixed, tools=[tool(lambda: 1, name="local")]), revision, "ada"
        ) as client,
    ):
        assert await list_tool_names(client) == [
            "local",
            "docs_a",
            "docs_b_c",
            "docs_d",
            "docs_e",
            "docs_f",
            "kb_a",
            "bare",
        ]
        assert get_text(await client.call("docs_b_c", x=1)) == '["b.c", {"x": 1}]'
        assert (await client.get_reply("tools/call", {"name": "docs_z"}))["error"]["code"] == -32602


@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1, max_size=200))
def test_listed_name_has_valid_length_and_characters(upstream, name):
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", Upstream(upstream, command="x").get_listed_name(name))


async def test_truncated_names_are_unique_and_stable():
    async with start_gateway(RecordingUpstream("x" * 70 + "a", "x" * 70 + "b")) as client:
        first, second = await list_tool_names(client)
        assert first != second and len(first) == 64 and "xb" in get_text(await client.call(second))
    async with start_gateway(RecordingUpstream("x" * 70 + "b")) as client:
        assert await list_tool_names(client) == [second]


async def test_colliding_upstream_names_are_logged_and_omitted(caplog):
    async with (
        serve_upstream(RecordingUpstream("same", "local", "a.b", "a_b"), "one", prefix="") as first,
        serve_upstream(RecordingUpstream("same", "own"), "two", prefix="") as second,
        serve_with_client(
            create_gateway(first, second, tools=[tool(lambda: "local result", name="local")]), token="ada"
        ) as client,
    ):
        assert await list_tool_names(client) == ["local", "own"]
        assert get_text(await client.call("local")) == "local result"
        error_message = (await client.get_reply("tools/call", {"name": "same"}))["error"]["message"]
    assert "upstream 'one' and upstream 'two'" in error_message
    assert all(re.search(f"Collision.*'{name}'", caplog.text) for name in ("same", "local", "a_b"))
    with pytest.raises(ValueError, match="Two upstreams"):
        create_gateway(first, first)


async def test_patterns_and_scopes_apply_before_forwarding(revision, caplog):
    upstream_app = RecordingUpstream("read_a", "read_secret", "write_a", "drop")
    rules = {"include": ["read_*", "up_write_*"], "exclude": ["*_SECRET"], "scopes": ["docs"]}
    async with start_gateway(
        upstream_app, revision, tool_scopes={"write_*": ["write"], "wirte": ["x"]}, **rules
    ) as client:
        assert await list_tool_names(client) == ["up_read_a", "up_write_a"]
        assert parse_challenge(await client.post("tools/call", {"name": "up_read_a"}))["scope"] == "docs"
        client.token = "ada+docs"
        assert parse_challenge(await client.post("tools/call", {"name": "up_write_a"}))["scope"] == "docs write"
        for name in ("up_read_secret", "up_drop"):
            assert "Unknown tool" in (await client.get_reply("tools/call", {"name": name}))["error"]["message"]
        assert upstream_app.get_requests("tools/call") == []
        assert "read_a" in get_text(await client.call("up_read_a"))
    assert "'wirte' matches nothing" in caplog.text


def create_resource_server(name, **settings):
    resources = [
        resource(f"{name}://index", name="index")(lambda: f"{name} index"),
        resource(f"{name}://page/{{id}}", name="page", complete={"id": ["one"]})(lambda id: f"{name} {id}"),
    ]
    prompts = [prompt(lambda topic: f"{name} {topic}", name="ask", complete={"topic": ["tea"]})]
    return Server(name, resources=resources, prompts=prompts, **settings)


@pytest.mark.parametrize("upstream_version", [MODERN, LEGACY])
async def test_resources_templates_prompts_and_completions_are_routed(revision, upstream_version):
    async with (
        serve_upstream(create_resource_server("a"), "a", revision=upstream_version) as first,
        serve_upstream(
            create_resource_server("b"), "b", revision=upstream_version, exclude=["b://page/secret*"]
        ) as second,
        serve_with_client(create_gateway(first, second), revision, "ada") as client,
    ):
        for uri, text in {"a://index": "a index", "b://index": "b index", "b://page/7": "b 7"}.items():
            assert (await client.get_result("resources/read", {"uri": uri}))["contents"][0]["text"] == text
        for uri in ("a://unlisted", "b://page/secret", "b://page/%73ecret", "c://index"):
            error = (await client.get_reply("resources/read", {"uri": uri}))["error"]
            assert error["code"] == (-32602 if revision == MODERN else -32002)
        prompt_result = await client.get_result("prompts/get", {"name": "b_ask", "arguments": {"topic": "tea"}})
        assert prompt_result["messages"][0]["content"]["text"] == "b tea"
        for ref, name, value in (
            ({"type": "ref/prompt", "name": "a_ask"}, "topic", "tea"),
            ({"type": "ref/resource", "uri": "a://page/{id}"}, "id", "one"),
        ):
            completed = await client.get_result(
                "completion/complete", {"ref": ref, "argument": {"name": name, "value": ""}}
            )
            assert completed["completion"]["values"] == [value]


@pytest.mark.parametrize("upstream_version", [MODERN, LEGACY])
async def test_upstream_changes_reach_subscribers(upstream_version):
    source = create_resource_server("a", subscriptions=True)
    async with (
        serve_upstream(source, revision=upstream_version) as upstream,
        serve_with_client(create_gateway(upstream, subscriptions=True), token="ada") as client,
    ):
        async with open_subscription(client, "a://index") as messages:
            notification = asyncio.ensure_future(anext(messages))

            async def publish_update():
                await source.publish(ResourceUpdated("a://index"))
                return notification.done()

            await wait_until(publish_update)
            assert notification.result()["params"]["uri"] == "a://index"
            await source.add(tool(lambda: 1, name="new"))
            while (await await_with_timeout(anext(messages)))["method"] != "notifications/tools/list_changed":
                pass
        assert await list_tool_names(client) == ["up_new"]


async def test_unreachable_upstream_omits_only_its_tools_and_recovers():
    port = find_free_port()
    unreachable = Upstream("late", url=f"http://127.0.0.1:{port}/mcp")
    async with (
        serve_upstream(RecordingUpstream()) as healthy,
        serve_with_client(create_gateway(unreachable, healthy), token="ada") as client,
    ):
        assert await list_tool_names(client) == ["up_echo"]
        assert get_text(await client.call("late_echo")) == "The upstream 'late' is not available"

        async def has_recovered():
            return "late_echo" in await list_tool_names(client)

        async with serve_upstream(RecordingUpstream(), listener=create_listener(port)):
            await wait_until(has_recovered)
        assert get_text(await client.call("late_echo")) == "The upstream 'late' cannot be reached"


async def test_unresponsive_upstream_delays_only_the_first_list(monkeypatch):
    monkeypatch.setattr("gatepost.gateway.catalog_cache.LIST_TIMEOUT", 0.3)
    unresponsive, list_retried, release = RecordingUpstream(), asyncio.Event(), asyncio.Event()

    async def block_list(request):
        if len(unresponsive.get_requests("tools/list")) > 1:
            list_retried.set()
        await release.wait()

    unresponsive.handlers["tools/list"] = block_list
    async with (
        serve_upstream(unresponsive, "silent") as first,
        serve_upstream(RecordingUpstream()) as second,
        serve_with_client(create_gateway(first, second), token="ada") as client,
    ):
        assert await list_tool_names(client) == ["up_echo"]
        monkeypatch.setattr("gatepost.gateway.catalog_cache.LIST_TIMEOUT", 3600)
        await await_with_timeout(list_retried.wait())
        assert await await_with_timeout(list_tool_names(client)) == ["up_echo"]
        release.set()


async def test_valid_items_are_listed_unchanged_and_invalid_ones_omitted(revision):
    upstream_app = RecordingUpstream()
    upstream_app.tools = [
        {"name": "no schema"},
        7,
        build_tool_entry("odd", future={"a": None}, outputSchema={"type": "array"}),
    ]
    async with start_gateway(upstream_app, revision) as client:
        extra = {"outputSchema": {"type": "array"}} if revision == MODERN else {}
        assert (await client.get_result("tools/list"))["tools"] == [
            build_tool_entry("up_odd", future={"a": None}, **extra)
        ]


LONG_NAME = "billing." + "x" * 70 + ".charge"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        *(("billing.charge", pattern) for pattern in ["billing_*", "billing.*", "up_billing_*", "up_billing.*"]),
        (LONG_NAME, "billing_*_charge"),
        (LONG_NAME, "up_billing_*_charge"),
        (LONG_NAME, Upstream("up", command="unused").get_listed_name(LONG_NAME).removeprefix("up_")),
    ],
)
async def test_patterns_match_sanitized_and_truncated_names(name, pattern, assert_no_warnings):
    async with start_gateway(RecordingUpstream(name, "other"), exclude=[pattern]) as client:
        assert await list_tool_names(client) == ["up_other"]
    async with start_gateway(
        RecordingUpstream(name, "other"), include=[pattern], tool_rate_limits={pattern: "1/hour"}
    ) as client:
        [listed_name] = await list_tool_names(client)
        statuses = [(await client.post("tools/call", {"name": listed_name})).status_code for _ in range(2)]
        assert statuses == [200, 429]
    async with start_gateway(RecordingUpstream(name), tool_scopes={pattern: ["admin"]}) as client:
        assert parse_challenge(await client.post("tools/call", {"name": listed_name}))["scope"] == "admin"
