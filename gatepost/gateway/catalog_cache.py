"""Caching and refreshing one upstream's lists, for all callers or for each caller."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from weakref import WeakValueDictionary

from gatepost.app.upstreams import EventPublisher, SourceRegistry
from gatepost.auth.identity import get_caller_key, get_client_key
from gatepost.gateway.client.errors import UPSTREAM_ERRORS, UpstreamError, UpstreamUnavailableError
from gatepost.gateway.client.pending import Headers
from gatepost.gateway.client.session import Session
from gatepost.gateway.connection import UpstreamConnection
from gatepost.gateway.listing import Lists, UpstreamRegistry, fetch_lists
from gatepost.gateway.options import UpstreamOptions
from gatepost.protocol.item_kinds import ITEM_KINDS
from gatepost.protocol.parsed_size import estimate_parsed_size
from gatepost.providers.scope import RequestScope
from gatepost.utils.cache import BoundedCache
from gatepost.utils.encoding import encode_json
from gatepost.utils.fair_share import FairSemaphore, FairShare
from gatepost.utils.single_flight import SingleFlight
from gatepost.utils.task_set import TaskSet

logger = logging.getLogger("gatepost")

LIST_TIMEOUT = 5.0
REFRESH_INTERVAL = 30.0
MAX_AGE_ON_LIST = 5.0
MAX_AGE_AFTER_FAILURE = 1.0
MIN_REFRESH_DELAY = 0.1
MAX_REFRESH_DELAY = 5.0
UNLIST_DELAY = 30.0
MAX_CACHE_ENTRIES = 10_000
MAX_CALLER_LIST_BYTES = 64 * 1024 * 1024
"""For all per-caller lists of one upstream. The most recently fetched one is kept whatever its size."""
HANDLER_OVERHEAD_BYTES = 600
MAX_QUEUED_FETCHES = 1000
MAX_CONCURRENT_FETCHES = 64
_SHARED_KEY = None


class CatalogCacheEntry:
    """The lists of one caller, or of all callers."""

    fetched_at = float("-inf")
    failing_since: float | None = None
    initial_fetch: asyncio.Future[None] | None = None

    def __init__(self, registry: UpstreamRegistry, *, may_delay_requests: bool) -> None:
        self.registry = registry
        self.may_delay_requests = may_delay_requests
        """Whether requests wait for the fetch. They never do after the first one has ended."""


class CatalogCache:
    def __init__(
        self,
        upstream: UpstreamOptions,
        connection: UpstreamConnection,
        create_registry: Callable[[Lists | None], UpstreamRegistry],
        catalog: SourceRegistry,
        publisher: EventPublisher | None,
    ) -> None:
        self._upstream, self._connection, self._create_registry = upstream, connection, create_registry
        self._catalog, self._publisher = catalog, publisher
        self._placeholder_registry = create_registry(None)
        self._registries: WeakValueDictionary[bytes, UpstreamRegistry] = WeakValueDictionary()
        self._entries: BoundedCache[Hashable, CatalogCacheEntry] = BoundedCache(MAX_CACHE_ENTRIES)
        self._tasks = TaskSet(UPSTREAM_ERRORS)
        self._fetches: SingleFlight[Hashable, None] = SingleFlight(self._tasks)
        self._fetch_share = FairShare(MAX_QUEUED_FETCHES)
        self._fetch_semaphore = FairSemaphore(MAX_CONCURRENT_FETCHES)
        self._stale = asyncio.Event()
        self._failing_callers: set[Hashable] = set()
        """Up to two callers whose fetches found the upstream unavailable, since the last fetch that reached it."""

    @property
    def shared_registry(self) -> UpstreamRegistry:
        return entry.registry if (entry := self._entries.get(_SHARED_KEY)) else self._placeholder_registry

    def create_shared_entry(self) -> CatalogCacheEntry:
        """Create the entry for all callers, and start its first fetch."""
        self._entries.put(_SHARED_KEY, entry := CatalogCacheEntry(self._placeholder_registry, may_delay_requests=True))
        self._start_fetch(entry, None)
        return entry

    def get_entry(self, scope: RequestScope, is_list: bool) -> CatalogCacheEntry:
        """Return the caller's entry, and start refreshing it if it is too old."""
        key: Hashable = _SHARED_KEY
        identity = scope.identity
        if self._upstream.has_per_user_credentials:
            key = (get_client_key(identity), identity and identity.scopes, self._connection.get_pool_key(scope))
        if (entry := self._entries.get(key)) is None:
            caller_key = get_caller_key(identity)
            # One caller's failure may be due to their own headers, so it says nothing about other callers.
            may_delay_requests = len(self._failing_callers) < 2 and caller_key not in self._failing_callers
            entry = CatalogCacheEntry(self._placeholder_registry, may_delay_requests=may_delay_requests)
            self._entries.put(key, entry, owner=caller_key)
        max_age = MAX_AGE_AFTER_FAILURE if entry.failing_since else MAX_AGE_ON_LIST if is_list else REFRESH_INTERVAL
        if time.monotonic() > entry.fetched_at + max_age:
            self._start_fetch(entry, None if key is _SHARED_KEY else scope)
        return entry

    def mark_stale(self) -> None:
        self._stale.set()

    async def run_refresh_loop(self, entry: CatalogCacheEntry) -> None:
        """Keep the shared `entry` current. Its fetches also restart the gateway's own process after an exit."""
        delay = MIN_REFRESH_DELAY
        while True:
            self._stale.clear()
            if fetch := self._start_fetch(entry, None):
                await asyncio.wait([fetch])
            delay = min(2 * delay, MAX_REFRESH_DELAY) if entry.failing_since else MIN_REFRESH_DELAY
            await asyncio.sleep(delay)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if entry.failing_since else REFRESH_INTERVAL):
                    await self._stale.wait()

    async def close(self) -> None:
        await self._tasks.close()
        self._entries = BoundedCache(MAX_CACHE_ENTRIES)  # frees the lists without waiting for the garbage collector

    def _start_fetch(self, entry: CatalogCacheEntry, scope: RequestScope | None) -> asyncio.Task[None] | None:
        """Return the running or new fetch of `entry`, or `None` if the caller has exhausted their share of fetches."""
        key = entry, entry.fetched_at  # so that a fetch that is only still publishing its changes is not joined
        if fetch := self._fetches.get_task(key):
            return fetch
        caller_key = get_caller_key(scope.identity if scope else None)
        if scope is not None and not self._fetch_share.try_acquire(caller_key):
            return None
        fetch = self._fetches.start(key, partial(self._refresh_entry, entry, scope))
        if scope is not None:
            fetch.add_done_callback(lambda _: self._fetch_share.release(caller_key))
        if entry.may_delay_requests:
            entry.initial_fetch = fetch
        return fetch

    async def _refresh_entry(self, entry: CatalogCacheEntry, scope: RequestScope | None) -> None:
        previous, caller_key = entry.registry, get_caller_key(scope.identity if scope else None)
        try:
            lists = await self._fetch_lists(scope, caller_key)
        except UpstreamError as error:
            if not isinstance(error, UpstreamUnavailableError):
                self._failing_callers.clear()
            elif len(self._failing_callers) < 2:
                self._failing_callers.add(caller_key)
            entry.failing_since = entry.failing_since or time.monotonic()
            if time.monotonic() > entry.failing_since + UNLIST_DELAY and previous is not self._placeholder_registry:
                entry.registry = previous.copy_as_unlisted()
        else:
            if entry.failing_since and scope is None:
                logger.warning("The upstream %r is available again", self._upstream.name)
            self._failing_callers.clear()
            entry.failing_since, entry.registry = None, self._intern_registry(lists)
            if entry.registry is not previous and scope is not None:
                self._evict_caller_lists(entry)
        finally:
            entry.initial_fetch, entry.may_delay_requests, entry.fetched_at = None, False, time.monotonic()
        if entry.registry is not previous and scope is None:
            self._catalog.report_collisions()
            if self._publisher is not None:
                await self._publisher.publish_list_changes(
                    kind
                    for kind in ITEM_KINDS
                    if previous.get_listed_items(kind) != entry.registry.get_listed_items(kind)
                )

    async def _fetch_lists(self, scope: RequestScope | None, caller_key: Hashable) -> Lists:
        async def fetch_in_session(session: Session, headers: Headers) -> Lists:
            try:
                return await fetch_lists(self._upstream, session, headers)
            except UpstreamError:
                if scope is None and not session.is_stateful:
                    session.ended.set()  # the upstream may have restarted with another protocol version
                raise

        try:
            async with asyncio.timeout(LIST_TIMEOUT):
                await self._fetch_semaphore.acquire(caller_key)
                try:
                    return await self._connection.run_in_session(scope, fetch_in_session)
                finally:
                    self._fetch_semaphore.release(caller_key)
        except TimeoutError:
            reason = f"did not return its lists within {LIST_TIMEOUT:g} s"
        self._connection.log_upstream_error(UpstreamUnavailableError(self._upstream.name, reason))
        raise UpstreamUnavailableError(self._upstream.name, reason)

    def _intern_registry(self, lists: Lists) -> UpstreamRegistry:
        """Callers with equal lists share one registry, and so the list responses that are cached for it."""
        digest = sha256(data := encode_json(lists)).digest()
        if (registry := self._registries.get(digest)) is None:
            registry = self._registries[digest] = self._create_registry(lists)
            item_count = sum(map(len, lists.values()))
            registry.estimated_size = estimate_parsed_size(data) + HANDLER_OVERHEAD_BYTES * item_count
        return registry

    def _evict_caller_lists(self, newest: CatalogCacheEntry) -> None:
        """Enforce `MAX_CALLER_LIST_BYTES` by evicting entries of the callers whose lists use the most memory."""
        # By the identity of `lists`, which an unlisted copy shares with its original.
        entries = [(caller, key, entry, id(entry.registry.lists)) for caller, key, entry in self._entries]
        sizes = {lists_id: entry.registry.estimated_size for _, _, entry, lists_id in entries}
        if (total_size := sum(sizes.values())) <= MAX_CALLER_LIST_BYTES:
            return
        reference_counts = Counter(lists_id for *_, lists_id in entries)
        usage: defaultdict[Hashable, float] = defaultdict(float)
        ranked_entries = []
        for caller, key, entry, lists_id in reversed(entries):
            # An entry's rank is its caller's usage up to and including it, from their most recently used entry.
            usage[caller] += sizes[lists_id] / reference_counts[lists_id]
            if entry is not newest:
                ranked_entries.append((usage[caller], key, lists_id))
        ranked_entries.sort(key=lambda ranked_entry: ranked_entry[0])
        while total_size > MAX_CALLER_LIST_BYTES and ranked_entries:
            _, key, lists_id = ranked_entries.pop()
            self._entries.discard(key)
            reference_counts[lists_id] -= 1
            if not reference_counts[lists_id]:
                total_size -= sizes[lists_id]
