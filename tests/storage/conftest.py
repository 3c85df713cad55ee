import time
from functools import partial
from types import SimpleNamespace

import pytest
from redis.asyncio import Redis

from gatepost.storage.store import MemoryStore
from tests.storage.support import SECRET_KEY, open_storage, start_redis


@pytest.fixture
def clock(monkeypatch):
    """The time that the storage package reads. It stands still until a test changes `clock.now`."""
    clock = SimpleNamespace(now=time.time())
    module = SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now, sleep=time.sleep)
    for name in ("store", "sqlite_store", "claims", "session_store", "rate_counter"):
        monkeypatch.setattr(f"gatepost.storage.{name}.time", module)
    return clock


@pytest.fixture
async def redis_server(tmp_path):
    async with start_redis(tmp_path) as server, Redis.from_url(server.url, decode_responses=True) as server.client:
        yield server


@pytest.fixture(
    params=[
        "memory",
        "sqlite",
        pytest.param("redis", marks=pytest.mark.interop),
        pytest.param("redis_with_acl", marks=pytest.mark.interop),
    ]
)
async def backend(request, tmp_path, clock):
    """`open(**settings)` starts one more storage on the same data, and `advance_time(seconds)` ages that data."""

    async def advance_time(seconds):
        clock.now += seconds

    async def advance_redis_time(seconds):
        clock.now += seconds
        for key in await client.keys():
            if (remaining_milliseconds := await client.pttl(key)) >= 0:
                await client.pexpire(key, remaining_milliseconds - seconds * 1000)

    def describe_backend(store, advance_time):
        return SimpleNamespace(
            open=partial(open_storage, store=store, secret_keys=[SECRET_KEY]), advance_time=advance_time
        )

    if request.param == "memory":
        yield describe_backend(MemoryStore(), advance_time)
    elif request.param == "sqlite":
        yield describe_backend(f"sqlite:{tmp_path}/store.sqlite3", advance_time)
    else:
        async with start_redis(tmp_path) as server, Redis.from_url(server.url) as client:
            if request.param == "redis_with_acl":
                await client.execute_command("ACL", "SETUSER", "default", "-@scripting", "-info", "resetchannels")
            yield describe_backend(server.url, advance_redis_time)
