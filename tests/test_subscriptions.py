"""Subscriptions: updates are delivered only to authorized subscribers."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from mcp.server.subscriptions import ResourceUpdated, ToolsListChanged

from gatepost import Context, Server, ToolError, resource, tool
from tests.support import LEGACY, MODERN, URL, StubVerifier, await_with_timeout, build_message, serve_with_client


@resource("notes://{name}")
def note(name: str) -> str:
    return name


@resource("notes://diary", allow=lambda caller: caller.subject == "ada")
def diary() -> str:
    return "private"


@resource("notes://salaries", scopes=["hr"])
def salaries() -> str:
    return "high"


@tool
def edit(name: str, fail: bool, ctx: Context) -> None:
    ctx.publish(ResourceUpdated(f"notes://{name}"))
    if fail:
        raise ToolError("No")


def create_notes_server(lifetime=3600, subscriptions=True):
    resources = [note, diary, salaries]
    return Server(
        "s", tools=[edit], resources=resources, url=URL, auth=StubVerifier(lifetime), subscriptions=subscriptions
    )


def build_listen_message(*uris):
    return build_message(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True, "resourceSubscriptions": uris}}
    )


@asynccontextmanager
async def open_subscription(client, *uris, token=None):
    session = await client.open_session(token)
    if client.revision == LEGACY:
        for uri in uris:
            await session.get_reply("resources/subscribe", {"uri": uri})
    async with session.stream(build_listen_message(*uris) if client.revision == MODERN else None) as messages:
        if client.revision == MODERN:
            assert (await anext(messages))["method"] == "notifications/subscriptions/acknowledged"
        yield messages


async def collect_updated_uris(messages):
    """Return the URIs updated before the next `tools/list_changed`, which every stream receives."""
    uris = []
    while (update := await await_with_timeout(anext(messages)))["method"] != "notifications/tools/list_changed":
        uris.append(update["params"]["uri"])
    return uris


async def test_update_reaches_only_authorized_subscribers(revision, assert_no_warnings):
    server = create_notes_server()
    async with (
        serve_with_client(server, revision, "ada") as client,
        open_subscription(client, "notes://a", "notes://diary") as ada,
        open_subscription(client, "notes://b") as ada_other_session,
        open_subscription(client, "notes://diary", token="grace") as grace,
    ):
        for name in ("a", "diary", "c"):
            await server.publish(ResourceUpdated(f"notes://{name}"))
        await server.publish(ToolsListChanged())
        assert await collect_updated_uris(ada) == ["notes://a", "notes://diary"]
        assert await collect_updated_uris(ada_other_session) == await collect_updated_uris(grace) == []


async def test_events_are_published_only_on_success(revision):
    server = create_notes_server()
    async with (
        serve_with_client(server, revision, "ada") as client,
        open_subscription(client, "notes://a", "notes://b") as messages,
    ):
        await client.call("edit", name="a", fail=True)
        await client.call("edit", name="b", fail=False)
        await server.publish(ToolsListChanged())
        assert await collect_updated_uris(messages) == ["notes://b"]


async def test_subscribe_requires_resource_scopes(revision):
    async with serve_with_client(create_notes_server(), revision, "ada") as client:
        subscribe = build_message("resources/subscribe", {"uri": "notes://salaries"}, LEGACY)
        response = await (await client.open_session()).send(
            build_listen_message("notes://salaries") if revision == MODERN else subscribe
        )
    assert response.status_code == 403


async def test_tool_add_and_remove_update_list_and_notify(revision):
    server, extra = create_notes_server(), tool(lambda: 1, name="extra")
    async with serve_with_client(server, revision, "ada") as client, open_subscription(client) as messages:
        for change, names in ((server.add, ["edit", "extra"]), (server.remove, ["edit"])):
            await change(extra)
            assert await collect_updated_uris(messages) == []
            assert [item["name"] for item in (await client.get_result("tools/list"))["tools"]] == names


async def test_stream_ends_on_token_expiry(revision, assert_no_warnings):
    async with (
        serve_with_client(create_notes_server(lifetime=0.2), revision, "ada") as client,
        open_subscription(client) as messages,
    ):
        async with asyncio.timeout(10):
            assert ["result" in message async for message in messages] == [True] * (revision == MODERN)


class SynchronousBus:
    """Delivers events without yielding to the event loop, which emulates a stalled reader."""

    def subscribe(self, listener):
        self.deliver = listener
        return lambda: None


async def test_stream_is_closed_on_backlog_overflow(revision, assert_no_warnings):
    bus, uris = SynchronousBus(), [f"notes://{index}" for index in range(300)]
    async with (
        serve_with_client(create_notes_server(subscriptions=bus), revision, "ada") as client,
        open_subscription(client, *uris) as messages,
    ):
        for uri in uris:
            bus.deliver(ResourceUpdated(uri))
        async with asyncio.timeout(10):
            assert len([message async for message in messages]) < len(uris)


async def test_legacy_session_supports_unsubscribe_and_delete():
    server = create_notes_server()
    async with serve_with_client(server, LEGACY, "ada") as client:
        session = await client.open_session()
        async with session.stream() as messages:
            for method, name in (("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")):
                await session.get_result(f"resources/{method}", {"uri": f"notes://{name}"})
            for event in (ResourceUpdated("notes://a"), ResourceUpdated("notes://b"), ToolsListChanged()):
                await server.publish(event)
            assert await collect_updated_uris(messages) == ["notes://b"]
            assert (await client.http.delete(client.url, headers=session.headers({}))).status_code == 204
            assert await await_with_timeout(anext(messages, "ended")) == "ended"


async def test_subscribed_uri_size_is_bounded_per_client():
    async with serve_with_client(create_notes_server(), token="ada") as client:
        assert (
            "16384"
            in (await client.send(build_listen_message(*(f"notes://{index}" for index in range(5000))))).json()[
                "error"
            ]["message"]
        )


@pytest.mark.parametrize("is_enabled", [True, False])
async def test_subscriptions_are_offered_only_when_enabled(is_enabled):
    server = create_notes_server(subscriptions=is_enabled)
    async with serve_with_client(server, token="ada") as client:
        assert (await client.get_result("server/discover"))["capabilities"]["resources"]["subscribe"] is is_enabled
        if not is_enabled:
            assert (await client.send(build_listen_message())).json()["error"]["code"] == -32601
            client.revision = LEGACY
            assert (await client.http.get(client.url, headers=client.headers({}))).status_code == 405
            with pytest.raises(RuntimeError, match="subscriptions=True"):
                await server.publish(ToolsListChanged())


async def test_publish_outside_request_error_names_server_publish():
    contexts = []
    server = Server("s", tools=[tool(lambda ctx: contexts.append(ctx), name="leak")], subscriptions=True)
    await server.handle(build_message("tools/call", {"name": "leak"}))
    with pytest.raises(RuntimeError, match=r"server\.publish"):
        contexts[0].publish(ToolsListChanged())
