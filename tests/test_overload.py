"""With default settings a process stays within the deployment's memory limit, and keeps serving a second caller.

`pytest -s` prints each case's peak memory and that caller's maximum latency.
"""

import asyncio
import json
import re
import resource
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.fork_server import start_fork_server
from tests.support import (
    GATEPOST,
    ROOT,
    RawClient,
    await_with_timeout,
    build_call_message,
    build_message,
    create_http_client,
    get_text,
    read_line_containing,
    start_process,
)

MIB = 2**20
MEMORY_LIMIT = int(re.search(r"limits: { memory: (\d+)Mi", (ROOT / "deploy/kubernetes/deployment.yaml").read_text())[1])
BODY_SIZE = 4 * MIB - 1000
PING_INTERVAL = 0.01


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}  # opens connections with less CPU time


class LoadGenerator:
    """Sends requests on raw sockets, so that the test decides whether a response is read.

    The `hold_*` calls are released when every request has either reached its tool or received a response.
    """

    def __init__(self, client, child):
        self.client, self.child, self.writers = client, child, []
        self._pending_count = self._held_count = 0
        self.release_tasks = []

    async def count_held_calls(self):
        async for _ in self.child.stdout:
            self._held_count += 1
            self._release_if_all_held()

    def _release_if_all_held(self):
        if self._held_count and self._held_count >= self._pending_count:
            self._held_count = 0
            self.release_tasks.append(asyncio.create_task(self._release_after_ping()))

    async def _release_after_ping(self):
        """The second caller must be served while the held calls fill the memory budget."""
        try:
            assert get_text(await self.client.call("ping")) == "pong"
        finally:
            self.child.send_signal(signal.SIGUSR1)

    async def send_request(self, body, token, content=None):
        """Return the response's status code and at most 1,000 bytes of its body."""
        content = content or json.dumps(body).encode()
        headers = self.client.headers(body, {"authorization": f"Bearer {token}", "content-length": len(content)})
        head = "POST /mcp HTTP/1.1\r\nhost: h\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        host, port = self.client.origin.removeprefix("http://").split(":")
        self._pending_count += 1
        async with asyncio.timeout(90):
            reader, writer = await asyncio.open_connection(host, int(port))
            self.writers.append(writer)
            writer.writelines([head.encode() + b"\r\n", content])
            response_head = await reader.readuntil(b"\r\n\r\n")
        self._pending_count -= 1
        self._release_if_all_held()
        return int(response_head[9:12]), await await_with_timeout(reader.read(1000))

    async def post_items(self, argument, item, tokens, item_count=None):
        body = build_call_message(f"hold_{argument}", {argument: "ITEMS"})
        items = b"[%b]" % ((item + b",") * (item_count or BODY_SIZE // (len(item) + 1)))[:-1]
        content = json.dumps(body).encode().replace(b'"ITEMS"', items)
        return await asyncio.gather(*(self.send_request(body, token, content) for token in tokens))

    async def request_unread_replies(self, tokens, size=8_000_000):
        body = build_call_message("export", {"size": size})
        return await asyncio.gather(*(self.send_request(body, token) for token in tokens))


def read_memory_mib(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def get_peak_memory_mib(pid):
    """A forked process lacks the resident library pages that only the imports touch, so those are added."""
    _, fork_server = start_fork_server()
    missing_mib = read_memory_mib(fork_server.pid, "RssFile") - read_memory_mib(pid, "RssFile")
    return read_memory_mib(pid, "VmHWM") + max(missing_mib, 0)


@pytest.fixture
async def load(request):
    command = [*GATEPOST, "serve", "tests.overload_app", "--port", 0, "--log-level", "error"]
    async with start_process(*command, cwd=ROOT) as child, create_http_client() as http:
        origin = (await read_line_containing(child.stdout, "listening on")).split()[-1]
        client = RawClient(http, origin + "/mcp", token="second-caller")
        resource.prlimit(child.pid, resource.RLIMIT_DATA, (MEMORY_LIMIT * MIB,) * 2)
        latencies, load, is_done = [], LoadGenerator(client, child), False

        async def call_repeatedly():
            while not is_done:
                start_time = time.perf_counter()
                assert get_text(await client.call("ping")) == "pong"
                latencies.append(time.perf_counter() - start_time)
                await asyncio.sleep(PING_INTERVAL)

        ping_task, count_task = asyncio.create_task(call_repeatedly()), asyncio.create_task(load.count_held_calls())
        try:
            yield load
        finally:
            is_done = True
            count_task.cancel()
            await asyncio.wait([ping_task, count_task])
            for writer in load.writers:
                writer.transport.abort()
        await asyncio.gather(ping_task, *load.release_tasks)
        peak = get_peak_memory_mib(child.pid)
        print(
            f"\n{request.node.name}: peak {peak} MiB, slowest of {len(latencies)} calls {max(latencies) * 1000:.0f} ms"
        )
        with suppress(ProcessLookupError):
            child.terminate()
        _, errors = await await_with_timeout(child.communicate(), 40)
        assert peak < MEMORY_LIMIT and errors == b"" and child.returncode == 0


def create_tokens(count, caller_count):
    return [f"user{index % caller_count}" for index in range(count)]


@pytest.mark.parametrize(("item_count", "expected_error"), [(130_000, b"Field required"), (1_300_000, b"fewer items")])
async def test_invalid_rows_are_rejected(load, item_count, expected_error):
    [(status, reply)] = await load.post_items("rows", b"{}", ["eve"], item_count)
    assert status == 200 and expected_error in reply


@pytest.mark.parametrize(
    ("argument", "item", "caller_count"),
    [
        ("data", b"{}", 1),
        ("data", b'{"":{"":{"":{}}}}', 25),
        ("data", b"[[[[[[[[]]]]]]]]", 25),
        ("rows", b'{"name":"a name of ordinary size"}', 1),
        ("data", '"😀{}"'.format("x" * 100_000).encode(), 25),
    ],
    ids=["empty objects", "nested objects", "nested arrays", "rows", "text"],
)
async def test_large_valid_bodies_are_served_or_rejected(load, argument, item, caller_count):
    replies = await load.post_items(argument, item, create_tokens(25, caller_count))
    assert any(b"held" in reply for _, reply in replies)
    assert all(b"held" in reply or b"max_in_flight_bytes" in reply for _, reply in replies)


@pytest.mark.parametrize(("argument", "item"), [("ids", b"1"), ("sets", b"[]")])
async def test_values_that_expand_in_validation_are_rejected(load, argument, item):
    replies = await load.post_items(argument, item, create_tokens(3, 3))
    assert all(b"max_in_flight_bytes" in reply or b"fewer" in reply for _, reply in replies)


@pytest.mark.parametrize("row", [1, {}], ids=["numbers", "objects"])
async def test_invalid_rows_are_rejected_in_model_with_custom_init(load, row):
    for row_count in (100_000, 300_000, 1_000_000):
        _, reply = await load.send_request(
            build_call_message("hold_table", {"table": {"rows": [row] * row_count}}), "eve"
        )
        assert b"Invalid arguments" in reply or b"fewer items" in reply


@pytest.mark.parametrize("method", ["tools/call", "tools/list"])
async def test_reference_cycles_do_not_retain_request_data(load, method):
    text = "😀" + "x" * (BODY_SIZE - 1000)  # four bytes per character
    if method == "tools/call":
        body = build_call_message("use_failing_provider", {"text": text})
    else:
        (body := build_message(method))["params"]["_meta"]["text"] = text
    content = json.dumps(body).encode()
    for _ in range(60):
        assert (await load.send_request(body, "eve", content))[0] == 200


@pytest.mark.parametrize("caller_count", [1, 150])
async def test_unread_replies_are_bounded(load, caller_count):
    replies = await load.request_unread_replies(create_tokens(150, caller_count))
    outcomes = Counter("held" if b"xxx" in reply else b"max_in_flight_bytes" in reply for _, reply in replies)
    assert outcomes.keys() == {"held", True}


async def test_bodies_and_unread_replies_share_memory_limit(load):
    for round_index in range(2):
        results = await asyncio.gather(
            load.post_items("optional_rows", b"{}", ["eve"] * 10, 300_000),
            load.post_items("data", b"[[]]", ["mallory"] * 10),
            load.post_items("optional_rows", b"{}", ["trudy"] * 200, 20_000),
            load.request_unread_replies(["oscar"] * (20 + 100 * round_index)),
        )
        assert {status for replies in results for status, _ in replies} == {200, 503}


async def test_subscription_streams_are_limited_per_caller(load):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    body, statuses = build_message("subscriptions/listen", {"notifications": {"toolsListChanged": True}}), Counter()
    content = json.dumps(body).encode()
    for _ in range(82):
        statuses.update(
            status for status, _ in await asyncio.gather(*(load.send_request(body, "eve", content) for _ in range(100)))
        )
    assert statuses.keys() == {200, 503} and statuses[200] > 7000
