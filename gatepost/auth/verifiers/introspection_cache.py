"""Lookups of opaque tokens at an issuer: deduplicated, cached and rate-limited."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from copy import copy
from functools import partial
from weakref import WeakValueDictionary

import httpx2

from gatepost.auth.errors import AuthError
from gatepost.auth.fetch import FETCH_TIMEOUT, FetchError
from gatepost.auth.identity import Identity
from gatepost.auth.token_format import TokenKey, get_token_key
from gatepost.auth.verifiers.failure_budget import FailureBudget, client_address_getter
from gatepost.utils.cache import BoundedCache
from gatepost.utils.http_client import create_http_client
from gatepost.utils.single_flight import SingleFlight
from gatepost.utils.task_set import TaskSet

logger = logging.getLogger("gatepost")

CACHE_TTL = 10.0
CACHE_SIZE = 10_000
MAX_CONCURRENT_LOOKUPS = 10
MAX_RETRY_AFTER = 60

Introspect = Callable[[str, str], Awaitable[Identity]]
_cleanup_tasks = TaskSet()


class IntrospectionCache:
    """Caches the results of `introspect`, and limits the lookups of unknown tokens.

    A token is known if the issuer has accepted it before, and is then exempt from the budget. Failed lookups of unknown
    tokens consume that budget of `max_failures` per ten seconds, and while that is exhausted no unknown token is looked
    up. A flood of invalid tokens therefore leaves the issuer's rate limit to authenticated callers. One client address
    can use neither the whole budget nor all concurrent lookups.
    """

    def __init__(self, introspect: Introspect, max_failures: int) -> None:
        if max_failures < 1:
            raise ValueError(f"max_failed_lookups must be at least 1, got {max_failures}")
        self._introspect = introspect
        self._budget = FailureBudget(max_failures, time.monotonic())
        # Lookups in flight are charged only when they fail, so together they must fit in what the budget reserves.
        self._max_lookups_per_address = max(1, min(MAX_CONCURRENT_LOOKUPS // 2, max_failures // 4))
        # Two caches, so that rejected tokens cannot evict accepted ones.
        self._accepted: BoundedCache[TokenKey, tuple[Identity, float]] = BoundedCache(CACHE_SIZE)
        self._rejected: BoundedCache[TokenKey, tuple[AuthError, float]] = BoundedCache(CACHE_SIZE)
        # An unexpected exception could quote the token, so it goes to the callers and not to the event loop's log.
        self._lookups: SingleFlight[TokenKey, Identity | AuthError] = SingleFlight(TaskSet((Exception,)))
        self._paused_until = self._logged_at = -math.inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._clients: dict[str, httpx2.AsyncClient] = {}

    async def verify(self, token: str, resource: str) -> Identity:
        key, now = get_token_key(token, resource), time.monotonic()
        if (accepted := self._accepted.get(key)) and now < accepted[1]:
            return accepted[0]
        if (rejected := self._rejected.get(key)) and now < rejected[1]:
            raise copy(rejected[0])
        if self._loop is not asyncio.get_running_loop():
            self._loop, self._clients = asyncio.get_running_loop(), {}
            self._lookup_semaphore = asyncio.Semaphore(MAX_CONCURRENT_LOOKUPS)
            self._address_semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        if (task := self._lookups.get_task(key)) is None:
            is_known = accepted is not None
            address = None if is_known else client_address_getter.get()()
            self._check_lookup_allowed(is_known, address)
            task = self._lookups.start(key, partial(self._look_up_token, key, token, is_known, address))
        outcome = await asyncio.shield(task)
        if isinstance(outcome, AuthError):
            raise copy(outcome)  # a shared exception would collect every caller's frames, and their tokens
        return outcome

    def get_http_client(self, url: str) -> httpx2.AsyncClient:
        """Return a pooled client for `url`. A verifier has no lifespan, so a task closes it at loop shutdown."""
        if url not in self._clients:
            self._clients[url] = create_http_client(url)
            _cleanup_tasks.spawn(_close_at_loop_shutdown(self._clients[url]))
        return self._clients[url]

    async def _look_up_token(
        self, key: TokenKey, token: str, is_known: bool, address: str | None
    ) -> Identity | AuthError:
        try:
            async with asyncio.timeout(2 * FETCH_TIMEOUT):
                if is_known:
                    return await self._introspect_and_cache(key, token)
                async with self._get_address_semaphore(address), self._lookup_semaphore:
                    self._check_lookup_allowed(is_known, address)
                    outcome = await self._introspect_and_cache(key, token)
                    if isinstance(outcome, AuthError):
                        self._budget.record_failure(address, time.monotonic())
                    return outcome
        except TimeoutError:
            return AuthError.unavailable("The token lookup at the issuer timed out")
        except AuthError as rejection:
            return copy(rejection)

    def _get_address_semaphore(self, address: str | None) -> AbstractAsyncContextManager[None]:
        if address is None:
            return nullcontext()
        return self._address_semaphores.setdefault(address, asyncio.Semaphore(self._max_lookups_per_address))

    async def _introspect_and_cache(self, key: TokenKey, token: str) -> Identity | AuthError:
        started_at = time.monotonic()
        try:
            identity = await self._introspect(token, key[1])
        except AuthError as rejection:
            self._accepted.discard(key)
            self._rejected.put(key, (copy(rejection), started_at + CACHE_TTL))
            return copy(rejection)
        except FetchError as error:
            return self._handle_fetch_error(error)
        lifetime = (identity.expires_at or math.inf) - time.time()
        self._accepted.put(key, (identity, started_at + min(CACHE_TTL, lifetime)))
        return identity

    def _check_lookup_allowed(self, is_known: bool, address: str | None) -> None:
        now = time.monotonic()
        if now < self._paused_until:
            raise AuthError.unavailable("The issuer is rate-limiting lookups", math.ceil(self._paused_until - now))
        if not is_known and not self._budget.has_capacity(address, now):
            raise AuthError.unavailable("Too many token lookups have failed; new tokens cannot be verified now", 1)

    def _handle_fetch_error(self, error: FetchError) -> AuthError:
        now, status = time.monotonic(), error.response.status_code if error.response else None
        if now - self._logged_at >= CACHE_TTL:
            self._logged_at = now
            hint = "; check this server's own credentials" if status in (401, 403) else ""
            logger.warning("Cannot verify tokens: %s%s", error, hint)
        retry_after = 2
        if error.response and status == 429:
            header = error.response.headers.get("retry-after", "")
            retry_after = min(int(header[:6]), MAX_RETRY_AFTER) if header.isdecimal() else retry_after
            self._paused_until = now + retry_after
        return AuthError.unavailable("Token lookup at the issuer is temporarily unavailable", max(retry_after, 1))


async def _close_at_loop_shutdown(client: httpx2.AsyncClient) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await client.aclose()
