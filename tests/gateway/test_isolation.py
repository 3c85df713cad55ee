"""Caller isolation: upstream credentials, cookies, sessions, processes and lists are not shared between callers."""

import asyncio
import logging
import time
from logging.handlers import QueueHandler

import psutil
import pytest
from starlette.responses import JSONResponse

from gatepost import Context, tool
from gatepost.gateway import ClientCredentials, TokenExchange, Upstream
from tests.gateway.upstreams import (
    RecordingUpstream,
    build_tool_entry,
    create_gateway,
    create_minimal_upstream,
    create_stdio_upstream,
    list_tool_names,
    start_gateway,
    wait_until,
)
from tests.support import LEGACY, StubVerifier, await_with_timeout, build_message, get_text, serve_with_client

CALL = {"name": "up_echo"}


async def test_upstream_receives_only_configured_headers(revision):
    upstream_app = RecordingUpstream()
    async with start_gateway(
        upstream_app, revision, headers={"X-Api-Key": "gateway-key"}, forward_headers=["X-Tenant"]
    ) as client:
        clients = {name: await client.open_session(name) for name in ("ada", "grace")}
        for name in ["ada", "grace"] * 2:
            request_headers = {"cookie": f"id={name}", "x-tenant": f"{name}-inc", "x-api-key": name, "x-other": name}
            await clients[name].post("tools/call", CALL, request_headers)
    calls = [request.headers for request in upstream_app.get_requests("tools/call")]
    assert [headers["x-tenant"] for headers in calls] == ["ada-inc", "grace-inc"] * 2
    sessions = [headers["mcp-session-id"] for headers in calls]
    assert sessions[:2] == sessions[2:] and sessions[0] != sessions[1]
    standard_headers = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
    for request in upstream_app.requests:
        assert {name for name in request.headers if not name.startswith("mcp-")} - standard_headers == {
            "x-api-key",
            "x-tenant",
        }
        assert request.headers["x-api-key"] == "gateway-key"


async def test_sessions_are_bounded_expire_and_reopen_after_loss():
    upstream_app = RecordingUpstream()
    async with start_gateway(upstream_app, max_sessions=2, idle_timeout=1) as client:
        for name in "abc":
            await (await client.open_session(name)).call("up_echo")
        await await_with_timeout(upstream_app.closed.wait())
        assert len(upstream_app.sessions) == 2 + 1  # includes the gateway's own session
        while len(upstream_app.sessions) != 1:
            upstream_app.closed.clear()
            await await_with_timeout(upstream_app.closed.wait())
        await client.call("up_echo")
        upstream_app.sessions.clear()
        assert "echo" in get_text(await client.call("up_echo"))


async def test_stateless_upstream_is_initialized_once():
    upstream_app = RecordingUpstream(stateful=False)
    async with start_gateway(upstream_app) as client:
        for name in "abc":
            await (await client.open_session(name)).call("up_echo")
    assert len(upstream_app.get_requests("initialize")) == 1


@pytest.fixture
def token_endpoint(fake_issuer):
    """Records request bodies in `forms`, and merges `response_overrides` into each token response."""

    async def issue_token(request):
        form = dict(await request.form())
        fake_issuer.forms.append(form | {"basic": request.headers["authorization"]})
        token = f"for-{form.get('subject_token', 'gateway')[::-1]}-{len(fake_issuer.forms)}"
        return JSONResponse(
            {"access_token": token, "token_type": "Bearer", "expires_in": 600} | fake_issuer.response_overrides
        )

    fake_issuer.forms, fake_issuer.response_overrides = [], {}
    fake_issuer.documents["/token"] = lambda: issue_token
    fake_issuer.client_options = {
        "token_url": f"{fake_issuer.origin}/token",
        "client_id": "gw",
        "client_secret": "s3cret",
    }
    return fake_issuer


async def test_client_credentials_token_is_cached_until_401(token_endpoint):
    upstream_app = RecordingUpstream()
    async with start_gateway(
        upstream_app, credentials=ClientCredentials(**token_endpoint.client_options, scopes="a b")
    ) as client:
        await asyncio.gather(*(client.call("up_echo") for _ in range(5)))
        assert token_endpoint.forms == [
            {"grant_type": "client_credentials", "scope": "a b", "basic": "Basic Z3c6czNjcmV0"}
        ]
        upstream_app.handlers["tools/call"] = lambda request: JSONResponse({}, 401)
        for _ in range(2):
            await client.call("up_echo")
    assert [request.headers["authorization"][-1] for request in upstream_app.get_requests("tools/call")] == list(
        "1111112"
    )


async def test_exchanged_token_and_tool_list_are_per_caller(token_endpoint, revision):
    upstream_app = RecordingUpstream(stateful=False)
    upstream_app.handlers["tools/list"] = lambda request: {
        "tools": [build_tool_entry(request.headers["authorization"].split("-")[1][::-1])]
    }
    async with start_gateway(
        upstream_app, revision, credentials=TokenExchange(**token_endpoint.client_options, audience="docs")
    ) as client:
        alice, grace = await client.open_session("alice"), await client.open_session("grace")
        assert await asyncio.gather(*map(list_tool_names, [alice, grace] * 2)) == [["up_alice"], ["up_grace"]] * 2
        assert "error" in await grace.get_reply("tools/call", {"name": "up_alice"})
        await grace.call("up_grace")
    assert upstream_app.get_requests("tools/call")[0].headers["authorization"].startswith("Bearer for-ecarg")
    assert not any(
        "alice" in str(request.headers) or "grace" in str(request.headers) for request in upstream_app.requests
    )
    assert sorted((form["subject_token"], form["audience"]) for form in token_endpoint.forms) == [
        ("alice", "docs"),
        ("grace", "docs"),
    ]


def create_token_exchange_server(token_endpoint, lifetime=3600):
    api_token = TokenExchange(**token_endpoint.client_options, resource="https://api.example.com").provider

    @tool
    async def call_api(ctx: Context) -> str:
        return await api_token.use(ctx)

    return create_gateway(tools=[call_api], providers=[api_token], auth=StubVerifier(lifetime))


@pytest.mark.parametrize(
    ("lifetime", "overrides", "fetch_count"), [(3600, {}, 1), (3600, {"expires_in": 0}, 2), (-1, {}, 2)], ids=str
)
async def test_exchanged_token_is_cached_until_either_token_expires(token_endpoint, lifetime, overrides, fetch_count):
    token_endpoint.response_overrides = overrides
    async with serve_with_client(create_token_exchange_server(token_endpoint, lifetime), token="ada") as client:
        assert [get_text(await client.call("call_api")) for _ in range(2)] == ["for-ada-1", f"for-ada-{fetch_count}"]


@pytest.mark.parametrize(
    "overrides", [{"access_token": "ada"}, {"token_type": "N_A"}, {"access_token": "a\r\nb"}], ids=str
)
async def test_token_exchange_rejects_subject_token_and_invalid_tokens(token_endpoint, overrides):
    token_endpoint.response_overrides = overrides
    async with serve_with_client(create_token_exchange_server(token_endpoint), token="ada") as client:
        assert get_text(await client.call("call_api")) == "The issuer returned no token for this call"


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"forward_headers": ["Authorization"]}, "cannot be forwarded"),
        ({"forward_headers": ["cookie"]}, "cannot be forwarded"),
        ({"headers": {"Mcp-Session-Id": "x"}}, "cannot be set"),
        ({"headers": {"X-Key": "s3cret\r\nX-Other: 1"}}, "one line"),
        ({"command": "x"}, "Exactly one of url and command"),
        ({"shared": True}, "shared cannot be combined with url"),
    ],
)
def test_unsafe_upstream_options_are_rejected(options, expected_error):
    with pytest.raises(ValueError, match=expected_error) as raised:
        Upstream("up", url="https://example.com/mcp?key=s3cret", **options)
    assert "s3cret" not in str(raised.value)


async def get_upstream_pid(client, name):
    return (await (await client.open_session(name)).call("up_get_pid"))["structuredContent"]["result"]


async def has_exited(pid):
    return not psutil.pid_exists(pid)


async def test_stdio_processes_are_per_caller_bounded_and_closed_when_idle(monkeypatch):
    monkeypatch.setenv("SECRET_OF_THE_GATEWAY", "x")
    upstream = create_minimal_upstream(env={"LISTED": 1}, max_sessions=2, idle_timeout=2)
    async with serve_with_client(create_gateway(upstream), token="ada") as client:
        names = set((await client.call("up_list_environment"))["structuredContent"]["result"])
        assert names - {"LC_CTYPE"} == {"LISTED", "PATH"}  # Python's locale coercion sets LC_CTYPE
        ada_pid, grace_pid = await get_upstream_pid(client, "ada"), await get_upstream_pid(client, "grace")
        assert ada_pid != grace_pid and await get_upstream_pid(client, "ada") == ada_pid
        third_pid = await get_upstream_pid(client, "third")
        await wait_until(lambda: has_exited(grace_pid))
        await wait_until(lambda: has_exited(third_pid))
        last_pid = await get_upstream_pid(client, "ada")
    assert await has_exited(last_pid)


async def test_crashed_process_fails_its_call_and_is_restarted():
    async with serve_with_client(create_gateway(create_minimal_upstream()), token="ada") as client:
        ada_pid, grace_pid = await get_upstream_pid(client, "ada"), await get_upstream_pid(client, "grace")
        assert get_text(await client.call("up_crash")) == "The upstream 'up' has exited"
        assert await get_upstream_pid(client, "ada") != ada_pid and await get_upstream_pid(client, "grace") == grace_pid


async def test_failing_command_is_restarted_with_backoff(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gatepost.upstreams")
    script = "date +%s.%N >> starts; echo 'no such flag' >&2"
    async with serve_with_client(
        create_gateway(Upstream("up", command="sh", args=["-c", script], cwd=tmp_path)), token="ada"
    ) as client:
        assert await list_tool_names(client) == []

        async def has_started_four_times():
            return len((tmp_path / "starts").read_text().split()) >= 4

        await wait_until(has_started_four_times)
    first, *_, last = map(float, (tmp_path / "starts").read_text().split())
    assert first + 0.7 <= last < time.time() and "up printed 'no such flag'" in caplog.text


@pytest.fixture
def upstream_log(caplog):
    """An `asyncio.Queue` of the log records for the output of stdio upstreams."""
    logger, handler = logging.getLogger("gatepost.upstreams"), QueueHandler(asyncio.Queue())
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(handler)
    yield handler.queue
    logger.removeHandler(handler)


async def test_shared_process_serves_all_callers_with_cancellation_but_no_elicitation(upstream_log):
    async with serve_with_client(create_gateway(create_stdio_upstream(shared=True)), LEGACY, "ada") as client:
        assert await get_upstream_pid(client, "ada") == await get_upstream_pid(client, "grace")
        session = await client.open_session(elicitation={})
        assert "elicitation" in (await session.get_reply("tools/call", {"name": "up_greet"}))["error"]["message"]
        async with session.stream(
            build_message("tools/call", {"name": "up_wait", "_meta": {"progressToken": 1}}, LEGACY)
        ) as messages:
            await anext(messages)
        while "stopped waiting" not in (await await_with_timeout(upstream_log.get())).getMessage():
            pass


async def test_stdio_upstream_does_not_receive_client_roots():
    async with serve_with_client(create_gateway(create_stdio_upstream()), token="ada") as client:
        reply = await client.get_reply("tools/call", {"name": "up_list_roots"}, capabilities={"roots": {}})
    assert "roots capability" in reply["error"]["message"]
