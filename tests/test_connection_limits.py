"""`gatepost serve` limits its connections and their buffers, and keeps serving other clients."""

import asyncio
import itertools
import json
import random
import re
import resource
import signal
import socket
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import psutil
import pytest

from gatepost.cli.connection_limits import raise_descriptor_limit
from tests.support import (
    ROOT,
    RawClient,
    await_with_timeout,
    build_call_message,
    build_headers,
    create_http_client,
    get_text,
    read_line_containing,
    start_process,
)

HEALTH_CHECK = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n"
MCP_POST = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
HEADER = b"x-padding: " + b"x" * 987 + b"\r\n"


class ServerProcess:
    def __init__(self, child, client, sockets):
        self.child, self.client, self._sockets = child, client, sockets

    async def connect(self, data=b""):
        """Open a socket with a small receive buffer and no background reader, and send `data`."""
        loop, connection = asyncio.get_running_loop(), self._sockets.enter_context(socket.socket())
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(connection, ("127.0.0.1", int(self.client.origin.rpartition(":")[2])))
        with suppress(ConnectionError):
            await await_with_timeout(loop.sock_sendall(connection, data))
        return connection

    async def assert_serving(self):
        assert get_text(await await_with_timeout(self.client.call("create_text", size=1))) == "x"

    async def stop(self):
        """Terminate the process and return its log."""
        self._sockets.close()
        self.child.terminate()
        return (await await_with_timeout(self.child.communicate(), 20))[1].decode()


@asynccontextmanager
async def start_server(name="server", descriptor_limits=None, **settings):
    raise_descriptor_limit()  # for the clients' sockets
    limits = descriptor_limits or resource.getrlimit(resource.RLIMIT_NOFILE)
    script = f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, {limits}); import gatepost.__main__"
    command = [sys.executable, "-c", script, "serve", f"tests.process_apps:{name}", "--port", 0]
    env = {f"GATEPOST_{key.upper()}": str(value) for key, value in ({"log_level": "warning"} | settings).items()}
    async with (
        start_process(*command, cwd=ROOT, env=env, fork=True) as child,
        create_http_client(headers={"connection": "close"}) as http,
    ):
        origin = (await read_line_containing(child.stdout, "listening on")).split()[-1]
        with ExitStack() as sockets:
            yield ServerProcess(child, RawClient(http, origin + "/mcp"), sockets)


async def read_until_closed(connection):
    received = bytearray()
    with suppress(ConnectionError):
        while chunk := await await_with_timeout(asyncio.get_running_loop().sock_recv(connection, 2**20)):
            received += chunk
    return bytes(received)


async def read_response(connection):
    """Read one response that has a `content-length`."""
    received = b""
    while True:
        head, separator, body = received.partition(b"\r\n\r\n")
        if separator and len(body) == int(re.search(rb"content-length: (\d+)", head)[1]):
            return received
        chunk = await await_with_timeout(asyncio.get_running_loop().sock_recv(connection, 2**16))
        assert chunk, f"The connection was closed after {received!r}"
        received += chunk


def encode_call(name, **arguments):
    body = json.dumps(request := build_call_message(name, arguments))
    headers = build_headers(request) | {"host": "localhost", "content-length": len(body)}
    head = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
    return f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode()


def get_peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024


async def test_soft_descriptor_limit_is_raised():
    async with start_server(descriptor_limits=(128, 1024)) as server:
        for _ in range(300):
            await server.connect()
        await server.assert_serving()
        assert psutil.Process(server.child.pid).num_fds() > 300
        assert await server.stop() == ""


@pytest.mark.parametrize(
    "data",
    [b"", HEALTH_CHECK, HEALTH_CHECK + b"\r\n", MCP_POST + b"content-length: 9\r\n\r\n"],
    ids=["no data", "incomplete headers", "complete request", "incomplete body"],
)
async def test_longest_idle_connection_is_closed_to_admit_new_connection(data):
    async with start_server(descriptor_limits=(256, 256)) as server:
        running_call = await server.connect(encode_call("sleep", seconds=3600))
        await read_line_containing(server.child.stdout, "begin")
        connections = [await server.connect(data) for _ in range(400)]
        await server.assert_serving()
        assert not (await server.client.call("open_files", count=30))["isError"]
        await read_until_closed(connections[0])
        with pytest.raises(BlockingIOError):
            running_call.recv(1)
        [log_line] = (await server.stop()).splitlines()
        assert "longest-idle connection: the limit is 192 connections" in log_line and "ulimit -Hn" in log_line


async def test_incomplete_requests_are_closed_before_running_call_with_large_headers():
    async with start_server() as server:
        request = encode_call("sleep", seconds=3600).replace(b"\r\n", b"\r\n" + HEADER * 30, 1)
        running_call = await server.connect(request)
        await read_line_containing(server.child.stdout, "begin")
        connections = [await server.connect(HEALTH_CHECK + HEADER * 60) for _ in range(500)]
        await read_until_closed(connections[0])
        with pytest.raises(BlockingIOError):
            running_call.recv(1)


async def test_new_connection_gets_503_when_none_is_idle():
    async with start_server("incomplete", descriptor_limits=(100, 100)) as server:
        for _ in range(36):
            await server.connect(b"GET /wait HTTP/1.1\r\nhost: localhost\r\n\r\n")
            await read_line_containing(server.child.stdout, "begin")
        assert (await read_until_closed(await server.connect())).startswith(b"HTTP/1.1 503")
        assert "all 36 allowed connections are busy" in await server.stop()


BUFFER_LOADS = {
    "incomplete headers": HEALTH_CHECK + HEADER * 78,
    "one incomplete header": HEALTH_CHECK + b"x-padding: " + b"x" * 78_000,
    "complete requests": HEALTH_CHECK + HEADER * 78 + b"\r\n",
    "headers without a body": MCP_POST + HEADER * 78 + b"content-length: 9\r\n\r\n",
    "unread bodies": HEALTH_CHECK + b"content-length: 999999\r\n\r\n" + b"x" * 78_000,
    "pipelined requests": MCP_POST + b"content-length: 0\r\n\r\n" + (HEALTH_CHECK + b"\r\n") * 400,
}


@pytest.mark.parametrize("load_name", BUFFER_LOADS)
async def test_connection_buffers_are_bounded_per_process(load_name):
    async with start_server() as server:
        await server.assert_serving()
        initial_memory = get_peak_memory(server.child.pid)
        for index in range(1500):
            await server.connect(BUFFER_LOADS[load_name])
            if index % 100 == 99:
                await server.assert_serving()
        assert get_peak_memory(server.child.pid) - initial_memory < 60 * 2**20
        assert "Traceback" not in await server.stop()


async def test_idle_connections_are_limited_regardless_of_descriptor_limit():
    async with start_server() as server:
        connections = [await server.connect() for _ in range(4200)]
        assert await read_until_closed(connections[0]) == b""
        await server.assert_serving()
        assert "longest-idle connection" in await server.stop()


async def test_body_burst_above_buffer_limit_is_served():
    request = encode_call("create_text", size=1, padding=" " * 100_000)
    async with start_server() as server:
        connections = [await server.connect() for _ in range(400)]
        await server.assert_serving()
        loop = asyncio.get_running_loop()
        server.child.send_signal(signal.SIGSTOP)  # so that all bodies are readable in one iteration of its loop
        try:
            await await_with_timeout(
                asyncio.gather(*(loop.sock_sendall(connection, request) for connection in connections))
            )
        finally:
            server.child.send_signal(signal.SIGCONT)
        for connection in connections:
            assert await await_with_timeout(loop.sock_recv(connection, 5)) == b"HTTP/"
        assert await server.stop() == ""


async def test_pipelined_requests_are_served_up_to_limit():
    async with start_server() as server:
        for request_count, expected_count in [(10, 11), (100, 17)]:
            requests = (HEALTH_CHECK + b"\r\n") * request_count + HEALTH_CHECK + b"connection: close\r\n\r\n"
            responses = await read_until_closed(await server.connect(requests))
            assert responses.count(b"200 OK") == expected_count and responses.count(b"connection: close") == 1


async def test_requests_are_parsed_across_arbitrary_tcp_segments():
    requests = [
        HEALTH_CHECK + b"\r\n",
        HEALTH_CHECK + HEADER * 40 + b"\r\n",
        HEALTH_CHECK + b"content-length: 100000\r\n\r\n" + b"x" * 100_000,
        HEALTH_CHECK + b"transfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nx-trailer: 1\r\n\r\n",
        encode_call("create_text", size=1),
    ]
    rng, loop = random.Random(0), asyncio.get_running_loop()
    async with start_server() as server:
        probe = await server.connect()
        for _ in range(100):
            data = b"".join(rng.choices(requests, k=5)) + HEALTH_CHECK + b"connection: close\r\n\r\n"
            offsets = [0, *sorted(rng.sample(range(1, len(data)), 6)), len(data)]
            connection = await server.connect()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for start, end in itertools.pairwise(offsets):
                await await_with_timeout(loop.sock_sendall(connection, data[start:end]))
                await loop.sock_sendall(probe, HEALTH_CHECK + b"\r\n")
                await read_response(probe)  # the server has read the slice by now
            assert (await read_until_closed(connection)).count(b"HTTP/1.1 200 OK") == 6
        assert await server.stop() == ""


async def test_disconnect_cancels_call_followed_by_pipelined_request():
    async with start_server() as server:
        connection = await server.connect(encode_call("sleep", seconds=3600) + HEALTH_CHECK + b"\r\n")
        await read_line_containing(server.child.stdout, "begin")
        connection.close()
        assert await read_line_containing(server.child.stdout, "rollback", 10)


@pytest.mark.parametrize("ending", [b"", b"\r\n"], ids=["incomplete", "complete"])
async def test_header_count_is_limited(ending):
    async with start_server() as server:
        response = await read_until_closed(await server.connect(HEALTH_CHECK + b"a: b\r\n" * 300 + ending))
        assert response.startswith(b"HTTP/1.1 400") and response.endswith(b"more than 256 headers")


async def test_write_timeout_aborts_only_unread_response():
    size = 16 * 2**20
    async with start_server("incomplete", write_timeout=0.5) as server:
        connection = await server.connect(b"GET /large HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
        await read_line_containing(server.child.stderr, "write_timeout")
        assert len(await read_until_closed(connection)) < size
    async with start_server() as server:
        assert len(get_text(await server.client.call("create_text", size=size))) == size


async def test_unread_responses_are_bounded_before_write_timeout():
    async with start_server("incomplete") as server:
        connections = [await server.connect(b"GET /large HTTP/1.1\r\nhost: localhost\r\n\r\n") for _ in range(4)]
        await read_line_containing(server.child.stderr, "longest-stalled connection", 20)
        assert len(await read_until_closed(connections[0])) < 16 * 2**20


async def test_incomplete_response_aborts_connection_without_error_log():
    async with start_server("incomplete") as server:
        connection = await server.connect(b"GET /incomplete HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert json.loads(await await_with_timeout(server.child.stderr.readline()))["level"] == "warning"
        assert len(await read_until_closed(connection)) < 16 * 2**20
        assert await server.stop() == ""


async def test_calls_leave_connections_free_at_a_low_descriptor_limit():
    async with start_server(descriptor_limits=(256, 256), drain_timeout=0.1) as server:
        writers = []
        for _ in range(172):  # nine tenths of the 192 connections
            writers.append(await server.client.start_call("sleep", seconds=3600))
            await read_line_containing(server.child.stdout, "begin")
        assert "172 calls in flight" in (await server.client.post()).text
        assert (await server.client.http.get(server.client.origin + "/healthz")).status_code == 200
        for writer in writers:
            writer.close()
