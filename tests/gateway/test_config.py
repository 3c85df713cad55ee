"""Gateway configuration from files and environment variables, through the CLI."""

import json

import pytest

from gatepost.gateway.config import load_gateway_config
from gatepost.storage.sqlite_store import parse_sqlite_url
from tests.gateway.upstreams import RecordingUpstream, list_tool_names
from tests.support import (
    GATEPOST,
    URL,
    RawClient,
    create_http_client,
    read_line_containing,
    run_command,
    serve_app,
    start_process,
)

TOML = """\
url = "https://notes.example.com/mcp"
issuer = "${ISSUER}"

[upstreams.docs]
url = "${DOCS}/mcp"
headers = { X-Key = "key ${KEY} ${ABSENT:-default} $${KEY}" }
"""
DESKTOP_CLIENT_CONFIG = {
    "globalShortcut": "",
    "mcpServers": {
        "docs": {"type": "streamable-http", "url": "${env:DOCS}/mcp", "headers": {"X-Key": "key ${KEY}"}},
        "off": {"command": "x", "env": {"A": "${ABSENT}"}, "disabled": True, "autoApprove": []},
    },
}
AUTH_VARIABLES = {"GATEPOST_URL": URL, "GATEPOST_ISSUER": "${ISSUER}"}
SOURCES = {
    "toml": ({"g.toml": TOML.encode()}, {}),
    "toml from Windows": ({"G.TOML": TOML.replace("url", "URL").replace("\n", " \r\n").encode("utf-8-sig")}, {}),
    "json": ({"g.json": json.dumps(DESKTOP_CLIENT_CONFIG).encode()}, AUTH_VARIABLES),
    "json from PowerShell": ({"g.json": json.dumps(DESKTOP_CLIENT_CONFIG).encode("utf-16")}, AUTH_VARIABLES),
    "toml that references json": (
        {"g.toml": b'upstreams = "s.json"', "s.json": json.dumps(DESKTOP_CLIENT_CONFIG).encode()},
        AUTH_VARIABLES,
    ),
    "variables override a file": (
        {"g.toml": TOML.replace("notes.", "wrong.").replace("${DOCS}", "http://127.0.0.1:9").encode()},
        {"GATEPOST_URL": URL, "GATEPOST_UPSTREAMS__DOCS__URL": "${DOCS}/mcp"},
    ),
    "variables only": (
        {},
        AUTH_VARIABLES
        | {
            "GATEPOST_UPSTREAMS__DOCS__URL": "${DOCS}/mcp",
            "GATEPOST_UPSTREAMS__DOCS__HEADERS": '{"X-Key": "key ${KEY}"}',
        }
        | {
            "GATEPOST_SERVICE_HOST": "set by Kubernetes",
            "GATEPOST_METRICS_PORT": "tcp://10.0.0.1:80",
            "GATEPOST_SCOPES": " a, b",
            "GATEPOST_TIMEOUT": "",
        },
    ),
}


@pytest.mark.parametrize("source", SOURCES)
async def test_gateway_starts_from_configuration(source, issuer, tmp_path):
    (files, variables), upstream_app = SOURCES[source], RecordingUpstream()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    async with serve_app(upstream_app, lifespan="off") as upstream_origin, create_http_client() as http:
        env = {name: value.replace("${ISSUER}", issuer.url) for name, value in variables.items()}
        env |= {"ISSUER": issuer.url, "DOCS": upstream_origin, "KEY": 'a"b', "PORT": "0"}
        async with start_process(*GATEPOST, "serve", *list(files)[:1], env=env, cwd=tmp_path) as child:
            client = RawClient(http, (await read_line_containing(child.stdout, "listening on")).split()[-1] + "/mcp")
            assert (await client.post()).status_code == 401
            client.token = issuer.mint("ada", audience=URL, scopes="a b")
            assert await list_tool_names(client) == ["docs_echo"]
    assert upstream_app.requests[0].headers["x-key"] in ('key a"b', 'key a"b default ${KEY}')


UPSTREAM_TOML = '[upstreams.a]\nurl = "http://127.0.0.1:9"\n'


@pytest.mark.parametrize(
    ("file_name", "text", "env", "expected_error"),
    [
        ("g.toml", 'isuer = "x"\n' + UPSTREAM_TOML, {}, "g.toml: 'isuer' is not a setting; did you mean 'issuer'"),
        (
            "g.toml",
            UPSTREAM_TOML + "exlude = []",
            {},
            "'upstreams.a.exlude' is not a setting; did you mean 'exclude'",
        ),
        (
            "g.toml",
            UPSTREAM_TOML + 'prefix = "${DOCS_TOKN}"',
            {"DOCS_TOKEN": "x"},
            "g.toml: upstreams.a.prefix needs the variable DOCS_TOKN, which is not set; did you mean DOCS_TOKEN",
        ),
        (
            "g.toml",
            UPSTREAM_TOML + 'timeout = "soon"',
            {},
            "g.toml: upstreams.a.timeout: Input should be a valid number",
        ),
        (
            "g.toml",
            UPSTREAM_TOML + 'command = "x"',
            {},
            "g.toml: upstreams.a: Exactly one of url and command is required",
        ),
        (
            "g.toml",
            UPSTREAM_TOML + 'token_exchange = { client_id = "x" }',
            {},
            "upstreams.a.token_exchange.token_url: Field required",
        ),
        ("g.toml", UPSTREAM_TOML + "url = 1\n", {}, "line 3"),
        (
            "g.toml",
            'auth = "none"\nissuer = "https://x"\n' + UPSTREAM_TOML,
            {},
            "issuer cannot be used with auth = none",
        ),
        ("g.toml", f'url = "{URL}"\n' + UPSTREAM_TOML, {}, "GATEPOST_AUTH=none"),
        ("g.toml", UPSTREAM_TOML, {"GATEPOST_RATE_LIMT": "1/day"}, "did you mean 'GATEPOST_RATE_LIMIT'"),
        ("g.toml", UPSTREAM_TOML, {"GATEPOST_TIMEOUT": "-1"}, "GATEPOST_TIMEOUT: Input should be greater than 0"),
        ("g.toml", "", {}, "g.toml: upstreams must have at least one enabled entry"),
        ("g.json", '{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', {}, "g.json: 'a' appears twice"),
        ("g.json", '{"mcpServers": {"a": {"type": "sse", "url": "http://x"}}}', {}, "SSE transport is not supported"),
    ],
)
async def test_invalid_configuration_fails_startup_and_names_the_cause(file_name, text, env, expected_error, tmp_path):
    (tmp_path / file_name).write_text(text)
    exit_code, output = await run_command(*GATEPOST, "serve", file_name, "--port", 0, env=env, cwd=tmp_path, timeout=20)
    assert exit_code == 1 and expected_error in output and "Traceback" not in output, output


def test_storage_paths_in_a_file_are_relative_to_that_file(tmp_path):
    (directory := tmp_path / "100%41 odd").mkdir()
    (directory / "g.toml").write_text('data_directory = "data"\nstore = "sqlite:db/a%20b.db"\n' + UPSTREAM_TOML)
    settings = load_gateway_config(directory / "g.toml").settings
    assert settings["data_directory"] == directory / "data"
    assert parse_sqlite_url(settings["store"]) == directory / "db" / "a b.db"


def test_absolute_storage_paths_are_unchanged(tmp_path):
    (tmp_path / "g.toml").write_text('data_directory = "/data"\nstore = "sqlite:///db/a.db"\n' + UPSTREAM_TOML)
    settings = load_gateway_config(tmp_path / "g.toml").settings
    assert (str(settings["data_directory"]), str(parse_sqlite_url(settings["store"]))) == ("/data", "/db/a.db")
