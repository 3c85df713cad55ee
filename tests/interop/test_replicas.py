"""Three processes with Redis, behind round-robin nginx with no affinity."""

import asyncio
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.gateway.test_calls import ElicitingUpstream
from tests.interop.processes import SCORED_SCENARIO_COUNTS, assert_conforms, start_gatepost, start_nginx
from tests.support import (
    LEGACY,
    MODERN,
    RawClient,
    await_with_timeout,
    build_call_message,
    create_http_client,
    find_free_port,
    get_text,
    parse_events,
    read_line_containing,
    serve_app,
    start_process,
)
from tests.test_operations import ELICITATION_CAPABILITY, build_work_message
from tests.test_subscriptions import open_subscription


class Cluster:
    def __init__(self, stack, directory, target, env):
        self.stack, self.directory, self.target = stack, directory, target
        self.redis_port, self.ports, self.children = find_free_port(), [find_free_port() for _ in range(3)], {}
        self.env = env | {"GATEPOST_REDIS_URL": f"redis://127.0.0.1:{self.redis_port}", "GATEPOST_SECRET_KEY": "k" * 32}

    async def start_redis(self):
        options = ["--bind", "127.0.0.1", "--port", self.redis_port, "--save", "", "--dir", self.directory]
        self.redis = await self.stack.enter_async_context(start_process("redis-server", *options))
        await read_line_containing(self.redis.stdout, "Ready to accept")

    async def start_replica(self, port):
        replica = start_gatepost(self.target, "--log-level", "warning", port=port, env=self.env)
        self.children[port], _ = await self.stack.enter_async_context(replica)

    def create_clients(self, revision):
        """Return one client per replica, bypassing nginx."""
        return [RawClient(self.http, f"http://127.0.0.1:{port}/mcp", revision, "ada") for port in self.ports]

    async def wait_for_log(self, text):
        for child in self.children.values():
            await read_line_containing(child.stderr, text, 20)


@asynccontextmanager
async def start_cluster(directory, target="tests.replica", **env):
    async with AsyncExitStack() as stack:
        cluster = Cluster(stack, directory, target, env)
        await cluster.start_redis()
        for port in cluster.ports:
            await cluster.start_replica(port)
        # By default nginx does not retry a POST that it has sent.
        servers = "".join(f"server 127.0.0.1:{port} max_fails=0;" for port in cluster.ports)
        location = "location / { proxy_pass http://replicas; proxy_set_header Host $http_host; }"
        proxy = start_nginx(directory, location, f"upstream replicas {{ {servers} }}")
        cluster.url = await stack.enter_async_context(proxy) + "/mcp"
        cluster.http = await stack.enter_async_context(create_http_client())
        yield cluster


async def test_conformance_suite_passes_across_replicas(tmp_path):
    async with start_cluster(tmp_path, "examples/everything.py") as replicas:
        for revision in SCORED_SCENARIO_COUNTS:
            await assert_conforms(replicas.url, revision, tmp_path)


async def test_cancellation_elicitation_log_level_events_and_rate_limits_span_replicas(tmp_path):
    async with start_cluster(tmp_path) as replicas:
        first, second, third = replicas.create_clients(LEGACY)
        first.session = second.session = third.session = (await first.open_session(**ELICITATION_CAPABILITY)).session
        async with first.stream(build_work_message(LEGACY, 3600)) as call:
            await anext(call)
            await second.cancel(1)
            assert await await_with_timeout(anext(call, "ended")) == "ended"
        async with first.stream(build_call_message("ask", revision=LEGACY)) as call:
            await third.send({"jsonrpc": "2.0", "id": (await anext(call))["id"], "result": {"action": "decline"}})
            assert get_text((await await_with_timeout(anext(call)))["result"]) == "decline"

        await first.get_result("logging/setLevel", {"level": "error"})
        await first.get_result("resources/subscribe", {"uri": "notes://a"})
        async with (
            second.stream() as legacy_stream,
            open_subscription(replicas.create_clients(MODERN)[0], "notes://a") as modern_stream,
        ):
            assert (
                parse_events((await third.post("tools/call", {"name": "send_notifications"})).text)[0]["params"]["data"]
                == "help"
            )
            assert [
                (await await_with_timeout(anext(stream)))["params"]["uri"] for stream in (legacy_stream, modern_stream)
            ] == ["notes://a"] * 2

        client = RawClient(replicas.http, replicas.url, token="ada")
        responses = await asyncio.gather(*(client.post("tools/call", {"name": "rate_limited_tool"}) for _ in range(30)))
        assert Counter(response.status_code for response in responses) == {200: 5, 429: 25}


async def test_suspended_call_resumes_through_another_replica(tmp_path):
    eliciting_upstream = ElicitingUpstream()
    async with (
        serve_app(eliciting_upstream.server) as upstream,
        start_cluster(tmp_path, LEGACY_UPSTREAM=upstream + "/mcp") as replicas,
    ):
        first, second, _ = replicas.create_clients(MODERN)
        input_required = await first.get_result("tools/call", {"name": "old_ask"}, capabilities=ELICITATION_CAPABILITY)
        input_responses = {
            key: {"action": "accept", "content": {"name": "Ada"}} for key in input_required["inputRequests"]
        }
        retry_params = {
            "name": "old_ask",
            "requestState": input_required["requestState"],
            "inputResponses": input_responses,
        }
        assert (
            get_text(await second.get_result("tools/call", retry_params, capabilities=ELICITATION_CAPABILITY)) == "Ada"
        )
    assert eliciting_upstream.run_count == 1


@asynccontextmanager
async def generate_load(replicas):
    """Send calls continuously; a failed call fails the test. Yield a function that waits until all replicas serve."""
    call_counts, stop, call_completed = Counter(), asyncio.Event(), asyncio.Event()

    async def call_repeatedly(revision, seconds):
        client = RawClient(replicas.http, replicas.url, revision, "ada")
        while not stop.is_set():
            pid = (await client.call("work", seconds=seconds))["structuredContent"]["result"]
            call_counts[pid] += 1
            call_completed.set()

    async def wait_for_all_replicas():
        call_counts.clear()
        async with asyncio.timeout(30):
            while not all(call_counts[child.pid] > 10 for child in replicas.children.values()):
                call_completed.clear()
                await call_completed.wait()

    async with asyncio.TaskGroup() as group:
        for revision in (MODERN, LEGACY):
            for seconds in (0, 0, 0.01, 0.1, 0.5, 1):
                group.create_task(call_repeatedly(revision, seconds))
        yield wait_for_all_replicas
        stop.set()


async def test_rolling_restart_loses_no_call(tmp_path):
    async with start_cluster(tmp_path) as replicas, generate_load(replicas) as wait_for_all_replicas:
        for port, child in list(replicas.children.items()):
            await wait_for_all_replicas()
            child.terminate()
            assert await await_with_timeout(child.wait(), 20) == 0
            await replicas.start_replica(port)
        await wait_for_all_replicas()


@pytest.mark.parametrize("failure_mode", ["killed", "suspended"])
async def test_stateless_calls_succeed_during_redis_outage(failure_mode, tmp_path):
    async with (
        start_cluster(tmp_path, GATEPOST_RATE_LIMIT="1000000/hour") as replicas,
        generate_load(replicas) as wait_for_all_replicas,
    ):
        await wait_for_all_replicas()
        replicas.redis.send_signal(signal.SIGKILL if failure_mode == "killed" else signal.SIGSTOP)
        try:
            await replicas.wait_for_log("Redis is unavailable")
            await wait_for_all_replicas()
            direct_client = await replicas.create_clients(LEGACY)[0].open_session(**ELICITATION_CAPABILITY)
            assert "Redis is unavailable" in get_text(await direct_client.call("ask"))
            assert [(await direct_client.call("rate_limited_tool"))["isError"] for _ in range(6)] == [False] * 5 + [
                True
            ]
        finally:
            if failure_mode == "suspended":
                replicas.redis.send_signal(signal.SIGCONT)
        if failure_mode == "killed":
            await replicas.start_redis()
        await replicas.wait_for_log("Redis is available again")
        await wait_for_all_replicas()
        client = RawClient(replicas.http, replicas.url, token="grace")
        assert (
            Counter([(await client.post("tools/call", {"name": "rate_limited_tool"})).status_code for _ in range(12)])[
                200
            ]
            == 5
        )
