"""A `requestState` is valid for one successful call, and a multi-round-trip request is charged once."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel

from gatepost import CancelSignal, Context, Server, ToolError, tool
from gatepost.app.server import get_server_core
from gatepost.app.worker_group import WorkerGroup
from gatepost.gateway import Upstream
from gatepost.storage.store import MemoryStore, StoreError
from gatepost.testing import connect
from tests.gateway.upstreams import create_gateway
from tests.support import (
    GATEPOST,
    ROOT,
    URL,
    RawClient,
    StubVerifier,
    TransactionLog,
    await_with_timeout,
    build_call_message,
    create_http_client,
    create_listener,
    find_free_port,
    get_text,
    read_line_containing,
    serve_app,
    serve_with_client,
    start_process,
    wait_forever,
)
from tests.test_elicitation import ACCEPT_RESPONSE, ELICITATION_CAPABILITY, build_elicitation_options


class Confirmation(BaseModel):
    sure: bool


class PaymentApp:
    """`pay` elicits `elicitation_count` times, then runs `after_elicitation`."""

    def __init__(self, elicitation_count=1, on_commit=None, uses_second_provider=False, server_options=None, **options):
        self.transaction_log, self.after_elicitation = TransactionLog(), lambda: asyncio.sleep(0)
        transaction, second = (
            self.transaction_log.create_provider(on_commit=on_commit),
            self.transaction_log.create_provider("second"),
        )

        @tool(**options)
        async def pay(ctx: Context) -> str:
            for index in range(elicitation_count):
                await ctx.elicit("Pay 100?", Confirmation, key=f"elicitation{index}")
            await transaction.use(ctx)
            if uses_second_provider:
                await second.use(ctx)
            await self.after_elicitation()
            return "paid"

        settings = {"url": URL, "auth": StubVerifier(), **(server_options or {})}
        self.server = Server("bank", tools=[pay], providers=[transaction, second], **settings)

    @property
    def commit_count(self):
        return self.transaction_log.log.count("commit tx")


def build_round_trip_message(previous=None, name="pay"):
    body = build_call_message(name, capabilities=ELICITATION_CAPABILITY)
    if previous is not None:
        input_responses = dict.fromkeys(previous["result"]["inputRequests"], ACCEPT_RESPONSE)
        body["params"] |= {"requestState": previous["result"]["requestState"], "inputResponses": input_responses}
    return body


async def send_round_trip(client, previous=None, name="pay"):
    return (await client.send(build_round_trip_message(previous, name))).json()


def assert_already_ran(reply):
    assert reply["error"]["code"] == -32602 and "already used: the call already ran" in reply["error"]["message"]


def assert_from_another_store(reply, key_setting_name="GATEPOST_SECRET_KEY"):
    assert reply["error"]["code"] == -32602
    for text in ("another store", "before a restart", key_setting_name, "GATEPOST_REDIS_URL or GATEPOST_STORE"):
        assert text in reply["error"]["message"]


async def fail():
    raise ToolError("The card was declined")


async def test_replayed_input_response_commits_once():
    bank = PaymentApp()
    async with serve_with_client(bank.server, token="ada") as client:
        input_required = await send_round_trip(client)
        assert get_text((await send_round_trip(client, input_required))["result"]) == "paid"
        for _ in range(4):
            assert_already_ran(await send_round_trip(client, input_required))
        assert bank.commit_count == 1
        assert get_text((await send_round_trip(client, await send_round_trip(client)))["result"]) == "paid"


async def test_concurrent_replays_commit_once():
    bank, release = PaymentApp(), asyncio.Event()
    bank.after_elicitation = release.wait
    async with serve_with_client(bank.server, token="ada") as client:
        input_required = await send_round_trip(client)
        copies = asyncio.as_completed([send_round_trip(client, input_required) for _ in range(5)])
        for _ in range(4):
            assert_already_ran(await await_with_timeout(next(copies)))
        release.set()
        assert get_text((await await_with_timeout(next(copies)))["result"]) == "paid"
    assert bank.commit_count == 1


async def test_success_invalidates_every_request_state_of_the_call():
    bank = PaymentApp(elicitation_count=2)
    async with serve_with_client(bank.server, token="ada") as client:
        first = await send_round_trip(client)
        second, fork = await send_round_trip(client, first), await send_round_trip(client, first)
        assert get_text((await send_round_trip(client, second))["result"]) == "paid"
        for input_required in (first, second, fork):
            assert_already_ran(await send_round_trip(client, input_required))
    assert bank.commit_count == 1


@pytest.mark.parametrize("failure", ["error", "disconnect", "commit"])
async def test_rolled_back_call_can_be_retried(failure):
    commits = iter([fail if failure == "commit" else lambda: asyncio.sleep(0), lambda: asyncio.sleep(0)])
    bank = PaymentApp(on_commit=(lambda: next(commits)()))
    succeed = bank.after_elicitation
    bank.after_elicitation = {"error": fail, "disconnect": wait_forever, "commit": succeed}[failure]
    async with serve_with_client(bank.server, token="ada") as client:
        input_required = await send_round_trip(client)
        if failure == "disconnect":
            _, writer = await client.start(build_round_trip_message(input_required))
            await await_with_timeout(bank.transaction_log.began.wait())
            writer.close()
            await await_with_timeout(bank.transaction_log.ended.wait())
        else:
            assert (await send_round_trip(client, input_required))["result"]["isError"]
        bank.after_elicitation = succeed
        assert get_text((await send_round_trip(client, input_required))["result"]) == "paid"
        assert_already_ran(await send_round_trip(client, input_required))
    assert bank.commit_count == 1


async def test_partially_committed_call_cannot_be_retried():
    bank = PaymentApp(on_commit=fail, uses_second_provider=True)
    async with serve_with_client(bank.server, token="ada") as client:
        input_required = await send_round_trip(client)
        assert (await send_round_trip(client, input_required))["result"]["isError"]
        assert_already_ran(await send_round_trip(client, input_required))
    assert bank.transaction_log.log.count("commit second") == 1


async def test_restart_does_not_allow_replay():
    async def send_to_new_process(previous):
        command = [*GATEPOST, "serve", "tests.replica", "--port", 0]
        async with (
            start_process(*command, cwd=ROOT, env={"GATEPOST_SECRET_KEY": "k" * 32}) as child,
            create_http_client() as http,
        ):
            client = RawClient(
                http, (await read_line_containing(child.stdout, "listening on")).split()[-1] + "/mcp", token="ada"
            )
            input_required = previous or await send_round_trip(client, name="ask")
            return input_required, await send_round_trip(client, input_required, "ask")

    input_required, reply = await send_to_new_process(None)
    assert get_text(reply["result"]) == "accept"
    assert "before a restart" in (await send_to_new_process(input_required))[1]["error"]["message"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_multi_round_trip_request_is_charged_once(mode):
    bank = PaymentApp(elicitation_count=3, rate_limit="1/hour")
    async with connect(bank.server, "ada", mode=mode, **build_elicitation_options({"sure": True})) as client:
        assert (await client.call_tool("pay")).content[0].text == "paid"


async def test_retries_are_rate_limited_after_three_uncharged_ones():
    bank = PaymentApp(rate_limit="1/hour")
    bank.after_elicitation = fail
    async with serve_with_client(bank.server, token="ada") as client:
        input_required = await send_round_trip(client)
        assert [(await client.send(build_round_trip_message(input_required))).status_code for _ in range(6)] == [
            200
        ] * 4 + [429] * 2


async def test_retry_with_different_input_responses_is_charged():
    bank = PaymentApp(rate_limit="2/hour")
    bank.after_elicitation = fail
    async with serve_with_client(bank.server, token="ada") as client:
        body, statuses = build_round_trip_message(await send_round_trip(client)), []
        for pin in (1, 2, 3, 3, 1):
            body["params"]["inputResponses"] = {
                "elicitation0": {"action": "accept", "content": {"sure": True, "pin": pin}}
            }
            statuses.append((await client.send(body)).status_code)
    assert statuses == [200, 200, 429, 429, 200]


async def test_retry_without_requested_input_responses_is_charged():
    async with serve_with_client(PaymentApp(rate_limit="1/hour").server, token="ada") as client:
        body = build_round_trip_message(await send_round_trip(client))
        body["params"]["inputResponses"] = {"unsolicited": ACCEPT_RESPONSE}
        assert (await client.send(body)).status_code == 429


async def test_uncharged_retries_are_shared_across_round_trips():
    async with serve_with_client(PaymentApp(elicitation_count=3, rate_limit="1/hour").server, token="ada") as client:
        first = await send_round_trip(client)
        forks = [await send_round_trip(client, first) for _ in range(4)]
        assert [(await client.send(build_round_trip_message(forks[0]))).status_code for _ in range(2)] == [200, 429]


async def test_interrupted_call_without_rollback_cannot_be_retried():
    payments = []

    @tool(timeout=0.05)
    async def pay(ctx: Context) -> str:
        await ctx.elicit("Pay 100?", Confirmation)
        payments.append(100)
        return await wait_forever()

    async with serve_with_client(Server("bank", tools=[pay])) as client:
        input_required = await send_round_trip(client)
        assert "timed out" in get_text((await send_round_trip(client, input_required))["result"])
        assert_already_ran(await send_round_trip(client, input_required))
    assert payments == [100]


async def test_replicas_without_redis_reject_each_others_request_state():
    command, options = [*GATEPOST, "serve", "tests.replica", "--port", 0], {"env": {"GATEPOST_SECRET_KEY": "k" * 32}}
    async with (
        start_process(*command, cwd=ROOT, **options) as first,
        start_process(*command, cwd=ROOT, **options) as second,
        create_http_client() as http,
    ):
        origins = [(await read_line_containing(child.stdout, "listening on")).split()[-1] for child in (first, second)]
        clients = [RawClient(http, origin + "/mcp", token="ada") for origin in origins]
        input_required = await send_round_trip(clients[0], name="ask")
        assert "GATEPOST_REDIS_URL" in (await send_round_trip(clients[1], input_required, "ask"))["error"]["message"]
        assert get_text((await send_round_trip(clients[0], input_required, "ask"))["result"]) == "accept"


def create_local_bank(**settings):
    return PaymentApp(server_options={"url": None, "auth": None, **settings})


async def handle_round_trip(bank, previous=None, **options):
    return await bank.server.handle(build_round_trip_message(previous), **options)


async def test_request_state_is_accepted_only_with_the_store_that_issued_it(tmp_path):
    stores = [{}, {"store": f"sqlite:{tmp_path}/a"}, {"data_directory": tmp_path}, {"store": MemoryStore()}, {}, {}]
    banks = [create_local_bank(secret_key="k" * 32, **settings) for settings in stores]
    for index in (-1, -2):  # one worker from each of two `gatepost serve --workers` commands
        get_server_core(banks[index].server).join_worker_group(WorkerGroup("g" * 32, tmp_path / str(index)))
    async with AsyncExitStack() as stack:
        for bank in banks:
            await stack.enter_async_context(bank.server)
        for issuer in banks:
            input_required = await handle_round_trip(issuer)
            assert get_text((await handle_round_trip(issuer, input_required))["result"]) == "paid"
            for bank in banks:
                if bank is not issuer:
                    assert_from_another_store(await handle_round_trip(bank, input_required))
    assert [bank.commit_count for bank in banks] == [1] * len(banks)


async def test_unstarted_server_accepts_its_first_request_state(tmp_path):
    bank = create_local_bank(store=f"sqlite:{tmp_path}/store.sqlite3")
    assert get_text((await handle_round_trip(bank, await handle_round_trip(bank)))["result"]) == "paid"


async def test_data_directory_keeps_used_states_across_a_restart(tmp_path):
    async with (bank := create_local_bank(secret_key="k" * 32, data_directory=tmp_path)).server:
        used, unused = await handle_round_trip(bank), await handle_round_trip(bank)
        await handle_round_trip(bank, used)
    assert (tmp_path / "store.sqlite3").exists()
    async with (bank := create_local_bank(secret_key="k" * 32, data_directory=tmp_path)).server:
        assert_already_ran(await handle_round_trip(bank, used))
        assert get_text((await handle_round_trip(bank, unused))["result"]) == "paid"


async def test_unusable_data_directory_stops_the_start(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Check data_directory"):
        await Server("s", data_directory=file).__aenter__()


@pytest.mark.parametrize("has_store", [False, True])
async def test_missing_common_key_is_named_and_a_store_only_if_it_is_missing_too(has_store):
    settings = {"store": MemoryStore()} if has_store else {}
    reply = await handle_round_trip(
        create_local_bank(**settings), await handle_round_trip(create_local_bank(**settings))
    )
    message = reply["error"]["message"]
    assert "GATEPOST_SECRET_KEY" in message and "before a restart" in message
    assert ("GATEPOST_REDIS_URL or GATEPOST_STORE" in message, "REDIS" in message) == (not has_store, not has_store)


class UnreachableStore(MemoryStore):
    async def get(self, key):
        raise ConnectionError


async def test_no_request_state_is_issued_before_the_store_has_been_reached():
    async with serve_with_client(create_local_bank(store=UnreachableStore()).server) as client:
        response = await client.send(build_round_trip_message())
    assert response.status_code == 503 and "cannot issue a requestState" in response.text


async def test_exhausted_quota_reports_when_a_used_state_expires(monkeypatch):
    monkeypatch.setattr("gatepost.storage.claims.MAX_CLAIMS", 1)
    async with serve_with_client(create_local_bank().server) as client:
        await send_round_trip(client, await send_round_trip(client))
        response = await client.send(build_round_trip_message(await send_round_trip(client)))
    assert response.status_code == 503 and 600 < (seconds := int(response.headers["retry-after"])) <= 660
    assert "quota" in response.text and f"expires in {seconds} s" in response.text


async def test_call_that_is_cancelled_while_it_waits_for_the_store_can_be_retried():
    signal = CancelSignal()

    class CancellingStore(MemoryStore):
        async def compare_and_set(self, key, *arguments):
            if ":claim:" in key:
                signal.cancel("The client disconnected")
                await asyncio.sleep(0)
            return await super().compare_and_set(key, *arguments)

    bank = create_local_bank(store=CancellingStore())
    input_required = await handle_round_trip(bank)
    assert await handle_round_trip(bank, input_required, signal=signal) is None
    assert get_text((await handle_round_trip(bank, input_required))["result"]) == "paid"


async def test_worker_group_applies_only_to_the_server_that_joined_it(tmp_path):
    get_server_core((served_bank := create_local_bank()).server).join_worker_group(WorkerGroup("g" * 32, tmp_path))
    for bank, expected_text in ((served_bank, "several workers and no redis_url"), (create_local_bank(), "paid")):
        async with connect(bank.server, mode="legacy", **build_elicitation_options({"sure": True})) as client:
            assert expected_text in (await client.call_tool("pay")).content[0].text


@pytest.mark.parametrize("outcome", ["success", "error", "timeout", "unreachable"])
async def test_relayed_input_response_is_resent_only_if_the_call_had_no_effect(outcome):
    bank, port = PaymentApp(), find_free_port()
    succeed, upstream_stack = bank.after_elicitation, AsyncExitStack()
    bank.after_elicitation = {"error": fail, "timeout": wait_forever}.get(outcome, succeed)
    upstream = Upstream("up", url=f"http://127.0.0.1:{port}/mcp", headers={"authorization": "Bearer x"}, timeout=1)
    async with upstream_stack:
        await upstream_stack.enter_async_context(serve_app(bank.server, create_listener(port)))
        async with serve_with_client(create_gateway(upstream), token="ada") as client:
            input_required = await send_round_trip(client, name="up_pay")
            if outcome == "unreachable":
                await upstream_stack.aclose()
            assert (await send_round_trip(client, input_required, "up_pay"))["result"]["isError"] == (
                outcome != "success"
            )
            if outcome == "unreachable":
                await upstream_stack.enter_async_context(serve_app(bank.server, create_listener(port)))
            bank.after_elicitation = succeed
            if outcome in ("error", "unreachable"):
                assert get_text((await send_round_trip(client, input_required, "up_pay"))["result"]) == "paid"
            assert_already_ran(await send_round_trip(client, input_required, "up_pay"))
    assert bank.commit_count == (outcome != "timeout")
