"""`Clerk`, against a fake of its API."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from gatepost import Context, Identity, Server, tool
from gatepost.auth import AuthError, JWTVerifier, clerk
from gatepost.testing import tool_context
from tests.fake_clerk import ISSUER, PUBLISHABLE_KEY, SECRET_KEY, FakeClerk
from tests.support import URL, get_auth_error, get_text, parse_challenge, serve_with_client


@pytest.fixture
def clerk_api(fake_issuer):
    return FakeClerk(fake_issuer)


def test_environment_keys_tolerate_whitespace_and_padding(monkeypatch):
    monkeypatch.setenv("CLERK_PUBLISHABLE_KEY", f" {PUBLISHABLE_KEY}=\r\n")
    monkeypatch.setenv("CLERK_SECRET_KEY", f"{SECRET_KEY}\n")
    assert clerk.Clerk().issuer == ISSUER and SECRET_KEY not in repr(clerk.Clerk())
    monkeypatch.delenv("CLERK_PUBLISHABLE_KEY")
    with pytest.raises(ValueError, match="CLERK_PUBLISHABLE_KEY"):
        clerk.Clerk()
    for invalid_key in (SECRET_KEY, "pk_test_abcde", "pk_live_aGVsbG8"):
        with pytest.raises(ValueError, match="not a Clerk publishable key") as raised:
            clerk.Clerk(invalid_key)
        assert invalid_key not in str(raised.value)
    with pytest.raises(ValueError, match="starts with sk_"):
        clerk.Clerk(PUBLISHABLE_KEY, PUBLISHABLE_KEY)


async def test_jwt_and_opaque_token_yield_clerk_identity(clerk_api, revision):
    @tool
    def whoami(ctx: Context) -> str:
        user = clerk.use_auth(ctx)
        with pytest.raises(AttributeError):
            user.user_id = "other"
        assert client.token not in repr(vars(user))
        return f"{user.user_id} {user.client_id} {sorted(user.scopes)} {user.org_id}"

    async with serve_with_client(
        Server("s", tools=[whoami], url=URL, auth=clerk_api.create_verifier()), revision
    ) as client:
        assert parse_challenge(await client.post())["scope"] == "profile email"
        metadata = (await client.http.get(client.origin + "/.well-known/oauth-protected-resource/mcp")).json()
        assert (metadata["authorization_servers"], metadata["scopes_supported"]) == ([ISSUER], ["profile", "email"])
        client.token = clerk_api.create_jwt(org_id="org_1")
        assert (
            get_text(await client.call("whoami")) == "user_1 client_1 ['profile'] org_1" and clerk_api.lookup_count == 0
        )
        client.token = clerk_api.create_opaque_token()
        assert get_text(await client.call("whoami")) == "user_1 client_1 ['profile'] None"


async def test_use_auth_raises_for_an_identity_that_clerk_did_not_verify(clerk_api):
    same_issuer = await JWTVerifier(ISSUER, jwks_url=f"{clerk_api.issuer.origin}/keys").verify(
        clerk_api.create_jwt(), URL
    )
    for identity in (None, Identity(subject="user_1", issuer=ISSUER), same_issuer):
        with pytest.raises(AuthError, match="Clerk"):
            clerk.use_auth(tool_context(identity=identity))


async def test_other_token_types_are_rejected_without_network_call(clerk_api):
    tokens = [
        clerk_api.create_jwt("JWT", sid="sess_1"),
        clerk_api.create_jwt("JWT", nonce="n"),
        clerk_api.create_jwt(sub="mch_1"),
        "mt_1",
        "ak_1",
        "other",
    ]
    for token in tokens:
        assert (await get_auth_error(clerk_api.create_verifier(), token)).status == 401
    assert "CLERK_SECRET_KEY" in (await get_auth_error(clerk_api.create_verifier(""), "oat_1")).description
    assert clerk_api.issuer.requests == []


async def test_missing_audience_error_names_dashboard_setting(clerk_api):
    for token in (clerk_api.create_jwt(aud=None), clerk_api.create_opaque_token(aud=None)):
        assert "Include Audience" in (await get_auth_error(clerk_api.create_verifier(), token)).description
        assert await clerk_api.create_verifier(client_ids=["client_1"]).verify(token, URL)


async def test_invalid_opaque_token_gets_401(clerk_api):
    clerk_api.opaque_tokens["oat_inactive"] = {"active": False}
    for token, expected_message in [
        ("oat_unknown", "does not recognize"),
        ("oat_malformed", "does not recognize"),
        ("oat_inactive", "expired"),
        (clerk_api.create_opaque_token(revoked=True), "revoked"),
        (clerk_api.create_opaque_token(expired=True), "expired"),
        (clerk_api.create_opaque_token(expiration=None), "no expiry"),
        (clerk_api.create_opaque_token(subject="mch_1"), "machine"),
        (clerk_api.create_opaque_token(aud=["https://other.example"]), "audience is"),
    ]:
        error = await get_auth_error(clerk_api.create_verifier(), token)
        assert error.status == 401 and expected_message in error.description


async def test_invalid_secret_key_gets_503_and_is_not_logged(clerk_api, caplog):
    assert (
        await get_auth_error(clerk_api.create_verifier("sk_test_wrong"), clerk_api.create_opaque_token())
    ).status == 503
    assert "own credentials" in caplog.text and "sk_test" not in caplog.text and "oat_" not in caplog.text


async def test_rate_limit_response_pauses_lookups_for_retry_after(clerk_api, advance_clock):
    verifier, token, clerk_api.rate_limit = clerk_api.create_verifier(), clerk_api.create_opaque_token(), 0
    for _ in range(3):
        error = await get_auth_error(verifier, token)
        assert (error.status, error.retry_after, clerk_api.lookup_count) == (503, 7, 1)
    clerk_api.rate_limit = 100
    advance_clock(7)
    assert await verifier.verify(token, URL)


async def test_invalid_token_flood_does_not_exhaust_rate_limit(clerk_api, advance_clock):
    verifier, known_token = clerk_api.create_verifier(), clerk_api.create_opaque_token()
    await verifier.verify(known_token, URL)
    for second in range(11):
        invalid_lookups = [verifier.verify(f"oat_bad_{second}_{index}", URL) for index in range(500)]
        *errors, identity = await asyncio.gather(
            *invalid_lookups, verifier.verify(known_token, URL), return_exceptions=True
        )
        assert identity.subject == "user_1" and {error.status for error in errors} <= {401, 503}
        advance_clock(1)
    assert clerk_api.lookup_count <= 45
    advance_clock(10)
    assert await verifier.verify(clerk_api.create_opaque_token(), URL)


async def test_concurrent_uncached_valid_tokens_are_accepted(clerk_api):
    verifier = clerk_api.create_verifier()
    tokens = [clerk_api.create_opaque_token(expiration=time.time() + 60) for _ in range(80)]
    assert len(await asyncio.gather(*(verifier.verify(token, URL) for token in tokens))) == 80


def test_use_auth_rejects_non_context_object():
    with pytest.raises(TypeError, match="tool_context"):
        clerk.use_auth(SimpleNamespace(identity=clerk.ClerkIdentity(subject="user_1")))
