"""`gatepost check`."""

import re

import pytest
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse, RedirectResponse

from gatepost import Server, tool
from gatepost.auth import JWTVerifier
from tests.support import GATEPOST, URL, create_listener, find_free_port, run_command, serve_app


async def run_check(url, token=None):
    return await run_command(*GATEPOST, "check", url, env={"GATEPOST_TOKEN": token or ""})


def parse_step_results(output):
    return [" ".join(match) for match in re.findall(r"^(ok|FAIL|skip) +(\w+)", output, re.MULTILINE)]


def create_protected_server(issuer, **options):
    return Server("s", tools=[tool(lambda: "", name="one")], auth=JWTVerifier(issuer), scopes="read", **options)


async def test_check_passes_with_bom_and_bearer_prefix_on_stdin(issuer):
    steps = [f"ok {step}" for step in ("challenge", "metadata", "issuer", "PKCE", "registration", "keys")]
    async with serve_app(create_protected_server(issuer.url)) as origin:
        exit_code, output = await run_check(f"{origin}/mcp")
        assert (exit_code, parse_step_results(output)) == (0, [*steps, "skip list"])
        token = issuer.mint("ada", audience=f"{origin}/mcp", scopes="read")
        stdin_bytes = f"bearer {token} \r\n".encode("utf-8-sig")
        exit_code, output = await run_command(*GATEPOST, "check", f"{origin}/mcp", "--token-stdin", input=stdin_bytes)
    assert (exit_code, parse_step_results(output)) == (0, [*steps, "ok list"]) and token not in output


async def test_check_explains_rejected_token(issuer):
    async with serve_app(create_protected_server(issuer.url)) as origin:
        url = f"{origin}/mcp"
        for token, expected in [
            (issuer.mint("ada", audience=URL), [f"audience is {URL}, this server expects {url}", f"resource={url}"]),
            (issuer.mint("ada", audience=url), ["lacks the scope read", "Fix: Get a token with the scopes read"]),
        ]:
            exit_code, output = await run_check(url, token)
            assert (
                exit_code == 1
                and parse_step_results(output)[-1] == "FAIL list"
                and all(text in output for text in expected)
            ), output


async def test_check_diagnoses_sdk_server_without_error_description(issuer):
    class RejectingVerifier:
        async def verify_token(self, token):
            return None

    listener = create_listener()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    auth = AuthSettings(issuer_url=issuer.url, resource_server_url=url, validate_token_resource=True)
    async with serve_app(
        MCPServer(token_verifier=RejectingVerifier(), auth=auth, log_level=None).streamable_http_app(), listener
    ):
        exit_code, output = await run_check(url, issuer.mint("ada", audience=URL))
    assert exit_code == 1 and f"audience is {URL}, this server expects {url}" in output
    async with serve_app(MCPServer(log_level=None).streamable_http_app()) as origin:
        exit_code, output = await run_check(f"{origin}/mcp")
    assert (exit_code, parse_step_results(output)) == (0, ["ok challenge", "ok list"])


@pytest.mark.parametrize(
    ("metadata_overrides", "failed_step"),
    [
        ({"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({"issuer": "https://a.example"}, "issuer"),
        ({}, "keys"),
    ],
)
async def test_check_reports_issuer_misconfiguration(fake_issuer, metadata_overrides, failed_step):
    endpoints = dict.fromkeys(("authorization_endpoint", "token_endpoint"), f"{fake_issuer.url}/x")
    metadata = (
        fake_issuer.get_metadata() | endpoints | {"code_challenge_methods_supported": ["S256"]} | metadata_overrides
    )
    fake_issuer.documents["/.well-known/openid-configuration"] = lambda: metadata
    fake_issuer.keys = fake_issuer.keys if metadata_overrides else []
    async with serve_app(create_protected_server(fake_issuer.url)) as origin:
        exit_code, output = await run_check(f"{origin}/mcp")
    assert exit_code == 1 and [result for result in parse_step_results(output) if "FAIL" in result] == [
        f"FAIL {failed_step}"
    ]


async def test_check_reports_wrong_url(issuer):
    async with (
        serve_app(create_protected_server(issuer.url)) as origin,
        serve_app(RedirectResponse("/new"), lifespan="off") as redirecting_origin,
        serve_app(PlainTextResponse("\x1b[2J", 500), lifespan="off") as failing_origin,
    ):
        for url, expected in [
            (origin, "full URL"),
            (f"{origin}/mcp//", f"resource is {origin}/mcp, but the URL called is {origin}/mcp//"),
            (redirecting_origin, "redirects to /new"),
            (failing_origin, "responded with 500"),
            (f"http://127.0.0.1:{find_free_port()}", "cannot be reached"),
            ("not a url", "cannot be reached"),
        ]:
            exit_code, output = await run_check(url)
            assert exit_code == 1 and expected in output and "Fix: " in output and "\x1b" not in output, output


async def test_check_reports_invalid_metadata_url():
    headers = {"www-authenticate": 'Bearer resource_metadata="http://127.0.0.1:PORT/metadata"'}
    async with serve_app(PlainTextResponse("", 401, headers), lifespan="off") as origin:
        exit_code, output = await run_check(origin)
    assert exit_code == 1 and "FAIL metadata" in parse_step_results(output) and "Traceback" not in output


async def test_check_quotes_error_description_of_any_403():
    async def reject_request(scope, receive, send):
        status = 403 if b"authorization" in dict(scope["headers"]) else 401
        headers = {"www-authenticate": 'Bearer error="access_denied", error_description="user is suspended"'}
        await PlainTextResponse("", status, headers)(scope, receive, send)

    async with serve_app(reject_request, lifespan="off") as origin:
        exit_code, output = await run_check(origin, "abc")
    assert exit_code == 1 and "403: user is suspended" in output
