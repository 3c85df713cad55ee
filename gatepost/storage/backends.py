"""Choosing the backend of each kind of storage."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gatepost.storage.claims import ClaimStore
from gatepost.storage.message_bus import MessageBus, RedisMessageBus
from gatepost.storage.rate_counter import RateCounter, RedisRateCounter
from gatepost.storage.records import RecordStore
from gatepost.storage.session_store import RedisSessionSettingsStore, SessionSettingsStore
from gatepost.storage.sqlite_store import DATABASE_NAME, SqliteStore, parse_sqlite_url
from gatepost.storage.store import CheckedStore, MemoryStore, Store
from gatepost.utils.encoding import compute_digest
from gatepost.utils.signals import get_process_id

if TYPE_CHECKING:
    from gatepost.storage.redis_connection import RedisConnection

_WORKERS_WITHOUT_REDIS = "the server has several workers and no redis_url. Set GATEPOST_REDIS_URL, or run one worker"
_REDIS_WITHOUT_SECRET_KEY = (
    "A store on Redis needs secret_key to encrypt its values. "
    "Give every process the same GATEPOST_SECRET_KEY; `openssl rand -hex 32` generates one"
)

_process_store = MemoryStore()
"""Holds the claims of all servers of the process that have no other store, since they may share a `secret_key`."""

type _Lifespan = Callable[[], AbstractAsyncContextManager[None]]


@dataclass(eq=False, repr=False)
class Storage:
    store: RecordStore
    message_bus: MessageBus
    sessions: SessionSettingsStore
    claims: ClaimStore
    rate_counter: RateCounter
    has_memory_claims: bool
    """Whether the claims are in this process's memory."""
    _key_prefix: str
    _lifespans: list[_Lifespan]

    def join_workers(self, directory: Path | None) -> None:
        """Make this the storage of one of several workers. Call this before `run`.

        `directory` is private to the workers, and temporary. If there is one, it replaces memory for the claims.
        """
        if not isinstance(self.message_bus, RedisMessageBus):
            self.message_bus.mark_unavailable(_WORKERS_WITHOUT_REDIS)
        if directory and self.has_memory_claims:
            backend = SqliteStore(directory / "claims.sqlite3", is_durable=False)
            self.claims.set_store(backend, self._key_prefix, backend.get_run_id)
            self._lifespans.append(backend.run)
            self.has_memory_claims = False

    async def run(self) -> AsyncIterator[None]:
        """A lifespan resolver that opens and closes the backends."""
        async with AsyncExitStack() as stack:
            for lifespan in self._lifespans:
                await stack.enter_async_context(lifespan())
            if not self.has_memory_claims:
                await stack.enter_async_context(self.claims.run())
            yield


def create_storage(
    namespace: str,
    *,
    store: object = None,
    redis_url: str | None = None,
    data_directory: Path | None = None,
    secret_keys: Sequence[str] = (),
) -> Storage:
    """Create a server's storage, without any I/O. Raises `ValueError` for an invalid `store` or `redis_url`.

    Args:
        namespace: Servers with different namespaces can use one backend without sharing data.
        store: A `sqlite:` or Redis URL, or a `Store`. Defaults to `redis_url`, then to SQLite in `data_directory`.
            Without any of the three, claims are in memory, and records in the user data directory.
        secret_keys: The first encrypts the store's values, and all decrypt. They must be the same after a restart.
    """
    channel = f"gatepost:{compute_digest(namespace)[:12]}"
    prefix = f"{channel}:"
    lifespans: list[_Lifespan] = []
    if store is None or store == "":
        store = redis_url or None

    connection = _create_redis_connection(redis_url, "redis_url", lifespans) if redis_url else None
    if connection:
        message_bus: MessageBus = RedisMessageBus(connection, channel)
        sessions: SessionSettingsStore = RedisSessionSettingsStore(connection, prefix)
        rate_counter: RateCounter = RedisRateCounter(connection, prefix)
    else:
        message_bus, sessions, rate_counter = MessageBus(), SessionSettingsStore(), RateCounter()

    backend: Store
    unavailable_reason = None
    if has_memory_claims := store is None and data_directory is None:
        backend, claims = SqliteStore(), ClaimStore(_process_store, "", _get_memory_run_id)
    elif store is None or (isinstance(store, str) and store.lower().startswith("sqlite:")):
        backend = SqliteStore(parse_sqlite_url(store) if store else data_directory and data_directory / DATABASE_NAME)
        claims = ClaimStore(backend, prefix, backend.get_run_id)
        lifespans.append(backend.run)
    elif isinstance(store, str) and store.lower().startswith(("redis:", "rediss:", "unix:")):
        if connection is None or store != redis_url:
            connection = _create_redis_connection(store, "store", lifespans)
        from gatepost.storage.redis_store import RedisStore

        backend = RedisStore(connection)
        claims = ClaimStore(backend, prefix, backend.get_run_id)
        unavailable_reason = None if secret_keys else _REDIS_WITHOUT_SECRET_KEY
    elif isinstance(store, Store):
        backend = CheckedStore(store)
        claims = ClaimStore(backend, prefix)
    else:
        raise ValueError(
            "store must be a URL like sqlite:store.sqlite3 or redis://host:6379/0, "
            "or an object with the async methods get and compare_and_set"
        )

    load_secret_key = backend.load_secret_key if isinstance(backend, SqliteStore) else None
    records = RecordStore(backend, f"{prefix}store:", secret_keys, load_secret_key, unavailable_reason)
    return Storage(records, message_bus, sessions, claims, rate_counter, has_memory_claims, prefix, lifespans)


async def _get_memory_run_id() -> str:
    """A forked child has a copy of `_process_store`, which must count as another store."""
    return get_process_id()


def _create_redis_connection(url: str, setting_name: str, lifespans: list[_Lifespan]) -> RedisConnection:
    """Also appends the connection's lifespan to `lifespans`."""
    if find_spec("redis") is None:
        raise ValueError(f"A Redis URL in {setting_name} needs the redis extra: install gatepost[redis]")
    from gatepost.storage.redis_connection import RedisConnection

    connection = RedisConnection(url, setting_name)
    lifespans.append(connection.run)
    return connection
