"""Starting and stopping a server's upstreams."""

import asyncio

import pytest

from gatepost import Server
from gatepost.gateway import Upstream
from gatepost.gateway.connection import UpstreamConnection


async def test_slow_or_failing_stop_does_not_block_other_upstreams(monkeypatch):
    close, barrier, closed_connections = UpstreamConnection.close, asyncio.Barrier(3), []

    async def close_concurrently(connection):
        async with asyncio.timeout(5):
            index = await barrier.wait()
        await close(connection)
        if index == 0:
            raise RuntimeError("close failed")
        closed_connections.append(connection)

    monkeypatch.setattr(UpstreamConnection, "close", close_concurrently)
    with pytest.raises(RuntimeError, match="close failed"):
        async with Server("s", upstreams=[Upstream(name, command="missing-command") for name in "abc"]):
            pass
    assert len(closed_connections) == 2
