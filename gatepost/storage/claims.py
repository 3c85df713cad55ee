"""Claims that let a multi-round-trip request succeed only once, on any `Store`.

An *epoch* is a period in which one store has kept every claim. It has a random ID, which a `requestState` carries: in
any other store or epoch, the absence of a claim does not prove that the call has not run.
"""

import asyncio
import logging
import secrets
import time
import traceback
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from gatepost.storage.store import Store, StoreError, StoreOfflineError
from gatepost.utils.fair_share import FairSemaphore, FairShare
from gatepost.utils.task_set import TaskSet

logger = logging.getLogger("gatepost")

CLAIM_LIFETIME = 660
"""Seconds. Longer than any `requestState` issued before the claim is valid, allowing for clock skew."""
MAX_CLAIMS = 100_000
MAX_CONCURRENT_OPERATIONS = 16
STORE_TIMEOUT = 5.0
"""Seconds for one operation, from its admission."""
RETRY_INTERVAL = 0.5
MAX_EPOCH_ATTEMPTS = 5
LOG_INTERVAL = 10.0
"""Seconds. With a store that can be read but not written, every call would log a first failure."""
_BACKGROUND_CALLER = object()

type GetRunId = Callable[[], Awaitable[str]]
"""Returns an ID that changes whenever a store may have lost writes, or "" if that ID is unavailable."""


class ClaimResult(Enum):
    ACQUIRED = auto()
    TAKEN = auto()
    EPOCH_MISMATCH = auto()
    QUOTA_EXCEEDED = auto()
    UNAVAILABLE = auto()


@dataclass(slots=True)
class _Claim:
    caller: Hashable
    expires_at: float
    token: str
    """Unique to one acquisition, so that a release cannot delete a later claim on the same key."""
    may_be_written: bool = False


class ClaimStore:
    """One server's access to the claims in `store`. Its values are not secret, so they are not encrypted."""

    def __init__(self, store: Store, key_prefix: str = "", get_run_id: GetRunId | None = None) -> None:
        self.set_store(store, key_prefix, get_run_id)
        # Bounds what this process, and each caller, writes. Not a BoundedCache: eviction would lift that bound.
        self._claims: OrderedDict[str, _Claim] = OrderedDict()
        self._share = FairShare(MAX_CLAIMS)
        self._pending_releases: dict[str, _Claim] = {}
        self._operation_semaphore = FairSemaphore(MAX_CONCURRENT_OPERATIONS)
        self._is_failing = False
        self._next_log_at = 0.0

    def set_store(self, store: Store, key_prefix: str, get_run_id: GetRunId | None) -> None:
        """Call this before `run`."""
        self._store, self._key_prefix, self._get_run_id = store, key_prefix, get_run_id
        self._last_epoch_id: str | None = None

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Read the epoch ID, so that one is known during an outage, and retry failed operations in the background."""
        await self.get_epoch_id(_BACKGROUND_CALLER)
        tasks = TaskSet()
        tasks.spawn(self._retry_operations())
        try:
            yield
        finally:
            await tasks.close()

    async def get_epoch_id(self, caller: Hashable) -> str | None:
        """Return the ID for a new `requestState`. If the store fails, return the last ID that was read, if any."""
        return await self._try_operation(caller, self._read_epoch_id) or self._last_epoch_id

    def get_time_until_expiry(self) -> float:
        """Return the seconds until the oldest claim expires, which frees part of the quota."""
        return next((claim.expires_at - time.time() for claim in self._claims.values()), 0)

    async def acquire_claim(self, key: str, caller: Hashable, epoch_id: str) -> ClaimResult:
        """Claim `key` for a `requestState` that was issued in the epoch `epoch_id`."""
        now = time.time()
        while self._claims and (oldest := next(iter(self._claims.items())))[1].expires_at < now:
            self._remove_claim(*oldest)
        if key in self._claims:
            return ClaimResult.UNAVAILABLE if key in self._pending_releases else ClaimResult.TAKEN
        if not self._share.try_acquire(caller):
            return ClaimResult.QUOTA_EXCEEDED
        claim = self._claims[key] = _Claim(caller, now + CLAIM_LIFETIME, secrets.token_hex(12))
        result = None
        try:
            result = await self._try_operation(caller, partial(self._write_claim, key, claim, epoch_id))
        finally:
            if not claim.may_be_written:
                self._remove_claim(key, claim)
            elif result is not ClaimResult.ACQUIRED and self._claims.get(key) is claim:
                self._pending_releases[key] = claim
        if result is ClaimResult.EPOCH_MISMATCH:
            await self.release_claim(key)
        return result or ClaimResult.UNAVAILABLE

    async def release_claim(self, key: str) -> None:
        """Release a claim that this object acquired. After a failure or a cancellation, `run` retries it."""
        if (claim := self._claims.get(key)) is not None:
            self._pending_releases[key] = claim
            await self._try_operation(claim.caller, partial(self._delete_claim, key, claim))

    async def _write_claim(self, key: str, claim: _Claim, epoch_id: str) -> ClaimResult:
        claim.may_be_written = True
        try:
            is_written = await self._store.compare_and_set(self._build_key(key), None, claim.token, CLAIM_LIFETIME)
        except StoreOfflineError:
            claim.may_be_written = False
            raise
        if not is_written:
            claim.may_be_written = False
            return ClaimResult.TAKEN
        # After the write, so that a restart between the two operations is detected.
        return ClaimResult.ACQUIRED if await self._read_epoch_id() == epoch_id else ClaimResult.EPOCH_MISMATCH

    async def _delete_claim(self, key: str, claim: _Claim) -> None:
        await self._store.compare_and_set(self._build_key(key), claim.token, None, None)
        self._remove_claim(key, claim)

    def _remove_claim(self, key: str, claim: _Claim) -> None:
        if self._claims.get(key) is claim:
            del self._claims[key]
            self._pending_releases.pop(key, None)
            self._share.release(claim.caller)

    async def _read_epoch_id(self) -> str:
        """Start a new epoch if the store has no start marker, or one from another run."""
        key = f"{self._key_prefix}claims-start:v1"
        for _ in range(MAX_EPOCH_ATTEMPTS):
            run_id = await self._get_run_id() if self._get_run_id else ""
            marker = await self._store.get(key)
            epoch_id, _separator, recorded_run_id = (marker or "").partition(" ")
            if not epoch_id or run_id not in ("", recorded_run_id):
                epoch_id = secrets.token_urlsafe(12)
                if not await self._store.compare_and_set(key, marker, f"{epoch_id} {run_id}", None):
                    continue
            self._last_epoch_id = epoch_id
            return epoch_id
        raise StoreError(f"compare_and_set returned False {MAX_EPOCH_ATTEMPTS} times for the value that get returned")

    async def _retry_operations(self) -> None:
        while True:
            await asyncio.sleep(RETRY_INTERVAL)
            if self._last_epoch_id is None:
                await self.get_epoch_id(_BACKGROUND_CALLER)
            for key, claim in list(self._pending_releases.items()):
                if self._pending_releases.get(key) is claim:
                    await self._try_operation(_BACKGROUND_CALLER, partial(self._delete_claim, key, claim))
                    if self._is_failing:
                        break

    async def _try_operation[T](self, caller: Hashable, operation: Callable[[], Awaitable[T]]) -> T | None:
        """Return `None` if `operation` fails or times out. Only the first of consecutive failures is logged."""
        get_time = asyncio.get_running_loop().time
        queued_at = get_time()
        await self._operation_semaphore.acquire(caller)
        try:
            # Otherwise a queue in front of an unresponsive store would advance by one batch per timeout.
            if self._is_failing and get_time() - queued_at >= STORE_TIMEOUT:
                return None
            async with asyncio.timeout(STORE_TIMEOUT):
                result = await operation()
        except Exception as error:
            if not (self._is_failing or isinstance(error, StoreOfflineError) or get_time() < self._next_log_at):
                self._next_log_at, cause = get_time() + LOG_INTERVAL, _format_error(error)
                logger.warning("The store failed, so requests with a requestState are rejected: %s", cause)
            self._is_failing = True
            return None
        finally:
            self._operation_semaphore.release(caller)
        self._is_failing = False
        return result

    def _build_key(self, key: str) -> str:
        return f"{self._key_prefix}claim:{key}"


def _format_error(error: Exception) -> str:
    """A custom store's message and source lines may contain a password, so give only the type and the frames."""
    if isinstance(error, StoreError):
        return str(error)
    # The cancellation that `asyncio.timeout` converts has the frame in which the store was waiting.
    source = error.__cause__ if isinstance(error.__cause__, asyncio.CancelledError) else error
    frames = (
        f'\n  File "{frame.f_code.co_filename}", line {line_number}, in {frame.f_code.co_name}'
        for frame, line_number in traceback.walk_tb(source.__traceback__)
    )
    return type(error).__name__ + "".join(frames)
