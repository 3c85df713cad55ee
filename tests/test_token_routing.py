"""A verifier list routes each token only to the issuer that it belongs to."""

import base64
import json

import pytest

from gatepost import Identity, Server
from gatepost.auth import Auth0, AuthError, IntrospectionVerifier, JWTVerifier
from gatepost.auth.authorizer import Authorizer
from gatepost.auth.clerk import Clerk
from tests.fake_clerk import PUBLISHABLE_KEY, SECRET_KEY
from tests.support import URL, FakeIssuer, get_auth_error
from tests.test_introspection import FakeIntrospectionEndpoint

OTHER_PUBLISHABLE_KEY = "pk_test_" + base64.b64encode(b"other.example.com$").decode()


class RecordingVerifier:
    def __init__(self, **attributes):
        vars(self).update(attributes, tokens=[])

    async def verify(self, token, resource):
        self.tokens.append(token)
        return Identity("job")


def create_introspection_verifier(name, token_prefixes=None):
    url = f"https://{name}.example"
    return IntrospectionVerifier(url, client_id="a", client_secret="b", token_prefixes=token_prefixes)


def encode_segment(**fields):
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


def create_jwt(issuer_url):
    return f"{encode_segment(alg='HS256')}.{encode_segment(iss=issuer_url)}.signature"


@pytest.mark.parametrize("first_prefixes", [["first_"], None])
async def test_issuers_receive_only_their_own_tokens(fake_issuer, first_prefixes):
    async with FakeIssuer().serve() as second_issuer:
        first, second, key_verifier = (
            FakeIntrospectionEndpoint(fake_issuer),
            FakeIntrospectionEndpoint(second_issuer),
            RecordingVerifier(),
        )
        key_verifier.token_prefixes = ["key_"]
        verifiers = [
            first.create_verifier(token_prefixes=first_prefixes),
            second.create_verifier(token_prefixes="second_"),
            key_verifier,
        ]
        server = Server("s", url=URL, auth=verifiers)
        expected = {}
        for endpoint, prefix in ((first, "first_"), (second, "second_")):
            encrypted_jwt = encode_segment(alg="dir", iss=endpoint.issuer.url) + "..iv.ciphertext.tag"
            tokens = [prefix + "live", create_jwt(endpoint.issuer.url), encrypted_jwt]
            expected[endpoint] = [*tokens, prefix + "revoked"]
            for token in tokens:
                endpoint.responses[token] = endpoint.responses[endpoint.create_token()]
                assert (await server.authorize(token)).issuer == endpoint.issuer.url
            with pytest.raises(AuthError, match="not active"):
                await server.authorize(prefix + "revoked")
        assert (await server.authorize("key_1")).subject == "job"
        with pytest.raises(AuthError, match=r"issuer is https://third\.example"):
            await server.authorize(create_jwt("https://third.example"))
    assert (first.received_tokens, second.received_tokens, key_verifier.tokens) == (
        expected[first],
        expected[second],
        ["key_1"],
    )


@pytest.mark.parametrize("token_prefixes", [["acme_"], []])
async def test_token_without_a_declared_prefix_is_not_looked_up(fake_issuer, token_prefixes):
    endpoint = FakeIntrospectionEndpoint(fake_issuer)
    verifier = endpoint.create_verifier(token_prefixes=token_prefixes)
    assert "token_prefixes" in (await get_auth_error(verifier, endpoint.create_token())).description
    with pytest.raises(AuthError, match="token_prefixes"):
        await Server("s", url=URL, auth=[verifier, create_introspection_verifier("b", "b_")]).authorize("unknown")
    assert fake_issuer.requests == []


async def test_custom_verifier_does_not_receive_jwt_of_listed_issuer():
    key_verifier = RecordingVerifier()
    server = Server("s", url=URL, auth=[key_verifier, Auth0("acme.example")])
    with pytest.raises(AuthError, match="asymmetric"):
        await server.authorize(create_jwt("https://acme.example/"))
    for token in (expected := ["service-key", "a.b.c", create_jwt("internal")]):
        await server.authorize(token)
    assert key_verifier.tokens == expected


@pytest.mark.parametrize(
    ("verifiers", "expected"),
    [
        ([create_introspection_verifier("a"), create_introspection_verifier("b")], "Declare token_prefixes"),
        ([create_introspection_verifier("a"), RecordingVerifier()], "Declare token_prefixes"),
        ([RecordingVerifier(issuer="https://a.example"), RecordingVerifier(issuer="https://b.example")], "Declare"),
        ([create_introspection_verifier("a", "at_"), create_introspection_verifier("b", "at_b_")], "'at_b_'.* overlap"),
        ([create_introspection_verifier("a", "at_"), RecordingVerifier(token_prefixes="at_")], "overlap"),
        ([Clerk(PUBLISHABLE_KEY, SECRET_KEY), create_introspection_verifier("a", "oat")], "overlap"),
        ([Clerk(PUBLISHABLE_KEY, SECRET_KEY), Clerk(OTHER_PUBLISHABLE_KEY, SECRET_KEY)], "secret_key to only one"),
        ([Auth0("acme.example"), RecordingVerifier(token_prefixes=[""])], "non-empty"),
    ],
)
def test_ambiguous_list_is_rejected(verifiers, expected):
    for ordering in (verifiers, verifiers[::-1]):
        with pytest.raises(ValueError, match=expected):
            Server("s", auth=ordering)


@pytest.mark.parametrize(
    "verifiers",
    [
        [RecordingVerifier(), RecordingVerifier()],
        [create_introspection_verifier("a"), create_introspection_verifier("a")],
        [create_introspection_verifier("a", []), create_introspection_verifier("b", []), RecordingVerifier()],
        [Clerk(PUBLISHABLE_KEY, SECRET_KEY), Clerk(OTHER_PUBLISHABLE_KEY), create_introspection_verifier("a")],
    ],
)
def test_unambiguous_list_is_accepted(verifiers):
    assert repr(Server("s", auth=verifiers).auth) == repr(verifiers)


def test_client_address_is_skipped_only_for_unmodified_jwt_verification():
    class OverridingVerifier(JWTVerifier):
        async def verify(self, token, resource):
            return await super().verify(token, resource)

    issuer = "https://login.example.com"
    patched_verifier = JWTVerifier(issuer)
    patched_verifier.verify = RecordingVerifier().verify
    for verifier in (JWTVerifier(issuer), Auth0(issuer)):
        assert not Authorizer(verifier).uses_client_address
    for verifier in (OverridingVerifier(issuer), patched_verifier, Clerk(PUBLISHABLE_KEY), RecordingVerifier()):
        assert Authorizer(verifier).uses_client_address


async def test_wrapper_of_a_jwt_verifier_receives_no_opaque_token(fake_issuer):
    class AcceptingWrapper:
        def __getattr__(self, name):
            return getattr(wrapped_verifier, name)

        async def verify(self, token, resource):
            return Identity("ada")

    wrapped_verifier = JWTVerifier(fake_issuer.url)
    server = Server("s", url=URL, auth=[AcceptingWrapper(), JWTVerifier("http://127.0.0.1:1")])
    with pytest.raises(AuthError, match="JWT"):
        await server.authorize("opaque")
