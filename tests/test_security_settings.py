"""A security setting either takes effect or fails at startup."""

import pytest
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

from gatepost import Server
from gatepost.app.auth_settings import AuthSettings
from gatepost.auth import NO_AUTH, JWTVerifier
from gatepost.middleware import AuthMiddleware
from gatepost.sdk import protect
from tests.support import GATEPOST, ROOT, URL, StubVerifier, parse_challenge, run_command, serve_with_client

ISSUER = "https://login.example.com"
FACTORIES = {
    "Server": lambda auth: Server("s", url=URL, auth=auth),
    "protect": lambda auth: protect(MCPServer("s"), url=URL, auth=auth),
    "AuthMiddleware": lambda auth: AuthMiddleware(PlainTextResponse("ok"), auth, URL),
}


@pytest.fixture(params=FACTORIES)
def create_app(request):
    return FACTORIES[request.param]


@pytest.fixture
def set_variables(monkeypatch):
    def set_variables(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"GATEPOST_{name.upper()}", value)

    return set_variables


@pytest.mark.parametrize("setting", AuthSettings.__annotations__)
def test_auth_variable_with_auth_argument_fails_at_startup(create_app, set_variables, setting):
    set_variables(**{setting: "confidential"})
    for auth in (JWTVerifier(ISSUER), StubVerifier(), NO_AUTH):
        with pytest.raises(ValueError, match=f"GATEPOST_{setting.upper()} would have no effect") as raised:
            create_app(auth)
        assert "confidential" not in str(raised.value)


def test_variable_enforced_by_every_verifier_is_accepted(create_app, set_variables):
    set_variables(auth="jwt", issuer=ISSUER, client_ids="a, b", audience='["api"]', jwks_url=" ")
    verifier = JWTVerifier(ISSUER, client_ids=["b", "a"], audience="api")
    assert callable(create_app(verifier))
    for auth in ([verifier, StubVerifier()], JWTVerifier(ISSUER, client_ids=["a", "b", "c"], audience="api")):
        with pytest.raises(ValueError, match="GATEPOST_CLIENT_IDS"):
            create_app(auth)


def test_auth_none_variable_requires_no_auth(create_app, set_variables):
    set_variables(auth="none")
    assert callable(create_app(NO_AUTH))
    with pytest.raises(ValueError, match="GATEPOST_AUTH"):
        create_app(StubVerifier())


def test_verifier_built_from_variables_is_reusable(create_app, set_variables):
    set_variables(auth="auth0", issuer="acme.auth0.com", jwks_url="https://acme.auth0.com/keys")
    assert callable(create_app(Server("s").auth))


async def test_protect_applies_environment_variables(issuer, set_variables):
    set_variables(issuer=issuer.url, client_ids="app", url=URL, scopes="read", request_scopes="write")
    set_variables(implied_scopes='{"admin": ["read"]}', allowed_origins="https://app.example")
    set_variables(max_token_size="2000", max_body_size="1000", page_size="5")
    async with serve_with_client(protect(MCPServer("s"))) as client:
        assert parse_challenge(await client.post())["scope"] == "read write"
        for claims, expected in [
            ({"client_id": "other"}, 401),
            ({"padding": "x" * 2000}, 401),
            ({"scopes": "write"}, 403),
            ({}, 200),
        ]:
            client.token = issuer.mint("ada", **{"audience": URL, "client_id": "app", "scopes": "admin"} | claims)
            assert (await client.post(headers={"origin": "https://app.example"})).status_code == expected
        assert (await client.post(params={"cursor": "x" * 1000})).status_code == 413


async def test_protect_disables_auth_with_auth_none_variable(set_variables):
    set_variables(auth="none", allowed_hosts="box.lan")
    async with serve_with_client(protect(MCPServer("s"))) as client:
        assert (await client.post(headers={"host": "box.lan", "x-forwarded-for": "192.0.2.1"})).status_code == 200
        assert (await client.post(headers={"host": "other.example"})).status_code == 421


@pytest.mark.parametrize(
    "setting", ["rate_limit", "timeout", "body_timeout", "write_timeout", "max_in_flight", "max_threads", "secret_key"]
)
def test_protect_rejects_unsupported_setting(setting, set_variables):
    with pytest.raises(ValueError, match=f"cannot apply {setting}="):
        protect(MCPServer("s"), **{setting: 1})
    set_variables(**{setting: "1"})
    with pytest.raises(ValueError, match=f"cannot apply GATEPOST_{setting.upper()}"):
        protect(MCPServer("s"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"client_ids": ["app"]}, "configure the verifier"),
        ({"transport_security": None}, "allowed_hosts"),
        ({"max_body_size": 1, "max_request_body_size": 2}, "both"),
        ({"scopes": ["read"]}, "Without auth="),
        ({"allowed_origins": ["*"]}, "any web page"),
        ({"trusted_proxies": ["proxy"]}, "trusted_proxies takes"),
    ],
)
def test_protect_rejects_invalid_options(options, expected):
    with pytest.raises(ValueError, match=expected):
        protect(MCPServer("s"), **options)


@pytest.mark.parametrize(
    ("setting", "value"), [("url", URL), ("scopes", "read"), ("max_token_size", 100), ("trusted_proxies", "10.0.0.1")]
)
def test_standalone_middleware_requires_argument_for_variable(setting, value, set_variables):
    set_variables(**{setting: str(value)})
    with pytest.raises(ValueError, match=f"GATEPOST_{setting.upper()} would have no effect"):
        AuthMiddleware(PlainTextResponse("ok"), StubVerifier())
    assert callable(AuthMiddleware(PlainTextResponse("ok"), StubVerifier(), **{setting: value}))


async def test_demo_rejects_auth_variable(tmp_path):
    exit_code, output = await run_command(
        *GATEPOST, "demo", "--port", "0", env={"GATEPOST_ISSUER": ISSUER}, cwd=tmp_path
    )
    assert exit_code == 1 and "unset GATEPOST_ISSUER" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("setting", "permissive", "strict"),
    [
        ("allowed_origins", "*", "https://app.example"),
        ("allowed_origins", "https://APP.example:443/,https://b.example", "https://app.example"),
        ("trusted_proxies", "10.0.0.0/8", "10.0.0.1"),
        ("trusted_proxies", "10.0.0.0/9,10.128.0.0/9,::1", "10.0.0.0/8"),
        ("allowed_hosts", "box.lan", "box.lan:8443"),
        ("allowed_hosts", "BOX.lan:*", "box.lan:8443,localhost"),
        ("scopes", "read", "read,write"),
    ],
)
def test_argument_must_be_at_least_as_strict_as_variable(setting, permissive, strict, set_variables):
    set_variables(**{setting: permissive})
    assert callable(Server("s", url=URL, auth=StubVerifier(), **{setting: strict}))
    set_variables(**{setting: strict})
    with pytest.raises(ValueError, match="less strict"):
        Server("s", url=URL, auth=StubVerifier(), **{setting: iter(permissive.split(","))})


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("GATEPOST_SCOPE", "GATEPOST_SCOPES"),
        ("gatepost_scopes", "GATEPOST_SCOPES"),
        ("GATEPOST_ISUSER", "GATEPOST_ISSUER"),
        ("GATEPOST_RATELIMITS", "GATEPOST_RATE_LIMIT"),
        ("GATEPOST_TRUSTED_PROXY", "GATEPOST_TRUSTED_PROXIES"),
    ],
)
async def test_misspelled_variable_fails_python_server_at_startup(variable, expected):
    exit_code, output = await run_command(
        *GATEPOST, "serve", "tests.cli_servers", "--stdio", env={variable: "x"}, cwd=ROOT
    )
    assert exit_code == 1 and repr(variable) in output and repr(expected) in output


async def test_python_server_accepts_application_variables():
    env = {f"GATEPOST_{name}": "1" for name in ("DB_TIMEOUT", "API_URL", "NAME", "SERVER", "WORKERS", "TIMEOUT")}
    assert (await run_command(*GATEPOST, "serve", "tests.cli_servers", "--stdio", env=env, cwd=ROOT))[0] == 0
