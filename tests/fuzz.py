"""Fuzz targets for Gatepost's parsers: `python -m tests.fuzz TARGET -max_total_time=60`. They open no socket."""

import asyncio
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gatepost"]):
    from gatepost import Context, Server, tool
    from gatepost.gateway import config
    from gatepost.protocol.session_id import create_session_id, parse_session_id

from tests.support import REVISIONS, StubVerifier, build_call_message, build_headers, build_message

HEADER_NAMES = [
    "accept",
    "authorization",
    "content-length",
    "content-type",
    "host",
    "origin",
    "mcp-session-id",
    "mcp-name",
    "mcp-method",
    "mcp-protocol-version",
    "access-control-request-headers",
    "traceparent",
]
TEXT_SAMPLES = [
    "",
    "a",
    "*",
    "null",
    "[1]",
    '{"a": 1}',
    "1e999",
    "Bearer ada",
    "localhost:",
    "http://[::1]",
    "*/*;q=0",
    "${A}",
    "http://127.0.0.1",
    "1/day",
    "none",
    "jwt",
    "keycloak",
    "entra",
    "clerk",
    "~x",
    "=?base64?",
    *REVISIONS,
]


@tool
async def accept_arguments(
    ctx: Context, count: int = 0, names: list[str] | None = None, table: dict[str, float] | None = None, text: str = ""
) -> str:
    return f"{text}|{ctx.request.client}"


server, loop = Server("fuzzed", tools=[accept_arguments], auth=StubVerifier()), asyncio.new_event_loop()
temporary_directory = tempfile.TemporaryDirectory()


def generate_text(source):
    prefix = source.PickValueInList(TEXT_SAMPLES)
    return prefix + source.ConsumeUnicodeNoSurrogates(source.PickValueInList([0, 0, 3, 30]))


def generate_json(source, keys, depth=0):
    kind, size = source.ConsumeIntInRange(0, 5 if depth < 4 else 3), source.ConsumeIntInRange(0, 4)
    if kind == 4:
        return [generate_json(source, keys, depth + 1) for _ in range(size)]
    if kind == 5:
        return generate_object(source, keys, depth + 1)
    return source.PickValueInList([None, True, 0.5, source.ConsumeInt(12)]) if kind == 0 else generate_text(source)


def generate_object(source, keys, depth=0):
    names = [source.PickValueInList([*keys, None]) for _ in range(source.ConsumeIntInRange(0, 4))]
    return {name or generate_text(source): generate_json(source, keys, depth) for name in names}


def send_request(body, headers, method="POST", query=b""):
    """Return the response body. Fail on a status >= 500, or on a header value that contains a newline."""
    response_events, request_events = [], [{"type": "http.request", "body": json.dumps(body).encode()}]
    scope = {"type": "http", "method": method, "path": "/mcp", "query_string": query, "headers": headers}

    async def receive():
        return request_events.pop() if request_events else await asyncio.Future()

    async def send(event):
        response_events.append(event)

    loop.run_until_complete(server(scope, receive, send))
    assert response_events[0]["status"] < 500 and not any(b"\n" in value for _, value in response_events[0]["headers"])
    assert b"Tool execution failed" not in response_events[1]["body"]
    return response_events[1]["body"]


def build_valid_headers(body, revision):
    headers = build_headers(body, revision, "ada") | {"host": "localhost"}
    return {name.encode(): value.encode() for name, value in headers.items()}


def fuzz_headers(source):
    body = build_call_message("accept_arguments", revision=(revision := source.PickValueInList(REVISIONS)))
    fields, extra = build_valid_headers(body, revision), []
    for _ in range(source.ConsumeIntInRange(1, 3)):
        name = source.PickValueInList(HEADER_NAMES).encode()
        value = generate_text(source).encode().translate(None, b"\r\n\0")
        extra.append((name, value))
        if source.ConsumeBool():
            fields.pop(name, None)
    send_request(
        body,
        [*fields.items(), *extra],
        source.PickValueInList(["POST", "POST", "GET", "DELETE", "OPTIONS"]),
        source.ConsumeBytes(20),
    )


def fuzz_session_id(source):
    keys = ["elicitation", "sampling", "roots", "form", "url", "tools"]
    padding = "x" * source.PickValueInList([0, 2000])
    params = {
        "clientInfo": {"name": generate_text(source), "version": padding},
        "capabilities": generate_object(source, keys),
    }
    body = build_message("initialize", params | {"protocolVersion": REVISIONS[1]}, REVISIONS[1])
    if b'"result"' in send_request(body, list(build_valid_headers(body, REVISIONS[1]).items())):
        session_id = create_session_id(params["clientInfo"], params["capabilities"])
        assert len(session_id) <= 2100 and parse_session_id(session_id)["info"]["name"] == params["clientInfo"]["name"]
        offset = source.ConsumeIntInRange(0, len(session_id))
        assert isinstance(
            parse_session_id(session_id[:offset] + generate_text(source) + session_id[offset:]), dict | None
        )


def fuzz_arguments(source):
    arguments = generate_object(source, ["count", "names", "table", "text"])
    body = build_call_message("accept_arguments", arguments)
    result = json.loads(send_request(body, list(build_valid_headers(body, REVISIONS[0]).items())))["result"]
    assert result["isError"] or result["content"][0]["text"].startswith(f"{arguments.get('text') or ''}|")


def fuzz_settings(source):
    upstream_keys = [*sorted(config._UPSTREAM_KEYS), "token_url", "client_id"]
    upstream = source.PickValueInList([{"url": "http://127.0.0.1"}, {"command": "x"}]) | generate_object(
        source, upstream_keys
    )
    path = Path(temporary_directory.name, source.PickValueInList(["g.json", "g.json", "g.json", "g.toml"]))
    document = {"upstreams": {generate_text(source): upstream}} | generate_object(source, config.CONFIG_KEYS)
    path.write_bytes(json.dumps(document).encode() if path.suffix == ".json" else source.ConsumeBytes(200))
    with suppress(config.ConfigError):
        assert isinstance(config.create_gateway_server(config.load_gateway_config(path)), Server)


TARGETS = {
    "headers": fuzz_headers,
    "session_id": fuzz_session_id,
    "arguments": fuzz_arguments,
    "settings": fuzz_settings,
}
target = TARGETS[sys.argv[1]]
atheris.Setup([sys.argv[0], *sys.argv[2:]], lambda data: target(atheris.FuzzedDataProvider(data)))
atheris.Fuzz()
