"""The reference call and `tools/list`, compared with the tuned SDK, FastMCP, the TypeScript SDK and a bare ASGI app."""

from contextlib import ExitStack
from dataclasses import replace

from benchmarks.apps.common import TOOL_COUNT
from benchmarks.harness import CLIENT_INFO, LEGACY, Request, build_call, start_server

CALL = build_call("add_note", {"text": "Buy milk"}, "Buy milk", 2)
LIST = Request("tools/list", None, '"inputSchema"', TOOL_COUNT)
INITIALIZE_PARAMS = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": CLIENT_INFO}
INITIALIZE = Request("initialize", INITIALIZE_PARAMS, revision=LEGACY)


def run(runner):
    with ExitStack() as stack:
        names = ["gatepost", "sdk", "fastmcp", "typescript", "bare"]
        *servers, bare = all_servers = [stack.enter_context(start_server(name, issuer=runner.issuer)) for name in names]

        def report_memory(title):
            runner.report(f"{title}, MB", {server.name: server.rss_megabytes for server in all_servers}, floor=1)

        for server in all_servers:
            assert server.send(CALL, 7, "garbled").status_code == 401 or server is bare
        report_memory("Idle after start")
        for server in servers:
            note = server.send(CALL, 7, runner.tokens[7]).json()["result"]["structuredContent"]
            assert note == {"owner": "account-user7", "text": "Buy milk", "length": 8}
            assert server.send(replace(CALL, status=401), 7, runner.tokens[7]).status_code == 401
        runner.report("Call, 2026, µs", runner.measure_cpu_costs(all_servers, CALL), floor=4)
        for index, name in enumerate(("p50", "p99")):
            runner.report(f"Call, 2026, {name}, ms", {server.name: server.latency[index] for server in all_servers})
        # A client sends back the session id that it was given. The stateless baselines issue none, and ignore this one.
        session = servers[0].send(INITIALIZE, 0, runner.tokens[0]).headers["mcp-session-id"]
        legacy = replace(CALL, revision=LEGACY, session=session)
        runner.report("Call, 2025, µs", runner.measure_cpu_costs(all_servers, legacy), floor=7)
        with start_server("bare", size=len(servers[0].send(LIST, 0, runner.tokens[0]).content)) as bare_with_same_size:
            runner.report("List, µs", runner.measure_cpu_costs([*servers, bare_with_same_size], LIST), floor=25)
        report_memory("Idle after the load")
