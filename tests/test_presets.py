"""Verifier presets, with tokens in each issuer's documented format."""

from functools import partial

import pytest

from gatepost import Server, tool
from gatepost.auth import Auth0, Cognito, Entra, Keycloak, Okta, WorkOS
from tests.support import URL, get_auth_error, parse_challenge, serve_with_client

TENANT, APP = "11111111-2222-3333-4444-555555555555", "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"

# Verifier factory, issuer URL, access token claims, ID token claims.
PRESETS = {
    "Auth0": (
        partial(Auth0, " Acme.eu.auth0.com"),
        "https://acme.eu.auth0.com/",
        {"aud": [URL, "https://acme.eu.auth0.com/userinfo"], "azp": "app", "scope": "read"},
        {"aud": "app", "azp": "app"},
    ),
    "Entra": (
        partial(Entra, TENANT, APP.upper()),
        f"https://login.microsoftonline.com/{TENANT}/v2.0",
        {"aud": APP, "azp": "app", "scp": "read"},
        {"aud": APP, "roles": ["read"]},
    ),
    "Entra v1": (
        partial(Entra, TENANT, APP, token_version=1),
        f"https://sts.windows.net/{TENANT}/",
        {"aud": f"api://{APP}", "appid": "app", "scp": "read"},
        {"aud": APP},
    ),
    "Okta": (
        partial(Okta, "https://acme.okta.com/", audience="api://default"),
        "https://acme.okta.com/oauth2/default",
        {"aud": "api://default", "cid": "app", "scp": ["read"]},
        {"aud": "app"},
    ),
    "Keycloak": (
        partial(Keycloak, "https://sso.example.com/", "acme"),
        "https://sso.example.com/realms/acme",
        {"aud": [URL, "account"], "typ": "Bearer", "azp": "app", "scope": "read"},
        {"aud": "app", "typ": "ID", "azp": "app"},
    ),
    "Cognito": (
        partial(Cognito, "eu-west-1_AbC123", client_ids=["app"]),
        "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_AbC123",
        {"aud": None, "token_use": "access", "client_id": "app", "scope": "read"},
        {"aud": "app", "token_use": "id"},
    ),
    "WorkOS": (
        partial(WorkOS, "acme.authkit.app"),
        "https://acme.authkit.app",
        {"aud": URL, "client_id": "app", "scope": "read"},
        {"aud": "app"},
    ),
}


@pytest.mark.parametrize("name", PRESETS)
async def test_preset_accepts_access_token_and_rejects_id_token(name, fake_issuer):
    create_verifier, issuer, access_token_claims, id_token_claims = PRESETS[name]
    create_verifier, mint = (
        partial(create_verifier, jwks_url=f"{fake_issuer.url}/keys"),
        partial(fake_issuer.mint, iss=issuer),
    )
    identity = await create_verifier().verify(mint(**access_token_claims), URL)
    assert (identity.issuer, identity.client_id, identity.scopes) == (issuer, "app", {"read"})
    assert (
        "audience is other"
        in (await get_auth_error(create_verifier(), mint(**access_token_claims | {"aud": "other"}))).description
    )
    # ID tokens are rejected even if `audience` is misconfigured to match their `aud` claim.
    for verifier in (
        create_verifier(),
        create_verifier(audience=id_token_claims["aud"]),
        create_verifier(client_ids=["app"]),
    ):
        assert "not an access token" in (await get_auth_error(verifier, mint(**id_token_claims))).description


@pytest.mark.parametrize("audience", [None, "account"])
async def test_token_without_resource_audience_requires_client_ids(fake_issuer, audience):
    create_verifier = partial(Keycloak, fake_issuer.url, "acme", jwks_url=f"{fake_issuer.url}/keys")
    token = fake_issuer.mint(iss=create_verifier().issuer, aud=audience, typ="Bearer", azp="app")
    assert "Audience mapper" in (await get_auth_error(create_verifier(), token)).description
    assert "client_ids" in (await get_auth_error(create_verifier(client_ids=["other"]), token)).description
    assert await create_verifier(client_ids=["app"]).verify(token, URL)


async def test_entra_challenge_has_fully_qualified_scopes(fake_issuer):
    entra = Entra(TENANT, APP, app_id_uri=URL, jwks_url=f"{fake_issuer.url}/keys")
    write = tool(lambda: "", name="write", scopes="write")
    async with serve_with_client(Server("s", tools=[write], url=URL, auth=entra, scopes="read")) as client:
        assert parse_challenge(await client.post())["scope"] == f"{URL}/read"
        client.token = fake_issuer.mint(iss=entra.issuer, aud=APP, azp="app", scp="read")
        assert parse_challenge(await client.post("tools/call", {"name": "write"}))["scope"] == f"{URL}/read {URL}/write"


@pytest.mark.parametrize(
    "create_verifier", [partial(Entra, "common", APP), partial(Cognito, "my pool"), partial(Auth0, "")]
)
def test_invalid_preset_argument_is_rejected(create_verifier):
    with pytest.raises(ValueError, match="must be"):
        create_verifier()
