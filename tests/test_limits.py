"""`body_timeout`, `max_in_flight`, rate limits, and settings from the environment."""

import asyncio

import pytest

from gatepost import Context, Server, tool
from gatepost.auth import NO_AUTH
from tests.gateway.upstreams import RecordingUpstream, start_gateway
from tests.support import (
    LEGACY,
    URL,
    StubVerifier,
    await_with_timeout,
    build_call_message,
    build_message,
    serve_with_client,
    wait_forever,
)

echo = tool(lambda: "hi", name="echo")


@pytest.mark.parametrize("missing_bytes", [1, 10_000])
async def test_body_timeout_returns_408(missing_bytes, assert_no_warnings):
    async with serve_with_client(Server("s", tools=[echo], body_timeout=0.1)) as client:
        body = build_call_message("echo")
        reader, writer = await client.start(body, omitted_byte_count=min(missing_bytes, len(str(body))))
        response = await await_with_timeout(reader.read())
        writer.close()
    assert response.startswith(b"HTTP/1.1 408") and b"body_timeout" in response


async def test_body_timeout_does_not_limit_call_duration():
    @tool
    async def slow() -> str:
        await asyncio.sleep(0.5)
        return "done"

    async with serve_with_client(Server("s", tools=[slow], body_timeout=0.25)) as client:
        assert not (await client.call("slow"))["isError"]


async def test_max_in_flight_rejects_calls_but_accepts_cancellations():
    @tool
    async def wait(ctx: Context) -> None:
        await ctx.log("info", "waiting")
        await wait_forever()

    async with serve_with_client(Server("s", tools=[wait, echo], max_in_flight=1), LEGACY) as client:
        session = await client.open_session()
        async with session.stream(build_call_message("wait", revision=LEGACY)) as messages:
            await anext(messages)
            for padding in ("", "x" * 100_000):
                rejected = await client.post("tools/call", {"name": "echo", "padding": padding})
                assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
            assert (await client.http.get(client.origin + "/healthz")).status_code == 200
            await session.cancel(1)
            assert [message async for message in messages] == []
        assert not (await client.call("echo"))["isError"]


async def get_call_statuses(client, name, count):
    return [(await client.post("tools/call", {"name": name})).status_code for _ in range(count)]


async def test_rate_limits_are_per_caller_and_per_tool():
    limited_tool = tool(lambda: 1, name="limited", rate_limit="1/hour")
    server = Server("s", tools=[echo, limited_tool], url=URL, auth=StubVerifier(), rate_limit="3/hour")
    async with serve_with_client(server, token="ada") as client:
        assert await get_call_statuses(client, "limited", 3) == [200, 429, 429]
        assert await get_call_statuses(client, "echo", 3) == [200, 200, 429]
        rejected = await client.post("tools/call", {"name": "echo"})
        assert 3500 < int(rejected.headers["retry-after"]) <= 3600 and "3 per 1 hour" in rejected.text
        assert (await client.post("tools/list")).status_code == 200
        assert await get_call_statuses(await client.open_session("grace"), "limited", 1) == [200]


async def test_rate_limit_applies_to_upstream_tool():
    async with start_gateway(RecordingUpstream("a", "b"), tool_rate_limits={"a": "1/hour"}) as client:
        assert await get_call_statuses(client, "up_a", 2) + await get_call_statuses(client, "up_b", 2) == [
            200,
            429,
            200,
            200,
        ]


async def test_health_endpoints_skip_token_and_host_validation():
    async with serve_with_client(Server("s", auth=StubVerifier())) as client:
        for path in ("/healthz", "/readyz"):
            assert (await client.http.get(client.origin + path, headers={"host": "10.1.2.3:8000"})).status_code == 200


async def test_environment_supplies_settings_omitted_in_code(monkeypatch, issuer):
    variables = {"URL": f" {URL} ", "ISSUER": issuer.url, "SCOPES": '["a", "b"]', "PAGE_SIZE": "1", "VERSION": "env"}
    for name, value in (variables | {"IMPLIED_SCOPES": '{"all": "a b"}'}).items():
        monkeypatch.setenv(f"GATEPOST_{name}", value)
    server = Server("s", version="code", tools=[echo, tool(echo.function, name="other")])
    identity = await server.authorize(issuer.mint("ada", audience=URL, scopes="all"))
    result = (await server.handle(build_message("tools/list"), identity=identity))["result"]
    assert len(result["tools"]) == 1 and "code" in str(result["_meta"])
    with pytest.raises(ValueError, match="require authentication"):
        Server("s", auth=NO_AUTH)


GUID = "11111111-2222-3333-4444-555555555555"


@pytest.mark.parametrize(
    ("variables", "expected_repr"),
    [
        ({"CLERK_PUBLISHABLE_KEY": "pk_test_Y2xlcmsuZXhhbXBsZS5jb20k"}, "<Clerk https://clerk.example.com>"),
        ({"AUTH": " Auth0", "ISSUER": "acme.auth0.com"}, "<Auth0 https://acme.auth0.com/>"),
        ({"AUTH": "keycloak", "ISSUER": "https://k.example/realms/r/"}, "<Keycloak https://k.example/realms/r>"),
        ({"AUTH": "entra", "ISSUER": GUID, "AUDIENCE": GUID}, f"<Entra https://login.microsoftonline.com/{GUID}/v2.0>"),
        (
            {"ISSUER": "https://i.example", "INTROSPECTION_CLIENT_ID": "a", "INTROSPECTION_CLIENT_SECRET": "b"},
            "<IntrospectionVerifier https://i.example>",
        ),
        ({"AUTH": "none"}, repr(NO_AUTH)),
    ],
)
def test_environment_selects_verifier(variables, expected_repr, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"GATEPOST_{name}", value)
    assert repr(Server("s").auth) == expected_repr


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"rate_limit": "often"}, "10/minute"),
        ({"secret_key": "s3cret"}, "32 characters"),
        ({"redis_url": "http://:s3cret@example.com"}, "redis://"),
        ({"redis_url": "redis://:s3cret@localhost?socket_timout=1"}, "socket_timout"),
        ({"redis_url": "redis://:s3cret@localhost?socket_timeout=soon"}, "socket_timeout"),
        ({"redis_url": "redis://:s3cret@localhost?ssl"}, "'ssl' of redis_url has no value"),
        ({"redis_url": "redis://:s3cret@localhost/one"}, "database number"),
        ({"redis_url": "redis://:s3cret/x@localhost"}, "percent-encode"),
    ],
)
def test_invalid_setting_error_names_the_cause_and_omits_secrets(settings, expected_error):
    with pytest.raises(ValueError, match=expected_error) as raised:
        Server("s", **settings)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "variable", "stricter", "less_strict"),
    [
        ("scopes", "read, write", ["read", "write", "admin"], ["read"]),
        ("allowed_hosts", "a.example", [], ["a.example", "b.example"]),
        ("allowed_origins", "https://a.example", ["https://a.example"], ["*"]),
        ("trusted_proxies", "192.0.2.1", [], ["192.0.2.2"]),
    ],
)
def test_argument_cannot_relax_access_variable(name, variable, stricter, less_strict, monkeypatch):
    monkeypatch.setenv(f"GATEPOST_{name.upper()}", variable)
    Server("s", auth=StubVerifier(), **{name: stricter})
    with pytest.raises(ValueError, match=f"GATEPOST_{name.upper()} would have no effect"):
        Server("s", auth=StubVerifier(), **{name: less_strict})


@pytest.mark.parametrize(("trusted_proxies", "expected"), [(["127.0.0.1"], [200, 200, 429]), ([], [200, 429, 429])])
async def test_anonymous_callers_are_counted_by_client_address(trusted_proxies, expected):
    server = Server("s", tools=[echo], auth=NO_AUTH, rate_limit="1/hour", trusted_proxies=trusted_proxies)
    async with serve_with_client(server) as client:
        headers = [{"x-forwarded-for": address} for address in ("192.0.2.1", "192.0.2.2", "192.0.2.1")]
        assert [
            (await client.post("tools/call", {"name": "echo"}, request_headers)).status_code
            for request_headers in headers
        ] == expected
