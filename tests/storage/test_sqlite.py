"""The SQLite store: its files, its generated key, other processes and the event loop."""

import asyncio
import re
import shutil
import sqlite3
import sys
from contextlib import AsyncExitStack, closing

import pytest

from gatepost.storage.backends import create_storage
from gatepost.storage.sqlite_store import SqliteStore
from gatepost.storage.store import StoreError, UnreadableRecordError
from tests.storage.support import SCRIPT_PRELUDE, SECRET_KEY, open_storage, run_script, wait_until
from tests.support import ROOT, await_with_timeout, read_line_containing, start_process

INCREMENT_SCRIPT = """
async def increment_counter(store):
    for _ in range(30):
        count = await store.get("count")
        while not await store.compare_and_set("count", count, str(int(count or 0) + 1), None):
            count = await store.get("count")

store = create_storage("shop", data_directory=pathlib.Path(sys.argv[1])).store
print("ready", flush=True)
input()
asyncio.run(increment_counter(store))
"""

FORK_SCRIPT = """
storage, memory_storage = create_storage("shop", data_directory=pathlib.Path(sys.argv[1])), create_storage("shop")

async def claim_keys(*keys):
    async with contextlib.asynccontextmanager(storage.run)():
        results = [await storage.claims.acquire_claim(key, "ada", epoch_id) for key in keys]
    results.append(await memory_storage.claims.acquire_claim("call", "ada", memory_epoch_id))
    print(*(result.name for result in results), flush=True)

epoch_id, memory_epoch_id = (asyncio.run(item.claims.get_epoch_id("ada")) for item in (storage, memory_storage))
sender_id, is_writing = storage.message_bus.sender_id, threading.Event()

# Forks while the store's thread is inside a transaction.
backend = storage.claims._store
backend._connection.set_trace_callback(lambda statement: statement == "COMMIT" and is_writing.set())
writer = threading.Thread(target=asyncio.run, args=[backend.compare_and_set("a", None, "x", None)])
writer.start()
is_writing.wait()
if os.fork() == 0:
    signal.alarm(20)
    assert storage.message_bus.sender_id != sender_id
    asyncio.run(claim_keys("first"))
else:
    assert os.wait()[1] == 0
    asyncio.run(claim_keys("first", "second"))
"""

ATEXIT_SCRIPT = """
import atexit

storage, loop = create_storage("shop", data_directory=pathlib.Path(sys.argv[1])), asyncio.new_event_loop()
lifespan = storage.run()
loop.run_until_complete(anext(lifespan))

async def stop_storage():
    print((await storage.claims.acquire_claim("call", "ada", await storage.claims.get_epoch_id("ada"))).name)
    await anext(lifespan, None)

atexit.register(lambda: loop.run_until_complete(stop_storage()))
"""


def create_store(data_directory, **settings):
    return create_storage("shop", data_directory=data_directory, **settings).store


async def test_processes_that_start_together_share_one_key_and_lose_no_write(tmp_path):
    command = [sys.executable, "-c", SCRIPT_PRELUDE + INCREMENT_SCRIPT, tmp_path / "data"]
    async with AsyncExitStack() as stack:
        processes = [await stack.enter_async_context(start_process(*command, cwd=ROOT)) for _ in range(3)]
        for process in processes:
            await read_line_containing(process.stdout, "ready")
        outputs = await await_with_timeout(asyncio.gather(*(process.communicate(b"\n") for process in processes)), 60)
    assert outputs == [(b"", b"")] * 3
    assert await create_store(tmp_path / "data").get("count") == "90"


async def test_forked_child_shares_the_file_but_not_the_claims_in_memory(tmp_path):
    child_output, parent_output = (await run_script(FORK_SCRIPT, tmp_path)).splitlines()
    assert (child_output, parent_output) == ("ACQUIRED EPOCH_MISMATCH", "TAKEN ACQUIRED ACQUIRED")


async def test_store_works_and_stops_in_an_atexit_handler(tmp_path):
    assert await run_script(ATEXIT_SCRIPT, tmp_path) == "ACQUIRED\n"


async def test_deleting_the_files_beside_the_database_does_not_split_it(tmp_path):
    await (store := SqliteStore(tmp_path / "db")).compare_and_set("a", None, "x", None)
    for path in tmp_path.glob("db-*"):
        path.unlink()
    assert await store.compare_and_set("b", None, "x", None)
    # In another process, since the connections of one process share their locks.
    script = f"""
from gatepost.storage.sqlite_store import SqliteStore
store = SqliteStore(pathlib.Path({str(store.path)!r}))
print([asyncio.run(store.compare_and_set(key, None, "y", None)) for key in "abc"])
"""
    assert await run_script(script) == "[False, False, True]\n"
    assert not await store.compare_and_set("c", None, "x", None)


async def test_fsync_is_skipped_only_for_the_workers_temporary_file(tmp_path, monkeypatch):
    modes, connect = [], sqlite3.connect

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda statement: modes.extend(re.findall(r"synchronous = (\w+)", statement)))
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    async with open_storage(worker_directory=tmp_path), open_storage(data_directory=tmp_path):
        assert modes == ["OFF", "FULL"]


async def test_concurrent_key_generation_gives_one_key(tmp_path):
    keys = await asyncio.gather(*(SqliteStore(tmp_path / "db").load_secret_key() for _ in range(8)))
    assert len(set(keys)) == 1 and [path.name for path in tmp_path.iterdir()] == ["db.key"]


async def test_first_write_creates_private_files(tmp_path):
    store = create_store(directory := tmp_path / "data")
    assert await store.get("a") is None and not await store.compare_and_set("a", "x", "y", None)
    assert not directory.exists()
    await store.compare_and_set("a", None, "refresh token", None)
    assert directory.stat().st_mode & 0o777 == 0o700
    modes = {path.name: path.stat().st_mode & 0o777 for path in directory.iterdir()}
    assert modes == {f"store.sqlite3{suffix}": 0o600 for suffix in ("", "-journal", ".key")}
    assert not any(b"refresh token" in path.read_bytes() for path in directory.iterdir())


async def test_default_is_the_user_data_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, appauthor: tmp_path / name)
    await create_store(None, secret_keys=[SECRET_KEY]).compare_and_set("a", None, "x", None)
    assert (tmp_path / "gatepost/store.sqlite3").exists() and not list(tmp_path.rglob("*.key"))


async def test_generated_key_can_be_moved_into_secret_key(tmp_path):
    await create_store(tmp_path).compare_and_set("a", None, "x", None)
    with pytest.raises(UnreadableRecordError):
        await create_store(tmp_path, secret_keys=[SECRET_KEY]).get("a")
    generated_key = (tmp_path / "store.sqlite3.key").read_text()
    assert await create_store(tmp_path, secret_keys=[SECRET_KEY, generated_key]).get("a") == "x"


async def test_truncated_or_missing_key_file_is_an_error(tmp_path):
    await (store := create_store(tmp_path)).compare_and_set("a", None, "x", None)
    (key_path := tmp_path / "store.sqlite3.key").write_text("")
    with pytest.raises(StoreError, match="at least 32 characters"):
        await store.get("a")
    key_path.unlink()
    with pytest.raises(UnreadableRecordError, match="cannot be decrypted"):
        await store.get("a")


async def test_processes_still_share_data_after_the_directory_is_deleted(tmp_path):
    await (old_store := create_store(tmp_path / "data")).compare_and_set("a", None, "x", None)
    shutil.rmtree(tmp_path / "data")
    await (new_store := create_store(tmp_path / "data")).compare_and_set("a", None, "y", None)
    assert await old_store.compare_and_set("a", "y", "z", None)
    assert await new_store.get("a") == "z"


async def test_unusable_path_names_the_cause(tmp_path):
    (file := tmp_path / "file").write_text("not a database" * 100)
    with pytest.raises(StoreError, match=r"Not a directory.*data_directory"):
        await create_store(file).compare_and_set("a", None, "x", None)
    with pytest.raises(StoreError, match="file is not a database"):
        await open_storage(store=f"sqlite:{file}").__aenter__()


async def test_write_purges_expired_rows(tmp_path, clock):
    store = SqliteStore(tmp_path / "db")
    for key, ttl in {"expired": 10, "live": 11, "permanent": None}.items():
        await store.compare_and_set(key, None, "x", ttl)
    clock.now += 10
    await store.compare_and_set("new", None, "x", None)
    with closing(sqlite3.connect(store.path)) as connection:
        assert {key for (key,) in connection.execute("SELECT key FROM records")} == {"live", "permanent", "new"}


async def test_locked_database_blocks_no_reader_and_a_cancelled_write_is_atomic(tmp_path):
    store, statements = SqliteStore(tmp_path / "db"), []
    await store.compare_and_set("a", None, "x", None)
    store._connection.set_trace_callback(statements.append)

    async def has_started():
        return bool(statements)

    with closing(sqlite3.connect(store.path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        running_write = asyncio.create_task(store.compare_and_set("a", "x", "y", None))
        queued_write = asyncio.create_task(store.compare_and_set("a", "y", "z", None))
        await wait_until(has_started)
        assert await SqliteStore(store.path).get("a") == "x"
        running_write.cancel()
        queued_write.cancel()
        await asyncio.wait([running_write, queued_write])
    assert await store.compare_and_set("a", "y", None, None)


async def test_busy_timeout_ends_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr("gatepost.storage.sqlite_store.BUSY_TIMEOUT", 0.01)
    await (store := SqliteStore(tmp_path / "db")).compare_and_set("a", None, "x", None)
    with closing(sqlite3.connect(store.path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="database is locked"):
            await store.compare_and_set("a", "x", "y", None)
    assert await store.compare_and_set("a", "x", "y", None)


async def test_default_executor_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(asyncio.get_running_loop(), "run_in_executor", None)
    assert await create_store(tmp_path).compare_and_set("a", None, "x", None)
