"""Progress, logging, elicitation, sampling and roots, for legacy and modern protocol versions."""

import asyncio
import sys
import time
from types import SimpleNamespace

import anyio
import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters
from pydantic import BaseModel

from gatepost import Context, Server, provider, tool
from gatepost.testing import connect
from tests.support import (
    LEGACY,
    MODERN,
    ROOT,
    URL,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    build_call_message,
    get_text,
    parse_events,
    serve_with_client,
    wait_forever,
)

ELICITATION_CAPABILITY = {"elicitation": {}}
ACCEPT_RESPONSE = {"action": "accept", "content": {"sure": True}}
MODES = pytest.mark.parametrize("mode", ["auto", "legacy"])


class Confirmation(BaseModel):
    sure: bool


class FileApp:
    def __init__(self, **settings):
        self.transaction_log, self.deleted = TransactionLog(), []
        transaction = self.transaction_log.create_provider()

        @tool
        async def delete(name: str, ctx: Context) -> str:
            await transaction.use(ctx)
            elicitation_result = await ctx.elicit("Delete it?", Confirmation, key="sure")
            if elicitation_result:
                self.deleted.append(name)
            return elicitation_result.action

        @tool
        async def wait(ctx: Context) -> None:
            await transaction.use(ctx)
            await ctx.log("info", "waiting")
            await wait_forever()

        tools = [delete, tool(delete.function, name="shred"), wait]
        self.server = Server("files", tools=tools, providers=[transaction], url=URL, auth=StubVerifier(), **settings)


def build_elicitation_options(content, action="accept"):
    async def handle_elicitation(context, params):
        return types.ElicitResult(action=action, content=content)

    return {"elicitation_callback": handle_elicitation}


async def call_with_request_state(client, name="delete", file="a", state=None, input_response=ACCEPT_RESPONSE):
    retry_params = {"requestState": state, "inputResponses": {"sure": input_response}} if state else {}
    return await client.get_reply(
        "tools/call", {"name": name, "arguments": {"name": file}, **retry_params}, capabilities=ELICITATION_CAPABILITY
    )


async def test_progress_precedes_reply_and_requires_progress_token(revision):
    progress_received = asyncio.Event()

    @tool
    async def work(ctx: Context) -> str:
        await ctx.progress(1, 2, "half")
        await progress_received.wait()
        return "done"

    async with serve_with_client(Server("s", tools=[work]), revision) as client:
        body = build_call_message("work", revision=revision)
        body["params"].setdefault("_meta", {})["progressToken"] = "p"
        async with client.stream(body) as messages:
            expected = {"progress": 1, "total": 2, "message": "half", "progressToken": "p"}
            assert (await await_with_timeout(anext(messages)))["params"] == expected
            progress_received.set()
            assert get_text((await anext(messages))["result"]) == "done"
        assert (await client.post("tools/call", {"name": "work"})).headers["content-type"] == "application/json"
        assert get_text((await client.send(body, {"accept": "application/json"})).json()["result"]) == "done"


async def test_log_level_is_per_client(revision):
    @tool
    async def send_notifications(ctx: Context) -> None:
        for level in ("debug", "warning", "error"):
            await ctx.log(level, {"level": level})

    async def get_logged_levels(client, **params):
        response = await client.post("tools/call", {"name": "send_notifications", **params})
        return [message["params"]["level"] for message in parse_events(response.text)[:-1]]

    async with serve_with_client(Server("s", tools=[send_notifications]), revision) as client:
        first, second = await client.open_session(), await client.open_session()
        if revision == MODERN:
            assert await get_logged_levels(first, _meta={"io.modelcontextprotocol/logLevel": "warning"}) == [
                "warning",
                "error",
            ]
            assert await get_logged_levels(second) == []
        else:
            await first.get_result("logging/setLevel", {"level": "warning"})
            assert await get_logged_levels(first) == ["warning", "error"]
            assert await get_logged_levels(second) == ["debug", "warning", "error"]


@MODES
@pytest.mark.parametrize("action", ["accept", "decline", "cancel"])
async def test_elicit_works_with_both_protocol_versions(mode, action, assert_no_warnings):
    files = FileApp()
    client_options = build_elicitation_options({"sure": True} if action == "accept" else None, action)
    async with connect(files.server, "ada", mode=mode, **client_options) as client:
        assert (await client.call_tool("delete", {"name": "a"})).content[0].text == action
    assert files.deleted == ["a"] * (action == "accept")
    assert files.transaction_log.log == ["begin tx", "rollback tx"] * (mode == "auto") + ["begin tx", "commit tx"]


@MODES
async def test_invalid_elicitation_response_rolls_back(mode):
    files = FileApp()
    async with connect(files.server, "ada", mode=mode, **build_elicitation_options({"sure": "perhaps"})) as client:
        result = await client.call_tool("delete", {"name": "a"})
    assert result.is_error and "sure: " in result.content[0].text
    assert "commit tx" not in files.transaction_log.log


@MODES
async def test_sampling_and_roots_work_from_sync_tool(mode):
    @tool
    def survey(ctx: Context) -> str:
        sampling_result = anyio.from_thread.run(lambda: ctx.sample("Hello?", max_tokens=5))
        return f"{sampling_result.content.text} {anyio.from_thread.run(ctx.roots)[0].name}"

    async def handle_sampling(context, params):
        text = types.TextContent(text=params.messages[0].content.text.upper())
        return types.CreateMessageResult(role="assistant", content=text, model="m")

    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///home", name="home")])

    server = Server("s", tools=[survey])
    async with connect(server, mode=mode, sampling_callback=handle_sampling, list_roots_callback=list_roots) as client:
        assert (await client.call_tool("survey")).content[0].text == "HELLO? home"


@MODES
async def test_elicitation_works_over_stdio(mode):
    command = ["-m", "gatepost", "serve", "examples/everything.py", "--stdio"]
    child = StdioServerParameters(command=sys.executable, args=command, cwd=ROOT)
    async with Client(child, mode=mode, **build_elicitation_options({"name": "Ada"})) as client:
        assert (await client.call_tool("test_input_required_result_elicitation")).content[0].text == "Hello, Ada!"


async def test_missing_client_capability_returns_protocol_error(revision):
    files = FileApp()
    async with serve_with_client(files.server, revision, "ada") as client:
        reply = await (await client.open_session()).get_reply(
            "tools/call", {"name": "delete", "arguments": {"name": "a"}}
        )
    assert reply["error"]["code"] == types.MISSING_REQUIRED_CLIENT_CAPABILITY
    assert files.transaction_log.log == ["begin tx", "rollback tx"]


async def test_request_state_is_bound_to_call_and_caller():
    files = FileApp()
    async with serve_with_client(files.server, token="ada") as client:
        state = (await call_with_request_state(client))["result"]["requestState"]
        for reply in (
            await call_with_request_state(client, file="b", state=state),
            await call_with_request_state(client, name="shred", state=state),
            await call_with_request_state(await client.open_session("grace"), state=state),
            await call_with_request_state(client, state=state[:-4] + "AAAA"),
        ):
            assert reply["error"]["code"] == types.INVALID_PARAMS
        unsolicited_params = {"name": "delete", "arguments": {"name": "a"}, "inputResponses": {"sure": ACCEPT_RESPONSE}}
        assert (await client.get_result("tools/call", unsolicited_params, capabilities=ELICITATION_CAPABILITY))[
            "resultType"
        ] == "input_required"
        assert files.deleted == []
        assert get_text((await call_with_request_state(client, state=state))["result"]) == "accept"


async def test_request_state_expires(monkeypatch):
    async with serve_with_client(FileApp().server, token="ada") as client:
        state = (await call_with_request_state(client))["result"]["requestState"]
        monkeypatch.setattr("gatepost.protocol.request_state.time", SimpleNamespace(time=lambda: time.time() + 601))
        assert "expired" in (await call_with_request_state(client, state=state))["error"]["message"]


async def test_request_state_is_accepted_by_servers_with_a_common_key():
    old_key, new_key = "o" * 32, "n" * 32
    async with serve_with_client(FileApp(secret_key=old_key).server, token="ada") as client:
        state = (await call_with_request_state(client))["result"]["requestState"]
    async with serve_with_client(FileApp(secret_key=[new_key, old_key]).server, token="ada") as client:
        assert get_text((await call_with_request_state(client, state=state))["result"]) == "accept"
    async with serve_with_client(FileApp().server, token="ada") as client:
        assert "GATEPOST_SECRET_KEY" in (await call_with_request_state(client, state=state))["error"]["message"]


async def test_concurrent_elicitations_share_a_round_trip_and_repeated_key_is_requested_again():
    @tool
    async def ask(ctx: Context) -> int:
        results = await asyncio.gather(
            ctx.elicit("One?", Confirmation, key="one"), ctx.elicit("Two?", Confirmation, key="two")
        )
        return sum(map(bool, [*results, await ctx.elicit("One?", Confirmation, key="one")]))

    server, request_counts, retry_params = Server("s", tools=[ask]), [], {}
    while True:
        body = build_call_message("ask", capabilities=ELICITATION_CAPABILITY)
        body["params"] |= retry_params
        result = (await server.handle(body))["result"]
        if result["resultType"] == "complete":
            break
        request_counts.append(len(result["inputRequests"]))
        retry_params = {
            "requestState": result["requestState"],
            "inputResponses": dict.fromkeys(result["inputRequests"], ACCEPT_RESPONSE),
        }
    assert (request_counts, result["structuredContent"]) == ([2, 1], {"result": 3})


async def test_client_info_is_decoded_from_session_id_by_any_server():
    @tool
    def describe_client(ctx: Context) -> str:
        metadata = ctx.request.client
        return f"{metadata.info['name']} {sorted(metadata.capabilities)}" if metadata else "unknown"

    async with (
        serve_with_client(Server("a", tools=[describe_client]), LEGACY) as first,
        serve_with_client(Server("b", tools=[describe_client]), LEGACY) as second,
    ):
        assert get_text(await second.call("describe_client")) == "unknown"
        second.session = (await first.open_session(roots={})).session
        assert get_text(await second.call("describe_client")) == "tests ['roots']"
        second.session = (await first.open_session(roots={}, experimental={"big": {"x": "x" * 100_000}})).session
        assert len(second.session) < 300 and get_text(await second.call("describe_client")) == "tests ['roots']"
        second.session = "not.valid"
        assert get_text(await second.call("describe_client")) == "unknown"


async def open_other_sessions(session):
    """Return a different user with the same session ID, and the same user with a different session ID."""
    other_user = await session.open_session("grace")
    other_user.session = session.session
    return other_user, await session.open_session()


async def test_cancel_requires_matching_session_id(assert_no_warnings):
    files = FileApp()
    async with serve_with_client(files.server, LEGACY, "ada") as client:
        session = await client.open_session()
        async with session.stream(build_call_message("wait", revision=LEGACY, id=7)) as messages:
            await anext(messages)
            for other_session in await open_other_sessions(session):
                await other_session.cancel(7)
            await session.cancel("7")
            await session.get_result("ping")
            assert files.transaction_log.log == ["begin tx"]
            await session.cancel(7)
            assert [message async for message in messages] == []
    assert files.transaction_log.log == ["begin tx", "rollback tx"]


async def test_elicitation_response_requires_matching_session_id():
    files = FileApp()
    async with serve_with_client(files.server, LEGACY, "ada") as client:
        session = await client.open_session(**ELICITATION_CAPABILITY)
        async with session.stream(build_call_message("delete", {"name": "a"}, revision=LEGACY)) as messages:
            envelope = {"jsonrpc": "2.0", "id": (await anext(messages))["id"]}
            for other_session in await open_other_sessions(session):
                await other_session.send(envelope | {"result": ACCEPT_RESPONSE})
            await session.send(envelope | {"result": {"action": "decline"}})
            assert get_text((await anext(messages))["result"]) == "decline"
    assert files.deleted == []


async def test_elicitations_in_providers_and_nested_tasks_share_a_round_trip():
    def create_eliciting_provider(key):
        return provider(lambda ctx: ctx.elicit("Sure?", Confirmation, key=key), name=key)

    providers = [create_eliciting_provider(key) for key in ("first", "second")]

    async def elicit_in_task(ctx, depth):
        if not depth:
            return await ctx.elicit("Sure?", Confirmation, key="nested")
        return await asyncio.create_task(elicit_in_task(ctx, depth - 1))

    @tool
    async def confirm(ctx: Context) -> None:
        direct = ctx.elicit("Sure?", Confirmation, key="direct")
        await asyncio.gather(direct, elicit_in_task(ctx, 3), *(value.use(ctx) for value in providers))

    server = Server("s", tools=[confirm], providers=providers)
    reply = await server.handle(build_call_message("confirm", capabilities=ELICITATION_CAPABILITY))
    assert reply["result"]["inputRequests"].keys() == {"direct", "nested", "first", "second"}


async def test_pending_elicitation_interrupts_the_handler_without_a_delay():
    effects = []

    @tool
    async def confirm(ctx: Context) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.elicit("Sure?", Confirmation))
            for _ in range(10):
                await asyncio.sleep(0)
            effects.append("effect")

    reply = await Server("s", tools=[confirm]).handle(
        build_call_message("confirm", capabilities=ELICITATION_CAPABILITY)
    )
    assert reply["result"]["resultType"] == "input_required" and effects == []
