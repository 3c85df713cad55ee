"""An upstream's sessions: one shared session if it is stateless, otherwise a bounded pool with one per caller."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

from gatepost.gateway.client.errors import UPSTREAM_ERRORS, UpstreamError, UpstreamUnavailableError
from gatepost.gateway.client.pending import Headers
from gatepost.gateway.client.session import Session
from gatepost.gateway.options import UpstreamOptions
from gatepost.protocol.versions import LATEST_SESSION_VERSION
from gatepost.utils.fair_share import FairShare
from gatepost.utils.task_set import TaskSet

GATEWAY_SESSION_KEY = None
"""The key of the gateway's own session. It fetches lists, receives events, and serves anonymous callers."""
PROCESS_OPEN_TIMEOUT = 60.0
HTTP_OPEN_TIMEOUT = 10.0
CLOSE_GRACE_PERIOD = 5.0
MIN_RESTART_DELAY = 0.05
MAX_RESTART_DELAY = 30.0
MAX_RESTART_WAIT = 2.0
"""A call fails immediately if the restart of its process is more than this many seconds away."""
MIN_STABLE_UPTIME = 10.0


class _PoolEntry:
    task: asyncio.Task[None] | None = None
    opened: asyncio.Future[Session | UpstreamError]
    user_count = failure_count = 0
    last_used_at = retry_at = 0.0
    caller_key: Hashable = None


class SessionPool:
    def __init__(self, upstream: UpstreamOptions, create_session: Callable[[Hashable], Session]) -> None:
        self.version = LATEST_SESSION_VERSION
        """The protocol version of the most recently opened session."""
        self._upstream = upstream
        self._create_session = create_session
        self._max_sessions = upstream.max_sessions or (500 if upstream.url else 20)
        self._entries: OrderedDict[Hashable, _PoolEntry] = OrderedDict()
        self._stateless_session: Session | None = None
        self._session_tasks = TaskSet(UPSTREAM_ERRORS)
        self._closing_tasks = TaskSet(UPSTREAM_ERRORS)
        self._share = FairShare(self._max_sessions)

    @asynccontextmanager
    async def acquire_session(self, key: Hashable, caller_key: Hashable, headers: Headers) -> AsyncIterator[Session]:
        """With forwarded headers, one `caller_key` may have several values of `key`."""
        if self._stateless_session is not None and not self._stateless_session.ended.is_set():
            yield self._stateless_session
            return
        key = GATEWAY_SESSION_KEY if self._upstream.shared else key
        entry = self._entries.get(key) or self._add_entry(key, caller_key)
        self._entries.move_to_end(key)
        entry.user_count += 1
        try:
            if entry.task is None or (entry.opened.done() and _has_ended(entry.opened.result())):
                entry.opened = asyncio.get_running_loop().create_future()
                entry.task = self._session_tasks.spawn(self._run_session(key, entry, entry.opened, headers, entry.task))
            if entry.retry_at > time.monotonic() + MAX_RESTART_WAIT:
                raise UpstreamUnavailableError(self._upstream.name, "exits repeatedly, and is waiting to restart")
            opened = await asyncio.shield(entry.opened)
            if isinstance(opened, UpstreamError):
                raise type(opened)(opened.upstream, opened.reason, opened.cause)
            yield opened
        finally:
            entry.user_count -= 1
            entry.last_used_at = time.monotonic()

    async def close(self) -> None:
        self._session_tasks.cancel()
        await self._session_tasks.close(CLOSE_GRACE_PERIOD)
        await self._closing_tasks.close(CLOSE_GRACE_PERIOD)

    def _add_entry(self, key: Hashable, caller_key: Hashable) -> _PoolEntry:
        while key is not GATEWAY_SESSION_KEY and not self._share.try_acquire(caller_key):
            if task := self._remove_entry(self._choose_evicted_key(caller_key)).task:
                task.cancel()
        entry = self._entries[key] = _PoolEntry()
        entry.caller_key = caller_key
        return entry

    def _choose_evicted_key(self, caller_key: Hashable) -> Hashable:
        """Return the key of the least recently used idle session of the caller who has the most sessions.

        Only a caller who has no session may evict another caller's last one.
        """
        entries = {key: entry for key, entry in self._entries.items() if key is not GATEWAY_SESSION_KEY}
        counts = Counter(entry.caller_key for entry in entries.values())
        min_count = counts[caller_key] + 2 if counts[caller_key] else 1
        candidates = [
            key
            for key, entry in entries.items()
            # An HTTP session cannot be closed before its id has arrived.
            if not entry.user_count and (self._upstream.command or entry.opened.done())
            if entry.caller_key == caller_key or counts[entry.caller_key] >= min_count
        ]
        if not candidates:
            reason = "this caller's share of" if len(entries) < self._max_sessions else "all of"
            raise UpstreamError(
                self._upstream.name, f"is busy with {reason} its {self._max_sessions} sessions (max_sessions)"
            )
        return max(candidates, key=lambda key: counts[entries[key].caller_key])

    def _remove_entry(self, key: Hashable) -> _PoolEntry:
        entry = self._entries.pop(key)
        self._share.release(entry.caller_key)
        return entry

    async def _run_session(
        self,
        key: Hashable,
        entry: _PoolEntry,
        opened: asyncio.Future[Session | UpstreamError],
        headers: Headers,
        previous_task: asyncio.Task[None] | None,
    ) -> None:
        """Open, hold and close one session. This is a separate task, so a cancelled caller does not abort the open."""
        session, started_at = self._create_session(key), time.monotonic()
        if key is not GATEWAY_SESSION_KEY:
            session.caller_key = entry.caller_key
        failure: UpstreamError = UpstreamUnavailableError(self._upstream.name, "timed out while opening a session")
        try:
            if self._upstream.command:
                if previous_task is not None:
                    await asyncio.wait([previous_task])  # two processes might contend for a file or a port
                await asyncio.sleep(entry.retry_at - time.monotonic())
                started_at = time.monotonic()
            async with asyncio.timeout(PROCESS_OPEN_TIMEOUT if self._upstream.command else HTTP_OPEN_TIMEOUT):
                await session.open(headers)
            self.version = session.version
            opened.set_result(session)
            if session.is_stateful:
                await self._wait_until_expired(key, entry, session)
                if self._upstream.url:  # a DELETE would abort the calls that are still running
                    await session.wait_until_idle()
            else:
                self._stateless_session = session
        except UpstreamError as error:
            failure = error
        finally:
            if self._upstream.command:
                was_stable = time.monotonic() > started_at + MIN_STABLE_UPTIME
                entry.failure_count = 0 if was_stable else min(entry.failure_count + 1, 20)
                entry.retry_at = time.monotonic() + min(MIN_RESTART_DELAY * 2**entry.failure_count, MAX_RESTART_DELAY)
            if not opened.done():
                opened.set_result(failure)
            if session is not self._stateless_session:
                # In a task of its own, which an eviction or a shutdown does not interrupt.
                await asyncio.wait([self._closing_tasks.spawn(session.close())])

    async def _wait_until_expired(self, key: Hashable, entry: _PoolEntry, session: Session) -> None:
        idle_timeout = self._upstream.idle_timeout
        while not session.ended.is_set():
            is_in_use = entry.user_count or key is GATEWAY_SESSION_KEY
            remaining_time = idle_timeout if is_in_use else entry.last_used_at + idle_timeout - time.monotonic()
            if remaining_time <= 0:
                self._remove_entry(key)
                return
            try:
                async with asyncio.timeout(remaining_time):
                    await session.ended.wait()
            except TimeoutError:
                continue


def _has_ended(opened: Session | UpstreamError) -> bool:
    return isinstance(opened, UpstreamError) or opened.ended.is_set()
