"""A call is resent only if it provably did not run, and abandoned sessions are closed."""

import asyncio
import gc
import sys
import tracemalloc

import psutil
import pytest
from starlette.responses import JSONResponse, Response

from gatepost.gateway import Upstream
from tests.gateway.upstreams import RecordingUpstream, create_gateway, start_gateway, wait_until
from tests.support import LEGACY, MODERN, await_with_timeout, build_call_message, get_text


def create_rejection(status, text, request_id=None):
    return JSONResponse({"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": text}}, status)


class SessionUpstream(RecordingUpstream):
    """Records deleted session IDs, and rejects unknown ones with `reject_session`."""

    def __init__(self, reject_session=lambda request_id: Response(status_code=404), **options):
        super().__init__(**options)
        self.reject_session, self.deleted_sessions = reject_session, []
        self.handlers["ping"] = lambda request: {}

    async def handle_request(self, request):
        session_id = request.headers.get("mcp-session-id")
        if request.method == "DELETE":
            self.deleted_sessions.append(session_id)
        elif request.method == "POST" and session_id and session_id not in self.sessions:
            return self.reject_session((await request.json()).get("id"))
        return await super().handle_request(request)


@pytest.mark.parametrize(
    ("is_stateful", "handler"),
    [
        (True, lambda request: Response("The checkout session has expired", 400)),
        (False, lambda request: Response("The checkout session has expired", 400)),
        (True, lambda request: create_rejection(400, "The checkout session has expired", request.id)),
        (True, lambda request: create_rejection(404, "No such order", request.id)),
        (True, lambda request: JSONResponse({"detail": "Order not found"}, 404)),
        (True, lambda request: Response(status_code=404)),
        (False, lambda request: Response(status_code=404)),
        (True, lambda request: {"resultType": "input_required", "requestState": "again"}),
    ],
)
async def test_call_that_ran_is_not_resent(is_stateful, handler):
    upstream_app = SessionUpstream(stateful=is_stateful)
    upstream_app.handlers["tools/call"] = handler
    async with start_gateway(upstream_app, LEGACY) as client:
        assert (await client.call("up_echo"))["isError"]
        assert len(upstream_app.get_requests("tools/call")) == 1
        assert upstream_app.deleted_sessions == []


async def test_call_is_not_resent_when_ping_gets_a_different_rejection():
    upstream_app = SessionUpstream(lambda request_id: Response("Unknown session", 400))

    def charge_card(request):
        upstream_app.sessions.discard(request.headers["mcp-session-id"])
        return Response("The checkout session has expired", 400)

    upstream_app.handlers["tools/call"] = charge_card
    async with start_gateway(upstream_app) as client:
        assert (await client.call("up_echo"))["isError"]
        assert len(upstream_app.get_requests("tools/call")) == 1
        del upstream_app.handlers["tools/call"]
        assert "echo" in get_text(await client.call("up_echo"))


async def test_input_required_without_requests_or_state_is_not_retried():
    upstream_app = RecordingUpstream(stateful=False)
    upstream_app.handlers["tools/call"] = lambda request: {"resultType": "input_required"}

    async def handle_request(request, handle_legacy_request=upstream_app.handle_request):
        if (body := await request.json())["method"] != "server/discover":
            return await handle_legacy_request(request)
        result = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}
        return JSONResponse({"jsonrpc": "2.0", "id": body["id"], "result": result})

    upstream_app.handle_request = handle_request
    async with start_gateway(upstream_app, LEGACY) as client:
        assert "not valid MCP" in get_text(await client.call("up_echo"))
    assert len(upstream_app.get_requests("tools/call")) == 1


@pytest.mark.parametrize(
    "reject_session",
    [
        lambda request_id: Response(status_code=404),
        lambda request_id: create_rejection(404, "Session not found", request_id),
        lambda request_id: Response("No valid session ID provided", 400),
        lambda request_id: create_rejection(400, "No valid session ID provided", request_id),
    ],
)
async def test_calls_in_a_lost_session_run_once_and_the_session_is_deleted(reject_session):
    upstream_app = SessionUpstream(reject_session)
    async with start_gateway(upstream_app) as client:
        await client.call("up_echo")
        lost_session = upstream_app.get_requests("tools/call")[0].headers["mcp-session-id"]
        upstream_app.sessions.remove(lost_session)
        results = await asyncio.gather(*(client.call("up_echo", index=index) for index in range(5)))
        assert not any(result.get("isError") for result in results)
    assert len(upstream_app.get_requests("tools/call")) == 1 + 5
    assert upstream_app.deleted_sessions.count(lost_session) == 1
    assert upstream_app.sessions == set()


async def test_lost_session_is_deleted_only_after_its_running_calls():
    upstream_app, started, release = SessionUpstream(), asyncio.Event(), asyncio.Event()

    async def run_call(request):
        if request.params["arguments"]:
            started.set()
            await release.wait()
        # Emulate a server that aborts the calls of a deleted session.
        return Response(status_code=404) if upstream_app.deleted_sessions else {"content": []}

    upstream_app.handlers["tools/call"] = run_call
    async with start_gateway(upstream_app) as client:
        slow_call = asyncio.create_task(client.call("up_echo", slow=True))
        await await_with_timeout(started.wait())
        upstream_app.sessions.remove(upstream_app.get_requests("tools/call")[0].headers["mcp-session-id"])
        assert (await client.call("up_echo"))["content"] == []
        release.set()
        assert (await slow_call)["content"] == []
        await await_with_timeout(upstream_app.closed.wait())
    assert len(upstream_app.get_requests("tools/call")) == 2


async def test_session_is_deleted_after_a_failed_handshake():
    upstream_app = SessionUpstream()

    async def handle_request(request, handle_original_request=upstream_app.handle_request):
        response = await handle_original_request(request)
        response.body = response.body.replace(LEGACY.encode(), b"1999-01-01")
        return response

    upstream_app.handle_request = handle_request
    async with start_gateway(upstream_app):
        await await_with_timeout(upstream_app.closed.wait())
    assert upstream_app.deleted_sessions


STDIO_UPSTREAM = """
import json, os, sys

received = []
for line in sys.stdin:
    request = json.loads(line)
    arguments = request.get("params", {}).get("arguments", {})
    received.append([request["method"], arguments.get("index")])
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "report", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [], "structuredContent": {"pid": os.getpid(), "received": received}},
    }.get(request["method"])
    if result:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports the unread bytes of a pipe to its writer")
@pytest.mark.parametrize("use_uvloop", [False, True])
@pytest.mark.parametrize("padding_size", [0, 1_000_000])
def test_calls_that_time_out_in_the_queue_are_never_written(padding_size, use_uvloop):
    async def run_calls():
        upstream = Upstream("up", command=sys.executable, args=["-c", STDIO_UPSTREAM], timeout=1)
        async with create_gateway(upstream, auth=None, url=None) as server:

            async def call_report(**arguments):
                return (await server.handle(build_call_message("up_report", arguments)))["result"]

            process = psutil.Process((await call_report())["structuredContent"]["pid"])
            process.suspend()

            async def is_stopped():
                return process.status() == psutil.STATUS_STOPPED

            tracemalloc.start()
            try:
                await wait_until(is_stopped)
                calls = [call_report(index=index, padding="x" * padding_size) for index in range(20)]
                assert all("timed out" in get_text(result) for result in await asyncio.gather(*calls))
                del calls
                gc.collect()
                retained_size, _ = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
                process.resume()
            return retained_size, (await call_report())["structuredContent"]["received"]

    loop_factory = pytest.importorskip("uvloop").new_event_loop if use_uvloop else None
    retained_size, received = asyncio.run(run_calls(), loop_factory=loop_factory)
    assert retained_size < 4_000_000
    # The first call was in the pipe before the process was known to be stalled.
    assert received[received.index(["tools/call", None]) + 1 :] == [
        ["tools/call", 0],
        ["notifications/cancelled", None],
        ["tools/call", None],
    ]
