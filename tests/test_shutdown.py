"""Process shutdown: blocked handlers, mounted servers, and the supervision of workers."""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from tests.interop.processes import start_asgi_server, start_gatepost
from tests.support import (
    GATEPOST,
    ROOT,
    RawClient,
    await_with_timeout,
    build_call_message,
    create_http_client,
    get_text,
    read_line_containing,
    start_process,
)

TARGET = "tests.process_apps:server"
# The workers are forked from one process instead of each importing the package. The start timeout is the default.
PRELOADED_WORKERS_SCRIPT = """
import multiprocessing
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["gatepost.cli"])
multiprocessing.get_context = lambda method=None: context
import gatepost.__main__
"""
SLOW_POOL = {"POOL_CLOSE_SECONDS": "0.5"}  # longer than uvicorn's own shutdown takes
SHORT_TIMEOUTS = {"GATEPOST_DRAIN_TIMEOUT": "0.2", "GATEPOST_TEARDOWN_TIMEOUT": "1.5"} | SLOW_POOL


@asynccontextmanager
async def start_call(runner, tool_name):
    """Yield a server process in which `tool_name` has begun its transaction."""
    if runner == "stdio":
        async with start_process(*GATEPOST, "serve", TARGET, "--stdio", cwd=ROOT, env=SHORT_TIMEOUTS) as child:
            child.stdin.write(json.dumps(build_call_message(tool_name)).encode() + b"\n")
            await read_line_containing(child.stderr, "begin")
            yield child
        return
    if runner in ("uvicorn", "mounted"):
        server_context = start_asgi_server(
            "uvicorn", "tests.process_apps:host" if runner == "mounted" else TARGET, env=SHORT_TIMEOUTS, fork=True
        )
    else:
        server_context = start_gatepost(TARGET, "--workers", 2 if runner == "workers" else 1, env=SHORT_TIMEOUTS)
    async with server_context as (child, origin):
        writer = await RawClient(None, origin + ("/api/mcp" if runner == "mounted" else "/mcp")).start_call(tool_name)
        try:
            await read_line_containing(child.stdout, "begin")
            yield child
        finally:
            writer.close()


async def read_output(child):
    """Wait for the exit without closing standard input."""
    output, errors, _ = await await_with_timeout(
        asyncio.gather(child.stdout.read(), child.stderr.read(), child.wait()), 20
    )
    return (output + errors).decode()


@pytest.mark.parametrize("runner", ["http", "stdio", "workers", "uvicorn", "mounted"])
async def test_blocked_sync_tool_is_logged_and_rolled_back_at_shutdown(runner):
    async with start_call(runner, "block_thread") as child:
        child.terminate()
        output = await read_output(child)
    assert output.index("rollback\n") < output.rindex("pool closed\n") and "commit" not in output
    assert "Sync handler 'block_thread' ignored its cancellation" in output and "Traceback" not in output
    assert child.returncode == (-signal.SIGTERM if runner in ("uvicorn", "mounted") else 0)


async def test_call_cancelled_at_drain_timeout_gets_error_result(revision):
    async with start_gatepost(TARGET, env=SHORT_TIMEOUTS) as (child, origin), create_http_client() as http:
        call = asyncio.create_task(RawClient(http, origin + "/mcp", revision).call("sleep", seconds=3600))
        await read_line_containing(child.stdout, "begin")
        child.terminate()
        result = await await_with_timeout(call)
        assert result["isError"] and "shutting down" in get_text(result) and "rollback" in await read_output(child)


async def test_unread_reply_does_not_block_exit_after_stdin_eof():
    script = (
        "import gatepost.app.transports.pipes as p; p.FINAL_FLUSH_TIMEOUT = 0.1; import gatepost.cli as c; c.main()"
    )
    async with start_process(sys.executable, "-c", script, "serve", TARGET, "--stdio", cwd=ROOT, fork=True) as child:
        child.stdin.write(json.dumps(build_call_message("create_text", {"size": 20_000_000})).encode() + b"\n")
        await child.stdout.read(1)
        child.stdin.close()
        await read_line_containing(child.stderr, "pool closed", 10)
        await read_output(child)
        assert child.returncode == 0


async def test_stdin_eof_abandons_blocked_sync_tool():
    async with start_call("stdio", "block_thread") as child:
        child.stdin.close()
        assert "rollback\n" in await read_output(child) and child.returncode == 0


@pytest.mark.parametrize(
    ("runner", "tool_name", "expected_name"),
    [("stdio", "block_loop", "'block_loop'"), ("http", "block_executor", "no handler")],
)
async def test_serve_exits_when_shutdown_is_blocked(runner, tool_name, expected_name):
    async with start_call(runner, tool_name) as child:
        child.terminate()
        output = await read_output(child)
    assert f"Still running: {expected_name}" in output and "commit" not in output and child.returncode == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.parametrize(
    "runner", ["uvicorn", *(pytest.param(name, marks=pytest.mark.interop) for name in ("hypercorn", "granian"))]
)
async def test_mounted_servers_tear_down_lifespan_providers_after_drain(runner, stop_signal):
    async with (
        start_asgi_server(runner, "tests.process_apps:host", env=SLOW_POOL, fork=runner == "uvicorn") as (
            child,
            origin,
        ),
        create_http_client() as http,
    ):
        client = RawClient(http, origin + "/api/mcp")
        await client.call("get_pid")
        await RawClient(http, origin + "/second/mcp").get_result("tools/list")
        await http.get(origin + "/rest/")
        call = asyncio.create_task(client.call("sleep", seconds=1))
        await read_line_containing(child.stdout, "begin")
        child.send_signal(stop_signal)
        assert not (await await_with_timeout(call))["isError"]
        output = await read_output(child)
    events = [line for line in output.splitlines() if line == "commit" or line.endswith("pool closed")]
    assert events[0] == "commit" and sorted(events[1:]) == ["REST pool closed", "pool closed", "second pool closed"]
    assert "Traceback" not in output


@asynccontextmanager
async def start_workers(mode_file, preload=False):
    """Start two workers. Without `preload`, a replacement's start times out after three times the first start."""
    script = "import gatepost.cli.workers as w; w.MIN_START_TIMEOUT = 0; import gatepost.cli as c; c.main()"
    script = PRELOADED_WORKERS_SCRIPT if preload else script
    command = [sys.executable, "-c", script, "serve", TARGET, "--port", 0, "--workers", 2, "--log-level", "warning"]
    async with (
        start_process(*command, cwd=ROOT, env={"START_MODE_FILE": str(mode_file)} | SLOW_POOL, fork=True) as child,
        create_http_client(headers={"connection": "close"}) as http,
    ):
        yield child, RawClient(http, (await read_line_containing(child.stdout, "listening on")).split()[-1] + "/mcp")


async def get_worker_pid(client):
    return (await client.call("get_pid"))["structuredContent"]["result"]


async def test_failed_replacement_worker_is_retried_while_others_serve(tmp_path):
    async with start_workers(mode_file := tmp_path / "mode", preload=True) as (child, client):
        mode_file.write_text("fail")
        os.kill(await get_worker_pid(client), signal.SIGKILL)
        await read_line_containing(child.stderr, "database is down")
        await read_line_containing(child.stderr, "Retrying in 0.4 s")
        healthy_pid = await get_worker_pid(client)
        await read_line_containing(child.stderr, "Retrying in 0.8 s")
        mode_file.unlink()
        await read_line_containing(child.stdout, "pool opened")
        async with asyncio.timeout(60):
            while set(await asyncio.gather(*(get_worker_pid(client) for _ in range(4)))) == {healthy_pid}:
                pass
        assert psutil.pid_exists(healthy_pid)
        child.terminate()
        assert (await read_output(child)).count("pool closed") == 2 and child.returncode == 0


async def test_hung_replacement_worker_blocks_neither_supervision_nor_shutdown(tmp_path):
    async with start_workers(mode_file := tmp_path / "mode") as (child, client):
        mode_file.write_text("hang")
        os.kill(await get_worker_pid(client), signal.SIGKILL)
        await read_line_containing(child.stdout, "start mode hang")
        os.kill(second_pid := await get_worker_pid(client), signal.SIGKILL)
        await read_line_containing(child.stderr, f"Worker {second_pid} exited with code -9")
        await read_line_containing(child.stderr, "failed to start: it was killed after")
        await read_line_containing(child.stdout, "start mode hang")
        workers = psutil.Process(child.pid).children()
        child.terminate()
        await read_output(child)
        assert child.returncode == 0
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            assert "spawn_main" not in " ".join(worker.cmdline())
