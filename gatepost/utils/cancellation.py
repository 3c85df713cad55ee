"""Waiting without being interrupted by cancellation, which asyncio does not provide."""

import asyncio
from collections.abc import Collection
from typing import Any, Self

import anyio


def wake_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class CancellationShield:
    """A block whose `wait` calls run to completion. A cancellation that arrives is raised when the block exits."""

    def __enter__(self) -> Self:
        self._cancellation: asyncio.CancelledError | None = None
        # Otherwise a cancelled anyio scope would cancel each new wait immediately, in a busy loop.
        self._cancel_scope = anyio.CancelScope(shield=True).__enter__()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._cancel_scope.__exit__(None, None, None)
        if self._cancellation and error is None:
            raise self._cancellation

    async def wait(self, futures: Collection[asyncio.Future[Any]], timeout: float | None = None) -> bool:
        """Return whether all of `futures` completed within `timeout` seconds."""
        get_time = asyncio.get_running_loop().time
        start_time = get_time()
        while not all(future.done() for future in futures):
            remaining_time = None if timeout is None else start_time + timeout - get_time()
            if remaining_time is not None and remaining_time <= 0:
                return False
            try:
                await asyncio.wait(futures, timeout=remaining_time)
            except asyncio.CancelledError as cancellation:
                self._cancellation = cancellation
        return True
