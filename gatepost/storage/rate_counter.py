"""Counting calls against rate limits in fixed windows, in memory and on Redis. The `limits` library parses rates."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from functools import cache
from typing import TYPE_CHECKING, Any, override

from gatepost.utils.encoding import compute_digest

if TYPE_CHECKING:
    from limits import RateLimitItem

    from gatepost.storage.redis_connection import RedisConnection


@cache
def parse_rates(text: str | None) -> tuple[RateLimitItem, ...]:
    if text is None:
        return ()
    import limits  # a server without rate limits does not import it

    try:
        return tuple(limits.parse_many(text))
    except ValueError:
        raise ValueError(f"rate_limit must be like '10/minute' or '5/second; 1000/day', got {text!r}") from None


class RateCounter:
    """Counts in this process. The memory storage of `limits` would scan all of its keys 100 times per second."""

    def __init__(self) -> None:
        # By window length, so that each table is in order of expiry. A value is the count and the window's end.
        # Not a BoundedCache: evicting a window would reset its count.
        self._windows: defaultdict[int, OrderedDict[Hashable, tuple[int, float]]] = defaultdict(OrderedDict)

    async def count_call(self, rate: RateLimitItem, key: Hashable) -> float:
        """Return 0 if the call is within `rate`, and otherwise the time at which its window ends."""
        now, window_length = time.time(), rate.get_expiry()
        windows = self._windows[window_length]
        while windows and next(iter(windows.values()))[1] <= now:
            windows.popitem(last=False)
        call_count, ends_at = windows.get((key, rate.amount), (0, now + window_length))
        windows[key, rate.amount] = call_count + 1, ends_at
        return 0 if call_count < rate.amount else ends_at


class RedisRateCounter(RateCounter):
    """Counts on Redis, and falls back to this process's count. The storage of `limits` would need scripts."""

    def __init__(self, connection: RedisConnection, key_prefix: str) -> None:
        super().__init__()
        self._connection, self._key_prefix = connection, key_prefix

    @override
    async def count_call(self, rate: RateLimitItem, key: Hashable) -> float:
        redis_key = self._key_prefix + rate.key_for(compute_digest(key))

        async def increment_count(redis: Any) -> float:
            transaction = redis.pipeline().set(redis_key, 0, nx=True, ex=rate.get_expiry())
            _, call_count, remaining_milliseconds = await transaction.incr(redis_key).pttl(redis_key).execute()
            return 0 if call_count <= rate.amount else time.time() + int(remaining_milliseconds) / 1000

        # Also counted locally while Redis is available, so that an outage does not reset the count.
        local_result = await super().count_call(rate, key)
        shared_result = await self._connection.try_execute(increment_count)
        return local_result if shared_result is None else shared_result
