"""The contract of the store, and its records, on every backend."""

import asyncio
import random

import httpx2
import pytest
from mcp.client.oauth import (
    AuthorizationServerMetadata,
    FileOAuthStore,
    InMemoryOAuthStore,
    OAuthApp,
    Tokens,
)

from gatepost.storage.claims import ClaimResult
from gatepost.storage.store import MemoryStore, Store, UnreadableRecordError
from tests.storage.support import KEY_PREFIX, OTHER_SECRET_KEY, SECRET_KEY, acquire_claim, open_storage

RECORD_KEY = f"{KEY_PREFIX}store:a"


@pytest.mark.parametrize("layer", ["records", "backend"])
async def test_random_operations_match_a_model(backend, layer):
    generator, model, now = random.Random(7), {}, 0
    values = [None, "", "x", "é😀\0"]
    async with backend.open() as first, backend.open() as second:
        stores = [storage.store if layer == "records" else storage.store._backend for storage in (first, second)]
        for _ in range(250):
            store, key = generator.choice(stores), generator.choice("abA")
            value, expires_at = model.get(key, (None, None))
            current = value if expires_at is None or now < expires_at else None
            assert await store.get(key) == current
            expected, new_value = generator.choice([current, current, *values]), generator.choice(values)
            ttl = generator.choice([None, 100, 200])
            assert await store.compare_and_set(key, expected, new_value, ttl) is (expected == current)
            if expected == current:
                model[key] = new_value, ttl and now + ttl
            if generator.random() < 0.15:
                now += 100
                await backend.advance_time(100)


async def test_concurrent_increments_are_not_lost(backend):
    async def increment_counter(store):
        while True:
            count = await store.get("count")
            if await store.compare_and_set("count", count, str(int(count or 0) + 1), None):
                return

    async with backend.open() as first, backend.open() as second:
        await asyncio.gather(*(increment_counter(storage.store) for storage in [first, second] * 6))
        assert await first.store.get("count") == "12"


async def test_concurrent_rewrite_of_the_same_value_is_not_a_conflict(backend):
    async with backend.open() as first, backend.open() as second:
        await first.store.compare_and_set("a", None, "x", None)
        assert all(await asyncio.gather(*(s.store.compare_and_set("a", "x", "x", 60) for s in [first, second] * 3)))


async def test_large_values_and_lone_surrogates_round_trip(backend):
    async with backend.open() as storage:
        assert isinstance(storage.store, Store)
        assert await storage.store.compare_and_set("a", None, value := "\ud800" + "x" * 65536, None)
        assert await storage.store.get("a") == value


async def test_namespaces_are_isolated(backend):
    async with backend.open() as shop, backend.open("bank") as bank:
        await shop.store.compare_and_set("a", None, "x", None)
        assert await bank.store.get("a") is None


@pytest.mark.parametrize("ttl", [0, -1, 1.5])
async def test_invalid_ttl_is_rejected(ttl):
    async with open_storage(store=MemoryStore()) as storage:
        with pytest.raises(ValueError, match="ttl must be"):
            await storage.store.compare_and_set("a", None, "x", ttl)


async def test_key_rotation(backend):
    async with (
        backend.open() as old,
        backend.open(secret_keys=[OTHER_SECRET_KEY, SECRET_KEY]) as both,
        backend.open(secret_keys=[OTHER_SECRET_KEY]) as new,
    ):
        await old.store.compare_and_set("a", None, "x", None)
        with pytest.raises(UnreadableRecordError, match="missing from secret_key"):
            await new.store.get("a")
        assert await both.store.compare_and_set("a", "x", "y", None)
        assert await new.store.get("a") == "y"
        with pytest.raises(UnreadableRecordError):
            await old.store.get("a")


async def test_modified_record_is_an_error_and_is_not_overwritten(backend):
    async with backend.open() as storage:
        store, raw_store = storage.store, storage.store._backend
        for key in "ab":
            await store.compare_and_set(key, None, "refresh token", None)
        record = await raw_store.get(RECORD_KEY)
        assert record.startswith("v1.aes256gcm.") and "refresh" not in record
        for modified_record, message in [
            (record[:40] + ("B" if record[40] == "A" else "A") + record[41:], "cannot be decrypted"),
            (record[:-8], "cannot be decrypted"),
            ("v1.aes256gcm.", "cannot be decrypted"),
            ("v1.aes256gcm.é", "cannot be decrypted"),
            (await raw_store.get(f"{KEY_PREFIX}store:b"), "cannot be decrypted"),
            ("v1.plain.forged", "not encrypted"),
            (record.replace("v1.", "v2."), "unknown format version"),
            ("", "unknown format version"),
        ]:
            assert await raw_store.compare_and_set(RECORD_KEY, await raw_store.get(RECORD_KEY), modified_record, None)
            with pytest.raises(UnreadableRecordError, match=message):
                await store.get("a")
            with pytest.raises(UnreadableRecordError, match=message):
                await store.compare_and_set("a", None, "x", None)
            assert await raw_store.get(RECORD_KEY) == modified_record


async def test_sdk_oauth_app_can_use_the_store(backend):
    issuer, server_url = "https://login.invalid", "https://tracker.invalid/mcp"
    metadata = AuthorizationServerMetadata(issuer=issuer, token_endpoint=f"{issuer}/token")
    documents = {
        "/.well-known/oauth-protected-resource/mcp": {"resource": server_url, "authorization_servers": [issuer]},
        "/.well-known/oauth-authorization-server": metadata.model_dump(mode="json", exclude_none=True),
    }

    def handle_request(request):
        document = documents.get(request.url.path)
        return httpx2.Response(200, json=document) if document else httpx2.Response(401)

    def create_mock_client():
        return httpx2.AsyncClient(transport=httpx2.MockTransport(handle_request), trust_env=False)

    def get_user_auth(storage, user_id):
        app = OAuthApp("shop", store=storage.store, http_client_factory=create_mock_client)
        return app.auth(server_url, user_id=user_id)

    async with backend.open() as first, backend.open() as second:
        assert await get_user_auth(first, "ada").set_tokens(Tokens(access_token="t1", authorization_server=metadata))
        assert await get_user_auth(second, "ada").get_access_token() == "t1"
        assert await get_user_auth(second, "grace").get_tokens() is None
        await get_user_auth(second, "ada").delete_tokens(revoke=False)
        assert await get_user_auth(first, "ada").get_tokens() is None


@pytest.mark.parametrize("secret_keys", [[], [SECRET_KEY]])
@pytest.mark.parametrize("kind", ["memory", "file"])
async def test_sdk_store_can_be_the_backend(kind, secret_keys, tmp_path, clock):
    sdk_store = InMemoryOAuthStore() if kind == "memory" else FileOAuthStore(tmp_path, encryption_key=SECRET_KEY)
    async with open_storage(store=sdk_store, secret_keys=secret_keys) as storage:
        assert await storage.store.compare_and_set("a", None, "x", 60)
        assert await storage.store.compare_and_set("a", "x", "y", None)
        assert await storage.store.get("a") == "y"
        assert (await sdk_store.get(RECORD_KEY) == "v1.plain.y") is (not secret_keys)
        for _ in range(2):
            assert await acquire_claim(storage) is ClaimResult.ACQUIRED
            await storage.claims.release_claim("call")


async def test_memory_store_purges_expired_entries(clock):
    store = MemoryStore()
    await store.compare_and_set("a", None, "x", 1)
    clock.now += 60
    await store.compare_and_set("b", None, "x", 1)
    assert list(store._entries) == ["b"]
