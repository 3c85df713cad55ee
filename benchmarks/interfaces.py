"""Interfaces other than a standalone HTTP server (stdio, `handle`, a wrapped host app), and startup time."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib import import_module

from benchmarks.harness import Request, ServerProcess, build_call, start_process, start_server
from benchmarks.reference import CALL
from benchmarks.wide import BASELINES

FRAMEWORKS = ("gatepost", *BASELINES)
SEARCH = build_call("search_0", {"query": "Buy milk"})


def run(runner):
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        commands = {name: [sys.executable, "-m", "benchmarks.serve", name, "{}", "stdio"] for name in FRAMEWORKS}
        children = [
            ServerProcess(name, stack.enter_context(start_process(command, **pipes)))
            for name, command in commands.items()
        ]
        runner.report("Call on stdio, µs", runner.measure_medians(children, measure_stdio_call), 2, BASELINES)

    servers = {name: import_module(f"benchmarks.apps.{name}").build_server() for name in FRAMEWORKS}
    in_process = runner.measure_medians(
        FRAMEWORKS, lambda name: asyncio.run(measure_in_process_call(name, servers[name]))
    )
    runner.report("Call by handle, µs", in_process, 1, BASELINES)

    for tools, rounds in ((50, runner.rounds), (2000, min(runner.rounds, 3))):

        def measure_startup(name, tools=tools):
            with start_server(name, issuer=runner.issuer, tools=tools) as server:
                assert "Buy milk" in server.send(CALL, 0, runner.tokens[0]).text
                return server.cpu_seconds * 1000

        runner.report(
            f"Start, {tools:,} tools, ms", runner.measure_medians(FRAMEWORKS, measure_startup, rounds), 1, BASELINES
        )

    with (
        start_server("host", "wrapped", wrapped=True, issuer=runner.issuer) as wrapped,
        start_server("host", "alone", wrapped=False, issuer=runner.issuer) as unwrapped,
    ):
        costs = runner.measure_cpu_costs([wrapped, unwrapped], Request("items", path="/items"), 2 * runner.rounds)
        runner.report("A FastAPI host's own route, µs", costs, 0.95)


def measure_stdio_call(child, count=1000):
    initial_cpu = child.cpu_seconds
    for request_id in range(count):
        child.process.stdin.write(SEARCH.build(request_id, "")[1] + "\n")
        assert json.loads(child.process.stdout.readline())["result"]["structuredContent"]["text"] == "Buy milk"
    return (child.cpu_seconds - initial_cpu) / count * 1e6


async def measure_in_process_call(name, server, count=3000):
    """The baselines have only `call_tool`, which reads no JSON-RPC message and writes none."""
    message, initial_cpu = json.loads(SEARCH.build(1, "")[1]), time.process_time()
    for _ in range(count):
        result = await (server.handle(message) if name == "gatepost" else server.call_tool(**SEARCH.params))
    cpu_seconds = time.process_time() - initial_cpu
    assert "Buy milk" in str(result)
    return cpu_seconds / count * 1e6
