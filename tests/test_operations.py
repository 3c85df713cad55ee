"""Operation of a server process: draining, workers, logs, metrics and spans."""

import asyncio
import json
import logging
import os
import pty
import signal
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response

from tests import replica
from tests.gateway.upstreams import RecordingUpstream, wait_until
from tests.support import (
    GATEPOST,
    LEGACY,
    MODERN,
    ROOT,
    RawClient,
    await_with_timeout,
    build_call_message,
    build_message,
    create_http_client,
    create_listener,
    get_text,
    read_line_containing,
    run_command,
    serve_app,
    serve_with_client,
    start_process,
)
from tests.test_subscriptions import open_subscription

ELICITATION_CAPABILITY = {"elicitation": {}}


@asynccontextmanager
async def start_replica(*arguments, revision=MODERN, **options):
    command = [*GATEPOST, "serve", "tests.replica", "--port", 0, *arguments]
    # One connection per request, as from a proxy, so that requests are distributed across workers.
    async with (
        start_process(*command, cwd=ROOT, **options) as child,
        create_http_client(headers={"connection": "close"}) as http,
    ):
        origin = (await read_line_containing(child.stdout, "listening on")).split()[-1]
        yield child, RawClient(http, origin + "/mcp", revision, "ada")


def build_work_message(revision, seconds):
    return build_message(
        "tools/call", {"name": "work", "arguments": {"seconds": seconds}, "_meta": {"progressToken": 1}}, revision
    )


async def stop_server(child):
    child.terminate()
    stdout, stderr = await await_with_timeout(child.communicate(), 20)
    assert child.returncode == 0
    return stdout.decode(), [json.loads(line) for line in stderr.splitlines()]


async def test_sigterm_fails_readiness_closes_subscriptions_and_drains_calls(revision):
    body = build_message("tools/call", {"name": "wait_for_sigusr1", "_meta": {"progressToken": 1}}, revision)
    async with (
        start_replica(revision=revision) as (child, client),
        open_subscription(client) as subscription,
        client.stream(body) as call,
    ):
        await anext(call)
        child.terminate()
        assert ["result" in message async for message in subscription] == [True] * (revision == MODERN)
        assert (await client.http.get(client.origin + "/readyz")).status_code == 503
        assert (await client.http.get(client.origin + "/healthz")).status_code == 200
        child.send_signal(signal.SIGUSR1)
        assert not (await anext(call))["result"]["isError"]
        assert await await_with_timeout(child.wait()) == 0


async def test_elicitation_completes_during_drain():
    async with start_replica(revision=LEGACY) as (child, client):
        session = await client.open_session(**ELICITATION_CAPABILITY)
        async with session.stream(build_call_message("ask", revision=LEGACY)) as call:
            elicitation = await anext(call)
            child.terminate()
            await read_line_containing(child.stderr, "Stopping")
            await session.send({"jsonrpc": "2.0", "id": elicitation["id"], "result": {"action": "decline"}})
            assert get_text((await anext(call))["result"]) == "decline"


async def test_second_sigint_cancels_running_calls():
    async with start_replica() as (child, client), client.stream(build_work_message(MODERN, 3600)) as call:
        await anext(call)
        child.send_signal(signal.SIGINT)
        await read_line_containing(child.stderr, "Stopping")
        child.send_signal(signal.SIGINT)
        await read_line_containing(child.stdout, "rollback: The server is shutting down", 10)


async def test_plain_uvicorn_drains_and_exits_with_open_subscription(revision):
    with create_listener() as listener:
        command = [sys.executable, "-m", "uvicorn", "tests.replica:server", "--fd", listener.fileno()]
        options = {"cwd": ROOT, "pass_fds": [listener.fileno()], "env": {"GATEPOST_DRAIN_TIMEOUT": "0.3"}}
        async with start_process(*command, **options) as child, create_http_client() as http:
            client = RawClient(http, f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", revision, "ada")
            async with open_subscription(client), client.stream(build_work_message(revision, 3600)) as call:
                await anext(call)
                child.terminate()
                await read_line_containing(child.stderr, "Application shutdown complete", 10)
                await read_line_containing(child.stdout, "rollback: The server is shutting down", 10)


async def fetch_metrics(client, url):
    families = text_string_to_metric_families((await client.http.get(url)).text)
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value for family in families for sample in family.samples
    }


async def test_workers_share_key_and_metrics_and_are_replaced():
    async with start_replica("--workers", 2, "--metrics-port", 0) as (child, client):
        metrics_url, pids = (await read_line_containing(child.stdout, "Metrics at")).split()[-1], []

        async def has_reached_workers(count):
            results = await asyncio.gather(*(client.call("work") for _ in range(8)))
            pids.extend(reply["structuredContent"]["result"] for reply in results)
            return len(set(pids)) == count

        await wait_until(lambda: has_reached_workers(2))
        input_required = await client.get_result("tools/call", {"name": "ask"}, capabilities=ELICITATION_CAPABILITY)
        retry_params = {
            "name": "ask",
            "requestState": input_required["requestState"],
            "inputResponses": {"sure": {"action": "cancel"}},
        }
        replies = await asyncio.gather(
            *(client.get_reply("tools/call", retry_params, capabilities=ELICITATION_CAPABILITY) for _ in range(20))
        )
        assert [get_text(reply["result"]) for reply in replies if "result" in reply] == ["cancel"]
        assert all(
            "already used: the call already ran" in reply["error"]["message"] for reply in replies if "error" in reply
        )
        legacy_session = await RawClient(client.http, client.url, LEGACY, "ada").open_session(**ELICITATION_CAPABILITY)
        assert "GATEPOST_REDIS_URL" in get_text(await await_with_timeout(legacy_session.call("ask")))

        os.kill(pids[0], signal.SIGKILL)
        await read_line_containing(child.stderr, "replacing it")
        await wait_until(lambda: has_reached_workers(3))
        metrics = await fetch_metrics(client, metrics_url)
        assert metrics["gatepost_call_duration_seconds_count", "ok", "tools/call", "work"] == len(pids)
        await stop_server(child)
    assert not any(map(psutil.pid_exists, pids))


SUPERVISOR_SCRIPT = """
import runpy, sys, tempfile
from gatepost.cli import serve, workers

tempfile.tempdir, serve.SHARED_MEMORY_DIRECTORY = sys.argv.pop(1), sys.argv.pop(1)

def print_directory(serve_in_worker, *arguments):
    directory = serve_in_worker.args[0].directory
    print("directory:", directory and directory.is_dir() and directory.parent.name)

workers.supervise_workers = print_directory  # each worker would cost a second of CPU
runpy.run_module("gatepost", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("writable_names", "has_store", "expected_name"),
    [(["tmp", "shm"], False, "tmp"), (["shm"], False, "shm"), ([], False, None), (["tmp"], True, None)],
)
async def test_workers_need_no_writable_temporary_directory(writable_names, has_store, expected_name, tmp_path):
    for name in writable_names:
        (tmp_path / name).mkdir()
    arguments = [tmp_path / "tmp", tmp_path / "shm", "serve", "tests.replica", "--port", 0, "--workers", 2]
    env = {"GATEPOST_DATA_DIRECTORY": str(tmp_path / "data")} if has_store else {}
    exit_code, output = await run_command(
        sys.executable, "-c", SUPERVISOR_SCRIPT, *arguments, cwd=ROOT, env=env, fork=True
    )
    assert exit_code == 0 and f"directory: {expected_name}" in output, output
    assert output.count("Set GATEPOST_DATA_DIRECTORY") == (not writable_names)
    assert not list(tmp_path.glob("*/*"))


async def test_worker_startup_failure_stops_the_supervisor():
    exit_code, output = await run_command(
        *GATEPOST, "serve", "tests.cli_servers:failing_lifespan_server", "--port", 0, "--workers", 2, cwd=ROOT
    )
    assert exit_code == 1 and "ZeroDivisionError" in output


async def send_request_per_outcome(client):
    """Send requests for `EXPECTED_OUTCOMES`, with `s3cret` in every field that could hold a secret."""
    await client.post("tools/call", {"name": "work", "arguments": {"note": "s3cret"}}, id="line\nbreak")
    await client.post("resources/read", {"uri": "notes://s3cret"})
    await client.call("work", seconds="s3cret")
    await client.post("tools/call", {"name": "no-such-tool"})
    for _ in range(6):
        await client.post("tools/call", {"name": "rate_limited_tool"})
    await client.http.post(client.url + "?access_token=s3cret")
    await client.post(headers={"authorization": None})
    await client.post(headers={"origin": "https://s3cret.example"})
    await client.http.post(client.url, content=b"{s3cret", headers=client.headers({}))


EXPECTED_OUTCOMES = ["ok", "ok", "invalid", "invalid", *["ok"] * 5, "rate_limited"]
EXPECTED_OUTCOMES += ["invalid_request", "no_token", "origin_not_allowed", "invalid"]


async def test_calls_and_rejections_produce_json_logs_and_bounded_metric_labels():
    async with start_replica("--metrics-port", 0) as (child, client):
        metrics_url = (await read_line_containing(child.stdout, "Metrics at")).split()[-1]
        client.token = "ada+s3cret"
        await send_request_per_outcome(client)
        async with client.stream(build_work_message(MODERN, 3600)) as call:
            await anext(call)
        await read_line_containing(child.stdout, "rollback")
        assert (await client.http.get(client.origin + "/metrics")).status_code == 404
        metrics = await fetch_metrics(client, metrics_url)
        _, lines = await stop_server(child)
    assert [line["outcome"] for line in lines] == [*EXPECTED_OUTCOMES, "cancelled"]
    expected_fields = {
        "request_id": "line\nbreak",
        "subject": "ada",
        "client": "client",
        "method": "tools/call",
        "name": "work",
    }
    assert expected_fields.items() <= lines[0].items() and lines[0]["ms"] > 0 and lines[1]["name"] == "note"
    assert "s3cret" not in str(lines) + str(metrics) and "no-such-tool" not in str(metrics)
    assert metrics["gatepost_refusals_total", "rate_limited"] == metrics["gatepost_cancellations_total",] == 1
    assert metrics["gatepost_provider_duration_seconds_count", "ok", "transaction"] == 7


async def test_terminal_log_escapes_control_characters():
    master_fd, slave_fd = pty.openpty()
    async with start_replica(stderr=slave_fd) as (_, client):
        os.close(slave_fd)
        await client.post("tools/call", {"name": "fail", "arguments": {"note": "\x1b[2J\nforged"}}, id="a\nforged")
    output = os.read(master_fd, 100_000).decode()
    os.close(master_fd)
    assert "name='fail' outcome='error'" in output and "\x1b" not in output and "\nforged" not in output


async def test_library_uses_logging_without_configuring_it(caplog):
    assert logging.getLogger("gatepost").handlers == []
    caplog.set_level(logging.INFO, "gatepost.calls")
    async with serve_with_client(replica.server, token="ada") as client:
        await send_request_per_outcome(client)
    assert [record.call["outcome"] for record in caplog.records] == EXPECTED_OUTCOMES


@pytest.mark.parametrize("carrier", ["header", "_meta"])
async def test_spans_continue_the_callers_trace_down_to_the_upstream(carrier):
    spans, upstream_app, trace_id, parent_id = {}, RecordingUpstream(), "ab" * 16, "cd" * 8

    async def collect_spans(scope, receive, send):
        exported = ExportTraceServiceRequest.FromString(await Request(scope, receive).body())
        spans.update(
            {
                span.name: span
                for resource_spans in exported.resource_spans
                for span in resource_spans.scope_spans[0].spans
            }
        )
        await Response()(scope, receive, send)

    async with serve_app(collect_spans, lifespan="off") as otlp, serve_app(upstream_app, lifespan="off") as upstream:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp, "LEGACY_UPSTREAM": upstream}
        async with start_replica(env=env) as (child, client):
            fields = {"traceparent": f"00-{trace_id}-{parent_id}-01"}
            for name in ("work", "old_echo"):
                in_meta = carrier == "_meta"
                await client.post(
                    "tools/call", {"name": name, "_meta": fields if in_meta else {}}, None if in_meta else fields
                )
            await stop_server(child)
    assert {span.trace_id.hex() for span in spans.values()} == {trace_id}
    for call, step in (("tools/call work", "provider transaction"), ("tools/call old_echo", "upstream old")):
        assert (spans[call].parent_span_id.hex(), spans[step].parent_span_id) == (parent_id, spans[call].span_id)
    [request] = upstream_app.get_requests("tools/call")
    assert request.params["_meta"]["traceparent"] == f"00-{trace_id}-{spans['upstream old'].span_id.hex()}-01"
