"""Limiting failed token lookups, overall and for each client address."""

import math
from collections.abc import Callable
from contextvars import ContextVar

from gatepost.utils.cache import BoundedCache

REFILL_PERIOD = 10.0
FAILURE_HALF_LIFE = 60.0
MAX_ADDRESSES = 10_000

client_address_getter: ContextVar[Callable[[], str | None]] = ContextVar("gatepost.address", default=lambda: None)
"""Set around `Verifier.verify`, which has no parameter for the address. Called only when a token is looked up."""


class FailureBudget:
    """A token bucket of `capacity` failures per `REFILL_PERIOD`, shared by all addresses.

    The more recent failures an address has, the more of the bucket is reserved for other addresses. A flooding
    address is therefore rejected while every address with fewer failures is still served.
    """

    def __init__(self, capacity: int, now: float) -> None:
        self._capacity = capacity
        self._balance, self._refilled_at = float(capacity), now
        self._failures: BoundedCache[str, tuple[float, float]] = BoundedCache(MAX_ADDRESSES)  # count, update time

    def has_capacity(self, address: str | None, now: float) -> bool:
        capacity = self._capacity
        refill = (now - self._refilled_at) * capacity / REFILL_PERIOD
        self._balance, self._refilled_at = min(self._balance + refill, capacity), now
        failure_count = self._get_failure_count(address, now)
        reserve = min(round(capacity * failure_count / (failure_count + capacity)), capacity - 1)
        return self._balance >= 1 + reserve

    def record_failure(self, address: str | None, now: float) -> None:
        self._balance -= 1
        if address is not None:
            self._failures.put(address, (self._get_failure_count(address, now) + 1, now))

    def _get_failure_count(self, address: str | None, now: float) -> float:
        if address is None or (entry := self._failures.get(address)) is None:
            return 0
        failure_count, updated_at = entry
        return failure_count * math.exp2((updated_at - now) / FAILURE_HALF_LIFE)
