"""Audience comparison with URI normalization."""

import pytest

from gatepost import Server
from gatepost.auth import JWTVerifier
from gatepost.cli.check.steps import EndpointCheck
from tests.support import URL, create_listener, get_auth_error, serve_app


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("https://mcp.example", "https://mcp.example/"),
        ("https://mcp.example/mcp", "https://mcp.example/mcp/"),
        ("https://mcp.example/mcp", "HTTPS://MCP.Example:443/mcp"),
        ("http://[::ffff:a]/mcp", "http://[::FFFF:A]:80/mcp"),
        ("https://mcp.example/~a/caf%C3%A9", "https://mcp.example:/%7e%61/caf%c3%a9"),
    ],
)
async def test_equivalent_audience_is_accepted(issuer, first, second):
    for expected, token_audience in ((first, second), (second, first)):
        token = issuer.mint("ada", audience=["other", token_audience])
        assert (await JWTVerifier(issuer.url).verify(token, expected)).subject == "ada"
        assert (await JWTVerifier(issuer.url, audience=expected).verify(token, URL)).subject == "ada"


@pytest.mark.parametrize(
    ("expected", "token_audience"),
    [
        (URL, "https://notes.example.com"),
        (URL, "https://notes.example.com/MCP"),
        (URL, "http://notes.example.com/mcp"),
        (URL, "https://notes.example.com:80/mcp"),
        (URL, "https://user@notes.example.com/mcp"),
        (URL, "https://notes.example.com%2Fmcp"),
        (URL, "https://notes.example.com/other/../mcp"),
        (URL, "https://notes.example.com/m\tcp"),
        *((URL, URL + suffix) for suffix in ("//", "%2F", "?", "#", "\n", "/tenant")),
        (URL, [{"url": URL}, 1]),
        ("https://k.example", "https://\N{KELVIN SIGN}.example"),
        ("api://default", "api://Default"),
        ("api://default", "api://default/"),
        ("notes", "NOTES"),
    ],
)
async def test_different_audience_is_rejected(fake_issuer, expected, token_audience):
    error = await get_auth_error(JWTVerifier(fake_issuer.url), fake_issuer.mint(aud=token_audience), expected)
    assert "audience is" in error.description


@pytest.mark.parametrize(
    ("configured_path", "called_path", "expected"),
    [("", "/", True), ("/", "", True), ("/mcp", "/mcp/", True), ("/%6Dcp", "/mcp", True), ("/mcp/", "/mcp", False)],
)
async def test_check_accepts_the_resources_that_clients_accept(issuer, configured_path, called_path, expected):
    listener = create_listener()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}{configured_path}"
    async with serve_app(Server("s", url=url, auth=JWTVerifier(issuer.url)), listener) as origin:
        assert (
            await EndpointCheck(origin + called_path, issuer.mint("ada", audience=origin + called_path)).run()
            == expected
        )
