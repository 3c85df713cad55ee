"""An `MCPServer` of the official SDK behind `protect`."""

import asyncio
from typing import Annotated

import mcp_types as types
import pytest
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.request_state import RequestStateSecurity

from gatepost import lifespan, use_auth
from gatepost.sdk import current_context, protect
from gatepost.storage.store import MemoryStore
from tests.gateway.upstreams import wait_until
from tests.support import (
    LEGACY,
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
from tests.test_request_state import (
    Confirmation,
    UnreachableStore,
    assert_already_ran,
    assert_from_another_store,
    build_round_trip_message,
    fail,
    send_round_trip,
)


def create_protected_app(on_commit=None, **options):
    transaction_log, pool, server = TransactionLog(), lifespan(lambda: "pool"), MCPServer("old")
    transaction = transaction_log.create_provider(on_commit=on_commit)

    @server.tool()
    async def save(then: str = "") -> str:
        ctx = current_context()
        await transaction.use(ctx)
        if then == "fail":
            raise ValueError("no")
        if then == "wait":
            await wait_forever()
        return f"{use_auth(ctx).subject} {get_access_token().subject} {await pool.use(ctx)}"

    @server.resource("app://me")
    def read_caller() -> str:
        return use_auth(current_context()).subject

    return transaction_log, protect(server, providers=[transaction, pool], url=URL, auth=StubVerifier(), **options)


async def get_reply(client, method, **params):
    response = await client.post(method, params)
    return (parse_events(response.text) or [None])[-1] or response.json()


async def test_tools_and_static_resources_get_the_current_caller(revision):
    transaction_log, app = create_protected_app()
    async with serve_with_client(app, revision) as client:
        assert (await client.post()).status_code == 401
        for name in ("ada", "grace"):
            session = await client.open_session(name)
            assert get_text((await get_reply(session, "tools/call", name="save"))["result"]) == f"{name} {name} pool"
            assert (await get_reply(session, "resources/read", uri="app://me"))["result"]["contents"][0]["text"] == name
    assert transaction_log.log == ["begin tx", "commit tx"] * 2
    with pytest.raises(RuntimeError, match="protect"):
        current_context()


async def test_error_result_rolls_back(revision):
    transaction_log, app = create_protected_app()
    async with serve_with_client(app, revision, "ada") as client:
        reply = await get_reply(await client.open_session(), "tools/call", name="save", arguments={"then": "fail"})
    assert reply["result"]["isError"] and transaction_log.log == ["begin tx", "rollback tx"]


async def test_failed_commit_returns_error_result(revision):
    async def fail():
        raise OSError("disk full")

    async with serve_with_client(create_protected_app(fail)[1], revision, "ada") as client:
        reply = await get_reply(await client.open_session(), "tools/call", name="save")
    assert get_text(reply["result"]) == "Tool execution failed"


@pytest.mark.parametrize("stateless", [True, False])
async def test_disconnect_rolls_back(revision, stateless):
    transaction_log, app = create_protected_app(stateless_http=stateless)
    async with serve_with_client(app, revision, "ada") as client:
        connection = await (client if stateless else await client.open_session()).start_call("save", then="wait")
        await await_with_timeout(transaction_log.began.wait())
        connection.close()
        await await_with_timeout(transaction_log.ended.wait())
    assert transaction_log.log == ["begin tx", "rollback tx"]


async def test_session_is_bound_to_its_user():
    transaction_log, app = create_protected_app()
    async with serve_with_client(app, LEGACY) as client:
        ada, grace = await client.open_session("ada"), await client.open_session("grace")
        grace.session = ada.session
        assert (await grace.send(build_call_message("save", revision=LEGACY))).status_code in (403, 404)
    assert transaction_log.log == []


class SdkPaymentApp:
    """`pay` elicits once and `pay_twice_confirmed` twice. Both then run `after_elicitation`."""

    def __init__(self, on_commit=None, redis_url=None, store=None, **sdk_options):
        self.transaction_log, self.after_elicitation = TransactionLog(), lambda: asyncio.sleep(0)
        transaction, second = (
            self.transaction_log.create_provider(on_commit=on_commit),
            self.transaction_log.create_provider("second"),
        )
        self.server = MCPServer("bank", **sdk_options)

        def confirm():
            return Elicit("Pay?", Confirmation)

        def confirm_again(first: Annotated[Confirmation, Resolve(confirm)]):
            return Elicit("Really?", Confirmation)

        @self.server.tool()
        async def pay(confirmation: Annotated[Confirmation, Resolve(confirm)]) -> str:
            await transaction.use(current_context())
            await second.use(current_context())
            await self.after_elicitation()
            return "paid"

        @self.server.tool()
        async def pay_twice_confirmed(confirmation: Annotated[Confirmation, Resolve(confirm_again)]) -> str:
            return await pay(confirmation)

        self.app = protect(
            self.server, providers=[transaction, second], url=URL, auth=StubVerifier(), redis_url=redis_url, store=store
        )

    @property
    def commit_count(self):
        return self.transaction_log.log.count("commit tx")


async def test_concurrent_and_repeated_replays_commit_once():
    bank, release = SdkPaymentApp(), asyncio.Event()
    bank.after_elicitation = release.wait
    async with serve_with_client(bank.app, token="ada") as client:
        input_required = await send_round_trip(client)
        copies = asyncio.as_completed([send_round_trip(client, input_required) for _ in range(5)])
        for _ in range(4):
            assert_already_ran(await await_with_timeout(next(copies)))
        release.set()
        assert get_text((await await_with_timeout(next(copies)))["result"]) == "paid"
        assert_already_ran(await send_round_trip(client, input_required))
        assert bank.commit_count == 1
        assert get_text((await send_round_trip(client, await send_round_trip(client)))["result"]) == "paid"


async def test_success_invalidates_every_request_state_of_the_call():
    bank, name = SdkPaymentApp(), "pay_twice_confirmed"
    async with serve_with_client(bank.app, token="ada") as client:
        first = await send_round_trip(client, name=name)
        second, second_copy = [await send_round_trip(client, first, name) for _ in range(2)]
        assert get_text((await send_round_trip(client, second, name))["result"]) == "paid"
        for previous in (first, second, second_copy):
            assert_already_ran(await send_round_trip(client, previous, name))
    assert bank.commit_count == 1


async def test_request_state_is_accepted_only_with_the_store_that_issued_it():
    security = RequestStateSecurity(keys=["k" * 32])
    issuer, other = [SdkPaymentApp(store=MemoryStore(), request_state_security=security) for _ in range(2)]
    async with serve_with_client(issuer.app, token="ada") as first, serve_with_client(other.app, token="ada") as second:
        input_required = await send_round_trip(first)
        assert get_text((await send_round_trip(first, input_required))["result"]) == "paid"
        assert_from_another_store(await send_round_trip(second, input_required), "request_state_security")
    assert (issuer.commit_count, other.commit_count) == (1, 0)


async def test_no_request_state_is_issued_before_the_store_has_been_reached():
    async with serve_with_client(SdkPaymentApp(store=UnreachableStore()).app, token="ada") as client:
        assert "cannot issue a requestState" in (await send_round_trip(client))["error"]["message"]


async def test_input_response_is_retryable_after_error_or_disconnect():
    bank = SdkPaymentApp()
    async with serve_with_client(bank.app, token="ada") as client:
        input_required = await send_round_trip(client)
        bank.after_elicitation = wait_forever
        _, connection = await client.start(build_round_trip_message(input_required))
        await await_with_timeout(bank.transaction_log.began.wait())
        connection.close()
        bank.after_elicitation = fail

        async def is_retry_admitted():
            return "result" in await send_round_trip(client, input_required)

        await wait_until(is_retry_admitted)
        bank.after_elicitation = lambda: asyncio.sleep(0)
        assert get_text((await send_round_trip(client, input_required))["result"]) == "paid"
    assert bank.commit_count == 1


async def test_input_response_is_not_retryable_after_partial_commit():
    bank = SdkPaymentApp(on_commit=fail)
    async with serve_with_client(bank.app, token="ada") as client:
        input_required = await send_round_trip(client)
        assert (await send_round_trip(client, input_required))["result"]["isError"]
        assert_already_ran(await send_round_trip(client, input_required))
    assert bank.transaction_log.log.count("commit second") == 1


async def test_request_state_is_bound_to_caller_and_expires_despite_longer_ttl(monkeypatch):
    bank = SdkPaymentApp(request_state_security=RequestStateSecurity.ephemeral(ttl=3600))
    async with serve_with_client(bank.app, token="ada") as client:
        input_required = await send_round_trip(client)
        assert (
            "another" in (await send_round_trip(await client.open_session("grace"), input_required))["error"]["message"]
        )
        monkeypatch.setattr("gatepost.protocol.request_state.STATE_LIFETIME", 0)
        assert "expired" in (await send_round_trip(client, input_required))["error"]["message"]
    assert bank.commit_count == 0


@pytest.mark.parametrize("own_state", ["step 1", None])
async def test_middleware_and_handlers_see_only_their_own_state(own_state):
    seen_states = []

    async def record_state(ctx, call_next):
        seen_states.append(ctx.params.get("requestState"))
        return await call_next(ctx)

    bank = SdkPaymentApp(middleware=[record_state])

    @bank.server.tool()
    async def ask(ctx: Context) -> str | types.InputRequiredResult:
        if ctx.input_responses:
            return str(ctx.request_state)
        params = types.ElicitRequestFormParams(message="Pay?", requested_schema={"type": "object", "properties": {}})
        return types.InputRequiredResult(
            input_requests={"q": types.ElicitRequest(params=params)}, request_state=own_state
        )

    async with serve_with_client(bank.app, token="ada") as client:
        input_required = await send_round_trip(client, name="ask")
        assert get_text((await send_round_trip(client, input_required, "ask"))["result"]) == str(own_state)
        assert_already_ran(await send_round_trip(client, input_required, "ask"))
    assert seen_states == [None, own_state]
