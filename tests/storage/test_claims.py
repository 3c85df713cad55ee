"""Claims on every backend, and on a store that fails."""

import asyncio
import shutil

import pytest

from gatepost.storage.claims import CLAIM_LIFETIME, ClaimResult
from gatepost.storage.store import MemoryStore
from tests.storage.support import KEY_PREFIX, acquire_claim, get_epoch_id, open_storage, wait_until
from tests.support import await_with_timeout, wait_forever

ACQUIRED, TAKEN = ClaimResult.ACQUIRED, ClaimResult.TAKEN
EPOCH_MISMATCH, UNAVAILABLE = ClaimResult.EPOCH_MISMATCH, ClaimResult.UNAVAILABLE
QUOTA_EXCEEDED = ClaimResult.QUOTA_EXCEEDED


async def test_one_of_several_concurrent_claims_succeeds(backend, clock):
    async with backend.open(secret_keys=[]) as first, backend.open(secret_keys=[]) as second:
        attempts = [acquire_claim(storage) for storage in [first, second] * 4]
        results = await asyncio.gather(*attempts)
    assert not first.has_memory_claims and (results.count(ACQUIRED), results.count(TAKEN)) == (1, 7)


async def test_claim_is_released_only_by_its_holder(backend, clock):
    async with backend.open() as first, backend.open() as second:
        assert await acquire_claim(first) is ACQUIRED
        assert await acquire_claim(second) is TAKEN
        await second.claims.release_claim("call")
        assert await acquire_claim(second) is TAKEN
        await first.claims.release_claim("call")
        assert await acquire_claim(second) is ACQUIRED


async def test_late_release_does_not_delete_a_later_claim(backend, clock):
    async with backend.open() as first, backend.open() as second:
        await acquire_claim(first)
        await backend.advance_time(CLAIM_LIFETIME + 1)
        assert await acquire_claim(second) is ACQUIRED
        await first.claims.release_claim("call")
        assert await acquire_claim(first) is TAKEN


async def test_state_from_a_newer_or_older_store_is_rejected(backend):
    async with (
        open_storage(store=MemoryStore()) as older,
        backend.open() as storage,
        open_storage(store=MemoryStore()) as newer,
    ):
        for issuer in (older, newer):
            assert await acquire_claim(storage, epoch_id=await get_epoch_id(issuer)) is EPOCH_MISMATCH
        assert await acquire_claim(storage) is ACQUIRED


async def test_claims_survive_a_server_restart(backend):
    async with backend.open() as storage:
        epoch_id = await get_epoch_id(storage)
        await acquire_claim(storage, "used")
    await backend.advance_time(10)
    async with backend.open() as storage:
        assert await acquire_claim(storage, "used", epoch_id=epoch_id) is TAKEN
        assert await acquire_claim(storage, "unused", epoch_id=epoch_id) is ACQUIRED


async def test_copy_of_a_sqlite_file_is_another_store(tmp_path):
    async with open_storage(store=f"sqlite:{tmp_path}/original") as original:
        shutil.copy(tmp_path / "original", tmp_path / "copy")
        async with open_storage(store=f"sqlite:{tmp_path}/copy") as copy:
            assert await acquire_claim(copy, epoch_id=await get_epoch_id(original)) is EPOCH_MISMATCH


async def test_caller_is_limited_to_its_share_until_claims_expire(backend, clock, monkeypatch):
    monkeypatch.setattr("gatepost.storage.claims.MAX_CLAIMS", 10)
    async with backend.open() as storage:

        async def acquire_claims(caller, count):
            return [await acquire_claim(storage, f"{caller}{i}", caller) for i in range(count)]

        assert await acquire_claims("eve", 9) == [ACQUIRED] * 8 + [QUOTA_EXCEEDED]
        assert await acquire_claims(None, 3) == [ACQUIRED] * 2 + [QUOTA_EXCEEDED]
        assert await acquire_claims("eve", 1) == [TAKEN]
        await backend.advance_time(CLAIM_LIFETIME + 1)
        assert await acquire_claims("eve", 8) == [ACQUIRED] * 8


async def test_default_claims_are_shared_by_the_servers_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, appauthor: tmp_path / name)
    async with open_storage("a") as first, open_storage("b") as second:
        assert first.has_memory_claims and await get_epoch_id(first) == await get_epoch_id(second)
        assert await acquire_claim(first, str(tmp_path), epoch_id="other") is EPOCH_MISMATCH
        assert await acquire_claim(first, str(tmp_path)) is ACQUIRED
        assert await acquire_claim(second, str(tmp_path)) is TAKEN
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_data_directory", [False, True])
async def test_workers_share_claims_through_sqlite(has_data_directory, tmp_path):
    settings = {"worker_directory": tmp_path / "workers", "data_directory": tmp_path if has_data_directory else None}
    async with open_storage(**settings) as first, open_storage(**settings) as second:
        assert "several workers and no redis_url" in first.message_bus.unavailable_reason
        assert await acquire_claim(first, epoch_id=await get_epoch_id(second)) is ACQUIRED
        assert await acquire_claim(second) is TAKEN
    expected_path = "store.sqlite3" if has_data_directory else "workers/claims.sqlite3"
    expected_paths = {tmp_path / expected_path, tmp_path / f"{expected_path}-journal"}
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == expected_paths


class UnreliableStore(MemoryStore):
    """Awaits `before_write` and `after_write`, if they are set."""

    before_write = after_write = None

    async def compare_and_set(self, *arguments):
        if self.before_write:
            await self.before_write()
        is_written = await super().compare_and_set(*arguments)
        if self.after_write:
            await self.after_write()
        return is_written


async def raise_error():
    raise ConnectionError("postgres://ada:s3cret@localhost")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr("gatepost.storage.claims.RETRY_INTERVAL", 0.001)
    return UnreliableStore()


async def wait_until_released(store):
    async def is_released():
        return await store.get(f"{KEY_PREFIX}claim:call") is None

    await wait_until(is_released)


async def test_release_is_retried_after_an_outage(store, caplog):
    async with open_storage(store=store) as storage:
        await acquire_claim(storage)
        store.before_write = raise_error
        await storage.claims.release_claim("call")
        for key in ("call", "other"):
            assert await acquire_claim(storage, key) is UNAVAILABLE
        store.before_write = None
        await wait_until_released(store)
        assert await acquire_claim(storage) is ACQUIRED
    assert len(caplog.records) == 1 and "ConnectionError" in caplog.text and "s3cret" not in caplog.text
    assert "in compare_and_set" in caplog.text and "in raise_error" in caplog.text


@pytest.mark.parametrize("failure", ["error", "timeout", "cancellation"])
async def test_unacknowledged_write_is_released(failure, store, monkeypatch):
    monkeypatch.setattr("gatepost.storage.claims.STORE_TIMEOUT", 0.01 if failure == "timeout" else 10)
    async with open_storage(store=store) as storage:
        store.after_write = raise_error if failure == "error" else wait_forever
        attempt = asyncio.create_task(acquire_claim(storage), eager_start=True)
        store.after_write = None
        assert await store.get(f"{KEY_PREFIX}claim:call")
        assert attempt.cancel() if failure == "cancellation" else await attempt is UNAVAILABLE
        await wait_until_released(store)
        assert await acquire_claim(storage) is ACQUIRED


async def test_epoch_starts_once_a_store_recovers_from_failing_at_startup(store):
    store.before_write = raise_error
    async with open_storage(store=store) as storage:
        assert await get_epoch_id(storage) is None
        store.before_write = None
        await wait_until(lambda: store.get(f"{KEY_PREFIX}claims-start:v1"))
        assert await acquire_claim(storage) is ACQUIRED


async def test_last_epoch_id_is_issued_during_an_outage(store):
    async with open_storage(store=store) as storage:
        epoch_id = await get_epoch_id(storage)
        store.get = lambda key: raise_error()
        assert epoch_id and await get_epoch_id(storage) == epoch_id


@pytest.mark.parametrize(
    ("method_name", "result", "expected_log"),
    [
        ("compare_and_set", None, "UnreliableStore.compare_and_set must return a bool, got NoneType"),
        ("compare_and_set", 0, "UnreliableStore.compare_and_set must return a bool, got int"),
        ("get", b"s3cret", "UnreliableStore.get must return a str or None, got bytes"),
    ],
)
async def test_result_of_the_wrong_type_is_a_logged_failure(method_name, result, expected_log, store, caplog):
    async with open_storage(store=store) as storage:
        setattr(store, method_name, lambda *arguments: asyncio.sleep(0, result))
        assert await acquire_claim(storage) is UNAVAILABLE
    assert expected_log in caplog.text and "s3cret" not in caplog.text


async def test_store_that_never_writes_does_not_block_the_loop(caplog):
    class ConflictingStore(MemoryStore):
        async def compare_and_set(self, *arguments):
            return False

    async with open_storage(store=ConflictingStore()) as storage:
        assert await get_epoch_id(storage) is None
    assert "compare_and_set returned False" in caplog.text


async def test_burst_does_not_delay_another_caller_and_its_timeouts_start_at_admission(store, monkeypatch):
    loop, gate = asyncio.get_running_loop(), asyncio.Event()
    async with open_storage(store=store) as storage:
        store.before_write = gate.wait
        burst = [asyncio.create_task(acquire_claim(storage, f"eve{i}", "eve"), eager_start=True) for i in range(200)]
        store.before_write = None
        assert await await_with_timeout(acquire_claim(storage)) is ACQUIRED
        assert not any(task.done() for task in burst)

        # A store that performs one write at a time, in 0.1 s. The whole burst takes four times `STORE_TIMEOUT`.
        lock, get_real_time, elapsed_times = asyncio.Lock(), loop.time, []

        async def write_slowly():
            async with lock:
                await asyncio.sleep(0)
                elapsed_times.append(0.1)

        monkeypatch.setattr(loop, "time", lambda: get_real_time() + sum(elapsed_times))
        store.before_write = write_slowly
        gate.set()
        assert await asyncio.gather(*burst) == [ACQUIRED] * 200


async def test_queue_in_front_of_an_unresponsive_store_fails_together(store, monkeypatch, caplog):
    monkeypatch.setattr("gatepost.storage.claims.STORE_TIMEOUT", 0.01)
    monkeypatch.setattr("gatepost.storage.claims.RETRY_INTERVAL", 3600)
    writes = []
    async with open_storage(store=store) as storage:
        epoch_id = await get_epoch_id(storage)
        store.before_write = lambda: writes.append(None) or wait_forever()
        results = await asyncio.gather(*(acquire_claim(storage, str(i), epoch_id=epoch_id) for i in range(200)))
        assert results == [UNAVAILABLE] * 200 and len(writes) < 50
        store.before_write = None
        assert await acquire_claim(storage, "199") is ACQUIRED
    assert "TimeoutError" in caplog.text and "in wait_forever" in caplog.text
