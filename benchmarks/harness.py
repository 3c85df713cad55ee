"""Start servers, generate load with wrk, and measure their CPU time and memory."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

MODERN, LEGACY = "2026-07-28", "2025-11-25"
CLIENT_INFO = {"name": "bench", "version": "1"}
SERVER_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
BENCHMARK_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class Request:
    """A request and its expected response: `status`, and `marker` `marker_count` times (by default, at least once)."""

    method: str
    params: dict | None = None
    marker: str = '"result"'
    marker_count: int | None = None
    revision: str = MODERN
    status: int = 200
    anonymous: bool = False
    session: str | None = None
    path: str = "/mcp"
    connections: int = 32
    count: int | None = None
    """For a large request: send this many sequentially instead of running wrk."""

    def build(self, request_id, token):
        """Return the headers and body. Request N is sent with the token of user N."""
        params = dict(self.params or {})
        headers = {
            "authorization": f"Bearer {token[:-8] + 'AAAAAAAA' if self.status == 401 else token}",
            "content-type": "application/json",
            "accept": "application/json, text/event-stream",
            "mcp-protocol-version": self.revision,
        }
        if self.anonymous:
            del headers["authorization"]
        if self.session:
            headers["mcp-session-id"] = self.session
        if self.revision == MODERN:
            name = params.get("name", params.get("uri"))
            headers |= {"mcp-method": self.method} | ({"mcp-name": name} if name else {})
            params["_meta"] = params.get("_meta", {}) | {
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
            }
        return headers, json.dumps({"jsonrpc": "2.0", "id": request_id, "method": self.method, "params": params})

    def encode_http(self, request_id, token, host):
        headers, body = self.build(request_id, token)
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {self.path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(body)}\r\n{fields}\r\n{body}"

    def is_expected_response(self, status, text):
        match_count = text.count(self.marker)
        return status == self.status and (match_count == self.marker_count if self.marker_count else match_count > 0)


def build_call(name, arguments=None, marker='"result"', marker_count=None, **options):
    return Request("tools/call", {"name": name, "arguments": arguments or {}}, marker, marker_count, **options)


class UnexpectedResponseError(Exception):
    pass


class ServerProcess:
    def __init__(self, name, process, port=0):
        self.name, self.process, self.host = name, process, f"127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=f"http://{self.host}", timeout=300, trust_env=False, verify=False)
        self.latency = None
        """The last load's median and 99th percentile, in ms."""

    @property
    def rss_megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    @property
    def cpu_seconds(self):
        """CPU time of all its threads, from Linux's per-process CPU clock."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def send(self, request, request_id, token):
        headers, body = request.build(request_id, token)
        return self.http.post(request.path, headers=headers | {"connection": "close"}, content=body)

    def measure_load(self, request, tokens, seconds=None, first_id=0):
        """Return microseconds of server CPU per request, over `seconds`, or else with each token sent once."""
        self.send(Request("ping"), 0, tokens[0])  # wait for startup and for the previous load's backlog
        if request.count:
            return self._measure_sequential_requests(request, tokens[0])
        with tempfile.NamedTemporaryFile("w", newline="") as request_file:
            request_file.writelines(
                request.encode_http(request_id, token, self.host) + "\0"
                for request_id, token in enumerate(tokens, first_id)
            )
            request_file.flush()
            wrk = f"wrk -t1 -c{request.connections} -d{seconds or 300}s --timeout=30s".split()
            checks = [request.marker, request.marker_count or 0, request.status, "repeat" if seconds else "once"]
            command = ["taskset", "-c", LOAD_CORE, *wrk, "-s", BENCHMARK_DIRECTORY / "load.lua", f"http://{self.host}"]
            initial_cpu = self.cpu_seconds
            output = subprocess.check_output([*map(str, [*command, "--", request_file.name, *checks])], text=True)
            cpu_seconds = self.cpu_seconds - initial_cpu
        count, failure_count, *percentiles = map(int, output.split("RESULT")[1].split())
        if failure_count or not count:
            raise UnexpectedResponseError(
                f"{self.name}: {failure_count} of {count} responses to {request.method} failed validation"
            )
        self.latency = [microseconds / 1000 for microseconds in percentiles]
        self.send(Request("ping"), 0, tokens[0])  # drain the backlog before the next server uses the core
        return cpu_seconds / count * 1e6

    def _measure_sequential_requests(self, request, token):
        initial_cpu = self.cpu_seconds
        for _ in range(request.count):
            response = self.send(request, 0, token)
            if not request.is_expected_response(response.status_code, response.text):
                raise UnexpectedResponseError(
                    f"{self.name}: unexpected response to {request.method}: {response.text[:200]}"
                )
        return (self.cpu_seconds - initial_cpu) / request.count * 1e6


@contextmanager
def start_process(command, core=SERVER_CORE, **options):
    with subprocess.Popen(["taskset", "-c", str(core), *map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_server(app, name=None, core=SERVER_CORE, **options):
    """Start a module of `apps/` with `options`. Its socket queues connections until the server has started."""
    program = (
        ["node", BENCHMARK_DIRECTORY / "apps/typescript.mjs"]
        if app == "typescript"
        else [sys.executable, "-m", "benchmarks.serve", app]
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    command, port = [*program, json.dumps(options), listener.fileno()], listener.getsockname()[1]
    with listener, start_process(command, core, pass_fds=[listener.fileno()]) as process:
        listener.close()
        yield ServerProcess(name or app, process, port)
