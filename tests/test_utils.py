"""The shared mechanisms whose concurrency rules no single feature exercises."""

import asyncio

import pytest

from gatepost.utils.cache import BoundedCache
from gatepost.utils.single_flight import SingleFlight
from tests.support import wait_forever


def test_cache_without_owners_evicts_least_recently_used():
    cache = BoundedCache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1
    assert cache.put("c", 3) == ["b"]
    assert [key for _, key, _ in cache] == ["a", "c"]


async def test_single_flight_survives_a_cancelled_caller():
    flight, release, runs = SingleFlight(), asyncio.Event(), []

    async def fetch():
        runs.append(None)
        await release.wait()
        return len(runs)

    first, second = (asyncio.create_task(flight.run("key", fetch), eager_start=True) for _ in range(2))
    first.cancel()
    with pytest.raises(asyncio.CancelledError):
        await first
    release.set()
    assert await second == 1
    assert await flight.run("key", fetch) == 2


def test_single_flight_ignores_a_task_of_a_stopped_event_loop():
    flight = SingleFlight()

    async def start_endless_fetch():
        flight.start("key", wait_forever)

    with asyncio.Runner() as stopped_runner:
        stopped_runner.run(start_endless_fetch())
        assert asyncio.run(flight.run("key", lambda: asyncio.sleep(0, "value"))) == "value"
