"""Every kind of request, small and large, compared with the faster of the SDK and FastMCP."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

from benchmarks.harness import Request, build_call, start_server
from benchmarks.reference import CALL, LIST

BASELINES = ("sdk", "fastmcp")


def build_read(uri, marker):
    return Request("resources/read", {"uri": uri}, marker)


def build_text_call(size):
    return build_call("measure", {"text": "x" * size}, f"Length {size}", count=30 if size > 1000 else None)


# The floor is 2 where the framework does most of the work, and 1 where JSON, RSA, uvicorn or the handler does.
CASES = {
    "Static resource": (build_read("bench://about", "A static page"), 2),
    "Template, of 50": (build_read("bench://pages49/a", "The page a"), 2),
    "Prompt": (Request("prompts/get", {"name": "summarise", "arguments": {"topic": "tea"}}, "Summarise tea"), 2),
    "Sync tool": (build_call("in_thread", {"text": "a"}, "Done: a"), 2),
    "Tool error": (build_call("fail", {}, "No such note"), 2),
    "Invalid arguments": (build_call("measure", {}, '"isError":true'), 2),
    "Refusal: bad signature": (replace(CALL, status=401, marker="invalid_token", marker_count=None), 1),
    "Refusal: no token": (replace(CALL, status=401, anonymous=True, marker="", marker_count=None), 1),
    "1 KB argument": (build_text_call(1000), 2),
    "300 KB argument": (build_text_call(300_000), 1),
    "3 MB argument": (build_text_call(3_000_000), 1),
    "1,000-row result": (build_call("rows", {"count": 1000}, "A row", 2000, count=30), 1),
    "10,000-row result": (build_call("rows", {"count": 10_000}, "A row", 20_000, count=5), 1),
    **{
        f"{shape.title()} of {size} providers": (build_call(f"{shape}_{size}", {}, f"Sum {size}", connections=4), 2)
        for shape in ("chain", "fan")
        for size in (20, 200)
    },
}


def run(runner):
    gatepost_costs = {}

    @contextmanager
    def start_servers(**options):
        with ExitStack() as stack:
            servers = [
                stack.enter_context(start_server(name, issuer=runner.issuer, **options))
                for name in ("gatepost", *BASELINES)
            ]
            for server in servers:
                server.send(CALL, 0, runner.tokens[0])
            yield servers

    def compare_costs(title, servers, request, floor):
        costs = runner.measure_cpu_costs(servers, request, rounds=min(runner.rounds, 5))
        gatepost_costs[title] = costs["gatepost"]
        runner.report(f"{title}, µs", costs, floor, BASELINES)

    with start_servers(templates=50) as servers:
        for title, (request, floor) in CASES.items():
            compare_costs(title, servers, request, floor)
    with start_servers(templates=1, streams=True) as servers:
        request = Request("tools/call", {"name": "count", "_meta": {"progressToken": 1}}, "notifications/progress", 3)
        compare_costs("Streamed progress", servers, request, 2)
    with start_servers(mounted=True) as servers:
        compare_costs("Call, mounted", servers, replace(CALL, path="/api/mcp"), 2)
    with start_servers(tools=200) as servers:
        compare_costs("List of 200 tools", servers, replace(LIST, marker_count=200, count=30), 2)
    with start_servers(tools=2000) as servers:
        compare_costs("List of 2,000 tools", servers, replace(LIST, marker_count=2000, count=10), 2)
        compare_costs("Call among 2,000 tools", servers, replace(CALL, connections=4), 2)
    with start_servers(templates=500) as servers:
        compare_costs(
            "Template, of 500", servers, replace(build_read("bench://pages499/a", "The page a"), connections=4), 2
        )
    for small, large in (
        ("300 KB argument", "3 MB argument"),
        ("1,000-row result", "10,000-row result"),
        ("Chain of 20 providers", "Chain of 200 providers"),
        ("Fan of 20 providers", "Fan of 200 providers"),
        ("List of 200 tools", "List of 2,000 tools"),
        ("Template, of 50", "Template, of 500"),
    ):
        runner.report(
            f"Growth: {large}",
            {"times the cost": gatepost_costs[large] / gatepost_costs[small], "times the size": 10},
            0.8,
        )
