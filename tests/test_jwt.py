"""`JWTVerifier` and its key set."""

import asyncio
import base64
import json
import time
import warnings

import pytest
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey
from starlette.responses import RedirectResponse, Response

from gatepost.auth import JWTVerifier
from tests.support import URL, await_with_timeout, get_auth_error, get_rsa_key


def encode_segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).rstrip(b"=").decode()


def get_public_jwk(key_id, **fields):
    return get_rsa_key(key_id).as_dict(private=False) | fields


async def test_rejection_causes_have_distinct_descriptions(fake_issuer):
    mint, now = fake_issuer.mint, int(time.time())
    _, payload, signature = mint().split(".")
    tokens_by_message = {
        "well-formed": "a.b.c",
        "asymmetric": mint(OctKey.import_key(json.dumps(get_public_jwk("one")), {"kid": "one"}), {"alg": "HS256"}),
        "signature is invalid": mint("two", {"kid": "one"}),
        "key that is not in its issuer's key set": mint("two"),
        "no issuer": mint(iss=None),
        f"issuer is {fake_issuer.url}/, this server expects": mint(iss=fake_issuer.url + "/"),
        "no subject": mint(sub=None),
        "no audience": mint(aud=None),
        f"audience is https://other.example, this server expects {URL}": mint(aud="https://other.example"),
        "no expiry": mint(exp=None),
        "exp is not a valid timestamp": mint(exp=str(now + 60)),
        "has expired": mint(exp=now - 6),
        "not valid yet": mint(nbf=now + 60),
        "cnf": mint(cnf={"jkt": "x"}),
        "scopes are neither": mint(scope=[1]),
    }
    verifier = JWTVerifier(fake_issuer.url)
    errors = {message: await get_auth_error(verifier, token) for message, token in tokens_by_message.items()}
    assert all(message in error.description and error.status == 401 for message, error in errors.items()), errors
    assert len({error.description for error in errors.values()}) == len(tokens_by_message)
    for header in ({"alg": "none"}, ["alg"], {"alg": "RS256", "crit": 1}, {"alg": []}, {"alg": "RS256", "kid": {}}):
        assert (await get_auth_error(verifier, f"{encode_segment(header)}.{payload}.{signature}")).status == 401


async def test_claim_and_header_variants_are_accepted(fake_issuer):
    mint, verifier = fake_issuer.mint, JWTVerifier(f" {fake_issuer.url}\n")
    for token in [
        mint(scope="a b", aud=["other", URL]),
        mint(scp=["a", "b"], header={"cat": "x", "kid": None}),
        mint(scp="a b", exp=time.time() - 2, nbf=time.time() + 2),
        mint(scope=["a", "b"], header={"x5c": ["x" * 3000]}),
    ]:
        assert (await verifier.verify(token, URL)).scopes == {"a", "b"}


@pytest.mark.parametrize(
    ("algorithm", "create_key"),
    [
        ("PS384", lambda: get_rsa_key("pss")),
        ("ES256", lambda: ECKey.generate_key("P-256", auto_kid=True)),
        ("EdDSA", lambda: OKPKey.generate_key("Ed25519", auto_kid=True)),
    ],
)
async def test_other_asymmetric_algorithms_are_accepted(fake_issuer, algorithm, create_key):
    key = create_key()
    fake_issuer.keys.append(key.as_dict(private=False))
    with warnings.catch_warnings(action="ignore"):
        token = fake_issuer.mint(key, {"alg": algorithm})
    assert (await JWTVerifier(fake_issuer.url).verify(token, URL)).subject == "ada"


async def test_audience_and_client_ids_restrict_tokens(fake_issuer):
    mint = fake_issuer.mint
    audience_verifier = JWTVerifier(fake_issuer.url, audience="api://notes")
    assert await audience_verifier.verify(mint(aud="api://notes"), URL)
    assert "audience" in (await get_auth_error(audience_verifier, mint(aud=URL))).description
    client_id_verifier = JWTVerifier(fake_issuer.url, client_ids=["desktop"])
    assert (await client_id_verifier.verify(mint(aud=None, azp="desktop"), URL)).client_id == "desktop"
    assert "client_ids" in (await get_auth_error(client_id_verifier, mint(aud=None, client_id="other"))).description
    assert (
        "audience"
        in (await get_auth_error(client_id_verifier, mint(aud="another-api", client_id="desktop"))).description
    )
    with pytest.raises(ValueError, match="client_ids"):
        JWTVerifier(fake_issuer.url, client_ids=[])


async def test_cached_token_is_checked_for_expiry_and_audience(fake_issuer, advance_clock):
    verifier, token = JWTVerifier(fake_issuer.url), fake_issuer.mint(exp=time.time() + 60)
    assert await verifier.verify(token, URL) is await verifier.verify(token, URL)
    assert "audience" in (await get_auth_error(verifier, token, "https://other.example/mcp")).description
    advance_clock(66)
    assert "expired" in (await get_auth_error(verifier, token)).description


async def test_token_cache_is_bounded(fake_issuer):
    verifier, tokens = JWTVerifier(fake_issuer.url, cache_size=2), [fake_issuer.mint(sub=name) for name in "abc"]
    identities = [await verifier.verify(token, URL) for token in tokens]
    assert await verifier.verify(tokens[2], URL) is identities[2]
    assert await verifier.verify(tokens[0], URL) is not identities[0]


@pytest.mark.parametrize(
    "metadata_path",
    [
        "/.well-known/oauth-authorization-server/tenant",
        "/tenant/.well-known/openid-configuration",
        "/.well-known/openid-configuration/tenant",
    ],
)
async def test_discovery_tries_all_well_known_paths(fake_issuer, metadata_path):
    fake_issuer.url += "/tenant/"
    fake_issuer.documents[metadata_path] = fake_issuer.get_metadata
    assert await JWTVerifier(fake_issuer.url).verify(fake_issuer.mint(), URL)


async def test_jwks_url_disables_discovery(fake_issuer):
    verifier = JWTVerifier("https://login.example.com", jwks_url=f"{fake_issuer.url}/keys")
    assert await verifier.verify(fake_issuer.mint(iss="https://login.example.com"), URL)
    assert fake_issuer.requests == ["/keys"]


async def test_unusable_keys_are_skipped(fake_issuer):
    with warnings.catch_warnings(action="ignore"):
        weak_key = RSAKey.generate_key(1024, {"kid": "weak"})
        weak_token = fake_issuer.mint(weak_key)
    malformed_keys = [
        None,
        "text",
        {},
        {"kty": "RSA", "n": 1},
        {"kty": "new"},
        {"kty": "oct", "k": "c2VjcmV0"},
        {"kty": []},
    ]
    fake_issuer.keys[:0] = [*malformed_keys, get_public_jwk("two", use="enc"), weak_key.as_dict(private=False)]
    verifier = JWTVerifier(fake_issuer.url)
    assert await verifier.verify(fake_issuer.mint(), URL)
    for token in (fake_issuer.mint("two"), weak_token):
        assert (await get_auth_error(verifier, token)).status == 401


async def test_concurrent_requests_share_one_fetch_that_survives_cancellation(fake_issuer):
    verifier, fake_issuer.response_event = JWTVerifier(fake_issuer.url), asyncio.Event()
    calls = [asyncio.create_task(verifier.verify(fake_issuer.mint(sub=str(index)), URL)) for index in range(20)]
    await asyncio.sleep(0)
    calls.pop(0).cancel()
    fake_issuer.response_event.set()
    assert len(await await_with_timeout(asyncio.gather(*calls))) == 19 and fake_issuer.key_fetch_count == 1


async def test_verification_resumes_after_outage(fake_issuer, advance_clock):
    verifier, token, fake_issuer.is_unavailable = JWTVerifier(fake_issuer.url), fake_issuer.mint(), True
    assert (await get_auth_error(verifier, token)).status == 503
    request_count = len(fake_issuer.requests)
    assert (await get_auth_error(verifier, token)).status == 503 and len(fake_issuer.requests) == request_count
    fake_issuer.is_unavailable = False
    advance_clock(1)
    assert await verifier.verify(token, URL)


async def test_unknown_key_refreshes_jwks_at_most_once_in_five_seconds(fake_issuer, advance_clock):
    verifier = JWTVerifier(fake_issuer.url)
    await verifier.verify(fake_issuer.mint(), URL)
    fake_issuer.keys.append(get_public_jwk("two"))
    assert await verifier.verify(fake_issuer.mint("two"), URL)
    fake_issuer.keys.append(get_public_jwk("three"))
    for _ in range(10):
        assert (await get_auth_error(verifier, fake_issuer.mint("three"))).status == 401
    assert fake_issuer.key_fetch_count == 2
    advance_clock(5)
    assert await verifier.verify(fake_issuer.mint("three"), URL)


async def test_cached_keys_are_used_for_one_hour_of_outage(fake_issuer, advance_clock):
    verifier, cached_token = JWTVerifier(fake_issuer.url), fake_issuer.mint()
    await verifier.verify(cached_token, URL)
    fake_issuer.is_unavailable = True
    advance_clock(3600)
    assert await verifier.verify(cached_token, URL) and await verifier.verify(fake_issuer.mint(sub="new"), URL)
    assert (await get_auth_error(verifier, fake_issuer.mint("two"))).status == 503
    advance_clock(301)
    assert (await get_auth_error(verifier, cached_token)).status == 503


@pytest.mark.parametrize("refresh_trigger", ["unknown key", "expiry"])
async def test_removed_key_invalidates_cached_tokens(fake_issuer, advance_clock, refresh_trigger):
    verifier, old_token = JWTVerifier(fake_issuer.url), fake_issuer.mint()
    await verifier.verify(old_token, URL)
    fake_issuer.keys = [get_public_jwk("two")]
    if refresh_trigger == "expiry":
        advance_clock(600)
    else:
        await verifier.verify(fake_issuer.mint("two"), URL)
    assert (await get_auth_error(verifier, old_token)).status == 401


@pytest.mark.parametrize(
    ("path", "document", "expected_log"),
    [
        ("/keys", RedirectResponse("/redirected"), "responded with status 307"),
        ("/keys", Response(b" " * 2_000_000), "more than 1048576 bytes"),
        ("/keys", Response(b"<html>"), "JSON object"),
        ("/keys", {"keys": 1}, "no list of keys"),
        ("/.well-known/openid-configuration", {"issuer": "https://other.example"}, "names the issuer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_invalid_issuer_response_gets_503_and_is_logged(fake_issuer, caplog, path, document, expected_log):
    fake_issuer.documents["/redirected"] = fake_issuer.documents["/keys"]
    fake_issuer.documents[path] = lambda: document
    assert (await get_auth_error(JWTVerifier(fake_issuer.url), fake_issuer.mint())).status == 503
    assert expected_log in caplog.text and "/redirected" not in fake_issuer.requests


def advance_loop_time(seconds):
    """Move the running loop's clock forward permanently, so that its timers expire without a wait."""
    loop = asyncio.get_running_loop()
    get_time = loop.time
    loop.time = lambda: get_time() + seconds


async def test_unresponsive_issuer_times_out_with_503(fake_issuer):
    request_received, release_response = asyncio.Event(), asyncio.Event()

    async def stall_response(request):
        request_received.set()
        await release_response.wait()
        return {"keys": fake_issuer.keys}

    fake_issuer.documents["/keys"] = lambda: stall_response
    verification = asyncio.create_task(get_auth_error(JWTVerifier(fake_issuer.url), fake_issuer.mint()))
    await await_with_timeout(request_received.wait())
    advance_loop_time(5)
    try:
        assert (await await_with_timeout(verification, 5)).status == 503
    finally:
        release_response.set()


@pytest.mark.parametrize("url", ["http://login.example.com", "login.example.com", "https://user:pw@login.example.com"])
def test_non_loopback_issuer_requires_https(url):
    with pytest.raises(ValueError, match="issuer must"):
        JWTVerifier(url)
    with pytest.raises(ValueError, match="jwks_url must"):
        JWTVerifier("https://login.example.com", jwks_url=url)
