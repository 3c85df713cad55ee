"""What replicas share through a real Redis, and their behavior during an outage."""

import asyncio
import signal
import time

import pytest
from redis.asyncio.client import Pipeline

from gatepost.storage.claims import ClaimResult
from gatepost.storage.rate_counter import parse_rates
from gatepost.storage.store import StoreError
from tests.storage.support import (
    SECRET_KEY,
    acquire_claim,
    get_epoch_id,
    open_storage,
    run_script,
    start_redis,
    wait_until,
)
from tests.support import await_with_timeout

pytestmark = pytest.mark.interop

SESSION = ("issuer", "ada", "client", "session")
FORK_SCRIPT = """
storage = create_storage("shop", redis_url=sys.argv[1])
is_child = os.fork() == 0
signal.alarm(20)

async def exchange_messages():
    messages = asyncio.Queue()
    storage.message_bus.subscribe(("topic",), messages.put_nowait)
    async with contextlib.asynccontextmanager(storage.run)():
        await storage.message_bus.publish_remotely(("topic",), is_child)
        assert await messages.get() is not is_child
        await storage.message_bus.publish_remotely(("topic",), is_child)  # the other may have subscribed later

asyncio.run(exchange_messages())
sys.exit(0 if is_child else os.wait()[1] != 0)
"""


@pytest.fixture(autouse=True)
def shorten_health_check_interval(monkeypatch):
    monkeypatch.setattr("gatepost.storage.redis_connection.HEALTH_CHECK_INTERVAL", 0.05)


async def wait_for_log(caplog, text):
    async def is_logged():
        return text in caplog.text

    await wait_until(is_logged)


async def test_replicas_share_everything_without_scripts_or_info(redis_server, assert_no_warnings):
    await redis_server.client.execute_command("ACL", "SETUSER", "default", "-@scripting", "-info")
    settings = {"redis_url": redis_server.url, "secret_keys": [SECRET_KEY]}
    async with open_storage(**settings) as first, open_storage(**settings) as second:
        await first.store.compare_and_set("a", None, "x", None)
        assert await second.store.get("a") == "x"

        messages = asyncio.Queue()
        second.message_bus.subscribe(SESSION, messages.put_nowait)
        await second.message_bus.publish_remotely(SESSION, "not delivered to its sender")
        for message in ({"size": "small"}, "x" * 100_000):
            await first.message_bus.publish(SESSION, message)
            assert await await_with_timeout(messages.get()) == message

        await first.sessions.update_settings(SESSION, {"level": "error"})
        assert await second.sessions.get_settings(SESSION) == {"level": "error"}
        await second.sessions.update_settings(SESSION, {"level": None})
        assert await first.sessions.get_settings(SESSION) == {}

        [rate] = parse_rates("3/hour")
        results = [await storage.rate_counter.count_call(rate, "ada") for storage in [first, second] * 2]
        assert results == [0, 0, 0, pytest.approx(time.time() + 3600, abs=10)]


async def test_processes_that_fork_after_construction_receive_each_others_messages(redis_server):
    await run_script(FORK_SCRIPT, redis_server.url)


async def test_store_needs_a_secret_key(redis_server):
    async with open_storage(redis_url=redis_server.url) as storage:
        assert "GATEPOST_SECRET_KEY" in storage.store.unavailable_reason
        with pytest.raises(StoreError, match="needs secret_key"):
            await storage.store.compare_and_set("a", None, "x", None)


async def test_explicit_store_takes_precedence_over_redis_url(redis_server):
    async with open_storage(redis_url=redis_server.url, store=f"{redis_server.url}/1", secret_keys=[SECRET_KEY]) as s:
        assert await s.store.compare_and_set("a", None, "x", None)
        assert await acquire_claim(s) is ClaimResult.ACQUIRED
    assert await redis_server.client.keys() == []


async def test_flush_is_detected(redis_server):
    async with open_storage(redis_url=redis_server.url) as storage:
        epoch_id = await get_epoch_id(storage)
        await redis_server.client.flushall()
        assert await acquire_claim(storage, epoch_id=epoch_id) is ClaimResult.EPOCH_MISMATCH
        assert await acquire_claim(storage) is ClaimResult.ACQUIRED


@pytest.mark.parametrize("setting_name", ["redis_url", "store"])
async def test_outage_and_a_restart_from_a_snapshot(setting_name, redis_server, tmp_path, caplog):
    async with open_storage(**{setting_name: redis_server.url}, secret_keys=[SECRET_KEY]) as storage:
        [rate], epoch_id = parse_rates("1/hour"), await get_epoch_id(storage)
        await storage.store.compare_and_set("a", None, "x", None)
        await storage.sessions.update_settings(SESSION, {"level": "error"})
        await storage.rate_counter.count_call(rate, "ada")
        await redis_server.client.save()
        redis_server.process.kill()
        await redis_server.process.wait()
        await wait_for_log(caplog, "Redis is unavailable")

        with pytest.raises(StoreError, match="Redis is unavailable"):
            await storage.store.get("a")
        assert await acquire_claim(storage, epoch_id=epoch_id) is ClaimResult.UNAVAILABLE
        assert await storage.sessions.get_settings(SESSION) == {"level": "error"}
        assert await storage.rate_counter.count_call(rate, "ada") > 0
        assert bool(storage.message_bus.unavailable_reason) is (setting_name == "redis_url")

        async with start_redis(tmp_path, port=redis_server.port):
            await wait_for_log(caplog, "Redis is available again")
            assert storage.message_bus.unavailable_reason is None and await storage.store.get("a") == "x"
            assert await acquire_claim(storage, "new") is ClaimResult.ACQUIRED
            assert await acquire_claim(storage, epoch_id=epoch_id) is ClaimResult.EPOCH_MISMATCH


async def test_full_redis_rejects_claims(redis_server):
    async with open_storage(redis_url=redis_server.url) as storage:
        await redis_server.client.config_set("maxmemory", 1)
        assert await acquire_claim(storage) is ClaimResult.UNAVAILABLE


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
async def test_outage_inside_a_transaction_is_an_error_within_the_timeout(signal_number, redis_server, monkeypatch):
    start_transaction = Pipeline.multi

    def interrupt_redis(pipeline):
        redis_server.process.send_signal(signal_number)
        start_transaction(pipeline)

    async with open_storage(store=redis_server.url, secret_keys=[SECRET_KEY]) as storage:
        await storage.store.compare_and_set("a", None, "x", None)
        monkeypatch.setattr(Pipeline, "multi", interrupt_redis)
        started_at = time.monotonic()
        try:
            with pytest.raises(StoreError, match="Redis is unavailable"):
                await await_with_timeout(storage.store.compare_and_set("a", "x", "y", None), 4)
            assert time.monotonic() - started_at < 3
        finally:
            if signal_number == signal.SIGSTOP:
                redis_server.process.send_signal(signal.SIGCONT)
            else:
                await redis_server.process.wait()


async def test_rejected_credentials_fail_startup_without_the_password(tmp_path, caplog):
    async with start_redis(tmp_path, "--requirepass", "correct") as server:
        with pytest.raises(ValueError, match=r"store cannot be used.*user name or password") as raised:
            await open_storage(store=f"{server.url}?password=s3cret").__aenter__()
    assert "s3cret" not in f"{raised.value} {caplog.text}"
