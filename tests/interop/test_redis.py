"""Guarantees across replicas with a real Redis, and the Redis configurations that are rejected."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from mcp.server.request_state import RequestStateSecurity
from mcp.server.subscriptions import ToolsListChanged
from redis.asyncio import Redis

from gatepost import Server, ToolError
from tests.interop.test_replicas import start_cluster
from tests.support import (
    LEGACY,
    MODERN,
    URL,
    StubVerifier,
    await_with_timeout,
    find_free_port,
    get_text,
    read_line_containing,
    serve_with_client,
    start_process,
)
from tests.test_request_state import PaymentApp, assert_already_ran, build_round_trip_message, send_round_trip
from tests.test_sdk_server import SdkPaymentApp


@asynccontextmanager
async def start_redis(directory, *options, port=None):
    port = port or find_free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", directory, *options]
    async with start_process(*command) as child:
        await read_line_containing(child.stdout, "Ready to accept")
        yield f"redis://127.0.0.1:{port}"


async def test_request_state_is_single_use_across_replicas_and_redis_restarts(tmp_path):
    async with start_cluster(tmp_path) as replicas:
        clients = replicas.create_clients(MODERN)
        input_required = await send_round_trip(clients[0], name="ask")
        replies = await asyncio.gather(*(send_round_trip(client, input_required, "ask") for client in clients * 4))
        assert [get_text(reply["result"]) for reply in replies if "result" in reply] == ["accept"]
        assert_already_ran(await send_round_trip(clients[1], input_required, "ask"))

        input_required = await send_round_trip(clients[0], name="ask")
        replicas.redis.kill()
        await replicas.wait_for_log("Redis is unavailable")
        assert "did not run" in (await send_round_trip(clients[2], input_required, "ask"))["error"]["message"]
        await replicas.start_redis()
        await replicas.wait_for_log("Redis is available again")
        assert "before a restart" in (await send_round_trip(clients[2], input_required, "ask"))["error"]["message"]
        assert "result" in await send_round_trip(clients[1], await send_round_trip(clients[0], name="ask"), "ask")


async def send_until_available(client, input_required):
    async with asyncio.timeout(15):
        while (response := await client.send(build_round_trip_message(input_required))).status_code == 503:
            await asyncio.sleep(0.1)
    return response.json()


async def test_restart_from_older_snapshot_does_not_allow_replay(tmp_path):
    url = f"redis://127.0.0.1:{(port := find_free_port())}"
    banks = [PaymentApp(server_options={"redis_url": url, "secret_key": "k" * 32}) for _ in range(2)]
    async with AsyncExitStack() as first_redis:
        await first_redis.enter_async_context(start_redis(tmp_path, port=port))
        async with (
            serve_with_client(banks[0].server, token="ada") as first,
            serve_with_client(banks[1].server, token="ada") as second,
        ):
            async with Redis.from_url(url) as redis:
                await redis.save()
            input_required = await send_round_trip(first)
            assert get_text((await send_round_trip(first, input_required))["result"]) == "paid"
            await first_redis.aclose()
            async with start_redis(tmp_path, port=port):
                assert "before a restart" in (await send_until_available(second, input_required))["error"]["message"]
    assert banks[1].commit_count == 0


async def test_rollback_during_redis_outage_can_be_retried(tmp_path):
    async with start_redis(tmp_path) as url, Redis.from_url(url) as redis:
        await redis.execute_command("ACL", "SETUSER", "default", "-@scripting")
        bank = PaymentApp(server_options={"redis_url": url})

        async def fail_during_outage():
            await redis.client_pause(1500)
            raise ToolError("The card was declined")

        original_callback, bank.after_elicitation = bank.after_elicitation, fail_during_outage
        async with serve_with_client(bank.server, token="ada") as client:
            input_required = await send_round_trip(client)
            assert (await send_round_trip(client, input_required))["result"]["isError"]
            bank.after_elicitation = original_callback
            assert get_text((await send_until_available(client, input_required))["result"]) == "paid"


async def test_large_client_responses_do_not_disconnect_subscribers(tmp_path, caplog):
    client_response = {"jsonrpc": "2.0", "id": "unissued", "result": {"text": "x" * 2_000_000}}
    async with start_redis(tmp_path, "--client-output-buffer-limit", "pubsub 8mb 0 0") as url:
        async with serve_with_client(Server("s", url=URL, auth=StubVerifier(), redis_url=url), LEGACY, "eve") as client:
            client.session = "unissued"
            responses = await asyncio.gather(*(client.send(client_response) for _ in range(16)))
        assert {response.status_code for response in responses} == {202}
        assert "Redis is unavailable" not in caplog.text


async def test_protect_stores_claims_in_redis(tmp_path):
    async with start_redis(tmp_path) as url, Redis.from_url(url) as redis:
        banks = [
            SdkPaymentApp(redis_url=url, request_state_security=RequestStateSecurity(keys=["k" * 32])) for _ in range(2)
        ]
        async with (
            serve_with_client(banks[0].app, token="ada") as first,
            serve_with_client(banks[1].app, token="ada") as second,
        ):
            input_required = await send_round_trip(first)
            assert get_text((await send_round_trip(second, input_required))["result"]) == "paid"
            assert_already_ran(await send_round_trip(first, input_required))
        assert len(await redis.keys("*:claim:*")) == 1


async def test_session_has_one_active_stream_across_replicas(tmp_path):
    async with start_redis(tmp_path) as url:
        servers = [Server("s", url=URL, auth=StubVerifier(), subscriptions=True, redis_url=url) for _ in range(2)]
        async with (
            serve_with_client(servers[0], LEGACY, "ada") as first,
            serve_with_client(servers[1], LEGACY, "ada") as second,
        ):
            first.session = second.session = (await first.open_session()).session
            async with first.stream() as old_stream, second.stream() as new_stream:
                assert await await_with_timeout(anext(old_stream, "ended")) == "ended"
                await servers[0].publish(ToolsListChanged())
                assert (await await_with_timeout(anext(new_stream)))["method"] == "notifications/tools/list_changed"


async def test_unissued_session_ids_do_not_fill_redis(tmp_path, monkeypatch):
    monkeypatch.setattr("gatepost.storage.session_store.MAX_STORE_SIZE", 20_000)
    async with start_redis(tmp_path) as url, Redis.from_url(url) as redis:
        async with serve_with_client(Server("s", url=URL, auth=StubVerifier(), redis_url=url), LEGACY, "eve") as client:
            for index in range(100):
                client.session = f"unissued{index}"
                await client.get_result("logging/setLevel", {"level": "error"})
                await client.http.delete(client.url, headers=client.headers({}, {"mcp-session-id": f"other{index}"}))
        assert 0 < len(await redis.keys("*:session:*")) < 25


@pytest.mark.parametrize(
    ("options", "suffix", "expected_error"),
    [
        (["--cluster-enabled", "yes"], "", "Redis Cluster"),
        (["--cluster-enabled", "yes"], "/1", "cluster mode"),
        (["--requirepass", "secret"], "?password=wrong", "user name or password"),
        (["--requirepass", "secret"], "", "user name or password"),
        ([], "/99", "out of range"),
    ],
)
async def test_unsupported_redis_configuration_fails_at_startup(options, suffix, expected_error, tmp_path):
    async with start_redis(tmp_path, *options) as url:
        with pytest.raises(ValueError, match=expected_error):
            await await_with_timeout(Server("s", redis_url=url + suffix).__aenter__())
