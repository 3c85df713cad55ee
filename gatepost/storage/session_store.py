"""The settings of sessions, such as a log level and subscriptions, in bounded memory and on Redis."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple, override

from gatepost.utils.cache import BoundedCache
from gatepost.utils.encoding import compute_digest

if TYPE_CHECKING:
    from gatepost.storage.redis_connection import RedisConnection

SESSION_LIFETIME = 24 * 3600
MAX_STORE_SIZE = 24 * 1024 * 1024
_ENTRY_SIZE = 800
_SETTING_SIZE = 100
_MARKER_FIELD = "known"
"""Redis deletes an empty hash, after which a process would fall back to its stale copy."""

SessionKey = tuple[str | int | None, ...]
"""The issuer, the subject, the client ID and the session ID."""


class _Entry(NamedTuple):
    settings: dict[str, str]
    expires_at: float


class SessionSettingsStore:
    """Keeps settings in this process. When full, it evicts sessions of the caller that occupies the most memory."""

    def __init__(self) -> None:
        self._cache: BoundedCache[SessionKey, _Entry] = BoundedCache(MAX_STORE_SIZE)

    async def get_settings(self, session: SessionKey) -> dict[str, str]:
        return self._get_local_settings(session)

    async def update_settings(self, session: SessionKey, changes: dict[str, str | None]) -> None:
        """Apply `changes`, in which `None` removes a setting, and keep the session for `SESSION_LIFETIME`."""
        self._update_local_settings(session, changes)

    def _get_local_settings(self, session: SessionKey) -> dict[str, str]:
        entry = self._cache.get(session)
        return dict(entry.settings) if entry and time.monotonic() < entry.expires_at else {}

    def _update_local_settings(self, session: SessionKey, changes: dict[str, str | None]) -> set[SessionKey]:
        """Return the sessions that were evicted."""
        now, merged = time.monotonic(), self._get_local_settings(session) | changes
        # The cache evicts by size, so it would keep small expired entries in preference to live ones.
        while (oldest := next(iter(self._cache), None)) and oldest[2].expires_at <= now:
            self._cache.discard(oldest[1])
        entry = _Entry({name: value for name, value in merged.items() if value is not None}, now + SESSION_LIFETIME)
        size = _ENTRY_SIZE + len(str(session[-1])) + sum(_SETTING_SIZE + len(name.encode()) for name in entry.settings)
        evicted = set(self._cache.put(session, entry, owner=session[:2], size=size))
        while session in evicted and self._cache:  # a caller's only session is kept even if it is the largest
            evicted.remove(session)
            evicted.add(self._cache.evict_entry())
            evicted.update(self._cache.put(session, entry, owner=session[:2], size=size))
        return evicted


class RedisSessionSettingsStore(SessionSettingsStore):
    """Keeps each session in a Redis hash, and falls back to this process's copy."""

    def __init__(self, connection: RedisConnection, key_prefix: str) -> None:
        super().__init__()
        self._connection, self._key_prefix = connection, key_prefix

    @override
    async def get_settings(self, session: SessionKey) -> dict[str, str]:
        key = self._build_key(session)
        shared: dict[str, str] | None = await self._connection.try_execute(lambda redis: redis.hgetall(key))
        if not shared:
            return self._get_local_settings(session)
        return {name: value for name, value in shared.items() if name != _MARKER_FIELD}

    @override
    async def update_settings(self, session: SessionKey, changes: dict[str, str | None]) -> None:
        key, evicted = self._build_key(session), self._update_local_settings(session, changes)

        async def write_changes(redis: Any) -> None:
            transaction = redis.pipeline()
            for name, value in (changes | {_MARKER_FIELD: ""}).items():
                transaction = transaction.hdel(key, name) if value is None else transaction.hset(key, name, value)
            transaction.expire(key, SESSION_LIFETIME)
            if evicted:  # bounds what this process writes to Redis
                transaction.delete(*map(self._build_key, evicted))
            await transaction.execute()

        await self._connection.try_execute(write_changes)

    def _build_key(self, session: SessionKey) -> str:
        return f"{self._key_prefix}session:{compute_digest(session)}"
