"""Expiry and eviction of session settings."""

import pytest

from gatepost.storage.session_store import SESSION_LIFETIME, SessionSettingsStore

SETTINGS = {"level": "error"}


@pytest.fixture
def sessions(monkeypatch):
    monkeypatch.setattr("gatepost.storage.session_store.MAX_STORE_SIZE", 10_000)
    return SessionSettingsStore()


def build_key(subject, session_id="1"):
    return "issuer", subject, "client", session_id


async def test_settings_merge_and_expire(sessions, clock):
    await sessions.update_settings(build_key("ada"), {"a": "1", "b": "2"})
    await sessions.update_settings(build_key("ada"), {"a": None, "c": "3"})
    assert await sessions.get_settings(build_key("ada")) == {"b": "2", "c": "3"}
    clock.now += SESSION_LIFETIME
    assert await sessions.get_settings(build_key("ada")) == {}


async def test_caller_with_many_sessions_evicts_only_its_own(sessions):
    for key in [build_key("ada"), *(build_key("eve", str(index)) for index in range(50))]:
        await sessions.update_settings(key, SETTINGS)
    assert await sessions.get_settings(build_key("ada")) == SETTINGS
    assert await sessions.get_settings(build_key("eve", "0")) == {}


@pytest.mark.parametrize(("elapsed_time", "session_count"), [(0, 1), (SESSION_LIFETIME, 5)])
async def test_store_full_of_small_sessions_admits_a_new_caller(sessions, clock, elapsed_time, session_count):
    for index in range(20):
        await sessions.update_settings(build_key(f"user{index}"), {})
    clock.now += elapsed_time
    keys = [build_key("ada", str(index)) for index in range(session_count)]
    for key in keys:
        await sessions.update_settings(key, SETTINGS)
    assert [await sessions.get_settings(key) for key in keys] == [SETTINGS] * session_count
