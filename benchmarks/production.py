"""`gatepost serve`: the CPU cost of logs and metrics, and the memory of a waiting call."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from benchmarks.apps.common import URL
from benchmarks.harness import Request, ServerProcess, start_process
from benchmarks.reference import CALL

WAITING_CALL_COUNT = 5000


def run(runner):
    @contextmanager
    def start_gatepost(name, *arguments):
        command = [sys.executable, "-m", "gatepost", "serve", "benchmarks.apps.cli_server", "--port", 0, *arguments]
        env = os.environ | {"GATEPOST_URL": URL, "GATEPOST_ISSUER": runner.issuer, "GATEPOST_SCOPES": "notes"}
        with (
            tempfile.TemporaryFile() as log,
            start_process(command, env=env, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            yield ServerProcess(name, process, process.stdout.readline().decode().strip().rpartition(":")[2]), log

    with (
        start_gatepost("with", "--metrics-port", 0) as (instrumented, log),
        start_gatepost("without", "--log-level", "warning") as (uninstrumented, _),
    ):
        runner.report(
            "Logs and metrics, µs",
            runner.measure_cpu_costs([instrumented, uninstrumented], CALL, 2 * runner.rounds),
            floor=0.8,
        )
        assert log.tell() > 1_000_000

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    wait_request = Request("tools/call", {"name": "wait", "_meta": {"progressToken": 1}})
    with start_gatepost("gatepost") as (server, _), ExitStack() as stack:
        server.measure_load(CALL, runner.tokens)
        initial_megabytes = server.rss_megabytes
        for index in range(WAITING_CALL_COUNT):
            client = stack.enter_context(socket.create_connection(server.host.split(":")))
            client.sendall(wait_request.encode_http(index, runner.tokens[index % 1000], server.host).encode())
            assert client.recv(100).startswith(b"HTTP/1.1 200")
        server.measure_load(CALL, runner.tokens[:100], 1)  # meanwhile each call starts its timers and disconnect task
        kilobytes_per_call = (server.rss_megabytes - initial_megabytes) * 1024 / WAITING_CALL_COUNT
        runner.report(
            f"Each of {WAITING_CALL_COUNT:,} waiting calls, KB", {"gatepost": kilobytes_per_call, "limit": 60}, floor=1
        )
