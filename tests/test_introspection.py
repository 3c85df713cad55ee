"""`IntrospectionVerifier`, and lists of verifiers."""

import asyncio
import base64
import time

import pytest
from starlette.datastructures import QueryParams
from starlette.responses import Response

from gatepost import Identity, Server
from gatepost.auth import AuthError, IntrospectionVerifier, JWTVerifier
from tests.fake_clerk import FakeClerk
from tests.support import URL, FakeIssuer, await_with_timeout, get_auth_error, serve_with_client


class FakeIntrospectionEndpoint:
    def __init__(self, issuer):
        self.issuer, self.responses, self.received_tokens = issuer, {}, []
        metadata = issuer.get_metadata() | {"introspection_endpoint": f"{issuer.url}/introspect"}
        issuer.documents |= {
            "/.well-known/openid-configuration": lambda: metadata,
            "/introspect": lambda: self.handle_request,
        }

    def create_verifier(self, **options):
        return IntrospectionVerifier(self.issuer.url, **{"client_id": "api", "client_secret": "s&cret"} | options)

    def create_token(self, **fields):
        token = f"a&b={len(self.responses)}"
        default_fields = {
            "active": True,
            "sub": "ada",
            "aud": URL,
            "exp": time.time() + 3600,
            "client_id": "app",
            "jti": token,
        }
        self.responses[token] = {name: value for name, value in (default_fields | fields).items() if value is not None}
        return token

    async def handle_request(self, request):
        form = QueryParams(await request.body())
        basic_credentials = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
        if basic_credentials != b"api:s%26cret" and form.get("client_secret") != "s&cret":
            return Response(status_code=401)
        self.received_tokens.append(form["token"])
        return self.responses.get(form["token"], {"active": False})


@pytest.fixture
def endpoint(fake_issuer):
    return FakeIntrospectionEndpoint(fake_issuer)


@pytest.mark.parametrize("auth_method", ["client_secret_basic", "client_secret_post"])
async def test_active_token_yields_identity_without_the_token(endpoint, auth_method):
    verifier, token = (
        endpoint.create_verifier(auth_method=auth_method),
        endpoint.create_token(scope="a b", token_type="Bearer"),
    )
    identity = await verifier.verify(token, URL)
    assert (identity.subject, identity.issuer, identity.scopes) == ("ada", endpoint.issuer.url, {"a", "b"})
    assert token not in repr(vars(identity)) and "cret" not in repr(verifier)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"active": "true"}, "not active"),
        ({"aud": "other"}, "audience is other"),
        ({"aud": None, "token_type": "Bearer"}, "no audience"),
        ({"iss": "https://other.example"}, "issuer is"),
        ({"exp": None}, "no expiry"),
        ({"exp": 1}, "expired"),
        ({"cnf": {"jkt": "x"}}, "cnf"),
        ({"token_type": "refresh_token"}, "not an access token"),
        ({"token_use": "refresh_token"}, "not an access token"),
        ({"sub": None, "username": "ada"}, "no subject"),
    ],
)
async def test_response_with_invalid_claims_is_rejected(endpoint, fields, expected_message):
    error = await get_auth_error(endpoint.create_verifier(), endpoint.create_token(**fields))
    assert error.status == 401 and expected_message in error.description


async def test_refresh_token_is_rejected_for_listed_client_id(endpoint):
    verifier = endpoint.create_verifier(client_ids=["app"])
    assert await verifier.verify(endpoint.create_token(aud=None, token_type="bearer"), URL)
    assert "not an access token" in (await get_auth_error(verifier, endpoint.create_token(aud=None))).description


async def test_client_credentials_subject_cannot_collide_with_user(endpoint):
    verifier = endpoint.create_verifier()
    client_identity = await verifier.verify(endpoint.create_token(sub=None), URL)
    assert client_identity.subject == "urn:gatepost:client:app"
    assert (await get_auth_error(verifier, endpoint.create_token(sub=client_identity.subject))).status == 401
    assert (
        await get_auth_error(JWTVerifier(endpoint.issuer.url), endpoint.issuer.mint(sub=client_identity.subject))
    ).status == 401


async def test_concurrent_calls_share_one_lookup_cached_for_ten_seconds(endpoint, advance_clock):
    verifier, token = endpoint.create_verifier(), endpoint.create_token()
    calls = [asyncio.create_task(verifier.verify(token, URL)) for _ in range(20)]
    await asyncio.sleep(0)
    calls.pop(0).cancel()
    await await_with_timeout(asyncio.gather(*calls))
    endpoint.responses.clear()
    advance_clock(9)
    assert await verifier.verify(token, URL) and len(endpoint.received_tokens) == 1
    advance_clock(1)
    for _ in range(3):
        assert (await get_auth_error(verifier, token)).status == 401 and len(endpoint.received_tokens) == 2


async def test_cache_entry_expires_with_token(endpoint, advance_clock):
    verifier, token = endpoint.create_verifier(), endpoint.create_token(exp=time.time() + 2)
    await verifier.verify(token, URL)
    endpoint.responses.clear()
    advance_clock(2)
    assert (await get_auth_error(verifier, token)).status == 401


async def test_issuer_outage_gets_503_and_is_not_cached(endpoint, advance_clock):
    verifier, token, endpoint.issuer.is_unavailable = endpoint.create_verifier(), endpoint.create_token(), True
    for _ in range(100):
        assert (await get_auth_error(verifier, token)).status == 503
    endpoint.issuer.is_unavailable = False
    advance_clock(1)
    assert await verifier.verify(token, URL)
    assert (await get_auth_error(endpoint.create_verifier(client_secret="wrong"), token)).status == 503


async def test_verifier_list_routes_tokens_to_their_issuers(endpoint, issuer):
    class ApiKeyVerifier:
        token_prefixes = ("key",)

        async def verify(self, token, resource):
            if token != "key":
                raise AuthError("Unknown key")
            return Identity(subject="script", issuer="keys")

    async with FakeIssuer().serve() as clerk_issuer:
        clerk = FakeClerk(clerk_issuer)
        server = Server(
            "s",
            url=URL,
            auth=[JWTVerifier(issuer.url), ApiKeyVerifier(), endpoint.create_verifier(), clerk.create_verifier()],
        )
        opaque_token = endpoint.create_token()
        for token, expected_issuer in [
            (issuer.mint("ada", audience=URL), issuer.url),
            (opaque_token, endpoint.issuer.url),
            (clerk.create_jwt(), "https://clerk.example.com"),
            (clerk.create_opaque_token(), "https://clerk.example.com"),
            ("key", "keys"),
        ]:
            assert (await server.authorize(token)).issuer == expected_issuer
        with pytest.raises(AuthError, match="has expired"):
            await server.authorize(issuer.mint("ada", audience=URL, expires_in=-60))
        assert endpoint.received_tokens == [opaque_token] and clerk.lookup_count == 1
        endpoint.issuer.is_unavailable = True
        async with serve_with_client(server, token="unknown") as client:
            assert (await client.post()).status_code == 503
            metadata = (await client.http.get(client.origin + "/.well-known/oauth-protected-resource")).json()
    assert metadata["authorization_servers"] == [issuer.url, endpoint.issuer.url, "https://clerk.example.com"]


async def test_unknown_issuer_error_lists_configured_issuers(issuer, fake_issuer):
    server = Server("s", url=URL, auth=[JWTVerifier(issuer.url), JWTVerifier("https://login.example.com")])
    with pytest.raises(AuthError, match=f"expects {issuer.url} or https://login.example.com"):
        await server.authorize(fake_issuer.mint())
