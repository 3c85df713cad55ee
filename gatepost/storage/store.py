"""The key-value store's interface, its errors, its in-memory form, and the checks on a user's own."""

import inspect
import math
import threading
import time
from typing import Any, Protocol, runtime_checkable

PURGE_INTERVAL = 60


class StoreError(Exception):
    """The store cannot complete an operation. A write may have been applied. The message contains no secret."""


class StoreOfflineError(StoreError):
    """The store is known to be unavailable, so the operation was not attempted."""


class UnreadableRecordError(StoreError):
    """A record exists, but has an unknown format version or cannot be decrypted."""


@runtime_checkable
class Store(Protocol):
    """Strings by key, in the shape of the SDK's `OAuthStore`. All processes of a server must share its data.

    Gatepost passes `str` keys. Its own stores accept any key, and identify it by `str(key)`.
    """

    async def get(self, key: Any, /) -> str | None:
        """Return the latest value, or `None` if it is absent or expired. Must not read from a cache or a replica."""

    async def compare_and_set(self, key: Any, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        """Atomically write `value` if `get` would return `expected`, and return whether it was written.

        A `value` of `None` deletes the key. Any other expires after `ttl` seconds, or never if `ttl` is `None`.
        """


class CheckedStore:
    """A user's `Store`. A result of the wrong type raises `StoreError`, instead of being taken for a conflict."""

    def __init__(self, store: Store) -> None:
        if isinstance(store, type):
            raise ValueError(
                f"store must be an instance with the methods get and compare_and_set, got the class {store.__name__}; "
                f"write store={store.__name__}(...)"
            )
        for name in ("get", "compare_and_set"):
            method = getattr(store, name)
            if not any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))):
                raise ValueError(f"store must have async methods; define {type(store).__name__}.{name} with async def")
        self._store = store

    async def get(self, key: object, /) -> str | None:
        value: object = await self._store.get(key)
        if not isinstance(value, str | None):
            raise self._create_result_error("get", "a str or None", value)
        return value

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        is_written: object = await self._store.compare_and_set(key, expected, value, ttl)
        if not isinstance(is_written, bool):
            raise self._create_result_error("compare_and_set", "a bool", is_written)
        return is_written

    def _create_result_error(self, method_name: str, expected_type: str, result: object) -> StoreError:
        method = f"{type(self._store).__name__}.{method_name}"
        return StoreError(f"{method} must return {expected_type}, got {type(result).__name__}")


class MemoryStore:
    """A thread-safe `Store` for one process."""

    def __init__(self) -> None:
        # Not a BoundedCache: a store must never evict. Each writer bounds what it writes.
        self._entries: dict[str, tuple[str, float]] = {}
        self._next_purge_at = 0.0
        self._lock = threading.Lock()

    async def get(self, key: object, /) -> str | None:
        return self._get_value(str(key), time.time())

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        key, now = str(key), time.time()
        with self._lock:
            if self._get_value(key, now) != expected:
                return False
            if now >= self._next_purge_at:
                self._entries = {name: entry for name, entry in self._entries.items() if now < entry[1]}
                self._next_purge_at = now + PURGE_INTERVAL
            if value is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = value, math.inf if ttl is None else now + ttl
            return True

    def _get_value(self, key: str, now: float) -> str | None:
        entry = self._entries.get(key)
        return entry[0] if entry and now < entry[1] else None
