"""The HTTP endpoint: protocol versions, content negotiation, malformed requests, limits, Host and Origin."""

import asyncio
import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatepost import Server, tool
from gatepost.auth import NO_AUTH, JWTVerifier
from tests.support import (
    LEGACY,
    MODERN,
    REVISIONS,
    URL,
    await_with_timeout,
    build_call_message,
    build_headers,
    build_message,
    create_http_client,
    get_text,
    parse_events,
    serve_with_client,
)
from tests.test_tools import JSON_VALUES


@tool
async def echo(text: str = "") -> str:
    return text


def create_echo_server(**options):
    return Server("echo", version="1.2", instructions="Echo text.", tools=[echo], **options)


@pytest.mark.parametrize("revision", REVISIONS)
async def test_all_protocol_versions_are_served_statelessly_on_one_url(revision):
    async with (
        serve_with_client(create_echo_server(), revision) as client,
        serve_with_client(create_echo_server(), revision) as replica_client,
    ):
        if revision == MODERN:
            server_info = await client.get_result("server/discover")
            assert server_info["_meta"]["io.modelcontextprotocol/serverInfo"] == {"name": "echo", "version": "1.2"}
        else:
            initialize_params = {
                "protocolVersion": revision,
                "capabilities": {},
                "clientInfo": {"name": "c", "version": "1"},
            }
            server_info = await client.get_result(
                "initialize", initialize_params, headers={"mcp-protocol-version": None}
            )
            assert (server_info["protocolVersion"], server_info["serverInfo"]["name"]) == (revision, "echo")
            assert (await client.send({"jsonrpc": "2.0", "method": "notifications/initialized"})).status_code == 202
            assert await client.get_result("ping") == {}
        assert server_info["instructions"] == "Echo text." and "tools" in server_info["capabilities"]
        result = await replica_client.call("echo", text="hi")
        assert get_text(result) == "hi" and ("resultType" in result) is (revision == MODERN)
        list_result = await replica_client.get_result("tools/list")
        assert list_result["tools"][0]["name"] == "echo" and ("ttlMs" in list_result) is (revision == MODERN)


async def test_routing_by_path_and_method(revision):
    async with serve_with_client(create_echo_server(), revision, path="/mcp/") as client:
        assert (await client.post()).status_code == 200
        for method in ("GET", "DELETE", "PUT"):
            response = await client.http.request(method, client.url, headers={"accept": "text/event-stream"})
            assert response.status_code == 405 and "POST" in response.headers["allow"]
        unknown_path_response = await client.http.post(client.origin + "/sse")
        assert unknown_path_response.status_code == 404 and "/mcp" in unknown_path_response.json()["error_description"]
        unknown_method_response = await client.post("no/such")
        assert (unknown_method_response.status_code, unknown_method_response.json()["error"]["code"]) == (
            404 if revision == MODERN else 200,
            -32601,
        )


async def test_accept_header_selects_response_type(revision):
    async with serve_with_client(create_echo_server(), revision) as client:
        del client.http.headers["accept"]
        for accept in (None, "*/*", "application/json", "Text/Event-Stream, application/*;q=0.5"):
            assert (await client.post(headers={"accept": accept})).json()["result"]["tools"]
        for accept in ("text/event-stream", "application/json;q=0, */*"):
            assert parse_events((await client.post(headers={"accept": accept})).text)[0]["result"]["tools"]
        assert (await client.post(headers={"accept": "text/html"})).status_code == 406


async def test_idle_call_streams_keepalive_pings_if_client_accepts_sse(revision):
    release = asyncio.Event()

    @tool
    async def slow() -> str:
        await release.wait()
        return "done"

    async with serve_with_client(Server("s", tools=[slow], keepalive=0.01), revision) as client:
        body = build_call_message("slow", revision=revision)
        json_only_call = asyncio.create_task(client.send(body, {"accept": "application/json"}))
        async with client.http.stream("POST", client.url, json=body, headers=client.headers(body)) as response:
            lines = response.aiter_lines()
            assert [await await_with_timeout(anext(lines)) for _ in range(4)] == [": ping", "", ": ping", ""]
            release.set()
            assert get_text(parse_events("\n".join([line async for line in lines]))[0]["result"]) == "done"
        assert get_text((await json_only_call).json()["result"]) == "done"


@pytest.mark.parametrize(
    ("body", "code", "expected_message"),
    [
        (b"", -32700, "not valid JSON"),
        (b'{"jsonrpc": "2.0", "id": 1,', -32700, "EOF"),
        (b'{"a": "\xff"}', -32700, "not valid JSON"),
        (b'{"a": NaN}', -32700, "not valid JSON"),
        (b"[" * 100_000, -32700, "recursion limit"),
        (b'[{"jsonrpc": "2.0", "id": 1, "method": "ping"}]', -32600, "batches"),
        (b"3", -32600, "JSON object"),
        (b'{"id": 1, "method": "ping"}', -32600, "jsonrpc"),
        (b'{"jsonrpc": "2.0", "id": 1}', -32600, "method"),
        (b'{"jsonrpc": "2.0", "id": null, "method": "ping"}', -32600, "id must"),
        (b'{"jsonrpc": "2.0", "id": true, "method": "ping"}', -32600, "id must"),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping", "params": []}', -32600, "params"),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": 3}}', -32602, "_meta"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_malformed_body_gets_400_with_cause(revision, body, code, expected_message):
    async with create_http_client(transport=httpx2.ASGITransport(server := create_echo_server())) as http, server:
        response = await http.post("http://localhost/mcp", content=body, headers=build_headers({}, revision))
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)
    assert expected_message in response.json()["error"]["message"]


async def test_body_with_bom_and_crlf_is_parsed(revision):
    body = build_call_message("echo", {"text": "é"}, revision=revision)
    encoded_body = json.dumps(body, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    async with serve_with_client(create_echo_server(), revision) as client:
        headers = client.headers(body, {"content-type": "Application/JSON; charset=utf-8"})
        assert (
            get_text((await client.http.post(client.url, content=encoded_body, headers=headers)).json()["result"])
            == "é"
        )
        assert (await client.post(headers={"content-type": "text/plain"})).status_code == 415


async def test_mismatched_headers_get_400_with_the_cause(revision):
    body = build_call_message("echo", revision=revision)
    mismatched_headers = [{"mcp-method": "tools/list"}, {"mcp-name": "other"}, {"mcp-name": "=?base64?!?="}]
    if revision == MODERN:
        mismatched_headers += [{"mcp-method": None}, {"mcp-name": None}]
        mismatched_headers += [{"mcp-protocol-version": None}, {"mcp-protocol-version": LEGACY}]
    async with serve_with_client(create_echo_server(), revision) as client:
        for headers in mismatched_headers:
            response = await client.send(body, headers)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (400, -32020) and next(iter(headers)) in error["message"]
        duplicate_headers = [*client.headers(body).items(), ("mcp-protocol-version", "2025-06-18")]
        assert "more than once" in (await client.http.post(client.url, json=body, headers=duplicate_headers)).text
        assert (await client.send(body, {"mcp-name": "=?base64?ZWNobw==?="})).status_code == 200


async def test_unsupported_protocol_version_error_lists_supported_versions():
    async with serve_with_client(create_echo_server(), "2099-01-01") as client:
        response = await client.post()
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, -32022) and set(REVISIONS) <= set(error["data"]["supported"])


ECHO_SERVER = create_echo_server()


@settings(max_examples=300)
@given(
    st.sampled_from(["initialize", "tools/call", "tools/list", "resources/read", "prompts/get", "server/discover"]),
    st.dictionaries(
        st.sampled_from(["name", "uri", "arguments", "cursor", "capabilities", "clientInfo", "protocolVersion"]),
        JSON_VALUES | st.just("echo"),
    ),
    st.sampled_from([MODERN, LEGACY]),
)
def test_arbitrary_params_cause_no_exception_or_internal_error(method, params, revision):
    reply = asyncio.run(ECHO_SERVER.handle(build_message(method, params, revision)))
    assert "result" in reply or reply["error"]["code"] in (-32601, -32602, -32002)


@pytest.mark.parametrize("last_event", [{"type": "http.disconnect"}, {"type": "http.request"}])
async def test_truncated_body_gets_400(last_event, assert_no_warnings):
    request_events, response_events = [{"type": "http.request", "body": b'{"json', "more_body": True}, last_event], []
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json"), (b"content-length", b"50")]

    async def receive():
        return request_events.pop(0)

    async def send(event):
        response_events.append(event)

    async with create_echo_server() as server:
        await server({"type": "http", "method": "POST", "path": "/mcp", "headers": headers}, receive, send)
    assert response_events[0]["status"] == 400 and b"ended prematurely after 6 bytes" in response_events[1]["body"]


async def test_disconnect_during_upload_does_not_affect_other_requests(revision, assert_no_warnings):
    async with serve_with_client(create_echo_server(), revision) as client:
        _, writer = await client.start(build_call_message("echo", revision=revision), omitted_byte_count=5)
        await client.call("echo")
        writer.close()
        assert get_text(await client.call("echo", text="second call")) == "second call"


async def test_oversized_body_gets_413_without_being_read(revision):
    async def generate_chunks():
        for _ in range(100):
            yield b" " * 100

    async with serve_with_client(create_echo_server(max_body_size=1000), revision) as client:
        oversized_body = build_call_message("echo", {"text": "x" * 1000}, revision=revision)
        reader, writer = await client.start(oversized_body, omitted_byte_count=1000)
        raw_response = await await_with_timeout(reader.read())
        writer.close()
        assert raw_response.startswith(b"HTTP/1.1 413") and b"max_body_size" in raw_response
    async with (
        create_http_client(transport=httpx2.ASGITransport(server := create_echo_server(max_body_size=1000))) as http,
        server,
    ):
        chunks = generate_chunks()
        assert (await http.post("http://localhost/mcp", content=chunks, headers=build_headers({}))).status_code == 413
        assert len([chunk async for chunk in chunks]) > 80


async def test_default_max_body_size_is_4_mib(revision):
    async with serve_with_client(create_echo_server(), revision) as client:
        text = "x" * (4 * 1024 * 1024 - 1000)
        assert get_text(await client.call("echo", text=text)) == text
        reader, writer = await client.start(
            build_call_message("echo", {"text": text + "x" * 1000}), omitted_byte_count=len(text)
        )
        assert (await await_with_timeout(reader.readline())).startswith(b"HTTP/1.1 413")
        writer.close()


@pytest.mark.parametrize(
    ("options", "allowed", "rejected"),
    [
        (
            {},
            ["localhost", "LOCALHOST:1", "127.0.0.2:80", "[::1]:9"],
            ["evil.example", "localhost.evil.example", "a b"],
        ),
        ({"auth": NO_AUTH, "url": URL}, ["notes.example.com", "localhost"], ["evil.example"]),
        ({"allowed_hosts": [" Box.LAN", "db.lan:81"]}, ["box.lan:5", "db.lan:81"], ["db.lan:82", "lan"]),
    ],
)
async def test_host_header_is_validated(options, allowed, rejected):
    async with serve_with_client(create_echo_server(**options)) as client:
        for host in allowed:
            assert (await client.post(headers={"host": host})).status_code == 200
        for host in rejected:
            response = await client.post(headers={"host": host})
            assert response.status_code == 421 and "allowed_hosts" in response.text


@pytest.mark.parametrize(
    ("options", "allowed", "rejected"),
    [
        ({}, ["http://localhost:6274", "http://127.0.0.1"], ["https://evil.example", "null", "http://localhost@evil"]),
        (
            {"auth": NO_AUTH, "url": URL, "allowed_origins": ["https://App.example:443/"]},
            ["https://notes.example.com", "https://app.example"],
            ["http://notes.example.com", "http://localhost:6274", "https://app.example:444"],
        ),
    ],
)
async def test_origin_header_is_validated(options, allowed, rejected):
    async with serve_with_client(create_echo_server(**options)) as client:
        for origin in allowed:
            response = await client.post(headers={"origin": origin})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
        for origin in rejected:
            response = await client.post(headers={"origin": origin})
            assert response.status_code == 403 and "allowed_origins" in response.text
            assert "access-control-allow-origin" not in response.headers


async def test_authenticated_server_accepts_any_host_and_exposes_challenge_via_cors(issuer):
    server = create_echo_server(url=URL, auth=JWTVerifier(issuer.url), allowed_origins=["https://app.example"])
    browser_headers = {"origin": "https://app.example", "host": "internal:8000"}
    async with serve_with_client(server) as client:
        preflight_headers = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization, mcp-param-a",
        }
        preflight = await client.http.options(client.url, headers=browser_headers | preflight_headers)
        assert preflight.status_code == 204 and "mcp-param-a" in preflight.headers["access-control-allow-headers"]
        challenge = await client.post(headers=browser_headers)
        assert challenge.status_code == 401 and "WWW-Authenticate" in challenge.headers["access-control-expose-headers"]
        assert "internal" not in challenge.headers["www-authenticate"]
        client.token = issuer.mint("ada", audience=URL)
        assert (await client.post(headers=browser_headers)).status_code == 200


@pytest.mark.parametrize(
    ("peer", "extra_headers"),
    [("192.0.2.1", {}), *[("127.0.0.1", {name: "x"}) for name in ("x-forwarded-for", "forwarded", "x-real-ip")]],
)
async def test_server_without_auth_rejects_remote_and_proxied_peers_unless_no_auth(peer, extra_headers):
    body = build_message("tools/list")
    for auth, status in [(None, 403), (NO_AUTH, 200)]:
        transport = httpx2.ASGITransport(server := create_echo_server(auth=auth), client=(peer, 1234))
        async with create_http_client(transport=transport) as http, server:
            response = await http.post("http://localhost/mcp", json=body, headers=build_headers(body) | extra_headers)
        assert response.status_code == status and (status == 200 or "NO_AUTH" in response.text)


async def test_public_url_without_auth_fails_at_startup():
    server = create_echo_server(url=URL)
    with pytest.raises(ValueError, match="NO_AUTH"):
        await server.__aenter__()
    async with serve_with_client(server, lifespan="off") as client:
        assert (await client.post()).status_code == 503


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"url": "notes.example.com/mcp"}, "full URL"),
        ({"url": "https://notes.example.com/mcp#x"}, "fragment"),
        ({"allowed_hosts": ["https://a.example"]}, "allowed_hosts"),
        ({"allowed_origins": ["*"]}, "allowed_origins"),
        ({"timeout": 0}, "timeout: Input should be greater than 0"),
        ({"scopes": ["read"]}, "Without auth="),
        ({"auth": NO_AUTH, "tools": [tool(echo.function, scopes=["read"])]}, "Without auth="),
    ],
)
def test_invalid_setting_is_rejected_at_construction(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Server("s", **options)
