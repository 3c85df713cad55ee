"""Start Gatepost and third-party servers on loopback."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager

from tests.interop.node import INTEROP_DIRECTORY
from tests.support import GATEPOST, ROOT, find_free_port, read_line_containing, run_command, start_process

NODE_BIN_DIRECTORY = INTEROP_DIRECTORY / "node_modules" / ".bin"
SCORED_SCENARIO_COUNTS = {"2026-07-28": 37, "2025-11-25": 30}


async def wait_for_port(port):
    """Poll until `port` accepts connections: these programs have no common readiness signal."""
    async with asyncio.timeout(60):
        while True:
            try:
                return (await asyncio.open_connection("127.0.0.1", port))[1].close()
            except OSError:
                await asyncio.sleep(0.05)


@asynccontextmanager
async def start_asgi_server(name, target, port=None, **options):
    port = port or find_free_port()
    arguments = {
        "uvicorn": ["--port", port, "--no-access-log"],
        "hypercorn": ["--bind", f"127.0.0.1:{port}"],
        "granian": ["--interface", "asgi", "--port", port],
    }[name]
    async with start_process(sys.executable, "-m", name, *arguments, target, **{"cwd": ROOT} | options) as child:
        await wait_for_port(port)
        yield child, f"http://127.0.0.1:{port}"


@asynccontextmanager
async def start_gatepost(*arguments, port=0, **options):
    """Run `gatepost serve`, and yield the process and its origin."""
    async with start_process(*GATEPOST, "serve", *arguments, "--port", port, **{"cwd": ROOT} | options) as child:
        yield child, (await read_line_containing(child.stdout, "listening on")).split()[-1]


@asynccontextmanager
async def start_nginx(directory, location, upstreams=""):
    port = find_free_port()
    paths = "".join(f"{kind}_temp_path {directory};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/nginx.pid; error_log {directory}/nginx.log; events {{}}"
        f"http {{ access_log off; {paths} {upstreams} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    async with start_process("nginx", "-e", directory / "nginx.log", "-c", directory / "nginx.conf"):
        await wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


async def assert_conforms(url, revision, directory, known_failures=()):
    """Run the conformance suite. Every scored scenario must pass, except `known_failures`."""
    command = [NODE_BIN_DIRECTORY / "conformance", "server", "--url", url, "--requirements", revision]
    _, output = await run_command(*command, cwd=directory)
    summary, _, unscored = output.rpartition("=== SUMMARY ===")[2].partition("Not scored")
    results = {name: symbol for symbol, name in re.findall(r"([✓✗]) (\S+):", summary) if f" {name} (" not in unscored}
    assert len(results) == SCORED_SCENARIO_COUNTS[revision], output[-3000:]
    assert {name for name, symbol in results.items() if symbol == "✗"} == set(known_failures), output
