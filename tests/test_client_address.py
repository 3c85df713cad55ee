"""`trusted_proxies`, and the per-address budget for failed token lookups."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

from gatepost import Server
from gatepost.auth.verifiers.failure_budget import MAX_ADDRESSES, FailureBudget
from gatepost.middleware import AuthMiddleware
from gatepost.middleware.client_address import TrustedProxies
from gatepost.sdk import protect
from tests.fake_clerk import FakeClerk
from tests.support import URL, await_with_timeout, serve_with_client
from tests.test_introspection import FakeIntrospectionEndpoint

PROXIES = TrustedProxies(["10.0.0.0/8", "127.0.0.1", "fd00::/8"])


def create_scope(peer, *forwarded):
    headers = [(b"x-forwarded-for", value.encode()) for value in forwarded]
    return {"client": peer and (peer, 1), "headers": headers}


@pytest.mark.parametrize(
    ("peer", "forwarded", "expected"),
    [
        ("192.0.2.1", ["198.51.100.1"], "192.0.2.1"),
        ("::ffff:192.0.2.1", [], "192.0.2.1"),
        ("2001:DB8:0:1:a:b:c:d", [], "2001:db8:0:1::/64"),
        ("fe80::1%eth0", [], "fe80::/64"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["198.51.100.1, 192.0.2.1, 10.0.0.2"], "192.0.2.1"),
        ("::ffff:10.0.0.1", ["198.51.100.1", "192.0.2.1:4711", "10.0.0.2"], "192.0.2.1"),
        ("fd00::1", ["[2001:db8::1]:4711"], "2001:db8::/64"),
        ("10.0.0.1", ["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ("10.0.0.1", ["192.0.2.1, unknown, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", ["192.0.2.1, " + "1" * 100], "10.0.0.1"),
        (None, ["192.0.2.1"], "192.0.2.1"),
        (None, [], None),
    ],
)
def test_client_address_is_the_rightmost_untrusted_one(peer, forwarded, expected):
    assert PROXIES.get_client_address(create_scope(peer, *forwarded)) == expected


@given(st.text())
def test_client_cannot_spoof_its_address(header):
    assert PROXIES.get_client_address(create_scope("10.0.0.1", header + ", 192.0.2.1")) == "192.0.2.1"
    assert PROXIES.get_client_address(create_scope("10.0.0.1", header))
    assert TrustedProxies().get_client_address(create_scope(None, header)) is None


@pytest.mark.parametrize("entry", ["proxy.internal", "*", "10.0.0.1/8", "0.0.0.0/0", "::/0", "::ffff:0:0/96"])
def test_invalid_trusted_proxy_is_rejected(entry):
    with pytest.raises(ValueError, match="trusted_proxies"):
        Server("s", trusted_proxies=[entry])


@given(st.integers(2, 200), st.lists(st.floats(0, 1), max_size=300))
def test_single_address_cannot_exhaust_failure_budget(capacity, intervals):
    budget, now, failure_count = FailureBudget(capacity, 0), 0, 0
    for interval in intervals:
        now += interval / 10
        while budget.has_capacity("flooding", now):
            budget.record_failure("flooding", now)
            failure_count += 1
        assert budget.has_capacity("other", now)
    assert failure_count <= capacity * (1 + now / 10)


def test_address_table_is_bounded():
    budget = FailureBudget(50, 0)
    for index in range(MAX_ADDRESSES + 10):
        budget.record_failure(str(index), 0)
    assert len(budget._failures) == MAX_ADDRESSES


async def get_status(client, token, address):
    return (await client.post(headers={"authorization": f"Bearer {token}", "x-forwarded-for": address})).status_code


@pytest.mark.parametrize("kind", ["introspection", "clerk", "protect", "rest"])
async def test_flood_from_one_network_does_not_block_another_address(kind, fake_issuer, advance_clock):
    if kind == "clerk":
        clerk = FakeClerk(fake_issuer)
        verifier, create_token = clerk.create_verifier(), clerk.create_opaque_token
    else:
        endpoint = FakeIntrospectionEndpoint(fake_issuer)
        verifier, create_token = endpoint.create_verifier(), endpoint.create_token
    settings = {"url": URL, "auth": verifier, "trusted_proxies": ["127.0.0.1"]}
    app = protect(MCPServer("s"), **settings) if kind == "protect" else Server("s", **settings)
    if kind == "rest":
        app = AuthMiddleware(PlainTextResponse("ok"), app.auth, app.url)
    statuses = Counter()
    async with serve_with_client(app, lifespan="off" if kind == "rest" else "on") as client:
        for second in range(4):
            invalid_requests = [
                get_status(client, f"oat_bad_{second}_{index}", f"2001:db8::{index}") for index in range(45)
            ]
            statuses.update(await asyncio.gather(*invalid_requests))
            assert await get_status(client, create_token(), "192.0.2.1") == 200
            advance_clock(1)
    assert statuses.keys() == {401, 503}


async def test_global_failure_limit_applies_across_addresses(fake_issuer):
    endpoint = FakeIntrospectionEndpoint(fake_issuer)
    server = Server("s", url=URL, auth=endpoint.create_verifier(max_failed_lookups=2), trusted_proxies=["127.0.0.1"])
    async with serve_with_client(server) as client:
        statuses = [await get_status(client, f"bad{index}", f"192.0.2.{index}") for index in range(10)]
    assert statuses[:2] == [401, 401] and len(endpoint.received_tokens) == statuses.count(401) < 5


async def test_single_address_cannot_hold_all_concurrent_lookups(fake_issuer):
    endpoint, release_lookups, all_received = FakeIntrospectionEndpoint(fake_issuer), asyncio.Event(), asyncio.Event()
    verifier, received_tokens = endpoint.create_verifier(), []

    async def handle_lookup(request):
        if b"stalled" in await request.body():
            await release_lookups.wait()
        return await endpoint.handle_request(request)

    class CountingVerifier:
        async def verify(self, token, resource):
            received_tokens.append(token)
            if len(received_tokens) == 20:
                all_received.set()
            return await verifier.verify(token, resource)

    fake_issuer.documents["/introspect"] = lambda: handle_lookup
    async with serve_with_client(
        Server("s", url=URL, auth=CountingVerifier(), trusted_proxies=["127.0.0.1"])
    ) as client:
        invalid_requests = asyncio.gather(
            *(get_status(client, f"stalled{index}", "198.51.100.1") for index in range(20))
        )
        await await_with_timeout(all_received.wait())
        status = await get_status(client, token := endpoint.create_token(), "192.0.2.1")
        release_lookups.set()
        assert set(await invalid_requests) == {401}
    assert status == 200 and endpoint.received_tokens[0] == token


async def test_concurrent_valid_tokens_from_one_address_are_accepted(fake_issuer):
    endpoint = FakeIntrospectionEndpoint(fake_issuer)
    async with serve_with_client(Server("s", url=URL, auth=endpoint.create_verifier(max_failed_lookups=10))) as client:
        assert set(await asyncio.gather(*(get_status(client, endpoint.create_token(), "") for _ in range(40)))) == {200}


async def test_cached_token_does_not_resolve_the_address(fake_issuer, monkeypatch):
    endpoint, scopes = FakeIntrospectionEndpoint(fake_issuer), []
    monkeypatch.setattr(TrustedProxies, "get_client_address", lambda self, scope: scopes.append(scope))
    async with serve_with_client(
        Server("s", url=URL, auth=endpoint.create_verifier()), token=endpoint.create_token()
    ) as client:
        assert [(await client.post()).status_code for _ in range(3)] == [200] * 3
    assert len(scopes) == 1
