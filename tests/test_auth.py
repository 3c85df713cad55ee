"""Challenges, metadata, scopes and the identity."""

import asyncio
import re

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from gatepost import Context, Identity, Server, provider, resource, tool, use_auth
from gatepost.auth import NO_AUTH, AuthError, JWTVerifier
from gatepost.middleware import AuthMiddleware
from gatepost.testing import connect
from tests.support import URL, await_with_timeout, build_call_message, get_text, parse_challenge, serve_with_client

METADATA_URL = "https://notes.example.com/.well-known/oauth-protected-resource/mcp"
resolved_contexts = []
recording_provider = provider(resolved_contexts.append)


@tool
async def whoami(ctx: Context) -> str:
    await asyncio.sleep(0)
    return use_auth(ctx).subject


@tool(scopes=["write"])
async def write(ctx: Context) -> str:
    await recording_provider.use(ctx)
    return "written"


@resource("app://secret", scopes="admin")
def read_secret() -> str:
    return "secret"


def create_protected_server(issuer, **options):
    options = {"url": URL, "auth": JWTVerifier(issuer.url), "scopes": ["read"]} | options
    return Server("s", tools=[whoami, write], resources=[read_secret], providers=[recording_provider], **options)


async def test_missing_token_gets_401_and_metadata_is_public(issuer, revision):
    async with serve_with_client(create_protected_server(issuer), revision) as client:
        response = await client.post()
        assert (response.status_code, parse_challenge(response)) == (
            401,
            {"resource_metadata": METADATA_URL, "scope": "read"},
        )
        for path in ("/.well-known/oauth-protected-resource/mcp", "/.well-known/oauth-protected-resource"):
            metadata = await client.http.get(client.origin + path, headers={"origin": "https://any.example"})
            assert metadata.headers["access-control-allow-origin"] == "*"
            assert metadata.json() == {
                "resource": URL,
                "authorization_servers": [issuer.url],
                "scopes_supported": ["read"],
                "bearer_methods_supported": ["header"],
            }


@pytest.mark.parametrize(
    ("url", "issuer_url"), [("https://Notes.example.com", "https://a.example"), (URL + "/", "https://a.example/")]
)
async def test_issuer_and_resource_are_published_byte_for_byte(url, issuer_url):
    async with serve_with_client(Server("s", url=url, auth=JWTVerifier(issuer_url))) as client:
        path = re.sub("https://[^/]*", "", parse_challenge(await client.post())["resource_metadata"])
        metadata = (await client.http.get(client.origin + path)).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (url, [issuer_url])


async def test_resource_defaults_to_requested_loopback_url(issuer):
    async with serve_with_client(create_protected_server(issuer, url=None)) as client:
        metadata = await client.http.get(parse_challenge(await client.post())["resource_metadata"])
        assert metadata.json()["resource"] == client.url
        client.token = issuer.mint("ada", audience=client.url, scopes="read")
        assert get_text(await client.call("whoami")) == "ada"
        for host, status in [("127.0.0.1:1", 401), ("other.example", 421)]:
            client.token = issuer.mint("ada", audience=f"http://{host}/mcp", scopes="read")
            assert (await client.post(headers={"host": host})).status_code == status


@pytest.mark.parametrize(
    ("values", "status", "error"),
    [
        (["Bearer"], 401, None),
        ([""], 401, None),
        (["TOKEN"], 401, None),
        (["Basic TOKEN"], 401, None),
        (['Digest username="ada", realm="notes"'], 401, None),
        (["Bearer TOKEN TOKEN"], 401, "invalid_token"),
        (["Bearer TOKEN,x"], 401, "invalid_token"),
        (["Bearer TOKEN", "Bearer other"], 400, "invalid_request"),
        (["Bearer TOKEN, Bearer other"], 400, "invalid_request"),
    ],
)
async def test_unusable_authorization_header_gets_a_challenge(issuer, values, status, error):
    token = issuer.mint("ada", audience=URL, scopes="read")
    async with serve_with_client(create_protected_server(issuer)) as client:
        headers = [("authorization", value.replace("TOKEN", token)) for value in values]
        response = await client.http.post(client.url, headers=headers)
    assert (response.status_code, parse_challenge(response).get("error")) == (status, error)
    assert parse_challenge(response)["resource_metadata"] == METADATA_URL and token not in response.text


async def test_token_in_the_query_gets_400(issuer):
    async with serve_with_client(create_protected_server(issuer)) as client:
        response = await client.http.post(client.url, params={"access_token": issuer.mint("ada", audience=URL)})
    assert (response.status_code, parse_challenge(response)["error"]) == (400, "invalid_request")


@pytest.mark.parametrize("values", [["bEARER  TOKEN"], ["Bearer TOKEN"] * 2, ["Bearer TOKEN, Bearer TOKEN"]])
async def test_repeated_authorization_value_counts_once(issuer, revision, values):
    token, body = issuer.mint("ada", audience=URL, scopes="read"), build_call_message("whoami", revision=revision)
    async with serve_with_client(create_protected_server(issuer), revision) as client:
        headers = [
            *client.headers(body).items(),
            *(("authorization", value.replace("TOKEN", token)) for value in values),
        ]
        response = await client.http.post(client.url, json=body, headers=headers)
    assert get_text(response.json()["result"]) == "ada"


async def test_wildcard_origin_allows_any_origin_with_token(issuer):
    async with serve_with_client(create_protected_server(issuer, allowed_origins=["*"])) as client:
        origin = {"origin": "https://any.example"}
        responses = [await client.http.options(client.url, headers=origin), await client.post(headers=origin)]
        client.token = issuer.mint("ada", audience=URL, scopes="read")
        responses.append(await client.post(headers={"origin": "https://any.example, https://any.example"}))
    assert [response.status_code for response in responses] == [204, 401, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {"https://any.example"}


@pytest.mark.parametrize("auth", [None, NO_AUTH])
def test_wildcard_origin_requires_a_verifier(auth):
    with pytest.raises(ValueError, match="any web page"):
        Server("s", auth=auth, allowed_origins=["*"])


def test_catalog_denies_a_missing_identity(issuer):
    # Every transport rejects such a request earlier, so no public name reaches this check.
    catalog = create_protected_server(issuer)._core.catalog
    for handler in catalog.local:
        with pytest.raises(AuthError, match="token is required"):
            catalog.require_scopes(handler, None)
    assert not catalog.is_readable("app://secret", None)
    assert catalog.is_readable("app://secret", Identity("ada", scopes="admin"))


async def test_invalid_token_gets_401_with_sanitized_description(issuer, revision, caplog):
    caplog.set_level("DEBUG", "gatepost")
    header_injection_token = issuer.mint("ada", audience='x", scope="admin\r\né\\')
    async with serve_with_client(create_protected_server(issuer, max_token_size=2000), revision) as client:
        for token, expected_message in [
            ("malformed", "well-formed"),
            ("x" * 2001, "max_token_size"),
            (header_injection_token, "audience"),
        ]:
            client.token = token
            response = await client.post()
            fields = parse_challenge(response)
            assert (response.status_code, fields["error"], fields["scope"]) == (401, "invalid_token", "read")
            assert expected_message in fields["error_description"] and "scope=" not in fields["error_description"]
            assert token not in response.text + caplog.text
        assert (await client.post(headers={"authorization": b"Bearer \xff\xfe"})).status_code == 401


async def test_missing_scope_gets_403_with_granted_and_missing_scopes(issuer, revision):
    resolved_contexts.clear()
    async with serve_with_client(create_protected_server(issuer), revision) as client:
        for granted_scopes, method, params, expected_scope in [
            ("profile offline_access", "tools/list", {}, "profile read"),
            ("read", "tools/call", {"name": "write", "arguments": {"unknown": "invalid"}}, "read write"),
            ("read write", "resources/read", {"uri": "app://secret"}, "read write admin"),
        ]:
            client.token = issuer.mint("ada", audience=URL, scopes=granted_scopes)
            response = await client.post(method, params)
            fields = parse_challenge(response)
            assert (response.status_code, fields["error"], fields["scope"]) == (
                403,
                "insufficient_scope",
                expected_scope,
            )
            assert fields["resource_metadata"] == METADATA_URL
        assert resolved_contexts == [] and get_text(await client.call("write")) == "written"


async def test_unreachable_issuer_gets_503_without_challenge(fake_issuer, revision):
    fake_issuer.is_unavailable = True
    async with serve_with_client(create_protected_server(fake_issuer), revision, fake_issuer.mint()) as client:
        response = await client.post()
    assert response.status_code == 503 and 0 < int(response.headers["retry-after"]) <= 5
    assert "www-authenticate" not in response.headers


async def test_verifier_exception_gets_503_and_its_message_is_not_logged(issuer, caplog):
    class FailingVerifier:
        async def verify(self, token, resource):
            raise KeyError(token)

    async with serve_with_client(create_protected_server(issuer, auth=FailingVerifier()), token="top-secret") as client:
        assert (await client.post()).status_code == 503
    assert "KeyError" in caplog.text and "top-secret" not in caplog.text


async def test_authentication_precedes_reading_the_body(issuer):
    async with serve_with_client(create_protected_server(issuer)) as client:
        reader, writer = await client.start(build_call_message("whoami"), omitted_byte_count=50)
        assert (await await_with_timeout(reader.readline())).startswith(b"HTTP/1.1 401")
        writer.close()


async def test_identity_is_isolated_per_request(issuer, revision):
    names = [f"user{index}" for index in range(20)]
    async with serve_with_client(create_protected_server(issuer), revision) as client:

        async def call_as(name):
            header = {"authorization": f"Bearer {issuer.mint(name, audience=URL, scopes='read')}"}
            return get_text(await client.get_result("tools/call", {"name": "whoami"}, headers=header))

        assert [await call_as(name) for name in names] == await asyncio.gather(*map(call_as, names)) == names
        assert (await client.post()).status_code == 401


async def test_authorize_and_handle_apply_the_same_rules(issuer):
    server = create_protected_server(issuer)
    token = issuer.mint("ada", audience=URL, scopes="read", email="ada@example.com")
    identity = await server.authorize(token)
    assert (identity.subject, identity.issuer, identity.client_id, identity.scopes) == (
        "ada",
        issuer.url,
        "dev-client",
        {"read"},
    )
    assert identity.expires_at == identity.claims["exp"] and identity.claims["email"] == "ada@example.com"
    assert token not in repr(vars(identity))
    assert get_text((await server.handle(build_call_message("whoami"), identity=identity))["result"]) == "ada"
    for rejected_call, status in [
        (server.authorize(None), 401),
        (server.authorize("malformed"), 401),
        (server.authorize(issuer.mint("ada", audience=URL)), 403),
        (server.handle(build_call_message("whoami")), 401),
        (server.handle(build_call_message("whoami"), identity=Identity("ada", scopes="read", expires_at=1)), 401),
        (server.handle(build_call_message("whoami"), identity=Identity("ada")), 403),
        (server.handle(build_call_message("write"), identity=identity), 403),
    ]:
        with pytest.raises(AuthError) as raised:
            await rejected_call
        assert raised.value.status == status


@pytest.mark.parametrize(("url", "audience"), [(URL, URL), (None, "http://localhost/mcp")])
async def test_connect_applies_auth_middleware(issuer, url, audience):
    server = create_protected_server(issuer, url=url)
    async with connect(server, token=issuer.mint("ada", audience=audience, scopes="read")) as client:
        assert (await client.call_tool("whoami")).content[0].text == "ada"
    with pytest.raises(Exception, match=r"401|[Uu]nauthorized|error response"):
        async with connect(server):
            pass


async def test_starlette_user_and_auth_expose_identity(issuer):
    def get_user(request):
        return JSONResponse([request.user.is_authenticated, request.user.display_name, sorted(request.auth.scopes)])

    app = Starlette(
        routes=[Route("/me", get_user)], middleware=[Middleware(AuthMiddleware, JWTVerifier(issuer.url), URL)]
    )
    async with serve_with_client(app, path="/me") as client:
        assert (await client.http.get(client.url)).status_code == 401
        header = {"authorization": f"Bearer {issuer.mint('ada', audience=URL, scopes='read')}"}
        assert (await client.http.get(client.url, headers=header)).json() == [True, "ada", ["read"]]
