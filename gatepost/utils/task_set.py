"""Background tasks that outlive the request that started them."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from gatepost.utils.fair_share import FairShare

CANCELLATION_RETRY_INTERVAL = 1.0


class TaskSet:
    """Holds a reference to each running task. An exception other than `expected_errors` goes to the loop's log."""

    def __init__(self, expected_errors: tuple[type[Exception], ...] = ()) -> None:
        self._expected_errors = expected_errors
        self.tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self.tasks)

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `coroutine` in an empty context, so that it retains none of a request's context variables."""
        # Not eager, even with an eager task factory: callers record the task before it runs.
        return self.add(asyncio.create_task(coroutine, context=contextvars.Context(), eager_start=False))

    def add[T](self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self.tasks.add(task)
        task.add_done_callback(self._remove_task)
        return task

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    async def close(self, grace_period: float = 0) -> None:
        """Wait for up to `grace_period` seconds, then cancel the remaining tasks and wait until they have ended."""
        while self.tasks:
            await asyncio.wait(self.tasks, timeout=grace_period)
            self.cancel()
            grace_period = CANCELLATION_RETRY_INTERVAL

    def _remove_task(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, self._expected_errors):
            raise error


class FairTaskSet(TaskSet):
    """A `TaskSet` with a capacity that callers share fairly. `spawn` is exempt from it."""

    def __init__(self, capacity: int, expected_errors: tuple[type[Exception], ...] = ()) -> None:
        super().__init__(expected_errors)
        self._share = FairShare(capacity)

    def try_spawn[T](self, caller: Hashable, function: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T] | None:
        """Return `None`, without calling `function`, if `caller` has exhausted its share."""
        if not self._share.try_acquire(caller):
            return None
        task = self.spawn(function())
        task.add_done_callback(lambda _: self._share.release(caller))
        return task
