"""OAuth flows with the official clients, a third-party issuer, and Chromium."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager

import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth

from gatepost.auth import AuthError, IntrospectionVerifier, JWTVerifier
from gatepost.demo.notes import create_server
from tests.fake_clerk import SECRET_KEY, FakeClerk
from tests.interop.node import INTEROP_DIRECTORY, run_node_script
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


@asynccontextmanager
async def serve_notes_with_oidc_provider(token_format, directory):
    async with start_process("node", INTEROP_DIRECTORY / "oidc_issuer.mjs", f'{{"format": "{token_format}"}}') as child:
        issuer = (await read_line_containing(child.stdout, "listening ")).split()[1]
        introspection_verifier = IntrospectionVerifier(issuer, client_id="api", client_secret="api-secret")
        server = create_server(
            directory / "notes.db", JWTVerifier(issuer) if token_format == "jwt" else introspection_verifier
        )
        tokens = []

        async def record_tokens(scope, receive, send):
            tokens.extend(value.decode()[7:] for name, value in scope.get("headers", ()) if name == b"authorization")
            await server(scope, receive, send)

        async with serve_app(record_tokens) as origin:
            yield f"{origin}/mcp", issuer, tokens


def parse_resource_scopes(scope):
    return sorted(set(scope.split()) - {"offline_access", "openid"})


@pytest.mark.parametrize("token_format", ["jwt", "opaque"])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_python_client_authorizes_and_steps_up_scope(token_format, mode, tmp_path, advance_clock):
    authorization_queries = []

    async def open_authorization_url(url):
        async with create_http_client() as browser:
            authorization = (await browser.get(url)).next_request.url
            authorization_queries.append(authorization.params)
            (await browser.get(authorization, follow_redirects=True)).raise_for_status()

    async with (
        serve_notes_with_oidc_provider(token_format, tmp_path) as (url, issuer, tokens),
        create_http_client() as http,
    ):
        async with Client(url, auth=BrowserAuth("tests", open_url=open_authorization_url), mode=mode) as client:
            assert (await client.call_tool("list_notes")).structured_content == {"result": []}
            assert (await client.call_tool("add_note", {"text": "hi"})).structured_content == {"id": 1, "text": "hi"}
        assert [parse_resource_scopes(query["scope"]) for query in authorization_queries] == [
            ["notes:read"],
            ["notes:read", "notes:write"],
        ]
        assert (tokens[-1].count(".") == 2) is (token_format == "jwt")
        exit_code, output = await run_command(*GATEPOST, "check", url, env={"GATEPOST_TOKEN": tokens[-1]})
        assert exit_code == 0, output
        if token_format == "opaque":
            revocation = {"token": tokens[-1], "client_id": authorization_queries[-1]["client_id"]}
            (await http.post(f"{issuer}/token/revocation", data=revocation)).raise_for_status()
            advance_clock(10)
            assert "not active" in (await RawClient(http, url, token=tokens[-1]).post()).headers["www-authenticate"]


@pytest.mark.parametrize("token_format", ["jwt", "opaque"])
async def test_typescript_client_authorizes_and_steps_up_scope(token_format, tmp_path):
    async with serve_notes_with_oidc_provider(token_format, tmp_path) as (url, _, _):
        report = await run_node_script("oauth_flow.mjs", {"url": url})
    assert (report["listResult"], report["addResult"]) == ({"result": []}, {"id": 1, "text": "hi"})
    assert [parse_resource_scopes(scope) for scope in report["requestedScopes"]] == [
        ["notes:read"],
        ["notes:read", "notes:write"],
    ]


async def test_login_page_escapes_client_name_in_chromium(tmp_path):
    name, browser_tasks = '<img src=x onerror="alert(1)"> & <b>Co</b>', []

    async def open_authorization_url(url):
        page = {"url": url, "chromium": shutil.which("chromium"), "screenshot": str(tmp_path / "login.png")}
        browser_tasks.append(asyncio.create_task(run_node_script("login_page.mjs", page)))

    async with start_process(*GATEPOST, "demo", "--port", "0", cwd=tmp_path) as child:
        url = (await read_line_containing(child.stdout, "Endpoint: ")).removeprefix("Endpoint: ")
        async with Client(url, auth=BrowserAuth(name, open_url=open_authorization_url)) as client:
            status = (await client.read_resource("server://auth-status")).contents[0].text
    assert status == "signed in as grace with notes:read notes:write"
    assert await asyncio.gather(*browser_tasks) == [{"client": name, "injected": 0}]


async def test_clerk_verifier_matches_clerk_sdk_except_where_stricter(fake_issuer):
    api, now = FakeClerk(fake_issuer), int(time.time())
    valid = {
        "jwt": api.create_jwt(),
        "long type": api.create_jwt("application/at+jwt"),
        "several audiences": api.create_jwt(aud=["other", URL]),
        "opaque": api.create_opaque_token(),
    }
    invalid = {
        "expired": api.create_jwt(exp=now - 60),
        "not yet valid": api.create_jwt(nbf=now + 60),
        "no expiry": api.create_jwt(exp=None),
        "no subject": api.create_jwt(sub=None),
        "no audience": api.create_jwt(aud=None),
        "other audience": api.create_jwt(aud="other"),
        "forged": api.create_jwt(key="forger"),
        "session": api.create_jwt("JWT", sid="sess_1"),
        "machine": api.create_jwt(sub="mch_1"),
        "api key": "ak_1",
        "unknown opaque": "oat_unknown",
        "opaque, no audience": api.create_opaque_token(aud=None),
        "opaque, other audience": api.create_opaque_token(aud=["other"]),
    }
    accepted_only_by_sdk = {
        "the SDK trusts the key and never reads iss": api.create_jwt(iss="https://other.example"),
        "the SDK accepts a key-bound token as a bearer token": api.create_jwt(cnf={"jkt": "x"}),
        "the SDK does not check revoked": api.create_opaque_token(revoked=True),
        "the SDK does not check expired": api.create_opaque_token(expired=True),
        "the SDK accepts a token that never expires": api.create_opaque_token(expiration=None),
    }
    tokens, subjects = valid | invalid | accepted_only_by_sdk, {}
    for name, token in tokens.items():
        try:
            subjects[name] = (await api.create_verifier().verify(token, URL)).subject
        except AuthError as error:
            assert error.status == 401
            subjects[name] = None
    options = {"tokens": tokens, "secretKey": SECRET_KEY, "apiUrl": fake_issuer.origin, "audience": URL}
    assert subjects == dict.fromkeys(tokens) | dict.fromkeys(valid, "user_1")
    assert await run_node_script("clerk.mjs", options) == subjects | dict.fromkeys(accepted_only_by_sdk, "user_1")
