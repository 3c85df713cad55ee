"""The state that one server's sync handlers share: the `max_threads` limit, and the calls that hold a thread."""

import asyncio
import math
from collections.abc import Container

import anyio

from gatepost.providers.runner import CancellableRunner
from gatepost.utils.cancellation import wake_waiter
from gatepost.utils.fair_share import FairSemaphore

MAX_THREADS = 40


class ThreadLimiter:
    """Separate from anyio's default limiter, which providers and the host's sync routes need while handlers run."""

    def __init__(self, max_threads: int = MAX_THREADS) -> None:
        self.semaphore = FairSemaphore(max_threads)
        self.anyio_limiter = anyio.CapacityLimiter(math.inf)
        """Replaces the default limiter in `run_sync`. It is unbounded, since `semaphore` enforces the limit."""
        self.waiters: dict[asyncio.Future[None], CancellableRunner] = {}
        """For each running thread, the future that its request awaits once it is cancelled."""

    def abandon_threads(self, scopes: Container[CancellableRunner], delay: float) -> None:
        """After `delay` seconds, let the cancelled `scopes` roll back even if their threads are still running."""
        for waiter, scope in self.waiters.items():
            if scope in scopes:
                waiter.get_loop().call_later(delay, wake_waiter, waiter)
