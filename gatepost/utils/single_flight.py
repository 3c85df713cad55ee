"""Deduplicating concurrent fetches."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any

from gatepost.utils.task_set import TaskSet


class SingleFlight[K: Hashable, V]:
    """At most one running task for each key. It runs to its end even if every caller is cancelled."""

    def __init__(self, tasks: TaskSet | None = None) -> None:
        self._tasks = TaskSet() if tasks is None else tasks
        self._running: dict[K, asyncio.Task[V]] = {}

    def get_task(self, key: K) -> asyncio.Task[V] | None:
        """Return the task that is running for `key`. One that an earlier event loop left behind does not count."""
        task = self._running.get(key)
        return None if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop() else task

    def start(self, key: K, function: Callable[[], Coroutine[Any, Any, V]]) -> asyncio.Task[V]:
        """Return the task that is running for `key`, or else a new task for `function()`."""
        if (task := self.get_task(key)) is None:
            task = self._running[key] = self._tasks.spawn(function())
            task.add_done_callback(partial(self._remove_task, key))
        return task

    async def run(self, key: K, function: Callable[[], Coroutine[Any, Any, V]]) -> V:
        return await asyncio.shield(self.start(key, function))

    def _remove_task(self, key: K, task: asyncio.Task[V]) -> None:
        if self._running.get(key) is task:
            del self._running[key]
