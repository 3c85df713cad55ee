"""A process with RLIMIT_DATA set rejects requests that exceed a limit, and keeps serving other requests."""

import asyncio
import resource
from contextlib import AsyncExitStack, suppress

import pytest
from starlette.responses import StreamingResponse

from tests.gateway.upstreams import RecordingUpstream
from tests.support import MODERN, await_with_timeout, get_text, serve_app
from tests.test_operations import build_work_message, start_replica

MEGABYTE = b"x" * 2**20
REQUEST_HEAD = b"POST /mcp HTTP/1.1\r\nhost: h\r\nauthorization: Bearer eve\r\ncontent-type: application/json\r\n"


@pytest.fixture
async def client():
    upstream_app = RecordingUpstream()
    upstream_app.handlers["tools/call"] = lambda request: StreamingResponse(MEGABYTE for _ in range(1000))
    async with serve_app(upstream_app, lifespan="off") as upstream:
        env = {"LEGACY_UPSTREAM": upstream, "GATEPOST_MAX_IN_FLIGHT": "50", "GATEPOST_BODY_TIMEOUT": "1"}
        async with start_replica("--log-level", "error", env=env | {"GATEPOST_TIMEOUT": "3"}) as (child, client):
            resource.prlimit(child.pid, resource.RLIMIT_DATA, (400 * 2**20,) * 2)
            yield client
            assert not (await await_with_timeout(client.call("work")))["isError"]
            child.terminate()
            assert (await await_with_timeout(child.communicate()))[1] == b"" and child.returncode == 0


async def get_response_status(client, head, chunk=b""):
    """Send `head`, then `chunk` up to 1000 times, until the server responds or disconnects."""
    reader, writer = await asyncio.open_connection(*client.origin.removeprefix("http://").split(":"))
    status_line = asyncio.ensure_future(reader.readline())
    with suppress(ConnectionError):
        writer.write(head)
        for _ in range(1000 * bool(chunk)):
            if status_line.done():
                break
            writer.write(chunk)
            await writer.drain()
            await asyncio.sleep(0)
    try:
        return (await await_with_timeout(status_line))[9:12] or "disconnected"
    except ConnectionError:
        return "disconnected"
    finally:
        writer.transport.abort()


async def test_oversized_and_stalled_requests_are_rejected(client):
    chunk = b"100000\r\n" + MEGABYTE + b"\r\n"
    statuses = await asyncio.gather(
        get_response_status(client, REQUEST_HEAD + b"content-length: 99999999999\r\n\r\n"),
        get_response_status(client, REQUEST_HEAD + b"content-length: 10\r\n\r\n"),
        get_response_status(client, REQUEST_HEAD + b"transfer-encoding: chunked\r\n\r\n", chunk),
        get_response_status(client, REQUEST_HEAD + b"x-endless: ", MEGABYTE),
        get_response_status(client, b"POST /", MEGABYTE),
        get_response_status(client, REQUEST_HEAD),
    )
    assert statuses[:2] == [b"413", b"408"] and set(statuses[2:]) <= {b"400", b"408", b"413", b"431", "disconnected"}


async def test_token_nesting_argument_and_upstream_reply_limits_are_enforced(client):
    assert (await client.post(headers={"authorization": "Bearer " + "x" * 17_000})).status_code == 401
    nested = await client.http.post(client.url, content=b"[" * 4_000_000, headers=client.headers({}))
    assert nested.status_code == 400 and "recursion" in nested.text
    unknown = await await_with_timeout(client.call("work", **{f"key{index}": 1 for index in range(200_000)}))
    assert get_text(unknown).endswith("and 199980 more")
    assert "max_reply_size" in get_text(await await_with_timeout(client.call("old_echo")))


async def test_max_in_flight_and_call_timeout_are_enforced(client):
    async with AsyncExitStack() as stack:
        callers = [await client.open_session(f"user{index}") for index in range(50)]
        calls = [await stack.enter_async_context(caller.stream(build_work_message(MODERN, 3600))) for caller in callers]
        assert (await client.post()).status_code == 503
        for call in calls:
            assert "timed out" in get_text([message async for message in call][-1]["result"])
