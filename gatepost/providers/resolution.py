"""One run of a provider's resolver in one request: its outcome, its readers and its dependency edges."""

import asyncio
from typing import Any

from gatepost.providers.errors import ProviderCycleError
from gatepost.telemetry.observer import TimedStep


class Resolution:
    __slots__ = (
        "_waiters",
        "_waiting_for",
        "error",
        "is_done",
        "is_interruptible",
        "name",
        "started_by",
        "step",
        "value",
    )

    def __init__(self, name: str, started_by: Resolution | None) -> None:
        self.name = name
        self.started_by = started_by
        """The first reader, until the resolver first suspends. That reader has no edge in `_waiting_for` yet."""
        self.is_done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.is_interruptible = False
        """Whether the resolver is in setup and has not yet been cancelled."""
        self.step: TimedStep | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._waiting_for: list[tuple[Resolution, asyncio.Future[None]]] = []
        """The dependency edges. An edge is active until its future is done."""

    def set_outcome(self, value: Any = None, error: BaseException | None = None) -> None:
        self.is_done, self.value, self.error, self.is_interruptible = True, value, error, False
        self._waiting_for.clear()
        if self.step is not None:
            self.step.end("ok" if error is None else "error")
            self.step = None
        if self._waiters:
            self.wake_readers()

    def wake_readers(self) -> None:
        for future in self._waiters:
            if not future.done():
                future.set_result(None)

    def wait(self, reader: Resolution | None, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Return a future for one reader, so that cancelling it affects neither the resolver nor other readers."""
        future = loop.create_future()
        self._waiters.append(future)
        if reader is not None:
            reader._waiting_for.append((self, future))
        return future

    def check_cycle(self, reader: Resolution) -> None:
        """Raise `ProviderCycleError` if this resolution already waits for `reader`, directly or transitively."""
        started_resolutions: dict[Resolution, Resolution] = {}
        inner = reader
        while (outer := inner.started_by) is not None:
            started_resolutions[outer], inner = inner, outer
        predecessors: dict[Resolution, Resolution | None] = {self: None}
        frontier = [self]
        for resolution in frontier:
            dependencies = (dependency for dependency, edge in resolution._waiting_for if not edge.done())
            for next_resolution in (started_resolutions.get(resolution), *dependencies):
                if next_resolution is not None and next_resolution not in predecessors:
                    predecessors[next_resolution] = resolution
                    frontier.append(next_resolution)
        if reader in predecessors:
            chain = [self.name]
            current: Resolution | None = reader
            while current is not None:
                chain.append(current.name)
                current = predecessors[current]
            raise ProviderCycleError(chain[::-1])
