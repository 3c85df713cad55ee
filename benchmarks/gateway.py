"""Proxying to a Gatepost upstream, compared with FastMCP's `create_proxy` with its defaults."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

from benchmarks.harness import LOAD_CORE, build_call, start_server
from benchmarks.reference import LIST

SEARCH = build_call("search_0", {"query": "Buy milk"}, "Buy milk", 2)


def run(runner):
    @contextmanager
    def start_gateways(upstream_count=1, **options):
        with ExitStack() as stack:
            upstream = stack.enter_context(start_server("gatepost", "directly", LOAD_CORE, **options))
            upstream.send(SEARCH, 0, "unread")
            urls = [f"http://{upstream.host}/mcp"] * upstream_count
            gateways = [
                stack.enter_context(start_server(name, issuer=runner.issuer, upstreams=urls))
                for name in ("gatepost", "fastmcp")
            ]
            for gateway in gateways:
                gateway.send(LIST, 0, runner.tokens[0])
            yield upstream, gateways

    with start_gateways() as (upstream, gateways):
        runner.report("Relayed call, µs", runner.measure_cpu_costs(gateways, replace(SEARCH, connections=8)), floor=25)

        def measure_median_latency(server):
            server.measure_load(replace(SEARCH, connections=1), runner.tokens, 1)
            return server.latency[0]

        direct_ms, gatepost_ms, fastmcp_ms = runner.measure_medians(
            [upstream, *gateways], measure_median_latency
        ).values()
        runner.report(
            "Added at the median, one client, ms",
            {"gatepost": gatepost_ms - direct_ms, "fastmcp": fastmcp_ms - direct_ms},
        )
        runner.report("The same against its limit, ms", {"gatepost": gatepost_ms - direct_ms, "limit": 2}, floor=1)
    with start_gateways(templates=1) as (_, gateways):
        # 37,500 rows make 3 MB, with the text copy.
        runner.report(
            "3 MB result, µs",
            runner.measure_cpu_costs(gateways, build_call("rows", {"count": 37_500}, "A row", count=2), 3),
            1,
        )
    with start_gateways(20, tools=100) as (_, gateways):
        runner.report(
            "List, 20 upstreams, 2,000 tools, µs",
            runner.measure_cpu_costs(gateways, replace(LIST, marker_count=2000, count=3), 3),
            1,
        )
        prefixed_call = build_call("up19_search_0", {"query": "Buy milk"}, "Buy milk", 2, count=10)
        runner.report("Call, 20 upstreams, 2,000 tools, µs", runner.measure_cpu_costs(gateways, prefixed_call, 3), 1)
