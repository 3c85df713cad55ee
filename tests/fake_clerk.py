"""Fake of Clerk's JWKS endpoint and Backend API, with the documented responses."""

import base64
import time

from starlette.responses import JSONResponse

from gatepost.auth.clerk import Clerk
from tests.support import URL, get_rsa_key

HOST = "clerk.example.com"
ISSUER = f"https://{HOST}"
PUBLISHABLE_KEY = "pk_test_" + base64.b64encode(f"{HOST}$".encode()).decode().rstrip("=")
SECRET_KEY = "sk_test_fake"
VERIFY_PATH = "/v1/oauth_applications/access_tokens/verify"


def create_error_response(status, code, **headers):
    return JSONResponse({"errors": [{"message": code, "long_message": code, "code": code}]}, status, headers)


class FakeClerk:
    def __init__(self, fake_issuer):
        self.issuer = fake_issuer
        self.opaque_tokens = {}
        self.rate_limit = 100
        fake_issuer.keys = [get_rsa_key("ins_1").as_dict(private=False) | {"use": "sig", "alg": "RS256"}]
        fake_issuer.documents |= {VERIFY_PATH: lambda: self.handle_verify, "/v1/jwks": fake_issuer.documents["/keys"]}
        fake_issuer.documents[VERIFY_PATH.removeprefix("/v1")] = lambda: self.handle_verify  # the JavaScript SDK's path

    @property
    def lookup_count(self):
        return self.issuer.requests.count(VERIFY_PATH)

    def create_verifier(self, secret_key=SECRET_KEY, **options):
        origin = self.issuer.origin
        return Clerk(PUBLISHABLE_KEY, secret_key, jwks_url=f"{origin}/keys", api_url=origin, **options)

    def create_jwt(self, typ="at+jwt", key="ins_1", **claims):
        now = int(time.time())
        default_claims = {
            "iss": ISSUER,
            "sub": "user_1",
            "client_id": "client_1",
            "jti": "oat_1",
            "iat": now,
            "nbf": now - 10,
        }
        return self.issuer.mint(key, {"typ": typ, "kid": "ins_1"}, **default_claims | {"scp": ["profile"]} | claims)

    def create_opaque_token(self, **fields):
        token = f"oat_{len(self.opaque_tokens)}"
        self.opaque_tokens[token] = {
            "object": "clerk_idp_oauth_access_token",
            "id": token,
            "client_id": "client_1",
            "subject": "user_1",
            "scopes": ["profile"],
            "aud": [URL],
            "revoked": False,
            "revocation_reason": None,
            "expired": False,
            "expiration": time.time() + 86400,
            "created_at": time.time(),
            "updated_at": time.time(),
        } | fields
        if self.opaque_tokens[token]["aud"] is None:
            del self.opaque_tokens[token]["aud"]
        return token

    async def handle_verify(self, request):
        if self.lookup_count > self.rate_limit:
            return create_error_response(429, "too_many_requests", **{"Retry-After": "7"})
        if request.headers.get("authorization") != f"Bearer {SECRET_KEY}":
            return create_error_response(401, "clerk_key_invalid")
        token = (await request.json()).get("access_token")
        if token == "oat_malformed":
            return create_error_response(400, "bad_request")
        return self.opaque_tokens.get(token) or create_error_response(404, "resource_not_found")
