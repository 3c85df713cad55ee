"""Limits that all callers share, and of which no single caller can take everything."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable

DEFAULT_RATIO = 4
"""One caller gets at most four fifths of a limit, the next four fifths of the remainder, and so on."""


class FairShare:
    """A counter with a capacity. A caller may hold at most `ratio` times the amount that it leaves available.

    One unit is always within a caller's share. The caller `None` is anonymous: each of its acquisitions counts as a
    different caller's.
    """

    __slots__ = ("_usage_by_caller", "available", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = self.available = capacity
        self._usage_by_caller: dict[Hashable, int] = {}

    def try_acquire(self, caller: Hashable, amount: int = 1, ratio: int = DEFAULT_RATIO) -> bool:
        """Acquire `amount` for `caller` if that is within its share, and return whether it was."""
        available, usage = self.available - amount, self._usage_by_caller.get(caller, 0) + amount
        if usage > ratio * available and (usage > 1 or available < 0):
            return False
        self.available = available
        if caller is not None:
            self._usage_by_caller[caller] = usage
        return True

    def assign(self, caller: Hashable, amount: int) -> None:
        """Attribute to `caller` an amount that was subtracted from `available` directly."""
        if caller is not None:
            self._usage_by_caller[caller] = self._usage_by_caller.get(caller, 0) + amount

    def is_within_share(self, caller: Hashable, ratio: int) -> bool:
        """Whether what `caller` holds is within the share that `ratio` allows."""
        return self._usage_by_caller.get(caller, 0) <= ratio * self.available

    def release(self, caller: Hashable, amount: int = 1) -> None:
        self.available += amount
        if caller is not None and (usage := self._usage_by_caller.pop(caller) - amount):
            self._usage_by_caller[caller] = usage


class FairSemaphore:
    """A `FairShare` whose callers wait. Waiting callers are served round-robin, and each in its own order."""

    def __init__(self, capacity: int) -> None:
        self._share = FairShare(capacity)
        self._waiters: OrderedDict[Hashable, OrderedDict[asyncio.Future[None], None]] = OrderedDict()

    def try_acquire(self, caller: Hashable) -> bool:
        return self._share.try_acquire(caller)

    async def acquire(self, caller: Hashable) -> None:
        if self._share.try_acquire(caller):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(caller, OrderedDict())[waiter] = None
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._remove_waiter(caller, waiter)
            else:  # granted just before the cancellation
                self.release(caller)
            raise

    def release(self, caller: Hashable) -> None:
        self._share.release(caller)
        while self._waiters and self._share.available and self._wake_next_waiter():
            pass

    def _wake_next_waiter(self) -> bool:
        for caller, waiters in self._waiters.items():
            waiter = next(iter(waiters))
            if waiter.cancelled() or self._share.try_acquire(caller):
                self._waiters.move_to_end(caller)
                self._remove_waiter(caller, waiter)
                if not waiter.cancelled():
                    waiter.set_result(None)
                return True
        return False

    def _remove_waiter(self, caller: Hashable, waiter: asyncio.Future[None]) -> None:
        if (waiters := self._waiters.get(caller)) is not None:
            waiters.pop(waiter, None)
            if not waiters:
                del self._waiters[caller]
