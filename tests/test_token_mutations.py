"""A mutated token is either accepted with its signed claims or rejected with a 4xx status."""

import asyncio
import base64
import json

import httpx2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gatepost import Context, Server, tool
from gatepost.auth import JWTVerifier
from tests.support import URL, build_call_message, build_headers, create_http_client
from tests.test_tools import JSON_VALUES

FIELD_NAMES = [
    "alg",
    "kid",
    "typ",
    "crit",
    "b64",
    "jwk",
    "jku",
    "zip",
    "iss",
    "sub",
    "aud",
    "exp",
    "nbf",
    "scope",
    "cnf",
]
SPECIAL_VALUES = st.sampled_from(["none", "None", "HS256", "ES256", "PS256", "EdDSA", ["b64"], False, URL, "root"])
TEXT_EDITS = st.tuples(st.just("text"), st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))
FIELD_EDITS = st.tuples(st.just("field"), st.integers(0, 1), st.sampled_from(FIELD_NAMES), SPECIAL_VALUES | JSON_VALUES)
SEGMENT_EDITS = st.tuples(st.just("segment"), st.integers(0, 2), st.just(None), JSON_VALUES)


@tool
async def get_claims(ctx: Context) -> dict:
    return ctx.identity.claims


def decode_segment(segment):
    return json.loads(base64.urlsafe_b64decode(segment + "=="))


def build_mutated_header(token, edits):
    segments = token.split(".")
    original = [decode_segment(segment) for segment in segments[:2]]
    for kind, index, field, value in edits:
        if kind != "text":
            changed = value if kind == "segment" else original[index] | {field: value}
            segments[index] = base64.urlsafe_b64encode(json.dumps(changed).encode()).decode().rstrip("=")
    header = b"Bearer " + ".".join(segments).encode()
    for kind, index, length, value in edits:
        if kind == "text":
            index %= len(header)
            header = header[:index] + value + header[index + length :]
    return header


@pytest.fixture(scope="module", params=["single verifier", "verifier list"])
def server_and_token(issuer, request):
    auth = JWTVerifier(issuer.url)
    auth = auth if request.param == "single verifier" else [auth, JWTVerifier("http://127.0.0.1:9")]
    return Server("s", tools=[get_claims], url=URL, auth=auth), issuer.mint("ada", audience=URL)


@settings(max_examples=600)
@example(edits=[("text", 7, 0, b"+")])
@given(edits=st.lists(TEXT_EDITS | FIELD_EDITS | SEGMENT_EDITS, max_size=3))
def test_mutated_token_never_alters_claims_or_causes_500(server_and_token, edits):
    server, token = server_and_token
    body = build_call_message("get_claims")

    async def post_call():
        async with server, create_http_client(transport=httpx2.ASGITransport(server)) as http:
            return await http.post(
                URL, json=body, headers=build_headers(body) | {"authorization": build_mutated_header(token, edits)}
            )

    response = asyncio.run(post_call())
    if response.status_code == 200:
        assert response.json()["result"]["structuredContent"] == decode_segment(token.split(".")[1])
    else:
        assert edits and response.status_code in (400, 401)
        assert response.headers["www-authenticate"].isprintable()
