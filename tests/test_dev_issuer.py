"""`DevIssuer` as an authorization server."""

import base64
import hashlib

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth

from gatepost.auth import JWTVerifier
from tests.support import GATEPOST, URL, create_http_client, read_line_containing, start_process

REDIRECT_URI = "http://127.0.0.1:5555/callback"
CODE_VERIFIER = "v" * 43
CODE_CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(CODE_VERIFIER.encode()).digest()).decode().rstrip("=")


class AuthorizationCodeFlow:
    def __init__(self, http, client):
        self.http = http
        self.credentials = {key: client[key] for key in ("client_id", "client_secret") if key in client}

    async def authorize(self, form=None, **overrides):
        params = {
            "response_type": "code",
            "client_id": self.credentials["client_id"],
            "redirect_uri": REDIRECT_URI,
            "scope": "read write",
            "state": "s&t",
            "resource": URL,
            "code_challenge": CODE_CHALLENGE,
            "code_challenge_method": "S256",
        } | overrides
        query = {name: value for name, value in params.items() if value}
        return await self.http.request("POST" if form else "GET", "/authorize", params=query, data=form)

    async def request_code(self, **overrides):
        response = await self.authorize({"decision": "allow", "user": "grace", "scope": ["read", "admin"]}, **overrides)
        return httpx2.URL(response.headers["location"]).params

    async def redeem_code(self, code, **overrides):
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": REDIRECT_URI,
            "code_verifier": CODE_VERIFIER,
        }
        return await self.request_token(**form | overrides)

    async def request_token(self, **form):
        return (await self.http.post("/token", data=self.credentials | form)).json()


async def register_client(http, **metadata):
    default_metadata = {
        "redirect_uris": ["http://127.0.0.1/callback"],
        "grant_types": ["authorization_code", "refresh_token"],
    }
    return AuthorizationCodeFlow(http, (await http.post("/register", json=default_metadata | metadata)).json())


@pytest.fixture(params=["none", "client_secret_post"])
async def flow(issuer, request):
    async with create_http_client(base_url=issuer.url) as http:
        yield await register_client(http, token_endpoint_auth_method=request.param, client_name="<img src=x>")


async def test_authorization_code_and_refresh_token_grants(flow, issuer):
    page = await flow.authorize(resource='"><script>')
    assert "&lt;img src=x&gt;" in page.text and "<script>" not in page.text
    redirect_params = await flow.request_code()
    assert (redirect_params["state"], redirect_params["iss"]) == ("s&t", issuer.url)
    first = await flow.redeem_code(redirect_params["code"])
    second = await flow.request_token(grant_type="refresh_token", refresh_token=first["refresh_token"], resource=URL)
    for tokens in (first, second):
        identity = await JWTVerifier(issuer.url).verify(tokens["access_token"], URL)
        assert (identity.subject, identity.scopes) == ("grace", {"read"})
    assert (await flow.redeem_code(redirect_params["code"]))["error"] == "invalid_grant"
    reuse_response = await flow.request_token(grant_type="refresh_token", refresh_token=first["refresh_token"])
    assert reuse_response["error"] == "invalid_grant"
    widened_scope_response = await flow.request_token(
        grant_type="refresh_token", refresh_token=second["refresh_token"], scope="read write"
    )
    assert widened_scope_response["error"] == "invalid_scope"


async def test_code_is_bound_to_verifier_resource_redirect_uri_and_client(flow):
    other_flow = await register_client(flow.http, token_endpoint_auth_method="none")
    for redeeming_flow, overrides, error in [
        (flow, {"code_verifier": "w" * 43}, "invalid_grant"),
        (flow, {"resource": "https://other.example"}, "invalid_target"),
        (flow, {"redirect_uri": REDIRECT_URI + "x"}, "invalid_grant"),
        (flow, {"client_secret": "wrong"}, "invalid_client"),
        (other_flow, {}, "invalid_grant"),
    ]:
        assert (await redeeming_flow.redeem_code((await flow.request_code())["code"], **overrides))["error"] == error


async def test_invalid_authorization_request_gets_no_code(flow):
    for overrides in ({"code_challenge": None, "code_challenge_method": None}, {"code_challenge_method": "plain"}):
        assert (await flow.request_code(**overrides))["error"] == "invalid_request"
    for overrides in ({"redirect_uri": "https://evil.example/callback"}, {"client_id": "unknown"}):
        response = await flow.authorize(**overrides)
        assert response.status_code == 400 and "location" not in response.headers
    for form in ({"decision": "deny", "user": "ada"}, {"decision": "allow", "user": "root"}):
        assert "error=access_denied" in (await flow.authorize(form)).headers["location"]


async def test_issuer_rejects_invalid_host_origin_peer_and_body(issuer):
    async with create_http_client(base_url=issuer.url) as http:
        for headers in ({"host": "evil.example"}, {"origin": "https://evil.example"}, {"x-forwarded-for": "192.0.2.1"}):
            assert (await http.get("/jwks", headers=headers)).status_code in (403, 421)
        for path in ("/register", "/token", "/authorize"):
            for body in (b"", b"[1]", b"\xff{", b'{"redirect_uris": 3}'):
                assert (await http.post(path, content=body)).status_code == 400


@pytest.fixture(scope="module")
def anyio_backend():
    """Module scope, which `demo_url` requires."""
    return "asyncio"


@pytest.fixture(scope="module")
async def demo_url(tmp_path_factory):
    async with start_process(*GATEPOST, "demo", "--port", "0", cwd=tmp_path_factory.mktemp("demo")) as process:
        yield (await read_line_containing(process.stdout, "Endpoint: ")).removeprefix("Endpoint: ")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_sdk_client_authorizes_with_demo_and_steps_up_scopes(demo_url, mode):
    requested_scopes = []

    async def approve_authorization(url):
        async with create_http_client(follow_redirects=True) as browser:
            page = await browser.get(url)
            requested_scopes.append(page.url.params["scope"].split())
            await browser.post(page.url, data={"decision": "allow", "user": "grace", "scope": requested_scopes[-1]})

    async with Client(demo_url, auth=BrowserAuth("tests", open_url=approve_authorization), mode=mode) as client:
        assert "grace" in (await client.read_resource("server://auth-status")).contents[0].text
        assert (await client.call_tool("add_note", {"text": "hi"})).structured_content["text"] == "hi"
    assert requested_scopes == [["notes:read"], ["notes:read", "notes:write"]]
